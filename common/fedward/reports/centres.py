"""A study with the centres and scales that `describe` found. A value that its interval holds is left as it is."""

import math
from typing import Any

from fedward.privacy.description import EVENT_RATE, levels_of
from fedward.reports.description import EVENTS, WINSORISED, Row, names_of
from fedward.study.cohort import Feature
from fedward.study.inputs import features_of
from fedward.study.schema import Study

Fields = dict[str, Any]
# No share is put nearer to 0 or 1.
_LEAST_SHARE = 0.005


def with_estimates(study: Study, description: dict[str, Any]) -> tuple[Fields, list[Row]]:
    """The study file's keys, and each `key` that changed, with what it `was` and is `now`."""
    fields, changes = study.model_dump(mode="json"), []
    rows = {(row["variable"], row["level"], row["statistic"]): row for row in description["table1"]}
    rate = rows.get((EVENT_RATE, "yes", "share")) or rows[EVENTS, "yes", "share"]
    if description["curves"]:
        rate = {key: description["curves"][0][key][-1] for key in ("value", "low", "high")}
    found = [("", fields, {"event_rate": _share(rate)} if _excludes(rate, study.event_rate) else {})]
    for name, feature in features_of(study).items():
        if settings := _settings_of(name, fields):
            found.append((f"{name}.", settings, _estimated(name, feature, rows)))
    for prefix, settings, new in found:
        changes += [{"key": prefix + key, "was": settings[key], "now": value} for key, value in new.items()]
        settings |= new
    return fields, changes


def _settings_of(name: str, fields: Fields) -> Fields | None:
    """Where the study file has a variable's centre and scale. A modality's categories have none."""
    for modality, settings in fields.get("modalities", {}).items():
        for group in (settings, *settings.values()):
            own = group.get(name.removeprefix(f"{modality}.")) if isinstance(group, dict) else None
            if name.startswith(f"{modality}.") and isinstance(own, dict) and "centre" in own:
                return own
    return fields.get("features", {}).get(name)


def _estimated(name: str, feature: Feature, rows: dict[tuple[str, str, str], Row]) -> Fields:
    if feature.kind != "number":
        shares = {level: rows[name, level, "share"] for level in levels_of(feature)}
        if feature.kind == "binary":
            (row,) = shares.values()
            return {"centre": _share(row)} if _excludes(row, feature.centre) else {}
        stated = feature.shares or dict.fromkeys(shares, 1 / len(shares))
        new = {level: _share(row) for level, row in shares.items() if _excludes(row, stated.get(level, 0))}
        whole = sum((stated | new).values())
        return {"shares": {level: round(share / whole, 3) for level, share in (stated | new).items()}} if new else {}
    cut = (name, "", names_of(feature)[0]) not in rows
    mean, spread = (rows[name, "", WINSORISED + statistic if cut else statistic] for statistic in names_of(feature))
    found = {}
    if _excludes(mean, feature.centre):
        found["centre"] = min(max(float(f"{mean['value']:.4g}"), feature.limits()[0]), feature.limits()[1])
    if _excludes(spread, math.exp(min(feature.scale, 100)) if feature.log else feature.scale):
        low, scale = (math.log(spread[key]) if feature.log else spread[key] for key in ("low", "value"))
        if scale > feature.scale or (low > 0 and not cut):  # values that pile up at a limit seem not to vary
            found["scale"] = float(f"{scale:.3g}")
    return found


def _excludes(row: Row, stated: float) -> bool:
    return row["value"] is not None and not row["low"] <= stated <= row["high"]


def _share(row: Row) -> float:
    return round(min(max(row["value"], _LEAST_SHARE), 1 - _LEAST_SHARE), 3)
