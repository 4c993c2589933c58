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
        return 3

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        centre, scale, gain, rate = public.given
        event = working_model.had_event(samples) - rate
        return np.column_stack([event, moments(logits + public.intercept, centre, scale)]) * gains(gain, rate)

    def derived(self, noised: np.ndarray, size: float) -> np.ndarray:
        event, rank, _ = noised
        return np.array([event * event, event * rank, rank * rank]) / (size + DAMPING)


def gains(gain: float, rate: float) -> np.ndarray:
    """At a `gain` of 1, a row has an L2 norm of at most 1."""
    return gain * np.array([0.65 / max(rate, 1 - rate), 0.67, 0.35])


QUERY = Profile()
