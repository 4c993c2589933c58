"""Use a finished model on data that is in one place."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fedward.data.findings import Findings
from fedward.errors import FedwardError
from fedward.inputs.joined import Inputs, places, read_each, read_joined, scorable
from fedward.inputs.modalities import read_labels
from fedward.inputs.visits.windows import read_windows
from fedward.location import Data
from fedward.plugins import papers
from fedward.reports.base_rate import of_made_up_patients
from fedward.reports.metrics import flagged
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.schema import VerticalStudy
from fedward.training.evidence import decode, encode
from fedward.training.fusion import Attention, evidence, evidence_width
from fedward.training.trained import NOT_CALIBRATED, NOT_PRIVATE, BaseRate, Model


def read_inputs(model: Model, data: Data, mapping: Mapping, *, labelled: bool) -> Inputs:
    study = model.study
    if not isinstance(study, VerticalStudy) and study.features:
        windows = read_windows(study, data, mapping, labelled=labelled)
        samples = windows.samples
        if study.standardise == "site":
            samples = papers("standardise").for_scoring(study, samples, windows.findings)
        return Inputs(samples, windows.unscored, {"visits": windows.findings})
    wanted = read_labels(study, data, mapping, labelled=labelled).frame
    if not isinstance(study, VerticalStudy):
        return read_joined(study, wanted, data, mapping, model.assets, None)
    rows = np.zeros((len(wanted), len(study.modalities), evidence_width(study)), np.float32)
    held, findings = read_each(study, wanted, data, mapping, model.assets, None)
    for name, samples in held.items():
        found = evidence(model.blocks[name], samples)
        if model.coarse_evidence and not study.joint:
            found = decode(encode(found))
        rows[places(samples.keys, wanted), list(study.modalities).index(name)] = found
    return with_evidence(wanted, rows, findings)


def with_evidence(wanted: pd.DataFrame, rows: np.ndarray, findings: dict[str, Findings]) -> Inputs:
    return scorable(wanted, rows.astype(np.float32), rows[..., 0].sum(axis=1) > 0, findings)


def risks(model: Model, samples: Samples, *, prevalence: float | None = None) -> pd.DataFrame:
    """A row a sample. `prevalence` moves risks and the threshold alike, so the same patients are flagged."""
    logits = model.last.logits(samples)
    flags = flagged(expit(logits + model.intercept), model.threshold)
    found = model.hazard.risks(logits + offset(model, prevalence))
    by_horizon = {f"risk_{days}": found[:, place] for place, days in enumerate(model.study.endpoint.horizons)}
    table = samples.keys.assign(**by_horizon, risk=found[:, -1], flag=flags.astype(int))
    if isinstance(model.study, VerticalStudy) and isinstance(model.last, Attention):
        table[[f"attention_{name}" for name in model.study.modalities]] = model.last.weights_by_modality(samples.rows)
        table["modalities"] = _present(model, samples.rows[..., 0])
    elif model.study.kind == "horizontal" and model.study.modalities:
        table["modalities"] = _present(model, samples.rows[:, -len(model.study.modalities) :])
    return as_written(model, table).round(6)


def _present(model: Model, flags: np.ndarray) -> Any:
    names = np.array(list(model.study.modalities))
    return pd.array(["+".join(names[present]) for present in flags > 0], "str")


def offset(model: Model, prevalence: float | None) -> float:
    """What is added to the last block's logit."""
    if prevalence is None:
        return model.intercept
    return float(model.intercept + logit(prevalence) - logit(_base_rate(model).rate))


def cautions(model: Model, prevalence: float | None) -> list[str]:
    """What a reader of the risks must know about their level."""
    found = [NOT_CALIBRATED] if model.calibrated is False else []
    if model.stays_local:
        found.append(NOT_PRIVATE)
    if prevalence is not None:
        rate, low, high = _base_rate(model)
        least, most = expit(logit(prevalence) + logit([low, high]) - logit(rate))
        if model.base_rate:
            source = f"the model's base rate of {rate:.3g} (95% interval {low:.3g} to {high:.3g})"
        else:
            source = (
                f"a rough base rate of {rate:.3g} (perhaps {low:.3g} to {high:.3g}). This model stores none, so that "
                "is its mean risk for made-up patients with the study's centres and scales"
            )
        found.append(
            f"Risks are shifted to a prevalence of {prevalence:g} from {source}. With that uncertainty, the prevalence "
            f"that they stand for is between {least:.3g} and {most:.3g}."
        )
    return found


def _base_rate(model: Model) -> BaseRate:
    return model.base_rate or of_made_up_patients(model.study, model.blocks, model.intercept)


def as_written(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """With the study's own name for the sample key."""
    key = getattr(model.study, "sample_key", None)
    return table.rename(columns={"sample": key}) if key else table.drop(columns="sample", errors="ignore")


def evaluate(model: Model, inputs: Inputs) -> dict[str, Any]:
    """An exact summary of how the model does on labelled samples. It holds no patient id."""
    from fedward.reports.local import describe

    samples = inputs.samples
    if not len(samples):
        raise FedwardError("No labelled sample has usable input, so there is nothing to evaluate.")
    summary = describe(model, samples, np.ones(len(samples), bool))
    del summary["cohort"]["training"]
    flow = {name: {"counts": found.counts, "exclusions": found.exclusions} for name, found in inputs.findings.items()}
    known = {"study": model.study.name, "run": model.run, "local": True, "privacy": model.privacy}
    return known | {"threshold": model.threshold, "calibrated": model.calibrated, "flow": flow} | summary
