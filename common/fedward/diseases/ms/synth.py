"""A made-up cohort for demonstrations and tests. No figure measured on it says anything about real patients.

Each patient has a hidden inflammatory activity, which drives relapses and new lesions, comes in flares, fades with age
and is damped by treatment, and a hidden pace of progression. Sites differ in patients, visits, MRI use and drugs.

The variant `order` adds an effect that neither the last visit nor a window's mean shows: relapses are more likely when,
of the two intervals before the latest one, the longer came first.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from fedward.errors import FedwardError
from fedward.files import write_atomic

DEFAULT_PATIENTS = 517
# Enough for the deep path at ten uneven sites.
DEMO_PATIENTS = 2500
MAX_PATIENTS = 500_000
DATA_NAME = "visits.csv"
VARIANTS = ("order",)

_SITES = 10
# The power on the ratio of those intervals. It spreads relapse rates about as much as flares do.
_ORDER_EFFECT = 1.5
_LAST_DAY = np.datetime64("2025-12-31")
# Each drug's share of patients, and the part of the relapse rate that it leaves.
_DRUGS = {
    "none": (0.20, 1.0),
    "interferon": (0.18, 0.7),
    "glatiramer": (0.10, 0.7),
    "fumarate": (0.14, 0.5),
    "fingolimod": (0.11, 0.5),
    "natalizumab": (0.08, 0.3),
    "ocrelizumab": (0.09, 0.3),
    "other": (0.10, 0.6),
}


def write(out: Path, *, patients: int = DEFAULT_PATIENTS, seed: int = 0, order: bool = False) -> None:
    if patients > MAX_PATIENTS:
        raise FedwardError(f"A synthetic cohort holds at most {MAX_PATIENTS:,} patients.")
    write_atomic(out / DATA_NAME if out.is_dir() else out, cohort(patients, seed, order=order).to_csv(index=False))


def cohort(patients: int, seed: int, *, order: bool = False) -> pd.DataFrame:
    rng, n = np.random.default_rng(seed), patients
    shares, leaves = np.array(list(_DRUGS.values())).T
    site = rng.choice(_SITES, n, p=rng.dirichlet(np.full(_SITES, 4.0)))
    spacing, scans, severity = (rng.uniform(*ends, _SITES)[site] for ends in [(120, 185), (0.35, 0.8), (-0.6, 0.6)])
    prescribing = rng.dirichlet(40 * shares, _SITES).cumsum(axis=1)[site]

    visits = np.clip(3 + rng.negative_binomial(6, 0.54, n), 3, 17)
    male = rng.random(n) < 0.3
    onset = np.clip(rng.lognormal(np.log(30), 0.28, n), 12, 65)
    duration = np.minimum(rng.gamma(1.6, 4.5 + severity), 40)
    activity, flare = rng.exponential(1, n), rng.normal(0, 1, n)
    pace = rng.gamma(1.5, 1 / 1.5, n) * np.where(male, 1.2, 1) * np.exp((onset - 30) / 40)
    disability = np.clip(1.2 + severity + 0.14 * duration * np.sqrt(pace) + rng.normal(0, 0.8, n), 0, 7.5)
    lesions = rng.poisson((6 + 0.7 * duration) * np.sqrt(activity) * rng.lognormal(0, 0.35, n)) + 2
    lesion_size = rng.lognormal(np.log(0.4), 0.45, n)
    drug = (rng.random((n, 1)) > prescribing[:, :-1]).sum(axis=1)

    gaps = np.maximum(
        21, spacing * rng.lognormal(0, 0.3, (visits.max(), n)) * rng.choice([1, 2], (visits.max(), n), p=[0.93, 0.07])
    )
    days = gaps.astype(int).cumsum(axis=0)
    days -= days[visits - 1, np.arange(n)] + rng.integers(0, 700, n)
    unseen, rows = np.zeros(n, int), []
    for visit, years in enumerate(gaps / 365.25):
        duration = duration + years
        memory = np.exp(-years / 1.5)
        flare = memory * flare + rng.normal(0, np.sqrt(1 - memory**2))
        inflammation = activity * np.exp(0.7 * flare - 0.25) * leaves[drug] * np.exp(-(onset + duration - 38) / 30)
        hastened = (gaps[visit - 3] / gaps[visit - 2]) ** _ORDER_EFFECT if order and visit > 3 else 1
        relapse = rng.poisson(0.75 * inflammation * hastened * years) > 0
        new = rng.poisson(1.1 * inflammation * years + 0.5 * relapse)
        lesions, unseen = lesions + new, unseen + new
        steps = rng.poisson(pace * years * np.where(disability >= 3, 0.3, 0.1))
        residue = relapse * (rng.random(n) < 0.3)
        disability = np.minimum(disability + (steps + residue) * np.where(disability >= 5.5, 0.35, 0.7), 9.3)
        seen = disability + relapse * rng.exponential(0.35, n) + rng.normal(0, np.where(disability >= 5.5, 0.15, 0.3))
        edss = np.where(seen < 0.6, 0, np.clip(np.rint(2 * seen) / 2, 1, 9.5))
        scanned = rng.random(n) < (0.95 if visit == 0 else scans + 0.2 * relapse)
        columns = {
            "patient_id": np.arange(n),
            "visit_date": _LAST_DAY + days[visit],
            "edss": np.where(rng.random(n) < 0.03, np.nan, edss),
            "relapse": relapse.astype(int),
            "t2_lesion_count": pd.array(np.where(scanned, lesions, np.nan), "Int64"),
            "t2_lesion_volume": np.where(
                scanned, np.minimum(lesions * lesion_size * rng.lognormal(0, 0.06, n), 150), np.nan
            ).round(2),
            "mri_activity": pd.array(np.where(scanned, unseen > 0, np.nan), "Int64"),
            "age_at_onset": onset.round(1),
            "sex": pd.Categorical.from_codes(male.astype(int), ["F", "M"]),
            "disease_duration": duration.round(2),
            "dmt": pd.Categorical.from_codes(drug, list(_DRUGS)),
            "site": pd.Categorical.from_codes(site, [f"hospital-{number + 1:02}" for number in range(_SITES)]),
        }
        rows.append(pd.DataFrame(columns)[visit < visits])
        unseen = np.where(scanned, 0, unseen)
        stronger = rng.choice(np.flatnonzero(leaves <= 0.5), n)
        drug = np.where(relapse & (rng.random(n) < 0.3) & (leaves[stronger] < leaves[drug]), stronger, drug)
    table = pd.concat(rows).sort_values("patient_id", kind="stable", ignore_index=True)
    return table.assign(patient_id="P" + (table["patient_id"] + 1).astype("str").str.zfill(len(str(n))))
