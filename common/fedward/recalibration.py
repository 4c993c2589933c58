"""A site's own copy of a model, with its risks moved to that site's patients. It has no privacy, so it stays there."""

import copy
from dataclasses import replace
from pathlib import Path

from scipy.special import expit

from fedward.errors import FedwardError
from fedward.files import write_atomic
from fedward.inputs.joined import Inputs
from fedward.reports import metrics
from fedward.reports.figures import figure, interval
from fedward.reports.tested import Tested
from fedward.training import ridge
from fedward.training.trained import NOT_PRIVATE, RECALIBRATED, BaseRate, Model

FEWEST_PATIENTS = 10
# The slope is held toward 1 as by a prior with this standard deviation.
_SLOPE_DEVIATION = 0.5
_SHOWN = ("event_rate", "mean_risk", "observed_expected", "calibration_slope")


def recalibrate(model: Model, inputs: Inputs) -> Model:
    """Refit the intercept, the slope and any baseline hazard. The order of the risks stays as it is."""
    study, samples = model.study, inputs.samples
    logits = model.last.logits(samples)
    tested = Tested.of(samples, logits + model.intercept, max(study.horizons, default=None), study.event_rate)
    if (without_and_with := tested.known[1]).min() < FEWEST_PATIENTS:
        followed = f", followed for the {study.horizons[-1]} days" if study.horizons else ""
        raise FedwardError(
            f"Recalibration needs {FEWEST_PATIENTS} patients with the event and {FEWEST_PATIENTS} without{followed}. "
            f"This data has {without_and_with[1]} and {without_and_with[0]}."
        )
    before = tested.figures(model.threshold, study.event_rate)
    if before["auroc_interval"][1] < 0.5:
        raise FedwardError(
            f"The model ranks these patients worse than chance (AUROC {before['auroc']:.2f}), which recalibration "
            "cannot mend. Check that the outcome and the features are coded as the study has them."
        )
    # A patient's samples are alike, so together they count as one against the prior.
    penalty = len(samples) / tested.counts[0] / _SLOPE_DEVIATION**2
    fit = ridge.fit(study, (logits - logits.mean())[:, None], samples, penalty=penalty, toward=1.0)
    if (slope := float(fit.weights[0])) <= 0:
        raise FedwardError("In this data a higher risk does not go with more events, so there is no slope to fit.")
    intercept, rate = fit.intercept - slope * logits.mean(), before["event_rate"]
    mean_risk, (low, high) = float(expit(slope * logits + intercept).mean()), before["event_rate_interval"]
    record = tested.counted() | {"slope": slope, "left_out": inputs.unscored["reason"].value_counts().to_dict()}
    record |= {key: value for key, value in before.items() if key.removesuffix("_interval") in _SHOWN}
    return replace(
        model,
        study=study.model_copy(update={"event_rate": rate}),
        blocks=model.blocks | {list(model.blocks)[-1]: copy.deepcopy(model.last).scaled(slope)},
        intercept=float(intercept),
        baseline=tuple(fit.baseline.tolist()),
        base_rate=BaseRate(mean_risk, min(low, mean_risk), max(high, mean_risk)),
        calibrated=True,
        privacy={"epsilon": None, RECALIBRATED: record, "of_training": model.privacy.get("of_training", model.privacy)},
    )


def check_free(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise FedwardError(f"{folder} already exists, and is left as it is. Choose another --out.")


def save(model: Model, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    write_atomic(folder / "NOT-PRIVATE.txt", f"{NOT_PRIVATE}\n")
    model.save(folder)


def as_text(model: Model) -> str:
    assert model.base_rate
    record = model.privacy[RECALIBRATED]
    lines = [f"Left out: {count:,} row(s): {reason}" for reason, count in record["left_out"].items()]
    lines.append(f"Before, on {record['patients']:,} patients with {record['events']:,} events (95% intervals):")
    for key in _SHOWN:
        ends = f" ({interval(record[f'{key}_interval'])})" if f"{key}_interval" in record else ""
        lines.append(f"  {metrics.NAMES[key]:<32}{figure(record[key])}{ends}")
    lines.append(
        f"The copy's logits are {record['slope']:.2f} times as spread, and its mean risk here is "
        f"{model.base_rate.rate:.3f}. It flags risks from {model.threshold:.3g}."
    )
    return "\n".join([*lines, "It is no surer than those intervals. Test it on other patients.", NOT_PRIVATE])
