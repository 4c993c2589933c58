"""How often the 95% intervals of the private test metrics cover the exact metrics of the same test patients.

    python benchmarks/intervals.py [STUDY --data PATH] [--trials 300]

Each trial draws a cohort from a pool of patients, deals it to sites as a simulation does, and takes the sites' noised
sizes and score bins through the code of a run, without the network. The model is a logistic regression that was fitted
once. With no data, the pool is a synthetic MS cohort. Trials that say "too few patients" are not counted.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from fedward import diseases
from fedward.data.horizontal import read_windows
from fedward.evaluation import metrics, noised
from fedward.privacy import statistics
from fedward.privacy.plan import BINS, make_plan, size_of
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.schema import PREDICTOR
from fedward_deploy.partition import dirichlet

SITES = 10
CASES = [(1500, "shared"), (5000, "local"), (5000, "shared"), (50_000, "local")]


def trial(study, pool, logits, patients, random):
    """For each metric with an interval: whether it covers the exact value, and its width."""
    plan, owner = make_plan(study, sites=SITES), pool.patients()
    counts, ever = np.bincount(owner), np.bincount(owner, pool.label) > 0
    drawn = random.integers(len(counts), size=patients)
    site, test = dirichlet(ever[drawn], SITES, 0.5, random), random.random(patients) < study.split.test
    sizes = random.normal(np.bincount(site[~test], minlength=SITES), plan[size_of(PREDICTOR)].noise).tolist()
    patient = np.flatnonzero(test).repeat(counts[drawn[test]])
    rows = (counts.cumsum() - counts)[drawn[patient]] + np.arange(len(patient)) - np.searchsorted(patient, patient)
    tested = replace(pool, keys=pd.DataFrame({"patient_id": patient}), label=pool.label[rows], window=pool.window[rows])
    factors, own = plan.per_patient(PREDICTOR, sizes), plan.share_of(plan[BINS])
    limit = statistics.counted_samples(study, plan, BINS, PREDICTOR, sizes)
    bins = factors @ [
        statistics.noised_bins(
            tested.take(here), logits[rows[here]], own, per_patient=limit, event_rate=study.event_rate
        )
        for here in (site[patient] == number for number in range(SITES))
    ]
    count = plan.unweighted(PREDICTOR, sizes) * study.split.test / (1 - study.split.test)
    found = noised.from_bins(bins, plan.noise_factor(factors) * plan[BINS].noise, count, study.event_rate)
    exact = metrics.measure(metrics.Scores(tested.label, logits[rows], np.ones(len(rows))), study.event_rate)
    intervals = {name: found[f"{name}_interval"] for name in metrics.NAMES if f"{name}_interval" in found}
    covered = {name: float(low <= exact[name] <= high) for name, (low, high) in intervals.items()}
    return covered | ({"auroc width": np.ptp(intervals["auroc"])} if intervals else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", nargs="?", default="ms")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--trials", type=int, default=300)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not (data := options.data):
            diseases.synthesise("ms", data := Path(folder, "visits.csv"), patients=10_000, seed=5)
        pool = read_windows(load_study(options.study), data, Mapping()).samples
    last = pool.inputs()[:, -1, :-1]
    logits = LogisticRegression(max_iter=1000).fit(last, pool.label).decision_function(last)
    table, random = {}, np.random.default_rng(0)
    for patients, noise in CASES:
        study = load_study(options.study, [f"privacy.noise={noise}"])
        trials = pd.DataFrame([trial(study, pool, logits, patients, random) for _ in range(options.trials)])
        table[f"{patients:,}, {noise}"] = {"printed": trials.notna().any(axis=1).mean()} | trials.mean().to_dict()
    print(pd.DataFrame(table).round(3).to_string())


if __name__ == "__main__":
    main()
