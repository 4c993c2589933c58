"""One step of a model's calibration."""

from typing import TYPE_CHECKING

import numpy as np

from fedward.privacy.plan import RESIDUALS
from fedward.privacy.queries.residuals import Residuals
from fedward.reports import calibration
from fedward.training.build import build
from fedward_proto import codec

if TYPE_CHECKING:
    from fedward_server.tasks.train import Coordinator


def calibrate(run: "Coordinator", step: int) -> None:
    state, block, arrays = run.state, run.last, run.state.arrays
    model = build(run.study, block).load(arrays[block])
    # Logits about 0 keep the intercept and the slope apart, and the residuals inside the clip.
    level = model.level()
    weights = codec.pack(model.shifted(-level).weights(), codec.WEIGHTS)
    request = run.request(RESIDUALS, block=block, weights=weights, intercept=state.intercept + level, step=step)
    public = codec.public(run.study, request)
    if not (mean := run.means([request], [Residuals().length(public)])[0]):
        return
    noise = mean.noise * run.plan[RESIDUALS].noise
    found = calibration.correction(mean.values, noise, arrays.get(f"{block}/doubt", calibration.PRIOR_COVARIANCE))
    arrays[block] = model.scaled(found.factor).shifted(level).weights()
    arrays[f"{block}/doubt"] = found.covariance
    arrays[f"{block}/corrections"] = arrays.get(f"{block}/corrections", np.zeros(1)) + 1
    state.intercept += found.shift
    if run.study.horizons:
        covariance = f"{block}/baseline covariance"
        ratios, arrays[covariance] = calibration.baseline_ratios(
            public.hazard, mean.values, noise, arrays.get(covariance)
        )
        run.baseline, shift = public.hazard.with_rates(ratios)
        state.intercept += shift
