"""The statistics that a run releases. A query says what each sample contributes, and the gate does the rest.

A file here with a `QUERY` is in every plan that it `applies` to.
"""

import copy
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fedward.plugins import found_in
from fedward.samples import Samples
from fedward.study.schema import Study
from fedward.training.hazard import Hazard


class Public(NamedTuple):
    """What a query may know besides one sample: the study, and what the server says of the model."""

    study: Study
    intercept: float = 0.0
    centre: float = 0.5
    threshold: float = 0.5
    baseline: tuple[float, ...] = ()
    # Numbers that are particular to the query, and which of its releases this is.
    given: tuple[float, ...] = ()
    step: int = 0
    # The site's own noised answer to the query that this one `reads`, and then its noised size.
    own: tuple[float, ...] = ()

    @property
    def hazard(self) -> Hazard:
        return Hazard(self.study, self.baseline)


class Query:
    """The gate sums each patient's rows, clips that to an L2 norm of 1, sums over patients and adds the noise."""

    name: str
    # For the table of what leaves.
    what: ClassVar[str]
    # Whether it reads the test patients, or else the training patients.
    test: bool = True
    # Whether it reads a model's logits. If not, it is given zeros.
    scored: ClassVar[bool] = True
    # A patient's rows are divided by their number, or by this if it is more.
    fewest: ClassVar[int] = 1
    # Whether every patient counts once, as the mean of their rows, whatever `privacy.samples_per_patient` is.
    by_patient: ClassVar[bool] = False
    # Whether negative values are cut to 0. Replacing a patient's rows then moves the sum by the root of 2, and not 2.
    never_negative: ClassVar[bool] = False
    # Whether every patient weighs the same in the sum over sites. If not, sites are weighted as in training.
    plain: ClassVar[bool] = False
    # A query whose answer this one gets as `Public.own`. Only one that always has the site's full noise can be read.
    reads: ClassVar[str] = ""

    def applies(self, study: Study) -> bool:
        return True

    def in_study(self, study: Study) -> Self:
        return self

    def example(self, study: Study) -> Public:
        """What a server might tell it. The audit asks with this."""
        return Public(study)

    def share(self, study: Study) -> float:
        """Its weight in the budget of its patients. The other releases on them weigh 1 together."""
        return 0.1

    def releases(self, study: Study) -> int:
        return 1

    def length(self, public: Public) -> int:
        raise NotImplementedError

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        """[samples, length]. `logits` are without the intercept. A row must not depend on other patients."""
        raise NotImplementedError

    def of_patient(self, total: np.ndarray) -> np.ndarray:
        """What a patient adds, from the weighted sum of their rows. The gate then clips it."""
        return total

    def derived(self, noised: np.ndarray, size: float) -> np.ndarray:
        """Further terms for the sum over sites, from a site's answer and its noised size, if it `has_full_noise`."""
        return np.zeros(0)

    def summarise(self, mean: np.ndarray, noise: float) -> Any:
        """For `statistics` in summary.json, from the sum for each training patient, and the deviation of its noise."""
        return {"mean": mean.tolist(), "noise": noise}


class TestQuery(Query):
    """A part of the private test (reports/noised.py). Some read the training patients, who are more."""

    plain = True

    def in_study(self, study: Study) -> Self:
        """In a vertical study those would take much of the fusion's budget, so there all read the test patients."""
        own = copy.copy(self)
        own.test = self.test or study.kind == "vertical"
        return own


def queries(study: Study) -> list[Query]:
    return [query.in_study(study) for query in found_in(__name__, "QUERY").values() if query.applies(study)]
