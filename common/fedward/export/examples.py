"""A site's data as the inputs of the ONNX file, for the rows that `predict` scores and in their order."""

import numpy as np

from fedward.export.networks import FEATURES, VISITS, quality_of
from fedward.inputs.joined import places, read_each
from fedward.inputs.modalities import read_labels
from fedward.inputs.visits.features import filled
from fedward.inputs.visits.windows import read_windows
from fedward.location import Data
from fedward.study.mapping import Mapping
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import HorizontalStudy
from fedward.training.trained import Model


def inputs_of(model: Model, data: Data, mapping: Mapping) -> dict[str, np.ndarray]:
    if isinstance(model.study, HorizontalStudy) and model.study.features:
        return _of_table(model.study, data, mapping)
    study = model.study
    wanted = read_labels(study, data, mapping, labelled=False).frame
    held = read_each(study, wanted, data, mapping, model.assets, None)[0]
    found, usable = {}, np.zeros(len(wanted), bool)
    for name, modality in study.modalities.items():
        found[name] = np.full((len(wanted), *modality.shape()), np.nan, np.float32)
        quality = np.zeros((len(wanted), QUALITY_INDICATORS), np.float32)
        if name in held:
            own = places(held[name].keys, wanted)
            found[name][own], quality[own], usable[own] = held[name].rows, held[name].quality, True
        if study.kind == "vertical":
            found[quality_of(name)] = quality
    return {name: values[usable] for name, values in found.items()}


def _of_table(study: HorizontalStudy, data: Data, mapping: Mapping) -> dict[str, np.ndarray]:
    windows = read_windows(study, data, mapping, labelled=False)
    columns = [filled(own, windows.observed[name], windows.visits.line) for name, own in study.features.items()]
    values, window = np.column_stack(columns).astype(np.float32), windows.samples.window
    assert window is not None
    if study.time_axis == "none":
        return {FEATURES: values[window[:, -1]]}
    return {FEATURES: np.where(window[..., None] >= 0, values[window], np.nan), VISITS: (window >= 0).sum(axis=1)}
