"""The per-patient files that a site keeps, and how a patient is withdrawn from all of them."""

import logging
import re
import unicodedata
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from fedward.crypto.alignment import BlindList
from fedward.data.modalities.embedded import purge_cache
from fedward.data.samples import Samples
from fedward.data.table import read_table
from fedward.errors import FedwardError
from fedward.files import dump_record, read_record, write_atomic
from fedward.study.mapping import Mapping
from fedward.study.schema import LABELS, HorizontalStudy
from fedward_client.folder import SiteFolder
from fedward_client.sources import SiteData

log = logging.getLogger("fedward")


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    frame.attrs = {"format": "fedward-frame", "version": 1}
    write_atomic(path, frame.to_parquet(index=False), secret=True)


def write_list(path: Path, blinded: BlindList) -> None:
    write_atomic(path, dump_record("list", asdict(blinded)), secret=True)


def read_list(path: Path) -> BlindList:
    return BlindList(**read_record("list", path))


def read_ids(given: str, mapping: Mapping) -> list[str]:
    """One id as it was typed, or the ids of a table."""
    if not Path(given).is_file():
        if re.search(r"\.(csv|tsv|txt|xls.?)$", given, re.IGNORECASE):
            raise FedwardError(f"There is no file {given}.")
        return [unicodedata.normalize("NFC", given.strip())]
    table = read_table(Path(given), mapping, required=["patient_id"])
    ids = table.ids("patient_id").tolist()
    table.problems.raise_any()
    return ids


def in_use(folder: SiteFolder) -> set[str]:
    """The patients that a run of any approved study would read. Unreadable data must not hold up a withdrawal."""
    found: set[str] = set()
    for approval in map(folder.approval, folder.studies()):
        study, data = approval.charter.study, SiteData(folder, approval)
        try:
            if isinstance(study, HorizontalStudy):
                found.update(data.windows(study).keys["patient_id"])
            else:
                for part in approval.holds:
                    found.update(data.labels(study)["patient_id"] if part == LABELS else data.patients(study, part))
        except (FedwardError, OSError) as error:
            log.warning("The ids cannot be compared with the data of %s: %s", study.name, error)
    return found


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
