"""A model's base rate: its mean risk among the study's patients. `--prevalence` shifts risks from there.

It comes from the public weights and the private test's sums, so it costs no budget of its own.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from fedward.privacy.plan import Plan
from fedward.privacy.queries.bins import Bins, Layout
from fedward.reports import risk_groups
from fedward.reports.answers import Answers
from fedward.reports.convergence import probes
from fedward.reports.outline import outline_of
from fedward.samples import Samples
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import FUSION, PREDICTOR, Study, VerticalStudy
from fedward.training.block import Block
from fedward.training.fusion import evidence
from fedward.training.trained import BaseRate

_MADE_UP = 512
# How far real patients' mean risk may be from made-up patients', as a standard deviation in logits.
_PRIOR_ERROR = 0.4


def made_up_logits(study: Study, blocks: Mapping[str, Block], intercept: float) -> np.ndarray:
    """From the weights alone: the logits of patients whose numbers have the study's centres and scales."""
    if isinstance(study, VerticalStudy):
        found = [evidence(blocks[name], _samples(probes(study, name, _MADE_UP))) for name in study.modalities]
        logits = blocks[FUSION].logits(_samples(np.stack(found, axis=1)))
    else:
        windows = probes(study, PREDICTOR, _MADE_UP)
        if study.features:
            windows[..., :-1] = windows[:, :1, :-1] * [column.continuous for column in study.inputs()]
        logits = blocks[PREDICTOR].logits(_samples(windows))
    return np.nan_to_num(logits).clip(-50, 50).astype(float) + intercept


def of_made_up_patients(study: Study, blocks: Mapping[str, Block], intercept: float) -> BaseRate:
    rate = np.clip(expit(made_up_logits(study, blocks, intercept)).mean(), 1e-4, 1 - 1e-4)
    return BaseRate(*expit(logit(rate) + _PRIOR_ERROR * np.array([0, -1.96, 1.96])).tolist())


def from_test(study: Study, plan: Plan, answers: Answers) -> BaseRate | None:
    """From the outline of the logits or from the table of risk groups, whichever is more precise."""
    if not answers:
        return None
    outline, concordance = outline_of(study, plan, answers)
    routes = [risk_groups.mean_risk(outline, concordance)]
    if answer := answers.one(Bins):
        table = risk_groups.tables(outline, Layout.of(answer.public), answer.total, answer.noise)[-1]
        routes.append(risk_groups.of_table(outline, table, concordance, study.flag_from())["mean_risk"])
    draws = min(routes, key=lambda own: np.ptp(risk_groups.ends(own)))
    return BaseRate(*np.clip([draws[0], *risk_groups.ends(draws)], 1e-4, 1 - 1e-4).tolist())


def _samples(rows: np.ndarray) -> Samples:
    keys, quality = pd.DataFrame({"patient_id": range(len(rows))}), np.ones((len(rows), QUALITY_INDICATORS))
    return Samples(keys, rows.astype(np.float32), np.zeros(len(rows), np.int8), quality=quality)
