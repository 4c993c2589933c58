"""Made-up patients in the shape of a block's input."""

import numpy as np
import pandas as pd

from fedward.samples import Samples
from fedward.study.modalities import Modality
from fedward.study.schema import FUSION, HorizontalStudy, Study
from fedward.training.fusion import EVIDENCE
from fedward.training.hazard import Hazard


def free_values(study: Study, block: str) -> np.ndarray:
    """One sample's input: true at each measurement, and false at each mark, such as "this visit is real"."""
    if isinstance(study, HorizontalStudy) and study.modalities:
        parts = [_of_modality(modality).ravel() for modality in study.modalities.values()]
        return np.concatenate([*parts, np.zeros(len(parts), bool)])
    if isinstance(study, HorizontalStudy):  # a window of one visit, which is the quickest
        return np.arange(len(study.inputs()) + 1)[None] < len(study.inputs())
    if block == FUSION:
        return np.tile(np.arange(EVIDENCE) == 1, (len(study.modalities), 1))
    return _of_modality(study.modalities[block])


def _of_modality(modality: Modality) -> np.ndarray:
    free = np.ones(modality.shape(), bool)
    free[..., -1] = modality.kind != "signal"
    return free


def random_inputs(free: np.ndarray, count: int, random: np.random.Generator, *, scale: float = 1.0) -> np.ndarray:
    return np.where(free, random.normal(0, scale, (count, *free.shape)), 1).astype(np.float32)


def as_patients(
    inputs: np.ndarray, label: np.ndarray, *, samples_each: int = 1, hazard: Hazard | None = None
) -> Samples:
    """A patient for each input, who has it `samples_each` times. For time to event, each leaves halfway."""
    patient = np.arange(len(inputs)).repeat(samples_each)
    keys, follow_up = pd.DataFrame({"patient_id": patient.astype(str)}), None
    if hazard and len(hazard.horizons):
        follow_up = np.column_stack([np.full(len(patient), hazard.horizons[-1] / 2), label[patient]])
    return Samples(keys, inputs[patient], label[patient].astype(np.int8), follow_up=follow_up)
