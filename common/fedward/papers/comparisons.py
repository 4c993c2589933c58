"""Tables that compare an experiment's arms.

Scores have a row a test sample: arm, seed, keys, label, logit and weight, and for time to event days and status.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from fedward.outcomes.follow_up import of_labels
from fedward.reports import survival
from fedward.reports.metrics import Scores, auroc, measure, patients_by_outcome

METRICS = ["auroc", "auprc", "f1", "sensitivity", "specificity", "brier", "ece"]
RESAMPLES = 1000


def weighted(scores: pd.DataFrame, horizons: Sequence[int]) -> pd.DataFrame:
    """With each sample's weight in a yes/no metric or fit: 0 if it was censored before the last horizon."""
    follow_up = of_labels(scores)
    return scores.assign(weight=1.0 if follow_up is None else survival.at_horizon(follow_up, horizons[-1])[1])


def by_run(scores: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (arm, seed), run in scores.groupby(["arm", "seed"], sort=False):
        known, patient = run["weight"].to_numpy() > 0, pd.factorize(run["patient_id"])[0]
        own = Scores(*(run[column].to_numpy()[known] for column in ("label", "logit", "weight")))
        found = measure(own, run["threshold"].iat[0], patients_by_outcome(own.label, patient[known]))
        if (follow_up := _follow_up(run)) is not None:
            ranking = survival.concordance(survival.concordance_sums(follow_up, run["logit"].to_numpy(), patient))
            found["c_index"] = ranking[0] if ranking else None
        about = {"arm": arm, "seed": seed, "epsilon": run["epsilon"].iat[0], "samples": len(run)}
        rows.append(about | {name: found.get(name) for name in _metrics(scores)})
    return pd.DataFrame(rows).astype(dict.fromkeys(_metrics(scores), float))


def by_arm(runs: pd.DataFrame) -> pd.DataFrame:
    arms = runs.groupby("arm", sort=False)
    about = {"seeds": arms[_metrics(runs)[0]].count(), "epsilon": arms["epsilon"].max()}
    for name in _metrics(runs):
        about[name] = arms[name].mean()
        if name in ("c_index", "auroc"):
            about[f"{name}_sd"] = arms[name].std()
    return pd.DataFrame(about).reset_index()


def differences(scores: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Each arm's AUROC and C-index less the first arm's, on the test samples that they share, as a mean over seeds.

    The interval is a bootstrap of patients, each drawn with all their samples in every seed and both arms. It holds
    the trained models and the weights fixed. The paired t-test and Tukey's test, of the AUROC, take seeds as the unit,
    and since seeds share patients their p-values are optimistic.
    """
    patient, ids = pd.factorize(scores["patient_id"])
    scores = scores.assign(patient=patient)
    draws = np.random.default_rng(0).multinomial(len(ids), np.full(len(ids), 1 / len(ids)), RESAMPLES)
    counts = np.vstack([np.ones(len(ids)), draws]).astype(np.float32)  # the first row is the data as it is
    keys = ["seed", "patient", *scores.columns.intersection(["visit_date", "sample"])]
    table, reference = _complete(runs, "auroc"), scores["arm"].iat[0]
    rows = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a resample may have one outcome
        tukey = stats.tukey_hsd(*table.to_numpy().T) if min(table.shape) > 1 else None
        for arm in scores["arm"].unique()[1:]:
            own, first = (scores[scores["arm"] == name] for name in (arm, reference))
            own, first = own.merge(first[keys]), first.merge(own[keys])
            gap, low, high = _gap(_auroc, own, first, counts)
            rows.append({"arm": arm, "shared_samples": len(own), "auroc_difference": gap, "low": low, "high": high})
            if "c_index" in runs:
                gap, low, high = _gap(_c_index, own, first, counts)
                rows[-1] |= {"c_index_difference": gap, "c_index_low": low, "c_index_high": high}
            if tukey and {arm, reference} <= set(table):
                rows[-1]["paired_t_p"] = stats.ttest_rel(table[arm], table[reference]).pvalue
                rows[-1]["tukey_p"] = tukey.pvalue[table.columns.get_loc(arm), 0]
    return pd.DataFrame(rows)


def anova(runs: pd.DataFrame) -> pd.DataFrame:
    """One-way ANOVA across arms, for each metric. It needs two arms and two seeds."""
    tables = {name: _complete(runs, name) for name in _metrics(runs)}
    tests = {name: stats.f_oneway(*table.to_numpy().T) for name, table in tables.items() if min(table.shape) > 1}
    return pd.DataFrame([{"metric": name, "f": test.statistic, "p": test.pvalue} for name, test in tests.items()])


def _metrics(table: pd.DataFrame) -> list[str]:
    """Of scores or runs. Time to event leads with the C-index."""
    return ["c_index", *METRICS] if "days" in table or "c_index" in table else METRICS


def _follow_up(run: pd.DataFrame) -> np.ndarray | None:
    """An arm with a yes/no outcome has none, whatever the other arms have."""
    return of_labels(run.dropna(axis="columns"))


def _complete(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Seeds by arms, of the arms that have the metric in every seed."""
    return runs.pivot(index="seed", columns="arm", values=metric)[runs["arm"].unique()].dropna(axis="columns")


def _gap(
    metric: Callable[[pd.DataFrame, np.ndarray], np.ndarray], own: pd.DataFrame, first: pd.DataFrame, counts: np.ndarray
) -> tuple[float, float, float]:
    """The mean difference over seeds, and its 95% interval."""
    gaps = [metric(run, counts) - metric(first[first["seed"] == seed], counts) for seed, run in own.groupby("seed")]
    gap = np.nanmean(gaps, axis=0) if gaps else np.full(len(counts), np.nan)
    low, high = np.nanquantile(gap[1:], [0.025, 0.975])
    return gap[0], low, high


def _auroc(run: pd.DataFrame, counts: np.ndarray) -> np.ndarray:
    """The AUROC under each row of `counts`, which says how often each patient was drawn."""
    run = run.sort_values("logit")
    starts, label = np.unique(run["logit"], return_index=True)[1], run["label"].to_numpy()
    weight = counts[:, run["patient"]] * run["weight"].to_numpy(np.float32)
    without, with_event = (np.add.reduceat(weight * (label == value), starts, axis=1) for value in (0, 1))
    return auroc(np.stack([without, with_event], axis=1))


def _c_index(run: pd.DataFrame, counts: np.ndarray) -> np.ndarray:
    """The C-index under each row of `counts`, to first order in the counts."""
    if (follow_up := _follow_up(run)) is None:
        return np.full(len(counts), np.nan)
    lead, pairs = survival.pairs_by_patient(follow_up, run["logit"].to_numpy(), run["patient"].to_numpy())
    value = lead.sum() / pairs.sum()
    return 0.5 + value / 2 + (counts[:, : len(lead)] - 1) @ (lead - value * pairs) / pairs.sum()
