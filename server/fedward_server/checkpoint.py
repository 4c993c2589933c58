"""A run's whole state in one file, replaced atomically after every step."""

import logging
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedward.enrolment.charter import REHEARSAL
from fedward.errors import FedwardError
from fedward.files import dump_record, parse_record, write_atomic
from fedward.study.task import Task, task_of

FILE = "checkpoint.safetensors"

log = logging.getLogger("fedward")


def new_id() -> str:
    """Ids sort by age."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def calibration_step(number: int) -> str:
    """Its name in `steps_done`."""
    return " ".join(["calibrate", *["again"] * number])


@dataclass
class Checkpoint:
    id: str
    fingerprint: str
    rounds: int
    number: int  # 1 for the study's first run, of any task
    options: str = ""  # of the command that started it, if that asked for a new run
    # By block: its weights, the optimiser's velocity, and the running mean of the last rounds' weights.
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    # What this run releases, and what the runs that it starts from did, since their cost is in this model too.
    mechanisms: list[dict[str, Any]] = field(default_factory=list)
    earlier: list[list[dict[str, Any]]] = field(default_factory=list)
    earlier_shared_noise: bool = False
    # The models that it starts from, and the epsilon and delta of those that were made outside this folder.
    lineage: list[dict[str, Any]] = field(default_factory=list)
    imported: dict[str, Any] = field(default_factory=dict)
    # In a validation: what the sites are told of the model, and the sites in each sum.
    model: dict[str, Any] = field(default_factory=dict)
    summed: dict[str, list[str]] = field(default_factory=dict)
    steps_done: list[str] = field(default_factory=list)
    rounds_done: dict[str, int] = field(default_factory=dict)
    last_round: dict[str, Any] = field(default_factory=dict)  # its line in the audit log
    members: list[str] = field(default_factory=list)
    allow_exact: list[str] = field(default_factory=list)
    sites: dict[str, list[str]] = field(default_factory=dict)
    sizes: dict[str, dict[str, float]] = field(default_factory=dict)
    exact_sites: list[str] = field(default_factory=list)  # in the one exact sum that may be opened
    # Under shared noise: the latest step, its key holder and the sites in its sum; and the steps that were given up.
    opening: dict[str, Any] = field(default_factory=dict)
    abandoned: list[str] = field(default_factory=list)
    # Whether the weights are of the model without its deep path. None in a checkpoint that did not say.
    linear_only: bool | None = True
    intercept: float = 0.0
    threshold: float | None = None  # Youden's, if the study asks for it
    summary: dict[str, Any] = field(default_factory=dict)
    delivered: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "arrays"}
        write_atomic(folder / FILE, save(self.arrays, {"state": dump_record("checkpoint", fields).decode()}))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            with safe_open(folder / FILE, "numpy") as file:
                fields = parse_record("checkpoint", (file.metadata() or {}).get("state", ""), folder / FILE)
                return cls(arrays={name: file.get_tensor(name) for name in file.keys()}, **fields)  # noqa: SIM118
        except (SafetensorError, TypeError):
            raise FedwardError(f"{folder / FILE} is damaged. Restore it, or start again with --new-run.") from None


def runs_in(folder: Path, task: Task | None = None, *, strict: bool = False) -> list[Checkpoint]:
    """A study's runs of one task or of all, the latest last.

    A damaged run that a later one has followed is passed over. If `strict`, a damaged last one is an error.
    """
    paths = sorted(path.parent for path in folder.glob(f"*/{FILE}") if not path.parent.name.startswith(REHEARSAL))
    paths, found = [path for path in paths if task in (None, task_of(path.name))], []
    for path in paths:
        try:
            found.append(Checkpoint.load(path))
        except FedwardError:
            if strict and path == paths[-1]:
                raise
            log.warning("The checkpoint of run %s cannot be read, so that run is passed over.", path.name)
    return sorted(found, key=lambda state: state.number)
