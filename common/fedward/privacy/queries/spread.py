"""A first, rough look at the logits and the outcomes, from which the test's other queries are set up."""

import numpy as np
from scipy.special import ndtr

from fedward.privacy import working_model
from fedward.privacy.queries import Public, TestQuery
from fedward.samples import Samples
from fedward.study.schema import Study

# A row has an L2 norm of at most 1.
CLASS_GAIN, MOMENT_GAINS = 0.7, np.array([0.55, 0.45])


class Spread(TestQuery):
    """It is `given` a centre and a scale for the logits, and a gain."""

    name = "spread"
    what = "Counts by outcome, and the mean and spread of the risks"
    test = False

    def share(self, study: Study) -> float:
        return 0.12 if self.test else 0.02

    def example(self, study: Study) -> Public:
        return Public(study, given=(0, 1, 1))

    def length(self, public: Public) -> int:
        return working_model.class_count(public.study) + 2

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        centre, scale, gain = public.given
        counted = np.eye(self.length(public) - 2)[working_model.classes(public.study, samples)]
        return gain * np.hstack(
            [CLASS_GAIN * counted, MOMENT_GAINS * moments(logits + public.intercept, centre, scale)]
        )


def moments(logits: np.ndarray, centre: float, scale: float) -> np.ndarray:
    """[samples, 2], each from -1 to 1. For normal logits of that centre and scale, both have a mean of 0."""
    rank = 2 * ndtr((logits - centre) / scale) - 1
    return np.column_stack([rank, 1.5 * rank**2 - 0.5])


QUERY = Spread()
