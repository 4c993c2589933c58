"""How often the 95% intervals of exact results hold the truth, on made-up cohorts.

    python benchmarks/exact_intervals.py --trials 200

The truth comes from 200,000 samples that are followed to the end. Pooled results go through the rounded sum of four
sites, and one site's through its own report's code. `tenths` is the mean over the ten groups of the calibration.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import typer
from scipy.special import expit

from fedward.reports import metrics, own_model
from fedward.reports.exact import Results
from fedward.reports.summary import summarise
from fedward.samples import Samples
from fedward.study.load import parse_study
from fedward.training.block import Block

SITES, HORIZON = 4, 1000
STUDY = {"name": "made-up", "event_rate": 0.3, "time_axis": "none", "features": {"x": {"centre": 0, "scale": 1}}}
TIMED = {"time": "t", "status": "s", "competing": [2], "horizons": [HORIZON]}
# The samples of a patient, the true slope of the model's logit, and whether follow-up is censored.
CASES = {"useless": (1, 0, False), "6 windows, too spread": (6, 0.6, False), "censored, competing": (1, 1, True)}


class Given(Block):
    def logits(self, samples):
        return samples.rows


def cohort(random, patients, each, slope, timed, followed=2500):
    """Samples whose rows are the model's logits, and the logits of a worse model."""
    patient = np.arange(patients).repeat(each)
    score = random.normal(0, 1, patients)[patient] + random.normal(0, 0.4, len(patient))
    truth = slope * score - 1 + (each > 1) * random.normal(0, 1, patients)[patient]
    ends = [followed * random.random(len(score)), HORIZON * np.exp(random.logistic(-truth))]
    ends.append(random.exponential(4 * HORIZON, len(score)))
    follow_up = np.column_stack([np.min(ends, axis=0), np.argmin(ends, axis=0)])
    label = (follow_up[:, 1] == 1) & (follow_up[:, 0] <= HORIZON) if timed else ends[1] <= HORIZON
    samples = Samples(pd.DataFrame({"patient_id": patient}), score - 1, label.astype(np.int8))
    return replace(samples, follow_up=follow_up if timed else None), score + random.normal(0, 0.7, len(score))


def covered(test, truth, everyone):
    found = {key: test[f"{key}_interval"] for key in truth if f"{key}_interval" in test}
    found = {key: float(low <= truth[key] <= high) for key, (low, high) in found.items()}
    curve, (risk, events) = test["calibration"], everyone
    edges = np.searchsorted(risk, np.convolve(curve["predicted"], [0.5, 0.5], "valid"))
    rates = np.array([group.mean() for group in np.split(events, edges)])
    return found | {"tenths": np.mean((curve["low"] <= rates) & (rates <= curve["high"]))}


def main(trials: int = 200, patients: int = 240, seed: int = 0) -> None:
    table, random = {}, np.random.default_rng(seed)
    for name, case in CASES.items():
        study = parse_study(STUDY | {"endpoint": TIMED if case[2] else {"label": "y"}}, "the study")
        full = cohort(random, 200_000 // case[0], *case, followed=1e12)[0]
        truth = metrics.measure(metrics.Scores(full.label, full.rows, np.ones(len(full))), study.event_rate)
        truth = {key: truth[key] for key in metrics.NAMES} | {"pooled_auroc": truth["auroc"]}
        large, worse = cohort(random, 200_000 // case[0], *case)  # Harrell's C depends on the length of follow-up
        ranked = own_model.ranking(large, {"c_index": large.rows, "worse": worse})
        truth |= {key: ranked[key] for key in ("c_index", "difference")}
        everyone, rows = (np.sort(expit(full.rows)), full.label[full.rows.argsort()]), {"one site": [], "pooled": []}
        for _ in range(trials):
            one, worse = cohort(random, patients, *case)
            test = summarise(study, Results.of(study, Given(), 0, one, one), study.event_rate)["test"]
            test["difference_interval"] = own_model.ranking(one, {"a": one.rows, "b": worse})["difference_interval"]
            rows["one site"].append(covered(test, truth, everyone))
            sites = [one.take(one.patients() % SITES == site) for site in range(SITES)]
            sent = (Results.of(study, Given(), 0, own, own, seed=random.integers(2**32)).pack() for own in sites)
            test = summarise(study, Results.unpack(study, sum(map(np.round, sent))), study.event_rate)["test"]
            rows["pooled"].append(covered(test, truth, everyone))
        table |= {(name, where): pd.DataFrame(own).mean() for where, own in rows.items()}
    print(pd.DataFrame(table).round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
