"""A site's own event rate and mean rank, with which its patients are compared among themselves.

The site reads its own answer, so that has its full noise also where sites share the rest.
"""

import numpy as np

from fedward.privacy import working_model
from fedward.privacy.queries import Public, TestQuery
from fedward.privacy.queries.spread import moments
from fedward.samples import Samples
from fedward.study.schema import Study

# A site's products are divided by its size and this, so that the smallest sites' noise does not drown the rest.
DAMPING = 40
# For time to event there follow counts by class of outcome, with this part of the gain on the rank.
CLASS_GAIN = 0.6


class Profile(TestQuery):
    """It is `given` a centre and a scale for the logits, a gain, and an event rate."""

    name = "profile"
    what = "The event rate and the mean and spread of the risks, and how far sites differ in them"
    test = False

    def share(self, study: Study) -> float:
        return 0.12 if self.test else 0.08

    def example(self, study: Study) -> Public:
        return Public(study, given=(0, 1, 1, study.event_rate))

    def length(self, public: Public) -> int:
        return 3 + working_model.class_count(public.study) if public.study.horizons else 3

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        centre, scale, gain, rate = public.given
        event = working_model.had_event(samples) - rate
        rows = np.column_stack([event, moments(logits + public.intercept, centre, scale)]) * gains(gain, rate)
        if not public.study.horizons:
            return rows
        counted = np.eye(self.length(public) - 3)[working_model.classes(public.study, samples)]
        return np.hstack([rows, CLASS_GAIN * gains(gain, rate)[1] * counted])

    def derived(self, noised: np.ndarray, size: float) -> np.ndarray:
        event, rank = noised[:2]
        return np.array([event * event, event * rank, rank * rank]) / (size + DAMPING)


def gains(gain: float, rate: float) -> np.ndarray:
    """At a `gain` of 1, these three values of a row have an L2 norm of at most 1."""
    return gain * np.array([0.65 / max(rate, 1 - rate), 0.67, 0.35])


QUERY = Profile()
