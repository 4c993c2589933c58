"""The per-patient files that a site keeps, and how a patient is withdrawn from all of them."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from fedward.crypto.alignment import BlindList
from fedward.data.modalities.embedded import purge_cache
from fedward.data.samples import Samples
from fedward.files import dump_record, read_record, write_atomic
from fedward_client.folder import SiteFolder


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    frame.attrs = {"format": "fedward-frame", "version": 1}
    write_atomic(path, frame.to_parquet(index=False), secret=True)


def write_list(path: Path, blinded: BlindList) -> None:
    write_atomic(path, dump_record("list", asdict(blinded)), secret=True)


def read_list(path: Path) -> BlindList:
    return BlindList(**read_record("list", path))


def withdraw(folder: SiteFolder, patient_ids: Collection[str]) -> None:
    """Keep these patients out of every later step, and delete their features, labels, evidence and risks."""
    folder.withdraw(patient_ids)
    for patient_id in patient_ids:
        purge_cache(folder.cache, patient_id)
    for path in folder.path.glob("work/**/*.samples"):
        Samples.load(path).without(patient_ids).save(path)
    for path in folder.path.glob("work/**/*.parquet"):
        frame = pd.read_parquet(path)
        write_frame(path, frame[~frame["patient_id"].isin(patient_ids)])
    for path in folder.path.glob("work/**/*.list"):
        blinded = read_list(path)
        write_list(path, replace(blinded, ids=[None if id_ in patient_ids else id_ for id_ in blinded.ids]))
    # A spreadsheet's formula characters are written behind an apostrophe.
    written = {*patient_ids, *(f"'{patient_id}" for patient_id in patient_ids)}
    for path in folder.path.glob("runs/*/*/screenings/*.csv"):
        risks = pd.read_csv(path, dtype=str, keep_default_na=False)
        write_atomic(path, risks[~risks["patient_id"].isin(written)].to_csv(index=False), secret=True)
    folder.ledger.log("", f"withdrew {len(patient_ids)} patient(s)")
