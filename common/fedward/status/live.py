"""A running process keeps status.json fresh, and `status` reads it from another process."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedward.errors import FedwardError
from fedward.files import dump_record, read_record

FILE = "status.json"
_SECONDS = 2
# A file this old was left by a process that was killed.
_STALE_SECONDS = 30

# The steps of the protocol, in an operator's words. Any other is shown by its own name.
_STEPS = {
    "open": "Admitting sites",
    "queued": "Waiting for patients to be queued",
    "offer": "Aligning patients",
    "answer": "Aligning patients",
    "assign": "Aligning patients",
    "accept": "Computing features",
    "review": "Reviewing the matches",
    "label": "Sending randomised labels",
    "size": "Counting, with noise",
    "key": "Making an encryption key",
    "train": "Training",
    "decrypt": "Opening the encrypted sum",
    "evidence_key": "Making an encryption key",
    "evidence": "Sending evidence",
    "clinic_evidence": "Sending evidence",
    "fuse": "Fusing the evidence",
    "residuals": "Calibrating",
    "bins": "Testing",
    "exact": "Summing exact test results",
    "finish": "Handing over the results",
}


def step_in_words(task: str) -> str:
    return _STEPS.get(task, task)


@contextmanager
def publish_status(folder: Path, status: Callable[[], dict[str, Any]]) -> Iterator[None]:
    stop, draft = threading.Event(), folder / f".{FILE}.part"

    def write() -> None:
        while True:
            with suppress(OSError):  # nothing is synced: the file is worthless after a crash
                draft.write_bytes(dump_record("status", status() | {"time": time.time()}))
                draft.replace(folder / FILE)
            if stop.wait(_SECONDS):
                return

    thread = threading.Thread(target=write, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        with suppress(OSError):
            (folder / FILE).unlink()


def read_status(folder: Path) -> dict[str, Any] | None:
    """None unless a process is running."""
    try:
        status = read_record("status", folder / FILE)
    except (FileNotFoundError, FedwardError):
        return None
    return status if time.time() - status.pop("time") < _STALE_SECONDS else None
