"""The width, coverage and bias of the private test's figures, and the forecast of the width.

    python benchmarks/intervals.py [CASE...] [--cohorts 200] [--all-figures]

Each cohort is drawn from a pool of patients with a fixed model, and partitioned as a simulation does. The samples go
through a run's own queries, clipping and noise, and the sums through the server's own code, without the network.
The targets are the exact figures of the same sites with many times the patients; a count's is the test set's own.
"""

import sys
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fedward import diseases
from fedward.inputs.visits.windows import read_windows
from fedward.privacy.plan import make_plan, size_of
from fedward.reports import metrics, noised, survival
from fedward.reports.forecast import forecast
from fedward.samples import Samples
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from fedward.study.schema import PREDICTOR
from fedward.training.hazard import Hazard
from fedward_deploy.partition import dirichlet

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sites_in_process import asking

# The targets come from about this many patients.
MANY = 20_000
ONE_ROW = {"name": "one-row", "event_rate": 0.4, "time_axis": "none", "features": {"x": {"centre": 0, "scale": 1}}}
TIMED = {"time": "days", "status": "status", "competing": [2], "horizons": [730, 1825]}


@dataclass(frozen=True)
class Case:
    pool: str
    patients: int
    sites: int = 10
    noise: str = "local"
    # `useless` has logits that say nothing, and `miscalibrated` has them doubled and raised by 0.5.
    model: str = "fitted"
    # The second largest site has yes and no exchanged in a strong input.
    miscoded: bool = False
    # Sites are of one size and alike, and not unequal in size and event rate.
    alike: bool = False
    subgroups: bool = False


CASES = {
    "1500": Case("ms", 1500),
    "1500-at-3": Case("ms", 1500, 3),
    "517": Case("ms", 517),
    "517-shared": Case("ms", 517, noise="shared"),
    "1500-alike": Case("ms", 1500, alike=True),
    "517-alike": Case("ms", 517, alike=True),
    "useless": Case("ms", 1500, model="useless"),
    "miscalibrated": Case("ms", 1500, model="miscalibrated"),
    "miscoded": Case("ms", 1500, miscoded=True),
    "miscoded-at-3": Case("ms", 1500, 3, miscoded=True),
    "20000": Case("ms", 20_000, subgroups=True),
    "one-row": Case("skewed", 920, 4),
    "one-row-strong": Case("strong", 2000, 3),
    "one-row-20000": Case("skewed", 20_000, 4, miscoded=True, subgroups=True),
    "timed": Case("timed", 1100, 6),
    "timed-useless": Case("timed", 3000, 6, model="useless"),
    "timed-20000": Case("timed", 20_000, 6),
}


@cache
def pool_of(name):
    """Samples whose rows are the logit, and the logit with an input miscoded."""
    random, count = np.random.default_rng(0), 100_000
    if name == "ms":
        with tempfile.TemporaryDirectory() as folder:
            diseases.synthesise("ms", data := Path(folder, "visits.csv"), patients=10_000, seed=5)
            samples = read_windows(study := load_study("ms"), data, Mapping()).samples
        x, names = samples.inputs()[:, -1, :-1], [column.name for column in study.inputs()]
        model, swapped = LogisticRegression(max_iter=1000).fit(x, samples.label), x.copy()
        own = x[:, names.index("relapse")]
        swapped[:, names.index("relapse")] = own.max() + own.min() - own
        rows = np.column_stack([model.decision_function(x), model.decision_function(swapped)])
        keys, groups = pd.DataFrame({"patient_id": samples.patients()}), x[:, [names.index("edss")]] > 0
        return Samples(keys, rows, samples.label, subgroups=groups.astype(np.int8))
    flag, level = random.random(count) < 0.3, random.gamma(3, size=count) - 3
    logits = {"skewed": 0.9, "strong": 4, "timed": 0.6}[name] * np.column_stack([level + 2 * flag, level + 2 * ~flag])
    logits -= {"skewed": 1, "strong": 2, "timed": 1.5}[name]
    keys, groups = pd.DataFrame({"patient_id": range(count)}), flag[:, None].astype(np.int8)
    if name != "timed":
        return Samples(keys, logits, (random.random(count) < expit(logits[:, 0])).astype(np.int8), subgroups=groups)
    event = 1825 * np.exp(random.logistic(size=count) - logits[:, 0])
    days = np.column_stack([random.uniform(100, 3500, count), event, random.exponential(12_000, count)]).round()
    follow_up = np.column_stack([days.min(axis=1), days.argmin(axis=1)]).astype(np.float32)
    label = (follow_up[:, 1] == 1) & (follow_up[:, 0] <= 1825)
    return Samples(keys, logits, label.astype(np.int8), follow_up=follow_up, subgroups=groups)


def study_of(case):
    if case.pool == "ms":
        groups = ["subgroups={edss: {cuts: [3]}}"] if case.subgroups else []
        return load_study("ms", [f"privacy.noise={case.noise}", *groups])
    endpoint = TIMED if case.pool == "timed" else {"label": "ill"}
    groups = {"flag": {}} if case.subgroups else {}
    return parse_study(ONE_ROW | {"endpoint": endpoint, "subgroups": groups, "privacy": {"noise": case.noise}}, "study")


class Sites:
    """Each has patients with an event and patients without in proportions of its own."""

    def __init__(self, case, random):
        self.case, self.random, self.pool = case, random, pool_of(case.pool)
        self.counts = np.bincount(self.pool.patients())
        ever = np.bincount(self.pool.patients(), self.pool.label) > 0
        self.kinds = np.flatnonzero(~ever), np.flatnonzero(ever)
        drawn = random.random(case.patients) < ever.mean()
        site = np.arange(case.patients) % case.sites if case.alike else dirichlet(drawn, case.sites, 0.5, random)
        self.sizes = np.bincount(site)
        self.rates = np.full(case.sites, ever.mean()) if case.alike else np.bincount(site, drawn) / self.sizes

    def draw(self, site, patients):
        kinds = [self.random.choice(kind, patients) for kind in self.kinds]
        drawn = np.where(self.random.random(patients) < self.rates[site], kinds[1], kinds[0])
        patient = np.arange(patients).repeat(self.counts[drawn])
        rows = (self.counts.cumsum() - self.counts)[drawn[patient]]
        found = self.pool.take(rows + np.arange(len(patient)) - np.searchsorted(patient, patient))
        logits = found.rows[:, int(self.case.miscoded and site == np.argsort(self.sizes)[-2])]
        if self.case.model == "useless":
            own = 0.7 * self.random.normal(size=patients)[patient] + 0.7 * self.random.normal(size=len(patient))
            logits = self.pool.rows[:, 0].mean() + self.pool.rows[:, 0].std() * own
        if self.case.model == "miscalibrated":
            logits = 2 * logits - self.pool.rows[:, 0].mean() + 0.5
        return replace(found, keys=pd.DataFrame({"patient_id": patient}), rows=logits)


def exact(study, logits, label, follow_up, horizon=-1):
    """Pooled over sites."""
    weight = np.ones(len(label))
    if study.horizons:
        label, weight = survival.at_horizon(follow_up, study.horizons[horizon])
        logits = logits + Hazard(study).offsets()[horizon]
    return metrics.Scores(label, logits.round(2) + 0.001, weight)


def targets(study, parts, test):
    """For each figure of `test` that has an interval: the figure, its ends and its target."""
    logits, label, groups = (
        np.concatenate([getattr(p, name) for p in parts]) for name in ("rows", "label", "subgroups")
    )
    follow_up = np.concatenate([part.follow_up for part in parts]) if study.horizons else None
    scores, threshold = exact(study, logits, label, follow_up), study.flag_from()
    true = metrics.measure(scores, threshold)
    if study.horizons:
        lead, pairs, *_ = sum(survival.concordance_sums(p.follow_up, p.rows, p.patients()) for p in parts)
        true["c_index"] = 0.5 + lead / pairs / 2
    else:
        tallies = [metrics.tally(exact(study, part.rows, part.label, None))[1] for part in parts]
        pairs = np.array([tally.sum(axis=1).prod() / tally.sum() for tally in tallies])
        within = np.nan_to_num([metrics.auroc(tally) for tally in tallies]) @ pairs / pairs.sum()
        true |= {"pooled_auroc": true["auroc"], "auroc": within}
    sections = [("", test, true)]
    for row in test.get("by_horizon", [])[:1]:
        sections.append(("first horizon: ", row, metrics.measure(exact(study, logits, label, follow_up, 0), threshold)))
    for level, row in enumerate(test.get("subgroups", [])[:2]):
        own = groups[:, 0] == level
        found = metrics.measure(metrics.Scores(*(part[own] for part in scores)), threshold)
        sections.append(("subgroup: ", row, found | {"share": own.mean()}))
    for prefix, found, true in sections:
        for name in found.keys() & true.keys():
            if f"{name}_interval" in found and true[name] is not None:
                yield prefix + name, found[name], *found[f"{name}_interval"], true[name]
    if curve := test.get("roc"):
        own = metrics.curves(scores)["roc"]
        for fpr, *point in list(zip(curve["fpr"], curve["tpr"], curve["low"], curve["high"], strict=True))[1:-1]:
            yield "roc", *point, np.interp(fpr, own["fpr"], own["tpr"])
    if curve := test.get("calibration"):
        group = np.searchsorted(curve["from"], expit(scores.logit), side="right") - 1
        rates = np.bincount(group, scores.count * scores.label) / np.bincount(group, scores.count).clip(min=1e-9)
        for point in zip(curve["observed"], curve["low"], curve["high"], rates, strict=False):
            yield "calibration", *point


def cohort(case, study, plan, random):
    sites = Sites(case, random)
    tested = random.binomial(sites.sizes, study.split.test)
    train, test = ([sites.draw(*own) for own in enumerate(side)] for side in (sites.sizes - tested, tested))
    sizes = random.normal(sites.sizes - tested, plan[size_of(PREDICTOR)].noise).tolist()
    logits = np.concatenate([part.rows for part in train])
    guess = logits.mean() + random.normal(0, 0.5), logits.std() * np.exp(random.normal(0, 0.4))
    ask = asking(study, plan, train, test, sizes, random)
    found = noised.figures(study, plan, noised.conduct(study, plan, ask, sizes, guess))
    many = [sites.draw(site, size * max(MANY // case.patients, 3)) for site, size in enumerate(sites.sizes)]
    yield from targets(study, many, found)
    events = sum(np.count_nonzero(np.bincount(part.patients(), part.label)) for part in test)
    for name, true in {"patients": tested.sum(), "events": events}.items():
        yield name, found[name], *found[f"{name}_interval"], true


def measure(case, cohorts, seed):
    study, random = study_of(case), np.random.default_rng(seed)
    plan = make_plan(study, sites=case.sites)
    rows = [(number, *row) for number in range(cohorts) for row in cohort(case, study, plan, random)]
    frame = pd.DataFrame(rows, columns=["cohort", "figure", "value", "low", "high", "target"])
    frame = frame.eval("covered = low <= target <= high").eval("width = high - low").eval("error = value - target")
    by_figure = frame.groupby("figure")
    table = by_figure[["target", "width", "covered", "error"]].mean().assign(its_error=by_figure["error"].sem())
    return table.assign(given=by_figure["cohort"].nunique() / cohorts), study, plan


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    cohorts: int = 200,
    seed: int = 1,
    all_figures: bool = False,
) -> None:
    rows = {}
    for name in names or CASES:
        table, study, plan = measure(case := CASES[name], cohorts, seed)
        if all_figures:
            print(f"{name}\n{table.round(3).to_string()}\n", flush=True)
        often = table.query("given >= 0.5")["covered"]
        rows[name] = dict(table.loc["c_index" if study.horizons else "auroc"])
        rows[name] |= {"forecast": forecast(study, plan, patients=case.patients, sites=case.sites)}
        rows[name] |= {"figures": len(often), "least covered": often.idxmin(), "its coverage": often.min()}
        print(name, pd.DataFrame(rows).T.infer_objects().round(3).iloc[-1].to_dict(), file=sys.stderr, flush=True)
    print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
