"""Figures that may not leave the place where the data is: a site's own report, and external validation.

They are exact and describe small groups, but hold no patient id and no date.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit

from fedward.data.codes import is_in
from fedward.files import write_atomic
from fedward.reports import leakage, own_model
from fedward.reports.exact import Results, View, show
from fedward.reports.metrics import NAMES
from fedward.reports.plots import DENSITY_EDGES
from fedward.reports.report import SITE_SUMMARY, ranked, write_page
from fedward.reports.summary import of_concordance, of_subgroup, summarise
from fedward.reports.survival import concordance_sums
from fedward.reports.tested import Tested
from fedward.samples import Samples
from fedward.study.schema import HorizontalStudy, Study, VerticalStudy
from fedward.training.fusion import EVIDENCE, evidence
from fedward.training.trained import Model

Figures = dict[str, Any]

_SAMPLES_A_PATIENT = {"1": (1, 1), "2 to 3": (2, 3), "4 to 7": (4, 7), "8 or more": (8, np.inf)}
_MOST_DENSITIES = 24
_POOLED_RESULTS = ("test", "noised_test", "cohort", "views", "subgroups", "test_by_site")


def describe(model: Model, samples: Samples, tested: np.ndarray) -> Figures:
    """How the model does on the `tested` samples. The others trained it."""
    study, train, test = model.study, samples.take(~tested), samples.take(tested)
    logits = _logits(model, samples)
    results = Results.of(study, model.last, model.intercept, train, test, logits=logits[tested])
    found = summarise(study, results, model.threshold, model.baseline)
    if not study.horizons:
        sides = {"training": ~tested, "test": tested}
        found["loss"] = {name: _loss(samples.label[own], logits[own]) for name, own in sides.items() if own.any()}
    if len(test):
        found["confidence"] = _confidence(logits[tested])
        if (each := np.bincount(test.patients())).max() > 1:
            found["samples_per_patient"] = np.bincount(each)[1:].tolist()
        found["subgroups"] = found.get("subgroups", []) + [
            {"by": by, "group": group}
            | of_subgroup(study, _tested(study, test.take(own), logits[tested][own]), model.threshold)
            for by, group, own in _subgroups(model, test)
            if own.any() and by not in study.subgroups
        ]
        found["densities"] = _densities(model, test)
    if isinstance(study, VerticalStudy):
        found["leakage"] = list(leakage.signs(list(study.modalities), samples.rows, samples.label, samples.patients()))
    elif len(samples):
        found["own_model"] = _beside_own_model(study, samples, logits, tested, found["test"])
    return found


def _beside_own_model(
    study: HorizontalStudy, samples: Samples, logits: np.ndarray, tested: np.ndarray, test: Figures
) -> Figures:
    """With no test patients, the shared model is judged on those that trained it."""
    found = own_model.compare(study, samples, logits, tested if tested.any() else ~tested)
    for row, key in {"ranking": "c_index" if study.horizons else "auroc", "brier": "brier"}.items():
        if found.get(row) and f"{key}_interval" in test:  # so that the page has one interval for one figure
            found[row]["shared_interval"] = test[f"{key}_interval"]
    return found | {"held_out": bool(tested.any())}


def write_site_report(
    folder: Path,
    model: Model,
    site: str,
    held: dict[str, Samples],
    pooled: Figures,
    *,
    closeness: Figures | None = None,
    shared: pd.DataFrame | None = None,
    ledger: Figures | None = None,
    matches: list[Figures] | None = None,
    clinic: Figures | None = None,
) -> None:
    """A site's own report.html and site.json, from its samples of each block and the coordinator's summary.

    `ledger` names the `dataset`, and has the epsilon of this `run`, the total `spent` and the `cap`; None is unbounded.
    A label site has `shared`: patient_id, block and site, for the site that gave each patient's evidence. It also has
    `matches`: for each `site` and `modality`, the `patients` shared, their samples `assigned`, and those `usable`.
    """
    found: Figures = {"site": site, "threshold": model.threshold, "closeness": closeness, "encoders": {}}
    found |= {"ledger": ledger, "matches": matches, "clinic": clinic}
    for block, samples in held.items():
        test = samples.keys["test"].to_numpy(bool)
        if model.blocks[block] is model.last:
            samples, test = samples.take(samples.label >= 0), test[samples.label >= 0]
            found |= describe(model, samples, test)
            loss = found.get("loss", {}).get("test")
            found["standing"] = _standing(site, found["cohort"]["test"], found["test"], loss, found.get("confidence"))
            if shared is not None:
                found["by_site"] = ranked([found["standing"], *_partners(model, samples.take(test), shared)])
        elif len(samples):
            rows = evidence(model.blocks[block], samples)
            found["encoders"][block] = {
                "patients": samples.keys["patient_id"].nunique(),
                "samples": len(samples),
                "test_samples": int(test.sum()),
                "quality": rows[:, 2:EVIDENCE].mean(axis=0).tolist(),
                "logits": _density(rows[:, 1]),
            }
    write_atomic(folder / SITE_SUMMARY, json.dumps(found, indent=1, allow_nan=False), secret=True)
    public = {key: value for key, value in pooled.items() if key not in _POOLED_RESULTS}
    write_page(folder, model.study, public | {"local": True, "pooled_test": pooled["test"]} | found, model)


def _standing(site: str, counts: Figures, test: Figures, loss: float | None, confidence: Figures | None) -> Figures:
    """A site's row in the table of sites."""
    metrics = {key: test[key] for key in (*NAMES, "auroc_interval", "c_index", "c_index_interval") if key in test}
    return {"site": site} | counts | metrics | {"loss": loss, "confidence": confidence}


def _partners(model: Model, test: Samples, shared: pd.DataFrame) -> Iterator[Figures]:
    """How the model does on each site's evidence alone, on the test patients that the site holds."""
    for (site, block), own in shared.groupby(["site", "block"]):
        held = is_in(test.keys["patient_id"], own["patient_id"]).to_numpy()
        part = show(View((block,)), list(model.blocks)[:-1], test.take(held))
        if len(part):
            tested = _tested(model.study, part, logits := _logits(model, part))
            measured = tested.figures(model.threshold, model.study.event_rate, few=True)
            if part.follow_up is not None:
                measured |= of_concordance(concordance_sums(part.follow_up, logits, part.patients()), tested)
            loss = None if model.study.horizons else _loss(part.label, logits)
            yield _standing(f"{site}: {block}", tested.counted(), measured, loss, _confidence(logits))


def _logits(model: Model, samples: Samples) -> np.ndarray:
    return model.last.logits(samples) + model.intercept


def _tested(study: Study, samples: Samples, logits: np.ndarray) -> Tested:
    return Tested.of(samples, logits, max(study.horizons, default=None), study.event_rate)


def _loss(label: np.ndarray, logits: np.ndarray) -> float:
    return float(-log_expit(np.where(label == 1, logits, -logits)).mean())


def _confidence(logits: np.ndarray) -> dict[str, float]:
    likelier = expit(np.abs(logits))
    return {"mean": float(likelier.mean()), "deviation": float(likelier.std())}


def _subgroups(model: Model, test: Samples) -> Iterator[tuple[str, str, np.ndarray]]:
    """What a group is chosen by, its name, and its samples."""
    study, patient = model.study, test.patients()
    if isinstance(study, HorizontalStudy) and study.features:
        yield from _by_feature(study, _index_visits(test))
    else:
        flags = test.rows[..., 0] if study.kind == "vertical" else test.rows[:, -len(study.modalities) :]
        for name, present in zip(study.modalities, flags.T > 0, strict=True):
            if not present.all() or study.kind == "vertical":
                yield name, "present", present
                yield name, "missing", ~present
    if (own := np.bincount(patient)[patient]).max() > 1:
        for name, (least, most) in _SAMPLES_A_PATIENT.items():
            yield f"{'samples' if test.window is None else 'windows'} a patient", name, (least <= own) & (own <= most)


def _by_feature(study: HorizontalStudy, visits: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """An input is 0 at the study's centre and where it is unknown, so its sign gives its group."""
    columns = dict(zip((column.name for column in study.inputs()), visits.T, strict=True))
    for name, feature in study.features.items():
        known = columns[f"{name} missing"] == 0 if feature.indicate_missing else np.ones(len(visits), bool)
        or_unknown = "" if feature.indicate_missing else " or unknown"
        if feature.kind == "category":
            own = [columns[f"{name}={level}"] > 0 for level in feature.levels]
            yield from [(name, level, chosen) for level, chosen in zip(feature.levels, own, strict=True)]
            known = np.any(own, axis=0)
        elif feature.kind == "binary":
            no, yes = feature.levels or ("no", "yes")
            if feature.centre:
                known, or_unknown = columns[name] != 0, ""
            yield name, no + or_unknown, known & (columns[name] <= 0)
            yield name, yes, columns[name] > 0
        elif feature.derive:
            continue
        elif study.standardise == "site":
            yield name, "below the local mean", columns[name] < 0
            yield name, "at or above the local mean", columns[name] >= 0
        else:
            yield name, f"below {feature.centre:g}", columns[name] < 0
            yield name, f"{feature.centre:g}{or_unknown}", known & (columns[name] == 0)
            yield name, f"above {feature.centre:g}", columns[name] > 0
        yield name, "unknown", ~known


def _index_visits(samples: Samples) -> np.ndarray:
    assert samples.window is not None
    return samples.rows[samples.window[:, -1]]


def _densities(model: Model, test: Samples) -> dict[str, list[list[float]]]:
    """Each number that the last block reads, without and with the event."""
    if isinstance(model.study, VerticalStudy):
        logits = np.where(test.rows[..., 0] > 0, test.rows[..., 1], np.nan)
        columns = dict(zip(model.study.modalities, logits.T, strict=True))
    elif model.study.modalities:
        return {}
    else:
        inputs = zip(model.study.inputs(), _index_visits(test).T, strict=True)
        columns = {column.name: values for column, values in inputs if column.continuous}
    return {
        name: [_density(values[test.label == outcome]) for outcome in (0, 1)]
        for name, values in list(columns.items())[:_MOST_DENSITIES]
    }


def _density(values: np.ndarray) -> list[float]:
    """The share in each bin. The outer bins hold what lies beyond them."""
    known = values[np.isfinite(values)].clip(DENSITY_EDGES[0], DENSITY_EDGES[-1])
    return (np.histogram(known, DENSITY_EDGES)[0] / max(len(known), 1)).round(4).tolist()
