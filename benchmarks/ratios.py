"""Coverage and width of the private odds and hazard ratios, through the real query, noise and fit.

    python benchmarks/ratios.py [--patients 5000] [--sites 10] [--cohorts 200] [--timed] [--rate 0.3]

The cohorts are synthetic: six correlated numbers and two yes/no inputs, with known effects, at equal sites.
"""

import numpy as np
import pandas as pd
import typer
from scipy.special import expit, logit

from fedward.outcomes.follow_up import event_by
from fedward.privacy.noise import add_noise
from fedward.privacy.plan import make_plan
from fedward.privacy.queries import Public
from fedward.privacy.queries.ratios import QUERY
from fedward.privacy.statistics import clipped_sum
from fedward.reports import ratios
from fedward.samples import Samples
from fedward.study.load import parse_study

EFFECTS = np.array([0.6, -0.4, 0.3, 0.0, 0.0, -0.2, 0.7, 0.0])
SHARES = np.array([0.5, 0.25])


def make_study(rate, timed):
    features = {f"x{n}": {"centre": 0, "scale": 1} for n in range(6)}
    features |= {f"b{n}": {"kind": "binary", "centre": share} for n, share in enumerate(SHARES)}
    endpoint = {"time": "t", "status": "s", "horizons": [1000]} if timed else {"label": "y"}
    fields = {"name": "ratios", "event_rate": rate, "time_axis": "none", "features": features, "endpoint": endpoint}
    return parse_study(fields | {"ratios": list(features)}, __file__)


def cohort(study, count, random):
    numbers = 0.55 * random.normal(size=(count, 1)) + 0.84 * random.normal(size=(count, 6))
    x = np.hstack([numbers, (random.random((count, 2)) < SHARES) - SHARES]).astype(np.float32)
    keys, window = pd.DataFrame({"patient_id": range(count)}), np.arange(count)[:, None]
    if not study.horizons:
        return Samples(keys, x, (random.random(count) < expit(x @ EFFECTS + logit(study.event_rate))) * 1, window)
    rate = -np.log1p(-study.event_rate) * np.exp(x @ EFFECTS)
    event, lost = 1000 * (random.exponential(size=count) / rate) ** (1 / 1.3), random.uniform(0, 3000, count)
    follow_up = np.column_stack([np.minimum(event, lost), event <= lost]).astype(np.float32)
    return Samples(keys, x, event_by(follow_up, 1000) * 1, window, follow_up=follow_up)


def fit(study, plan, samples, sites):
    def ask(step, coefficients):
        rows = QUERY.rows(samples, None, Public(study, given=tuple(coefficients), step=step))
        total = clipped_sum(QUERY, rows, np.arange(len(samples)), 1)
        for _ in range(sites):
            total = add_noise(total, plan[QUERY.name], sensitivity=1)
        return ratios.Sums(total / len(samples), plan[QUERY.name].noise * sites**0.5 / len(samples), len(samples))

    return ratios.fit(study, ask)


def main(patients: int = 5000, sites: int = 10, cohorts: int = 200, timed: bool = False, rate: float = 0.3) -> None:
    study, random = make_study(rate, timed), np.random.default_rng(1)
    plan, training = make_plan(study), round(patients * (1 - study.split.test))
    found = [fit(study, plan, cohort(study, training, random), sites) for _ in range(cohorts)]
    estimate, error = (pd.DataFrame(part, columns=study.ratios) for part in np.swapaxes(found, 0, 1))
    covered = ((estimate - EFFECTS).abs() <= 1.96 * error).where(estimate.notna())
    rows = {"given": estimate.notna(), "bias": estimate - EFFECTS, "half-width": 1.96 * error, "coverage": covered}
    print(pd.DataFrame({name: row.astype(float).mean() for name, row in rows.items()}).T.round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
