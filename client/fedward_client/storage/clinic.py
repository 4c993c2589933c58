"""A site's part of the clinic's model on the disk.

Its training samples are kept with it, so that it can be fitted again without a patient who withdraws.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from fedward.clinic.threshold import Target
from fedward.errors import FedwardError
from fedward.files import dump_record, read_record, write_atomic
from fedward.study.schema import VerticalStudy
from fedward_client.storage.folder import SiteFolder

# The name of its folder: in a run's stage, and in the site's folder once the run has finished.
CLINIC = "clinic"
# Beside a block's samples: the encoder that was fitted on them.
FITTED = ".encoder"


def kept(folder: SiteFolder, study: str, run: str) -> Path:
    return folder.path / CLINIC / study / run


def keep(draft: Path, place: Path) -> None:
    """Screenings use a study's last finished run, so what was kept of earlier ones is deleted."""
    for path in [*draft.glob("*.samples"), *draft.glob(f"*{FITTED}")]:
        write_atomic(place / path.name, path.read_bytes(), secret=True)
    for earlier in set(place.parent.glob("*/")) - {place}:
        shutil.rmtree(earlier)


def write_encoder(path: Path, fields: dict[str, np.ndarray | float]) -> None:
    plain = {name: np.asarray(value).tolist() for name, value in fields.items()}
    write_atomic(path, dump_record("encoder", plain), secret=True)


def read_encoder(path: Path) -> dict[str, Any]:
    return {name: np.array(value) for name, value in read_record("encoder", path).items()}


def choose_target(folder: SiteFolder, study: VerticalStudy, **asked: float | None) -> None:
    """`asked` has a sensitivity and a specificity. With neither, the last choice stays."""
    if not (given := [{"metric": metric, "value": value} for metric, value in asked.items() if value is not None]):
        return
    if len(given) > 1:
        raise FedwardError("A threshold gives either a --sensitivity or a --specificity. Choose one.")
    if not study.has_clinic_model:
        raise FedwardError(f"{study.name} has no clinic's model, so it flags at the published model's threshold.")
    target = Target.parse(given[0], f"--{given[0]['metric']} is a part of 1, such as 0.9")
    write_atomic(folder.of_study(study.name) / "target.json", dump_record("target", target.model_dump()))


def chosen_target(folder: SiteFolder, study: str) -> Target | None:
    path = folder.of_study(study) / "target.json"
    return Target.parse(read_record("target", path), path) if path.exists() else None
