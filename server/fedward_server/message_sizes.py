"""A study's largest messages follow from its settings, so one that cannot run is refused before any site sees it."""

from fedward.errors import FedwardError
from fedward.privacy.disclosures import ASSIGNED
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import LABELS, HorizontalStudy, Study, VerticalStudy
from fedward_proto.pieces import MAX_MESSAGE_BYTES

_VALUE_BYTES = 17  # encrypted, with its share of the framing
_ANSWER_BYTES = 64  # for each patient, two blinded ids
_SEAL_BYTES = 512
_HISTORY_BYTES = 2**13


def check_message_sizes(study: Study) -> None:
    sizes = alignment_bytes(study) if isinstance(study, VerticalStudy) else {}
    if _may_be_large(study):
        sizes["the model's size"] = _VALUE_BYTES * _weights(study)
    for setting, size in sizes.items():
        if size > MAX_MESSAGE_BYTES:
            raise FedwardError(
                f"{study.name} needs a message of {-(-size >> 20):,} MB, and the limit is "
                f"{MAX_MESSAGE_BYTES >> 20} MB. Lower {setting} to at most {100 * MAX_MESSAGE_BYTES // size}% of "
                "what it is."
            )


def alignment_bytes(study: VerticalStudy) -> dict[str, int]:
    """The largest message that each setting sizes. The label site's hold a part for every other site."""
    ends = sum(part != LABELS for role in study.sites for part in role.holds)
    slot = 2 + QUALITY_INDICATORS + study.fusion.feature_width if study.joint else 1 + study.clinic_model
    evidence = len(study.modalities) * study.alignment.max_samples * slot * _VALUE_BYTES
    assignments = ends * (study.alignment.max_samples * ASSIGNED.itemsize + _SEAL_BYTES)
    return {
        "alignment.max_patients": ends * (study.alignment.points() * _ANSWER_BYTES + _SEAL_BYTES) + _HISTORY_BYTES,
        "alignment.max_samples": max(assignments, evidence) + _HISTORY_BYTES,
    }


def most_weights(study: HorizontalStudy) -> int:
    """An upper bound that needs no torch."""
    if study.modalities:
        return 200 * study.row_width()
    width, network = study.model.width, study.model
    layer = (width + 3) * (4 * width + 2 * network.feed_forward)
    return network.layers * layer + 6 * (width + 1) * (width + len(study.inputs()) + 2)


def _may_be_large(study: Study) -> bool:
    """Counting the weights loads torch, which takes seconds. Late fusion's blocks have about one weight an input."""
    if isinstance(study, HorizontalStudy):
        return _VALUE_BYTES * most_weights(study) > MAX_MESSAGE_BYTES
    return study.joint


def _weights(study: Study) -> int:
    import torch

    from fedward.training.build import build

    with torch.device("meta"):  # shapes alone, with no memory
        return max(build(study, block).size() for block in study.blocks())
