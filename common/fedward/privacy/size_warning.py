"""The warning that a study is too small for its epsilon, as `enroll`, `join` and the report give it."""

from typing import Any

from fedward.privacy.advice import advice
from fedward.privacy.private_settings import non_private_settings
from fedward.study.schema import Study


def size_warning(study: Study, rounds: int | None, *, patients: int, sites: int, basis: str) -> dict[str, Any] | None:
    """For `patients` at the `sites` that train. `basis` says where that number is from. None if they are enough."""
    if not _has_noise(study) or not (found := advice(study, rounds, patients=patients, sites=sites))["too_small"]:
        return None
    words = (
        f"Warning: the study is too small for its epsilon. {basis}. With the noise they are worth about "
        f"{found['worth']:,}, so a large site may do better alone. "
        f"It would help to have {'; or '.join(found['would_help'])}."
    )
    return {"words": words, "would_help": found["would_help"], "patients": patients, "effective_size": found["worth"]}


def expected_size(study: Study, sites: int, own: int | None = None) -> str:
    """Before a run, in words: by the study's `expected_patients`, or else as if all `sites` had one site's `own`."""
    training = max(1, sites - len(study.split.test_sites))
    if study.expected_patients:
        patients, basis = (
            study.expected_patients * training // sites,
            f"It expects {study.expected_patients:,} patients",
        )
    elif own is not None:
        patients = own * training
        basis = f"If the other sites are the size of this one, {patients:,} patients take part"
    elif _has_noise(study) and (helps := advice(study, None, patients=1, sites=training)["would_help"]):
        return f"With less than {helps[0]}, the study is too small for its epsilon. `--patients` says what you expect."
    else:
        return ""
    found = size_warning(study, None, patients=max(1, patients), sites=training, basis=basis)
    return found["words"] if found else ""


def _has_noise(study: Study) -> bool:
    return bool(study.privacy.epsilon) and not non_private_settings(study)
