"""How often the intervals of `describe` hold a cohort's exact figures, and how wide they are.

    python benchmarks/description.py [--cohorts 200]

Each cohort is synthetic, and goes through the real query, clip, noise and estimates, in this process. The exact figures
are worked out here, from the values. `miscoded` gives one site a unit twice as large and swapped codes, and in
`far off` the study's centres are 1.5 scales out and its scales half of what they should be.
"""

import argparse
import math
from collections import defaultdict

import numpy as np
import pandas as pd

from fedward.privacy.description import LIMIT, descriptions
from fedward.privacy.plan import size_of
from fedward.privacy.queries import Public
from fedward.privacy.statistics import noised_sum
from fedward.privacy.tasks import plan_for
from fedward.reports.description import WINSORISED, estimates
from fedward.samples import Samples
from fedward.study.load import parse_study

NUMBERS, HORIZONS = ["normal", "skewed", "heavy", "correlated", "sparse", "sixth"], [730, 1825]
FEATURES = {name: {"centre": 0, "scale": 1} for name in NUMBERS}
FEATURES |= {
    "common": {"kind": "binary"},
    "rare": {"kind": "binary"},
    "group": {"kind": "category", "levels": list("abcd")},
}
TIMED = {"time": "days", "status": "status", "competing": [2], "horizons": HORIZONS}
SETTINGS = [
    (517, 10, "plain", "local"),
    (517, 10, "plain", "shared"),
    (1500, 3, "plain", "local"),
    (1500, 3, "timed", "local"),
    (1500, 3, "miscoded", "local"),
    (1500, 3, "far off", "local"),
    (20_000, 3, "timed", "local"),
]


def study_of(kind, noise):
    endpoint = TIMED if kind == "timed" else {"label": "label"}
    fields = {"name": "made-up", "event_rate": 0.3, "time_axis": "none", "features": FEATURES, "endpoint": endpoint}
    return parse_study(fields | {"privacy": {"noise": noise}}, "the study")


def cohort(count, sites, kind, random):
    normal = random.normal(size=count)
    values = {
        "normal": normal,
        "skewed": random.exponential(size=count) - 0.7,
        "heavy": random.standard_t(3, count) * 0.7,
        "correlated": 0.8 * normal + 0.6 * random.normal(size=count),
        "sparse": np.where(random.random(count) < 0.4, np.nan, random.normal(0.5, 1, count)),
        "sixth": random.uniform(-2, 2, count),
        "common": (normal + random.normal(size=count) > 0.5) * 1.0,
        "rare": (random.random(count) < 0.03) * 1.0,
        "group": np.where(random.random(count) < 0.1, np.nan, random.choice(4, count, p=[0.55, 0.3, 0.1, 0.05])),
    }
    frame = pd.DataFrame(values).assign(site=np.arange(count) % sites, reason=(random.random(count) < 0.1) - 1)
    if kind == "miscoded":
        own = frame["site"] == 0
        frame.loc[own, ["normal", "common"]] = np.column_stack([2 * normal + 3, 1 - frame["common"]])[own]
    if kind == "far off":
        frame[NUMBERS] = 2 * frame[NUMBERS] + 1.5
    times = np.column_stack([random.uniform(0, 4000, count), random.exponential([4000, 9000], (count, 2))])
    frame = frame.assign(days=np.ceil(times.min(axis=1)), status=times.argmin(axis=1))
    return frame.assign(label=(frame["status"] == 1) & (frame["days"] <= HORIZONS[-1]))


def exact(frame, days):
    """By variable, level and statistic. Numbers count as at most LIMIT, as the report says."""
    kept = frame[frame["reason"] < 0]
    found = {("patients", "", "count"): len(kept), ("outcome", "yes", "count"): kept["label"].sum()}
    found |= {("outcome", "yes", "share"): kept["label"].mean(), ("included", "", "count"): len(kept)}
    found |= {
        ("in the export", "", "count"): len(frame),
        ("the outcome is not known", "", "count"): len(frame) - len(kept),
    }
    for name in FEATURES:
        known = kept[name].dropna()
        found[name, "", "missing"] = kept[name].isna().mean()
        found |= {(name, level, "share"): (known == at).mean() for at, level in enumerate("abcd")}
        found[name, "yes", "share"] = known.mean()
        found |= {
            (name, "", "mean"): known.clip(-LIMIT, LIMIT).mean(),
            (name, "", "sd"): known.clip(-LIMIT, LIMIT).std(ddof=0),
        }
    order = kept.sort_values("days")
    hazards = np.array([order["status"] == status for status in (1, 2)]) / np.arange(len(order), 0, -1)
    risks = np.cumsum(hazards * np.cumprod(np.append(1, 1 - hazards.sum(axis=0)[:-1])), axis=1)
    for name, risk in zip(("outcome", "competing event"), risks, strict=True):
        found |= {(name, day, "curve"): risk[np.searchsorted(order["days"], day, "right") - 1] for day in days}
    return found


def described(study, frame, sites):
    """What a run would report, as rows of Table 1."""
    ((block, query),), plan = descriptions(study).items(), plan_for(study, "describe", sites=sites)
    mechanism = plan.share_of(plan[query.name])
    noise = mechanism.noise * math.sqrt(sites)
    size = len(frame) + plan[size_of(block)].noise * math.sqrt(sites) * np.random.default_rng().normal()
    public, total = Public(study, given=(query.radius(size, noise),)), 0
    for _, own in frame.groupby("site"):
        keys, rows = pd.DataFrame({"patient_id": own.index}), own[["reason", *FEATURES]].to_numpy(np.float32)
        follow_up = own[["days", "status"]].to_numpy(np.float32) if query.days else None
        samples = Samples(keys, rows, own["label"].to_numpy(np.int8), follow_up=follow_up)
        total += noised_sum(query, samples, np.zeros(len(own)), public, mechanism, per_patient=1)
    found = estimates(query, total, noise, public.given[0])
    rows = found["table1"] + [
        row | {"variable": row["step"], "level": "", "statistic": "count"} for row in found["flow"]
    ]
    for curve in found["curves"]:
        for at, day in enumerate(curve["days"]):
            rows.append(
                {"variable": curve["of"], "level": day, "statistic": "curve"}
                | {k: curve[k][at] for k in ("low", "high")}
            )
    return rows, query.days


def coverage(patients, sites, kind, noise, cohorts, seed=0):
    """By figure: whether each cohort's interval held it, and that interval's half-width."""
    study, random, found = study_of(kind, noise), np.random.default_rng(seed), defaultdict(list)
    for _ in range(cohorts):
        frame = cohort(patients, sites, kind, random)
        rows, days = described(study, frame, sites)
        truth = exact(frame, days)
        for row in rows:
            key = row["variable"], row["level"], row["statistic"].removeprefix(WINSORISED)
            found[key].append((row["low"] - 1e-9 <= truth[key] <= row["high"] + 1e-9, (row["high"] - row["low"]) / 2))
    return {key: np.array(trials) for key, trials in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=200)
    cohorts = parser.parse_args().cohorts
    for setting in SETTINGS:
        found = coverage(*setting, cohorts)
        print("{:,} patients at {} sites, {}, {} noise".format(*setting))
        for statistic in dict.fromkeys(key[2] for key in found):
            own = [trials for key, trials in found.items() if key[2] == statistic]
            every, worst = np.concatenate(own), min(trials[:, 0].mean() for trials in own)
            held, width = every[:, 0].mean(), np.median(every[:, 1])
            print(f"  {statistic:<14}{len(own):>3} figures  held {held:.1%}, worst {worst:.1%}  half-width {width:.3g}")


if __name__ == "__main__":
    main()
