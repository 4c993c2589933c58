"""A model's base rate: its mean risk among the study's patients. `--prevalence` shifts risks from there.

It comes from the public weights and the noised score bins, so it costs no budget.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit, logit, ndtr

from fedward.reports.convergence import probes
from fedward.reports.noised import UNEVEN
from fedward.samples import Samples
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import FUSION, PREDICTOR, Study, VerticalStudy
from fedward.training.block import Block
from fedward.training.fusion import evidence
from fedward.training.trained import BaseRate

_MADE_UP = 512
# How far real patients' mean risk may be from made-up patients', as a standard deviation in logits.
_PRIOR_ERROR = 0.4
# How far a band's share of the samples may be from that of normally distributed logits.
_MISFIT = 0.03
# And how far the mean risk may be, in standard deviations of the logits: the outer bands do not show their tails.
_TAILS = 0.25
_STEP = 0.01


def of_made_up_patients(study: Study, blocks: Mapping[str, Block], intercept: float) -> BaseRate:
    """From the weights alone: the mean risk of patients whose numbers have the study's centres and scales."""
    if isinstance(study, VerticalStudy):
        found = [evidence(blocks[name], _samples(probes(study, name, _MADE_UP))) for name in study.modalities]
        logits = blocks[FUSION].logits(_samples(np.stack(found, axis=1)))
    else:
        windows = probes(study, PREDICTOR, _MADE_UP)
        if study.features:
            windows[..., :-1] = windows[:, :1, :-1] * [column.continuous for column in study.inputs()]
        logits = blocks[PREDICTOR].logits(_samples(windows))
    rate = np.clip(expit(np.nan_to_num(logits) + intercept).mean(), 1e-4, 1 - 1e-4)
    return BaseRate(*expit(logit(rate) + _PRIOR_ERROR * np.array([0, -1.96, 1.96])).tolist())


def from_bins(
    prior: float, bins: np.ndarray, noise: float, patients: float, edges: np.ndarray, *, intercept_variance: float
) -> BaseRate:
    """The posterior of the mean risk, on a grid of normal distributions of the logits.

    The bands' sizes speak of it directly. The share of events does so as far as the model's intercept is calibrated.
    """
    levels = logit(prior) + np.arange(-3, 3, _STEP)
    rate, spread = expit(levels), np.geomspace(0.15, 6, 25)[:, None, None]
    means = levels[:, None] * np.sqrt(1 + np.pi * spread**2 / 8)  # the probit approximation (MacKay 1992)
    shares = np.diff(ndtr((edges - means) / spread), prepend=0, append=1)
    mass, sampling = max(bins.sum(), noise * bins.size**0.5, 1e-9), UNEVEN / max(patients, 1)
    variance = 2 * noise**2 + mass**2 * (sampling / len(edges) + _MISFIT**2)
    misfit = ((bins.sum(axis=0) - mass * shares) ** 2).sum(axis=-1) / variance
    fits = zip(np.exp((misfit.min() - misfit) / 2), spread.ravel(), strict=True)
    of_bands = sum(gaussian_filter1d(fit, _TAILS * deviation / _STEP) for fit, deviation in fits)

    binomial = rate * (1 - rate)
    variance = noise**2 * bins.shape[1] * (1 - 2 * binomial)
    variance += mass**2 * (sampling * binomial + intercept_variance * binomial**2)
    misfit = (bins[1].sum() - rate * bins.sum()) ** 2 / variance + np.log(variance)
    # Student's t with 4 degrees of freedom: a study's centres may be far from its patients.
    misfit += 5 * np.log1p(((levels - logit(prior)) / _PRIOR_ERROR) ** 2 / 4)
    below = np.cumsum((of_bands + 1e-12) * np.exp((misfit.min() - misfit) / 2))
    return BaseRate(*np.interp([0.5, 0.025, 0.975], below / below[-1], rate).tolist())


def _samples(rows: np.ndarray) -> Samples:
    keys, quality = pd.DataFrame({"patient_id": range(len(rows))}), np.ones((len(rows), QUALITY_INDICATORS))
    return Samples(keys, rows.astype(np.float32), np.zeros(len(rows), np.int8), quality=quality)
