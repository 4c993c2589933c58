"""What a study gives out beside its noised sums: disclosures, and relays that read no patient."""

import struct
from functools import partial

import numpy as np

from fedward.privacy.releases import Disclosure, Relay
from fedward.study.modalities import MAX_SAMPLE_BYTES
from fedward.study.schema import Study, VerticalStudy
from fedward.study.task import TRAIN, Task
from fedward.training.evidence import LOGITS, QUALITIES

# One shared sample. `position` is its patient's place in the receiving site's blinded list, and -1 in padding.
ASSIGNED = np.dtype(
    [("position", "<i4"), ("slot", "<i4"), ("test", "?"), ("date", "<M8[s]"), ("sample", f"S{MAX_SAMPLE_BYTES}")]
)
# How many of them a site can use, how many it withholds, whether its sample keys differ, and the day of its export.
MATCH = struct.Struct("<II?I")
_POINT_BYTES = 32
_LINKED = (
    "The same blinded keys of each other site. The label site learns, for each key of each of its patients, whether "
    "exactly one patient there has it, and which keys lead to the same one: so it can see that a namesake or a twin is "
    "there. Epsilon takes the links as given: someone who shares a key with another patient can change whether that "
    "one is linked, and someone whose record is linked wrongly can count as two patients"
)
CLINIC_EVIDENCE = "clinic_evidence"


def relays(study: Study) -> list[Relay]:
    keys = "A public key, and sums that the site opens as the key holder"
    found = [
        *(Relay(task=task, what=keys, reader="The coordinator") for task in ("key", "decrypt")),
        Relay(task="latest", what="The weights that the server last sent", reader="The coordinator"),
    ]
    if isinstance(study, VerticalStudy):
        found.append(Relay(task="evidence_key", what=keys, reader="The coordinator"))
    if study.federation.topology == "ring":
        found.append(Relay(task="ring", what="The encrypted running sum of a ring", reader="The next site"))
    return found


def disclosures(study: Study) -> list[Disclosure]:
    exact = Disclosure(
        task="exact",
        block=list(study.blocks())[-1],
        name="exact test results",
        what="Exact test results, also by horizon and subgroup, resamples of them, and counts of patients. "
        "Only with `join --allow-exact`",
        reader="Everyone, summed over sites",
        form="sum",
        sender="block",
        one_model=True,
        optional=True,
    )
    return [*_between_sites(study), exact] if isinstance(study, VerticalStudy) else [exact]


def evidence_sums(study: VerticalStudy, task: Task) -> dict[tuple[str, str], str]:
    """By request and modality, the name under which the label site gets that encrypted sum."""
    found = {("evidence", block): block for block in study.modalities}
    if study.has_clinic_model and task == TRAIN:
        found |= {(CLINIC_EVIDENCE, block): f"clinic/{block}" for block in study.modalities}
    return found


def _between_sites(study: VerticalStudy) -> list[Disclosure]:
    patients, samples = study.alignment.points(), study.alignment.max_samples
    ids = "Blinded ids, which show the two sites which patients they share"
    answered = ids
    if match_on := study.alignment.match_on:
        columns = "; ".join(" + ".join(key) for key in match_on)
        ids = f"Blinded match keys ({columns}), and no name or id. A site learns which of its own patients are linked"
        answered = _LINKED
    epsilon = study.privacy.epsilon and study.labels.epsilon
    labels = f"Training labels, randomised at label epsilon {epsilon:g}" if epsilon else "The TRUE training labels"
    down = partial(Disclosure, sender="labels", reader="Each site without labels", form="sealed", by_patient=True)
    up = partial(Disclosure, sender="modality", reader="The label site", form="sealed", by_patient=True)
    keys = "The shared patients' split, sample keys and label dates"
    usable = "How many of those samples the site can use, and the day of its export"
    labels += (
        ": drawn once for a patient, and charged to the label site's ledger. A patient who is at two sites of one "
        "modality gets none"
    )
    evidence = (
        "Evidence, in training and in each screening: 8 bits for a sample, modality and model. They give a logit in "
        f"{len(LOGITS)} steps, two quality indicators in {len(QUALITIES)} levels, and whether there was input by the "
        "sample's date. The label site knows the encoders, so it learns the band of a one-column table's value, and of "
        "a wider input the band of one weighted sum for each model"
    )
    clinic = (
        "Evidence for the clinic's model, in training and in each screening: 8 more bits for a sample and modality, on "
        "the same scale. They come from an encoder that the site fits on its training patients with no noise, so each "
        "also depends a little on those patients. The encoder never leaves, and nothing public is computed from it. "
        "The site keeps those patients' features, to fit it again after a withdrawal"
    )
    byte = partial(up, form="evidence", size=samples, one_model=True, key="evidence")
    return [
        down(task="offer", what=ids, size=_POINT_BYTES * patients, by_patient=False),
        up(task="answer", what=answered, size=2 * _POINT_BYTES * patients, by_patient=False),
        down(task="assign", name="sample keys and dates", what=keys, size=ASSIGNED.itemsize * samples),
        up(task="accept", name="a count of usable samples", what=usable, size=MATCH.size),
        down(task="review", name="randomised labels", what=labels, form="labels", size=samples),
        byte(task="evidence", name="evidence", what=evidence),
        *([byte(task=CLINIC_EVIDENCE, name="the clinic's evidence", what=clinic)] if study.has_clinic_model else []),
    ]
