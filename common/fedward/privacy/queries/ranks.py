"""The AUROC or the concordance within sites, as a sum over patients.

Both count pairs of samples, and a row may not depend on other patients. So each sample is paired with a working model
of its site instead. That is the U-statistic's influence function (DeLong and others 1988), and the sum of its terms is
one Newton step from the model's concordance to the site's.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from fedward.privacy import working_model
from fedward.privacy.queries import Public, TestQuery
from fedward.privacy.queries.profile import CLASS_GAIN, Profile
from fedward.privacy.working_model import WorkingModel
from fedward.samples import Samples
from fedward.study.schema import Study

STEPS = 2
# On a patient's term and on its square, which gives the sampling variance.
TERM_GAIN, SQUARE_GAIN = 0.95, 0.31
# A site whose mean rank has more noise than this makes little use of it.
_USELESS = 0.5
RANK_DEVIATION = 12**-0.5


class Anchors(NamedTuple):
    """How a site turns its own noised profile into its working model. A rank is as in `spread.moments`."""

    # The profile's own centre, scale and event rate, and what a patient adds to it for a unit of event and of rank.
    centre: float
    scale: float
    stated_rate: float
    event_gain: float
    rank_gain: float
    # The standard deviation of its noise.
    noise: float
    # Over all sites: the event rate and the mean rank, their variances between sites, and the ranks' deviation within.
    rate: float
    rank: float
    rate_variance: float
    rank_variance: float
    rank_deviation: float

    def errors(self, size: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The noise in the event rate and in the mean rank of a site of this size."""
        return np.asarray(self.noise / (self.event_gain * size)), np.asarray(self.noise / (self.rank_gain * size))

    def trust(self, size: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """How far a site's model moves to its own event rate and mean rank, and how much of the rest is subtracted."""
        rate, rank = self.errors(size)
        return (
            self.rate_variance / (self.rate_variance + rate**2 + 1e-12),
            self.rank_variance / (self.rank_variance + rank**2 + 1e-12),
            1 / (1 + (rank / _USELESS) ** 4),
        )


class Step(NamedTuple):
    """What the query is `given`."""

    concordance: float
    # Of the logits within a class of outcomes.
    deviation: float
    # A patient's term is clipped to this.
    clip: float
    anchors: Anchors
    shares: np.ndarray

    def given(self) -> tuple[float, ...]:
        return tuple(map(float, [*self[:3], *self.anchors, *self.shares]))

    @classmethod
    def of(cls, public: Public) -> "Step":
        first, anchors, shares = np.split(np.array(public.given), [3, 3 + len(Anchors._fields)])
        if len(shares) != working_model.class_count(public.study):
            raise ValueError("The ranks were given a model of another outcome.")
        return cls(first[0], first[1], first[2], Anchors(*anchors), shares)


class Ranks(TestQuery):
    name = "ranks"
    what = "How well the test patients are ranked among those of their own site"
    reads = Profile.name

    def share(self, study: Study) -> float:
        return 0.72

    def releases(self, study: Study) -> int:
        return STEPS

    def example(self, study: Study) -> Public:
        shares = working_model.with_rate(np.ones(working_model.class_count(study)), study.event_rate)
        anchors = Anchors(0, 1, study.event_rate, 1, 1, 1, study.event_rate, 0, 0, 0, 0.5)
        return Public(study, given=Step(0.7, 1, 0.05, anchors, shares).given())

    def length(self, public: Public) -> int:
        return 2

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        step = Step.of(public)
        rate, rank, rest = _of_the_site(step.anchors, public.own)
        model = WorkingModel(working_model.with_rate(_own_shares(step, public.own), rate), step.concordance)
        own = working_model.classes(public.study, samples, working_model.PARTS)
        standard = (logits + public.intercept - _mean_logit(model, step, rank)) / step.deviation
        terms = model.terms(own, standard) - model.leads[own] * rest
        return np.column_stack([terms / step.clip, np.zeros(len(terms))])

    def of_patient(self, total: np.ndarray) -> np.ndarray:
        term = min(max(total[0], -1), 1)
        return np.array([TERM_GAIN * term, SQUARE_GAIN * term**2])


def _of_the_site(anchors: Anchors, own: tuple[float, ...]) -> tuple[float, float, float]:
    """The event rate and mean rank of its working model, and how far its own mean rank is above that, from 0 to 1.

    The model is shrunk toward all sites'. Subtracting the rest keeps differences between sites out of the sum.
    """
    if not own:
        return anchors.rate, anchors.rank, 0.0
    events, ranks, *_, size = own
    rate = anchors.stated_rate + events / (anchors.event_gain * size) - anchors.rate
    rank = ranks / (anchors.rank_gain * size) - anchors.rank
    of_rate, of_rank, subtracted = anchors.trust(size)
    rest = subtracted * (1 - of_rank) * rank * RANK_DEVIATION / anchors.rank_deviation
    rate = np.clip(anchors.rate + of_rate * rate, anchors.rate / 20, 1 - (1 - anchors.rate) / 20)
    return float(rate), float(anchors.rank + of_rank * rank), float(rest)


def _own_shares(step: Step, own: tuple[float, ...]) -> np.ndarray:
    """Sites differ in their follow-up too."""
    if len(own) < len(step.shares) + 4:
        return step.shares
    divisor = CLASS_GAIN * step.anchors.rank_gain * own[-1]
    return working_model.shrunk(np.array(own[3:-1]) / divisor, step.anchors.noise / divisor, step.shares)


def _mean_logit(model: WorkingModel, step: Step, rank: float) -> float:
    """At which the model's samples have this mean rank."""
    blur = np.hypot(step.anchors.scale, step.deviation)
    shifts = np.linspace(-3, 3, 121) * np.hypot(blur, step.deviation * model.deviation)
    ranks = 2 * ndtr((shifts[:, None] + step.deviation * model.means) / blur) @ model.shares - 1
    return step.anchors.centre + float(np.interp(np.clip(rank, -0.98, 0.98), ranks, shifts))


QUERY = Ranks()
