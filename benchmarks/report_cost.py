"""CPU seconds for a site's report, `evaluate` and `--explain`, and the width of pooled intervals. Synthetic data.

Usage: OMP_NUM_THREADS=1 python benchmarks/report_cost.py
"""

import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import logit

from fedward import diseases
from fedward.inputs.visits.windows import read_windows
from fedward.privacy.plan import make_plan
from fedward.privacy.statement import statement
from fedward.reports import bootstrap
from fedward.reports.metrics import Scores
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward.training.trained import Model
from fedward_deploy import api


@contextmanager
def timed(what):
    start = time.process_time()
    yield
    print(f"{time.process_time() - start:6.1f} CPU s  {what}")


def main(folder):
    study, random = api.load_study("ms"), np.random.default_rng(0)
    block = build(study, "predictor")
    block.load(block.weights() + random.normal(0, 0.1, block.size()))  # about as far as noise moves the weights
    model = Model(study, {"predictor": block}, float(logit(0.2)), "run", statement(study, make_plan(study)), folder, {})
    for name, patients in {"site": 52, "study": 517, "large": 27_000}.items():
        diseases.synthesise("ms", folder / f"{name}.csv", patients=patients, seed=0)

    samples = read_windows(study, folder / "site.csv", Mapping()).samples
    samples = replace(samples, keys=samples.keys.assign(test=samples.patients() % 10 < 3))
    with timed(f"a site's report on {len(samples)} windows, with its imports"):
        from fedward.reports.local import write_site_report

        pooled = {"privacy": model.privacy, "test": {"auroc": None}, "convergence": {"predictor": [1, 0.5, 0]}}
        write_site_report(folder, model, "site", {"predictor": samples}, pooled)
    with timed("evaluate"):
        print(api.evaluate(model, folder / "large.csv", folder / "large")["cohort"])
    with timed("predict --explain"):
        found = api.predict(model, folder / "study.csv", explain=True)
    gap = found.explanation.query("part == 'remainder'")["contribution"].abs()
    print(f"{len(gap)} risks; the remainder has median {gap.median():.4f} and maximum {gap.max():.4f} logits")

    samples = read_windows(study, folder / "study.csv", Mapping()).samples
    patient = samples.patients()
    scores = Scores(samples.label, block.logits(samples) + model.intercept, np.ones(len(samples)))
    full = bootstrap.intervals(scores, patient, 0.2)
    pooled = bootstrap.pooled_intervals(scores, bootstrap.band_replicates(scores, patient, 0.2, 1), 0.2, 0.2)
    print(
        "Pooled over full width:", {name: round(float(np.ptp(pooled[name]) / np.ptp(full[name])), 2) for name in full}
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
