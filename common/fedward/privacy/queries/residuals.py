"""Residuals of the training patients, from which the server corrects the model's intercept and slope."""

import numpy as np

from fedward.privacy.queries import Public, Query
from fedward.samples import Samples
from fedward.study.schema import Study

# Newton steps of the calibration. One does not reach an intercept or a slope that is far off.
CALIBRATION_STEPS = 2
# Under shared noise a step is lost with its key holder, so there are more.
_SPARE_STEPS = 2
# A typical patient's residuals are far below the clip. This lifts them above the noise, and clips a few.
_GAIN = 2.5
# The curvature needs less precision than the gradient.
CURVATURE_GAIN = 0.7
_BASELINE_GAIN = 0.6


class Residuals(Query):
    name = "residuals"
    what = "A few sums of residuals, which calibrate the model"
    test = False
    fewest = 4  # or the clip would hide single confident mistakes

    def share(self, study: Study) -> float:
        return study.privacy.calibration_share

    def releases(self, study: Study) -> int:
        steps = CALIBRATION_STEPS + 1 if study.horizons else CALIBRATION_STEPS  # a baseline starts far off
        return steps + _SPARE_STEPS if study.privacy.noise == "shared" else steps

    def length(self, public: Public) -> int:
        return 5 + 2 * len(public.hazard.baseline)

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        """The likelihood's gradient in the intercept and in a factor on the logits, and its three curvatures.

        For time to event there follow the gradient in the baseline, and each interval's expected events.
        """
        found = public.hazard.derivatives(logits + public.intercept, samples)
        powers = np.vander(logits, 3, increasing=True)
        gradient, curvature = found.score[:, None] * powers[:, :2], CURVATURE_GAIN * found.curvature[:, None] * powers
        baseline = np.hstack([found.observed - found.expected, CURVATURE_GAIN * found.expected])
        return _GAIN * np.hstack([gradient, curvature, _BASELINE_GAIN * baseline])


QUERY = Residuals()
