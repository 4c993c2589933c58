"""The label site's queue for screening. The `queue` command adds to it while the client takes from it.

A row has its `batch`, how many `tries` have been made to screen it, and whether it is `done`.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd
from filelock import FileLock

from fedward.errors import FedwardError, Refusal
from fedward.study.schema import VerticalStudy
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.patient_files import write_frame

# Each try may count as one of a patient's screenings at the other sites, so a failing one is not repeated for ever.
_TRIES = 2


def add(folder: SiteFolder, study: VerticalStudy, new: pd.DataFrame, *, replace: bool = False) -> int:
    """Queue samples in place of any earlier ones of their patients. Returns how many other patients still wait."""
    with _locked(folder, study.name) as before:
        frame = new.assign(batch=secrets.token_hex(8), tries=0, done=False)
        if before is not None and not replace:
            kept = before[~before["done"] & ~before["patient_id"].isin(new["patient_id"])]
            frame = pd.concat([kept, frame], ignore_index=True) if len(kept) else frame
        waiting, limits = _waiting(frame), study.alignment
        if len(waiting) > limits.max_samples or waiting["patient_id"].nunique() > limits.max_patients:
            raise FedwardError(
                f"The queue would pass the study's limits of {limits.max_patients:,} patients and "
                f"{limits.max_samples:,} samples in one screening. Nobody was queued. Queue fewer at a time."
            )
        write_frame(folder.queue(study.name), frame)
    return int(waiting["patient_id"].nunique() - new["patient_id"].nunique())


def has_waiting(folder: SiteFolder, study: str) -> bool:
    return (frame := _read(folder, study)) is not None and not _waiting(frame).empty


def take(folder: SiteFolder, study: str) -> pd.DataFrame:
    """Those who wait or, if nobody does, the last queue again."""
    with _locked(folder, study) as frame:
        if frame is None:
            raise Refusal("The label site has queued nobody. Its operator can, with `fedward-client queue`.")
        taken = frame if _waiting(frame).empty else _waiting(frame)
        write_frame(folder.queue(study), frame.assign(tries=frame["tries"] + frame.index.isin(taken.index)))
    return taken.drop(columns=["tries", "done"]).reset_index(drop=True)


def mark_done(folder: SiteFolder, study: str, taken: pd.DataFrame) -> None:
    with _locked(folder, study) as frame:
        if frame is not None and "batch" in taken:
            write_frame(folder.queue(study), frame.assign(done=frame["done"] | frame["batch"].isin(taken["batch"])))


def in_words(folder: SiteFolder, study: str) -> str:
    """With no count, for the status page. Empty if nobody was ever queued."""
    if (frame := _read(folder, study)) is None:
        return ""
    if frame["done"].all():
        return "everyone is screened"
    if (frame.loc[~frame["done"], "tries"] >= _TRIES).any():
        return "a screening broke off, and is tried once more. If no risks come, see the log and queue them again"
    return "patients are waiting"


def _waiting(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[~frame["done"] & (frame["tries"] < _TRIES)]


def _read(folder: SiteFolder, study: str) -> pd.DataFrame | None:
    """A queue that does not say whether it was screened starts no screening by itself."""
    if not folder.queue(study).exists():
        return None
    frame = pd.read_parquet(folder.queue(study))
    return frame if "done" in frame else frame.assign(batch="", tries=0, done=True)


@contextmanager
def _locked(folder: SiteFolder, study: str) -> Iterator[pd.DataFrame | None]:
    with FileLock(folder.path / ".queue.lock"):
        yield _read(folder, study)
