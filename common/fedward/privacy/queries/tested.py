"""The numbers of test patients without and with the event."""

import numpy as np

from fedward.privacy.queries import Public, TestQuery
from fedward.samples import Samples
from fedward.study.schema import Study


class Tested(TestQuery):
    name = "tested"
    what = "The numbers of test patients without and with the event"
    never_negative = True

    def share(self, study: Study) -> float:
        return 0.05

    def length(self, public: Public) -> int:
        return 2

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        return np.eye(2)[samples.label]

    def of_patient(self, total: np.ndarray) -> np.ndarray:
        return np.array([total[1] <= 0, total[1] > 0], float)


QUERY = Tested()
