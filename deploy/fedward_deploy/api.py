"""fedward from Python. The commands of the same names call these functions.

Bad input raises `FedwardError`, whose text names the cause.
"""

import json
import os
from collections import abc
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from fedward import location
from fedward.errors import FedwardError
from fedward.outcomes.rule import VISITS
from fedward.study import load
from fedward.study.mapping import Mapping, load_mapping
from fedward.study.schema import Study
from fedward_deploy import simulate as simulation
from fedward_deploy.partition import Layout

if TYPE_CHECKING:  # torch loads only where a model is used: a simulation leaves its memory to the sites
    from fedward.training.trained import Model

__all__ = [
    "FedwardError",
    "Prediction",
    "Study",
    "evaluate",
    "export",
    "export_inputs",
    "load_model",
    "load_study",
    "predict",
    "recalibrate",
    "simulate",
]

PathLike = str | os.PathLike[str]
# A file, a folder or a database's URL as the commands take it, a visit table, or tables by the names of their files.
Data: TypeAlias = PathLike | pd.DataFrame | abc.Mapping[str, pd.DataFrame]
# A mapping file, or its content.
Columns = PathLike | dict[str, Any] | None


@dataclass(frozen=True)
class Prediction:
    """`risks` has a row for each sample that was scored, and `unscored` gives the reason for each of the rest."""

    risks: pd.DataFrame
    unscored: pd.DataFrame
    notes: list[str]
    explanation: pd.DataFrame | None


def load_study(study: PathLike, settings: abc.Mapping[str, Any] | None = None) -> Study:
    """A preset or a study file. `settings` are as for `--set`: {"privacy.epsilon": 1}."""
    return load.load_study(os.fspath(study), [f"{key}={json.dumps(value)}" for key, value in (settings or {}).items()])


def simulate(
    study: Study,
    data: Data,
    out: PathLike,
    *,
    mapping: Columns = None,
    sites: int | None = None,
    rounds: int | None = None,
    alpha: float = 0.5,
    site_column: str | None = None,
    seed: int = 0,
    synthetic: bool = False,
    policy: str = "open",
    task: str = "train",
    model: PathLike | None = None,
    start_from: PathLike | None = None,
) -> dict[str, Any]:
    """Train across simulated sites in real processes, and return the summary. `out` gets the model and the report.

    With `policy="default"` the sites refuse exact results and keep their cap, as real ones do. The other tasks are
    "describe", and "validate", which tests the `model` in a folder. Training can `start_from` such a folder.
    """
    if (sites is not None and sites < 1) or alpha <= 0 or seed < 0:
        raise FedwardError("`sites` and `alpha` must be above 0, and `seed` must not be negative.")
    if policy not in ("open", "default"):
        raise FedwardError(f"The policy is `open` or `default`, not '{policy}'.")
    layout = Layout(sites=sites, alpha=alpha, site_column=site_column, seed=seed, policy=policy)
    study = simulation.with_rounds(study, rounds)
    folders = {"model": model, "start_from": start_from}
    given: dict[str, Any] = {key: Path(folder) for key, folder in folders.items() if folder is not None}
    source = _source(study, data, mapping)
    return simulation.simulate(study, *source, Path(out), layout, synthetic=synthetic, forks=None, task=task, **given)


def load_model(folder: PathLike) -> "Model":
    """A model folder, or the folder of a run that holds one."""
    from fedward.training.trained import Model

    return Model.load(Path(folder), to_use_here=True)


def predict(
    model: "Model",
    data: Data,
    *,
    mapping: Columns = None,
    prevalence: float | None = None,
    explain: bool = False,
    heat_maps: PathLike | None = None,
) -> Prediction:
    """A risk for each visit or sample. `prevalence` is the event rate among these patients, if it differs.

    `heat_maps` is a folder that gets one for each photograph.
    """
    from fedward import explanation, prediction
    from fedward.heat_maps import write_heat_maps

    if prevalence is not None and not 0 < prevalence < 1:
        raise FedwardError(f"A prevalence is between 0 and 1, and {prevalence} is not.")
    source = _source(model.study, data, mapping)
    inputs = prediction.read_inputs(model, *source, labelled=False)
    drawn = write_heat_maps(model, inputs, *source, Path(heat_maps)) if heat_maps else []
    return Prediction(
        risks=prediction.risks(model, inputs.samples, prevalence=prevalence),
        unscored=prediction.as_written(model, inputs.unscored),
        notes=[note for findings in inputs.findings.values() for note in findings.notes]
        + prediction.cautions(model, prevalence)
        + drawn,
        explanation=explanation.explain(model, inputs, prevalence=prevalence) if explain else None,
    )


def evaluate(model: "Model", data: Data, out: PathLike | None = None, *, mapping: Columns = None) -> dict[str, Any]:
    """Test a model on labelled data, and return the exact summary. `out` gets it too, with the report."""
    from fedward import prediction
    from fedward.reports.report import write_report

    if out is not None and Path(out, "model").exists():
        raise FedwardError(f"{out} holds the results of a run, which are left as they are. Choose another --out.")
    source = _source(model.study, data, mapping)
    summary = prediction.evaluate(model, prediction.read_inputs(model, *source, labelled=True))
    if out is not None:
        write_report(Path(out), model.study, summary, model)
    return summary


def recalibrate(model: "Model", data: Data, out: PathLike | None = None, *, mapping: Columns = None) -> "Model":
    """A copy whose risks suit these labelled patients. It is not private. `out` becomes its model folder."""
    from fedward import prediction, recalibration

    if out is not None:
        recalibration.check_free(Path(out))
    source = _source(model.study, data, mapping)
    own = recalibration.recalibrate(model, prediction.read_inputs(model, *source, labelled=True))
    if out is not None:
        recalibration.save(own, Path(out))
    return own


def export(model: "Model", out: PathLike) -> None:
    """Write the model as one ONNX file. Its metadata says how to prepare the inputs."""
    from fedward.export import onnx_file

    onnx_file.export(model, Path(out))


def export_inputs(model: "Model", data: Data, *, mapping: Columns = None) -> dict[str, np.ndarray]:
    """The exported file's inputs, by name, for the rows of `predict`'s risks."""
    from fedward.export.examples import inputs_of

    source = _source(model.study, data, mapping)
    return inputs_of(model, *source)


def _source(study: Study, data: Data, mapping: Columns) -> tuple[location.Data, Mapping]:
    if isinstance(mapping, dict):
        columns = Mapping.parse(mapping, "mapping")
    else:
        columns = load_mapping(None if mapping is None else Path(mapping))
    if isinstance(data, str | os.PathLike | location.Database):
        return location.locate(data), columns
    if isinstance(data, pd.DataFrame) and study.modalities:
        raise FedwardError("This study reads one table a modality. Give a dict of DataFrames, or a folder.")
    tables = {VISITS: data} if isinstance(data, pd.DataFrame) else data
    for name, table in tables.items():
        if not isinstance(table, pd.DataFrame) or Path(name).name != name:
            raise FedwardError(f"'{name}' must be the plain name of a table, and its value a DataFrame.")
    return location.Frames(tables), columns
