"""Whether a finished model reads what a study's sites hold, and the study under which they score with it."""

import math
from collections.abc import Iterator
from typing import Any

from fedward.study.cohort import Feature
from fedward.study.schema import HorizontalStudy, Study, VerticalStudy

# Past these, two studies probably give a number in different units: the gap in scales, and the ratio of the scales.
_FARTHEST, _WIDEST = 3.0, 5.0
# The keys of an endpoint that say how a site writes the outcome, or that `horizons` stands for.
_SPELLING = {"time", "status", "label", "event", "censored", "competing", "event_name", "horizon", "horizons"}
# The keys of a feature that say how a site's column is read and checked.
_READING = ("range", "units", "required")


def input_differences(study: Study, trained: Study) -> list[str]:
    """Between `study` and the one that a model was `trained` under. Centres, scales and the network may differ."""
    if (own := _layout(study)) != (theirs := _layout(trained)):
        return [f"the model is of {theirs}, and the study of {own}"]
    found = list(_names("modality", study.modalities, trained.modalities))
    for name in study.modalities.keys() & trained.modalities.keys():
        kinds = trained.modalities[name].kind, study.modalities[name].kind
        found += ["{} is of kind {} in the model, and {} in the study".format(name, *kinds)] * (len(set(kinds)) - 1)
    if not found:
        mine, its = features_of(study), features_of(trained)
        found += _names("input", mine, its)
        found += [line for name in mine if name in its for line in _feature_differences(name, mine[name], its[name])]
    if isinstance(trained, HorizontalStudy) and trained.standardise == "site":
        found.append("the model standardises its inputs by each site's own data (standardise: site)")
    if isinstance(trained, VerticalStudy) and (trained.joint or trained.fusion.batch_norm):
        found.append("the model's fusion needs exact embeddings (fusion.mode: joint, or fusion.batch_norm)")
    return found


def outcome_differences(study: Study, trained: Study) -> list[str]:
    mine, its = ({"horizons": list(s.horizons)} | s.endpoint.model_dump(exclude=_SPELLING) for s in (study, trained))
    return [
        f"endpoint.{key} is {its[key]} in the model, and {mine[key]} in the study"
        for key in mine
        if key in its and mine[key] != its[key]
    ]


def scaling_differences(study: Study, trained: Study, *, rescaled: bool = False) -> list[str]:
    """What would give a model's weights another meaning under `study`. The two have the same inputs.

    Weights that are `rescaled` input by input can follow other scales, and another order.
    """
    mine, its = features_of(study), features_of(trained)
    if list(mine) != list(its) and not rescaled:
        return [f"the model has its inputs in the order {', '.join(its)}"]

    def scaling(feature: Feature) -> dict[str, Any]:
        keys = ("log", "offset") if rescaled else ("log", "offset", "scale", "indicate_missing", "window_mean")
        levels = sorted(feature.levels) if rescaled and feature.kind == "category" else list(feature.levels)
        return {key: getattr(feature, key) for key in keys} | {"levels": levels}

    return [
        f"{name}.{key} is {value} in the model, and {scaling(mine[name])[key]} in the study"
        for name, feature in its.items()
        for key, value in scaling(feature).items()
        if value != scaling(mine[name])[key]
    ]


def scoring_study(study: Study, trained: Study) -> Study:
    """`study`, with the model's network, scaling and threshold. Patients, labels and privacy stay the study's."""
    changes: dict[str, Any] = {"modalities": trained.modalities, "seed": trained.seed, "threshold": trained.flag_from()}
    if isinstance(study, HorizontalStudy) and isinstance(trained, HorizontalStudy):
        features = {}
        for name, feature in trained.features.items():
            own = study.features[name]
            levels = {level: own.levels[level] for level in feature.levels}
            features[name] = feature.model_copy(
                update={key: getattr(own, key) for key in _READING} | {"levels": levels}
            )
        changes |= {"features": features, "window": trained.window, "model": trained.model}
    elif isinstance(study, VerticalStudy) and isinstance(trained, VerticalStudy):
        changes["fusion"] = trained.fusion.model_copy(update={"training": study.fusion.training})
        changes["clinic_model"] = False
    return study.model_copy(update=changes)


def _layout(study: Study) -> str:
    if isinstance(study, VerticalStudy):
        return "modalities at different sites"
    if study.modalities:
        return "modalities at one site"
    return "one row a patient" if study.time_axis == "none" else "dated visits"


def features_of(study: Study) -> dict[str, Feature]:
    held = {f"{name}.{key}": f for name, modality in study.modalities.items() for key, f in modality.features().items()}
    return held | getattr(study, "features", {})


def _names(what: str, mine: dict[str, Any], its: dict[str, Any]) -> Iterator[str]:
    yield from (f"the model has the {what} {name}, and the study does not" for name in its if name not in mine)
    yield from (f"the study has the {what} {name}, and the model does not" for name in mine if name not in its)


def _feature_differences(name: str, mine: Feature, its: Feature) -> Iterator[str]:
    for key in ("kind", "derive", "of"):
        if getattr(mine, key) != getattr(its, key):
            yield f"{name}.{key} is {getattr(its, key)} in the model, and {getattr(mine, key)} in the study"
            return
    if set(mine.levels) != set(its.levels):
        yield f"{name} has the levels {list(its.levels)} in the model, and {list(mine.levels)} in the study"
    elif any(
        not math.isclose(mine.units[unit], its.units[unit], rel_tol=0.01) for unit in {*mine.units} & {*its.units}
    ):
        yield f"{name} has the units {its.units} in the model, and {mine.units} in the study"
    elif mine.kind == "number":
        spreads = [f.scale * (f.centre + f.offset if f.log else 1) for f in (mine, its)]
        if abs(mine.centre - its.centre) > _FARTHEST * max(spreads) or max(spreads) > _WIDEST * min(spreads):
            yield (
                f"{name} may be in another unit: its centre and scale are {its.centre:g} and {its.scale:g} in the "
                f"model, and {mine.centre:g} and {mine.scale:g} in the study"
            )
