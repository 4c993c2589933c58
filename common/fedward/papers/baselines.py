"""Models with no privacy and no federation, to set beside a federated one. Their settings are fixed in advance."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.neural_network import MLPClassifier

from fedward.errors import FedwardError
from fedward.inputs.joined import places, read_each
from fedward.inputs.modalities import KEYS, read_labels
from fedward.inputs.visits.windows import read_windows
from fedward.outcomes import follow_up
from fedward.papers.comparisons import weighted
from fedward.papers.experiment import Method
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.schema import PREDICTOR, Study, VerticalStudy
from fedward.training import ridge
from fedward.training.hazard import Hazard

_FOLDS = 5
_INVERSE_PENALTIES = np.logspace(-3, 2, 6)

log = logging.getLogger("fedward")


def flat_features(
    study: Study, data: Path, mapping: Mapping, folder: Path
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Every sample's keys, and for each block a row of numbers a sample: not a number where a modality is missing.

    A window becomes its last visit and its mean, and a signal its mean and spread. `folder` holds assets and a cache.
    """
    if not isinstance(study, VerticalStudy) and study.features:
        samples = read_windows(study, data, mapping).samples
        dense = samples.inputs()
        means = [_mean(dense[..., :-1], dense[..., -1:])] if study.window > 1 else []
        return samples.keys, {PREDICTOR: np.hstack([dense[:, -1, :-1], *means])}
    from fedward.inputs.assets import fetch_assets

    fetch_assets(study, folder / "assets")
    wanted, parts = read_labels(study, data, mapping).frame, {}
    for name, samples in read_each(study, wanted, data, mapping, folder / "assets", folder / "cache")[0].items():
        rows = samples.rows
        if rows.ndim == 3:
            mean = _mean(rows[..., :-1], rows[..., -1:])
            rows = np.hstack([mean, _mean(np.abs(rows[..., :-1] - mean[:, None]), rows[..., -1:])])
        parts[name] = np.full((len(wanted), rows.shape[1]), np.nan)
        parts[name][places(samples.keys, wanted)] = rows
    return wanted[KEYS], parts


def fit_and_score(
    study: Study, method: Method, x: np.ndarray, train: pd.DataFrame, test: pd.DataFrame, seed: int
) -> np.ndarray:
    """Logits for `test`. Each frame has `row`, a place in `x`. Data with one outcome gives its rate to everyone.

    For time to event, logistic regression is the hazard model that a federated run trains. The other methods classify
    the event by the last horizon, with inverse probability of censoring weights.
    """
    x = np.nan_to_num(x)
    if study.horizons and method == "logistic_regression" and train["label"].any():
        return _hazard_model(study, x[train["row"]], train).logits(x[test["row"]])
    known = weighted(train, study.horizons).query("weight > 0")
    if known["label"].nunique() < 2:
        log.warning("The training samples of a baseline (%s) lack an outcome, so it gives everyone one risk.", method)
        return np.full(len(test), logit(event_rate(study, train)))
    weights = {"sample_weight": known["weight"].to_numpy()} if study.horizons else {}
    model = _model(method, known, seed).fit(x[known["row"]], known["label"].to_numpy(), **weights)
    return logit(model.predict_proba(x[test["row"]])[:, 1].clip(1e-6, 1 - 1e-6))


def event_rate(study: Study, train: pd.DataFrame) -> float:
    """By the last horizon, if there is one. It is never 0 or 1."""
    timed = follow_up.of_labels(train)
    events = train["label"].sum() if timed is None else len(train) * follow_up.incidence(timed, study.horizons[-1])
    return float(events + 0.5) / (len(train) + 1)


def _hazard_model(study: Study, x: np.ndarray, train: pd.DataFrame) -> ridge.Fit:
    samples = Samples(train, x, train["label"].to_numpy(), follow_up=follow_up.of_labels(train))
    folds = list(_folds(train))

    def held_out_likelihood(penalty: float) -> float:
        total = 0.0
        for fitted, held in folds:
            fit = ridge.fit(study, x[fitted], samples.take(fitted), penalty=penalty)
            total += Hazard(study, fit.baseline).log_likelihood(fit.logits(x[held]), samples.take(held)).sum()
        return total

    return ridge.fit(study, x, samples, penalty=max(1 / _INVERSE_PENALTIES, key=held_out_likelihood) if folds else 1.0)


def _model(method: Method, train: pd.DataFrame, seed: int) -> Any:
    if method == "random_forest":
        return RandomForestClassifier(200, min_samples_leaf=5, random_state=seed)
    if method == "mlp":
        return MLPClassifier((64,), alpha=0.1, max_iter=1000, tol=1e-3, random_state=seed)
    if method == "xgboost":
        try:
            from xgboost import XGBClassifier
        except ImportError:
            raise FedwardError("The xgboost baseline needs an extra: pip install 'fedward[research]'.") from None
        return XGBClassifier(n_estimators=200, max_depth=3, learning_rate=0.03, subsample=0.8, random_state=seed)
    if not (folds := list(_folds(train))):
        return LogisticRegression(max_iter=2000)
    options = {"scoring": "neg_log_loss", "l1_ratios": [0], "use_legacy_attributes": False}
    return LogisticRegressionCV(Cs=_INVERSE_PENALTIES, cv=folds, max_iter=2000, **options)


def _folds(train: pd.DataFrame) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Folds by patient in which to choose the penalty, if there are enough patients with each outcome."""
    if train.groupby("label")["patient_id"].nunique().min() >= _FOLDS:
        for fold in StratifiedGroupKFold(_FOLDS).split(train, train["label"], train["patient_id"]):
            if all(train["label"].iloc[part].nunique() == 2 for part in fold):
                yield fold


def _mean(values: np.ndarray, real: np.ndarray) -> np.ndarray:
    return (values * real).sum(1) / np.maximum(real.sum(1), 1)
