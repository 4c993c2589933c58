"""From each stored format's earlier versions to today's. A file is migrated as it is read, and is not rewritten."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]


def _study_1(fields: Fields) -> Fields:
    """A stored study names every key that it knew. The keys that came later get the values that leave it as it was."""
    study: Any = fields.get("study")
    with suppress(LookupError, TypeError, AttributeError):  # a damaged study gets its message when it is parsed
        if study["kind"] == "horizontal":
            study["model"] |= {"memory_path": False, "stream_pace": 1.0, "deep_patients": 0}
        else:
            study["fusion"]["modality_gain"] = 1.0
            for modality in study["modalities"].values():
                if modality["kind"] == "image":
                    modality["precision"] = "float32"
    return fields


def _study_2(fields: Fields) -> Fields:
    """Its sites were not told of the clinic's model. Notes and DICOM files are read as they were in training."""
    with suppress(LookupError, TypeError, AttributeError):  # a damaged study gets its message when it is parsed
        if fields["study"]["kind"] == "vertical":
            fields["study"]["clinic_model"] = False
            for modality in fields["study"]["modalities"].values():
                modality |= {"text": {"negation": "forward"}, "image": {"scans": None}}.get(modality["kind"], {})
    return fields


def _with_defaults(fields: Fields) -> Fields:
    """The keys that came later take their defaults."""
    return fields


def _key_1(_: Fields) -> Fields:
    """A run's key for other CKKS parameters opens nothing now. The site makes another, and sites encrypt again."""
    return {}


def _model_2(fields: Fields) -> Fields:
    return _study_2(fields) | {"coarse_evidence": False}


def _checkpoint_1(fields: Fields) -> Fields:
    """Once training is over, sites may have spent their one release of residuals in a form that is no longer read."""
    with suppress(LookupError, TypeError, AttributeError):  # a damaged checkpoint gets its message when it is loaded
        due = {m["name"]: m["releases"] for m in fields["mechanisms"] if m["name"].startswith("training/")}
        done = {f"training/{block}": rounds for block, rounds in fields["rounds_done"].items()}
        if due == done and "calibrate" not in fields["steps_done"]:
            fields["steps_done"].append("calibrate")
    return fields


def _checkpoint_2(fields: Fields) -> Fields:
    return fields | {"linear_only": None}


# By kind of record: the step from version 1 to 2, and so on. A kind that is not here is at version 1.
MIGRATIONS: dict[str, tuple[Callable[[Fields], Fields], ...]] = {
    "charter": (_study_1, _study_2),
    "approval": (_with_defaults,),
    "key": (_key_1,),
    "model": (_study_1, _model_2),
    "checkpoint": (_checkpoint_1, _checkpoint_2),
}
