"""The test samples, counted by risk group and outcome. Each count gets the whole noise, so small studies have few."""

from typing import NamedTuple

import numpy as np

from fedward.errors import Refusal
from fedward.privacy.queries import Public, TestQuery
from fedward.samples import Samples
from fedward.study.endpoint import CENSORED, COMPETING, EVENT, Labelled
from fedward.study.schema import Study

MOST_GROUPS = 41
MOST_PARTS = 4


class Layout(NamedTuple):
    """What the query is `given`: the parts into which the time between two horizons is cut, and the groups' edges."""

    parts: int
    edges: np.ndarray  # logits

    def given(self) -> tuple[float, ...]:
        return float(self.parts), *self.edges.tolist()

    @classmethod
    def of(cls, public: Public) -> "Layout":
        parts, *edges = public.given or (1,)
        if not 1 <= parts <= MOST_PARTS or len(edges) >= MOST_GROUPS:
            raise Refusal("A table of risks has too many cells.")
        return cls(int(parts), np.sort(edges))

    def ends(self, study: Labelled) -> np.ndarray:
        """The last day of each interval."""
        horizons = np.array([0, *study.horizons])
        return np.interp(
            np.arange(1, len(study.horizons) * self.parts + 1) / self.parts, range(len(horizons)), horizons
        )

    def outcomes(self, study: Labelled) -> int:
        """No and yes. For time to event: followed to the end, and then each reason for leaving in each interval."""
        return 1 + len(reasons(study)) * len(self.ends(study)) if study.horizons else 2

    def size(self, study: Labelled) -> int:
        return (len(self.edges) + 1) * self.outcomes(study)

    def cells(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        """Each sample's place in [groups, outcomes]."""
        study, outcome = public.study, samples.label.astype(int)
        if samples.follow_up is not None:
            (days, status), ends = samples.follow_up.T, self.ends(study)
            interval = np.searchsorted(ends, days + 0.25 * (status == CENSORED))  # they were followed for that day
            reason = np.select([status == each for each in reasons(study)], range(len(reasons(study))))
            outcome = np.where(interval < len(ends), 1 + reason * len(ends) + interval, 0)
        return np.searchsorted(self.edges, logits + public.intercept, side="right") * self.outcomes(study) + outcome


def reasons(study: Labelled) -> list[int]:
    return [EVENT, CENSORED, COMPETING] if study.endpoint.competing else [EVENT, CENSORED]


def counted(cells: np.ndarray, length: int) -> np.ndarray:
    return (cells[:, None] == np.arange(length)).astype(float)


class Bins(TestQuery):
    name = "bins"
    what = "Test patients' risks, counted in a few groups by outcome"
    never_negative = True

    def share(self, study: Study) -> float:
        return 0.23

    def length(self, public: Public) -> int:
        return Layout.of(public).size(public.study)

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        return counted(Layout.of(public).cells(samples, logits, public), self.length(public))


QUERY = Bins()
