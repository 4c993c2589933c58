"""The per-patient files that a site keeps, and how a patient is withdrawn from all of them."""

import logging
import re
import shutil
import sqlite3
import unicodedata
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from fedward.crypto.alignment import BlindList
from fedward.data.table import read_table
from fedward.enrolment.charter import REHEARSAL
from fedward.errors import FedwardError
from fedward.files import dump_record, read_record, write_atomic
from fedward.inputs.embedded import purge_cache
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward_client.storage.clinic import CLINIC, FITTED
from fedward_client.storage.draws import Draws
from fedward_client.storage.folder import TRAINING, SiteFolder
from fedward_client.storage.register import shortened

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
        if re.search(r"\.(csv|tsv|txt|xls.?|gz|zip|parquet|dta|sav|sas7bdat|xpt)$", given, re.IGNORECASE):
            raise FedwardError(f"There is no file {given}.")
        return [unicodedata.normalize("NFC", given.strip())]
    table = read_table(Path(given), mapping, required=["patient_id"])
    ids = table.ids("patient_id").tolist()
    table.problems.raise_any()
    return ids


def in_exports(folder: SiteFolder) -> set[str]:
    """The patients in the data of any approved study. Unreadable data must not hold up a withdrawal."""
    found: set[str] = set()
    for study in folder.studies():
        try:
            found.update(folder.approval(study).read(quick=True).patients.index)
        except (FedwardError, OSError) as error:
            log.warning("The ids cannot be compared with the data of %s: %s", study, error)
    return found


def withdraw(folder: SiteFolder, patient_ids: Collection[str]) -> None:
    """Keep these patients out of every later step, and delete their features, labels, evidence and risks.

    The clinic's model is fitted again without them before it is next used.
    """
    for patient_id in patient_ids:
        purge_cache(folder.cache, patient_id)
    try:
        folder.withdraw(patient_ids)
    except (OSError, sqlite3.Error) as error:
        raise FedwardError(f"Nobody was withdrawn: {error}. Make room on the disk, and run this again.") from None
    try:
        purge(folder)
        folder.ledger.log("", f"withdrew {len(patient_ids)} patient(s)")
    except (OSError, sqlite3.Error) as error:
        raise FedwardError(
            f"The withdrawal is recorded, but not all of the patients' data could be deleted: {error}. The site sends "
            "nothing until it is. Make room on the disk, and run this again or start the client."
        ) from None


def purge(folder: SiteFolder) -> None:
    """Delete what is stored about anyone on the withdrawal list. A site does this before it answers for a run."""
    if not (marks := folder.marks()):
        return
    for path in [*folder.path.glob("work/**/*.samples"), *folder.path.glob(f"{CLINIC}/**/*.samples")]:
        if gone := folder.withdrawn((samples := Samples.load(path)).keys["patient_id"]):
            path.with_suffix(FITTED).unlink(missing_ok=True)  # first, so that a crash cannot leave it behind
            samples.without(gone).save(path)
    for path in folder.path.glob("work/**/*.parquet"):
        if gone := folder.withdrawn((frame := pd.read_parquet(path))["patient_id"]):
            write_frame(path, frame[~frame["patient_id"].isin(gone)])
    for path in folder.path.glob("work/**/*.list"):
        if gone := folder.withdrawn(filter(None, (blinded := read_list(path)).ids)):
            write_list(path, blinded.without(gone))
    for path in folder.path.glob("runs/*/*/screenings/*.csv"):
        risks = pd.read_csv(path, dtype=str, keep_default_na=False)
        # A spreadsheet's formula characters are written behind an apostrophe.
        ids = risks["patient_id"], risks["patient_id"].str.removeprefix("'")
        if gone := folder.withdrawn(pd.concat(ids)):
            write_atomic(path, risks[~(ids[0].isin(gone) | ids[1].isin(gone))].to_csv(index=False), secret=True)
    Draws(folder).forget(shortened(marks))


def tidy(folder: SiteFolder, study: str) -> None:
    """Delete the per-patient files of every run that is over. A finished run may have a screening under way."""
    states = {run.id: run.state for run in folder.ledger.runs()}
    for path in folder.work(study).glob("*/"):
        if states.get(path.name) == "finished":
            shutil.rmtree(path / TRAINING, ignore_errors=True)
        elif states.get(path.name, "closed") == "closed" and not path.name.startswith(REHEARSAL):
            shutil.rmtree(path)
