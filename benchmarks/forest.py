"""How often the intervals of a validation's forest plot hold each site's true figures.

    python benchmarks/forest.py [--cohorts 200]

The sites are synthetic and unlike: the model is good at some, and useless or reversed at others. Their samples go
through the real queries, clipping and noise at epsilon 3, and each site's part through the server's own code.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedward.privacy.plan import size_of
from fedward.privacy.tasks import plan_for
from fedward.reports import noised
from fedward.reports.answers import Answers
from fedward.reports.outline import guess_from
from fedward.samples import Samples
from fedward.study.load import parse_study
from fedward.study.schema import PREDICTOR

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sites_in_process import asking

STUDY = {"name": "forest", "event_rate": 0.3, "time_axis": "none", "endpoint": {"label": "ill"}}
STUDY |= {"features": {"x": {"centre": 0, "scale": 1}}}
# Patients; the mean of their logits; and the true slope on the logit, and shift.
SITES = [(600, -1, 1, 0), (400, -1, 1.8, 0), (300, 0.5, 1, 0.5), (300, -1, 0, -1), (200, -1, -1, -2), (60, -1, 1, 0)]
FIGURES = ("auroc", "observed_expected", "calibration_slope")


def drawn(patients, mean, slope, shift, random):
    logits = random.normal(mean, 1.2, patients)
    label = (random.random(patients) < expit(slope * logits + shift)).astype(np.int8)
    return Samples(pd.DataFrame({"patient_id": range(patients)}), logits, label)


def by_site(study, plan, random):
    sites = [drawn(*site, random) for site in SITES]
    sizes = random.normal([len(site) for site in sites], plan[size_of(PREDICTOR)].noise).tolist()
    asks = [asking(study, plan, [site], [site], sizes[n:] + sizes[:n], random) for n, site in enumerate(sites)]
    own = [Answers() for _ in sites]

    def ask(query, step, given):
        parts = [each(query, step, given) for each in asks]
        for answers, part, size in zip(own, parts, sizes, strict=True):
            answers[f"{query.name} {step}"] = part._replace(sizes=(size,))
        return parts[0]._replace(total=sum(part.total for part in parts), noise=parts[0].noise * len(parts) ** 0.5)

    noised.conduct(study, plan, ask, sizes, guess_from(random.normal(-1, 1.2, 1000)))
    return [noised.figures(study, plan, answers) for answers in own]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200)
    study, random = parse_study(STUDY, "the study"), np.random.default_rng(0)
    found = [by_site(study, plan_for(study, "validate"), random) for _ in range(parser.parse_args().cohorts)]
    for site, rows in zip(SITES, zip(*found, strict=True), strict=True):
        many = drawn(300_000, *site[1:], random)
        truths = roc_auc_score(many.label, many.rows), many.label.mean() / expit(many.rows).mean(), site[2]
        print(f"{site[0]} patients")
        for key, truth in zip(FIGURES, truths, strict=True):
            shown = np.array([[row[key], *row[f"{key}_interval"]] for row in rows if row.get(key) is not None])
            line = f"  {key:<18} true {truth:5.2f}  shown {len(shown) / len(rows):4.0%}"
            if len(shown):
                value, low, high = shown.T
                held = np.mean((low <= truth) & (truth <= high))
                line += f"  mean {value.mean():5.2f}  held {held:6.1%}  width {np.median(high - low):.2f}"
            print(line)


if __name__ == "__main__":
    main()
