"""The model card in an ONNX file's metadata: what the model is for, and how to prepare its inputs."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from fedward.export.networks import FEATURES, VISITS, quality_of
from fedward.prediction import cautions
from fedward.privacy.statement import in_words
from fedward.study.cohort import Feature
from fedward.study.schema import HorizontalStudy, Study
from fedward.training.equation import modality_terms
from fedward.training.trained import NOT_A_DEVICE, NOT_PRIVATE, Model

_FILLS = {
    "last": "If a visit has none, give the patient's latest earlier value.",
    "years": "If a visit has none, give the patient's latest earlier value plus the years since then.",
    "centre": "No value is carried forward.",
}
_SCORED = {"later": "each visit but a patient's first", "all": "each visit", "first": "a patient's first visit"}


def card(model: Model) -> dict[str, str]:
    """`inputs`, `columns` and `study` are JSON. The rest is plain text."""
    study = model.study
    horizons = f", by day {study.horizons[-1]}" if study.horizons else ""
    by_horizon = " risk_DAYS is the risk by that day." if study.endpoint.horizons else ""
    found = {
        "format": "fedward-onnx",
        "version": "1",
        "fedward": version("fedward"),
        "title": study.title or study.name,
        "run": model.run,
        "intended_use": f"{study.intended_use} {NOT_A_DEVICE}",
        "label_rule": study.label_rule(),
        "privacy": NOT_PRIVATE if model.stays_local else in_words(model.privacy),
        "cautions": " ".join(cautions(model, None)),
        "outputs": f"risk is from 0 to 1{horizons}.{by_horizon} A risk of `threshold` or more is flagged.",
        "threshold": repr(model.threshold),
        "study": study.model_dump_json(),
    }
    if isinstance(study, HorizontalStudy) and study.features:
        columns = [{"name": name, "give": _column(study, feature)} for name, feature in study.features.items()]
        return found | {"inputs": json.dumps(_of_table(study), indent=1), "columns": json.dumps(columns, indent=1)}
    return found | {"inputs": json.dumps(dict(_of_modalities(study)), indent=1)}


def _of_table(study: HorizontalStudy) -> dict[str, str]:
    values = (
        "The features are in the order of `columns`, in the study's units, with NaN where one is unknown. The file "
        "centres, scales and clamps them. It checks no range and no inclusion criterion: see `study`."
    )
    if study.time_axis == "none":
        return {FEATURES: f"float32 [patients, {len(study.features)}]. {values}"}
    return {
        FEATURES: f"float32 [windows, {study.window}, {len(study.features)}]. A window is the visit to score, which "
        f"comes last, after the patient's visits before it in order of time. The model was trained on "
        f"{_SCORED[study.index_visits]}. A shorter window is padded on the left, with any values. {values}",
        VISITS: f"int64 [windows]. How many real visits each window has, from 1 to {study.window}.",
    }


def _column(study: HorizontalStudy, feature: Feature) -> str:
    if feature.derive == "interval":
        return "The days since the patient's previous visit, and NaN at the first."
    if feature.derive == "change":
        return f"This visit's own {feature.of} less the latest earlier one, and NaN if either is unknown."
    if feature.levels:
        places = ", ".join(f"{place} for '{level}'" for place, level in enumerate(feature.levels))
        words = f"The position of its level: {places}."
    elif feature.kind == "binary":
        words = "0 for no, 1 for yes."
    else:
        unit = next((f" in {unit}" for unit, factor in feature.units.items() if factor == 1), "")
        words = f"The number itself{unit}. A typical one is {feature.centre:g}."
    if feature.required:
        return f"{words} It is required."
    return words if study.time_axis == "none" else f"{words} {_FILLS[feature.fill]}"


def _of_modalities(study: Study) -> Iterator[tuple[str, Any]]:
    source = "`fedward export --data` writes them for your data."
    for name, modality in study.modalities.items():
        shape = ", ".join(map(str, modality.shape()))
        words = (
            f"float32 [samples, {shape}], all NaN for a sample without this modality. A sample needs one modality. "
            f"These are the features of the kind '{modality.kind}', with its settings in `study`. {source}"
        )
        own = [
            {"term": term.name, "centre": term.centre, "scale": term.scale, "reach": term.reach}
            for term in modality_terms(study, name)
        ]
        rule = "Each is clip(term - centre, -reach, reach) / scale, and 0 if it is unknown or out of its range."
        yield name, {"give": f"{words} {rule}", "terms": own} if own else words
        if study.kind == "vertical":
            yield quality_of(name), f"float32 [samples, 2]. Quality indicators, from 0 (useless) to 1 (clean). {source}"
