"""The EDSS part of the MS label beside pymsprog's (Montobbio et al., Mult Scler J 2024), window by window.

    python -m venv /tmp/oracle && /tmp/oracle/bin/pip install pymsprog
    python benchmarks/label_oracle.py /tmp/oracle/bin/python [FOLDER]

FOLDER holds msprog/ and msoutcomes/. pymsprog needs an older NumPy, so it runs in its own interpreter. Each window goes
to it as one subject, whose baseline is the index visit. The six-month label is compared, and then the day of the event
for several confirmation periods.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from fedward.diseases.ms import synth
from fedward.inputs.visits.windows import read_windows
from fedward.study.load import load_study
from fedward.study.mapping import Mapping, load_mapping

MAPPINGS = Path(__file__).parents[1] / "examples" / "mappings"
CONFIRMATIONS = 90, 180, 365
# pymsprog takes a visit exactly N days after a relapse as clear of it, so days 0-30 are N = 31.
ORACLE = """
import json, sys, pandas as pd, pymsprog
*tables, confirmation = json.load(sys.stdin)
visits, relapses = map(pd.DataFrame, tables)
_, found = pymsprog.MSprog(
    visits, "window", "edss", "day", "edss", relapse=relapses if len(relapses) else None, date_format="day",
    event="firstCDW", baseline="fixed", conf_days=confirmation, conf_tol_days=[0, float("inf")],
    check_intermediate=True, relapse_to_bl=0, relapse_to_event=0, relapse_to_conf=31, verbose=0)
print(found.loc[found.event_type == "CDW", ["window", "time2event"]].astype(int).to_json(orient="values"))
"""


def compare(name: str, python: str, data: Path, mapping: Mapping, visits: pd.DataFrame, relapses: pd.DataFrame) -> None:
    """`visits` (patient_id, date, edss) and `relapses` (patient_id, date) are read without fedward's reader."""
    samples = read_windows(load_study("ms", ["endpoint=edss"]), data, mapping).samples
    theirs = event_days(python, samples.keys, visits, relapses, 90) <= 213
    differ = np.sum(theirs != samples.label)
    print(f"{name}: {len(samples)} windows, events {samples.label.sum()} and {theirs.sum()}, {differ} differ")
    for confirmation in CONFIRMATIONS:
        study = load_study("ms", [f"endpoint={{rule: edss, horizons: [730, 1825], confirm_days: {confirmation}}}"])
        samples = read_windows(study, data, mapping).samples
        (days, status), theirs = samples.follow_up.T, event_days(python, samples.keys, visits, relapses, confirmation)
        differ = np.sum(np.where(status == 1, days, np.inf) != theirs)
        events = f"events {status.sum():.0f} and {np.isfinite(theirs).sum()}"
        print(f"  confirmed after {confirmation} days: {len(samples)} windows, {events}, {differ} differ")


def event_days(python: str, keys: pd.DataFrame, visits: pd.DataFrame, relapses: pd.DataFrame, confirmation: int):
    """By pymsprog, for each window. It is infinite where there is no event."""
    windows = keys.assign(window=range(len(keys)), start=pd.to_datetime(keys["visit_date"]))
    tables = []
    for table in (visits.dropna(), relapses.dropna().drop_duplicates()):
        rows = windows.merge(table.astype({"patient_id": str}), on="patient_id")
        rows["day"] = (pd.to_datetime(rows["date"]) - rows["start"]).dt.days
        tables.append(rows[rows["day"] >= 0].filter(["window", "day", "edss"]).to_dict("list"))
    given = json.dumps([*tables, confirmation])
    answer = subprocess.run([python, "-c", ORACLE], input=given, stdout=subprocess.PIPE, text=True, check=True)
    return pd.Series(dict(json.loads(answer.stdout)), dtype=float).reindex(windows["window"]).fillna(np.inf).to_numpy()


def main(python: str, public: str | None = None) -> None:
    if public:
        data = Path(public) / "msprog" / "MSprog_toydata_visits.csv"
        visits, relapses = (
            pd.read_csv(path)
            .rename(columns={"id": "patient_id", "EDSS": "edss"})
            .filter(["patient_id", "date", "edss"])
            for path in (data, data.with_name("MSprog_toydata_relapses.csv"))
        )
        compare("msprog", python, data, load_mapping(MAPPINGS / "msprog.yaml"), visits, relapses)

        data = Path(public) / "msoutcomes" / "sample.csv"
        table = pd.read_csv(data, parse_dates=["dateEDSS"])
        visits = pd.DataFrame({"patient_id": table["ID"], "date": table["dateEDSS"], "edss": table["EDSS"]})
        relapses = visits[["patient_id"]].assign(date=visits["date"] + pd.to_timedelta(table["daysPostRelapse"], "D"))
        compare("msoutcomes", python, data, load_mapping(MAPPINGS / "msoutcomes.yaml"), visits, relapses)

    with tempfile.TemporaryDirectory() as scratch:
        folder, table = Path(scratch), synth.cohort(150, seed=0)
        table.to_csv(folder / "visits.csv", index=False)
        visits = table.rename(columns={"visit_date": "date"})[["patient_id", "date", "edss"]]
        relapses = visits.loc[table["relapse"] == 1, ["patient_id", "date"]]
        compare("synthetic, undated relapses", python, folder, Mapping(), visits, relapses[:0])
        relapses["date"] -= pd.to_timedelta(np.random.default_rng(0).integers(0, 60, len(relapses)), "D")
        relapses.to_csv(folder / "relapses.csv", index=False)
        compare("synthetic, dated relapses", python, folder, Mapping(), visits, relapses)


if __name__ == "__main__":
    main(*sys.argv[1:])
