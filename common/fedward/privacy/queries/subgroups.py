"""The table of `bins` once more for each level of a subgroup. Each of the study's subgroups takes one release."""

import numpy as np

from fedward.errors import Refusal
from fedward.privacy.queries import Public, TestQuery
from fedward.privacy.queries.bins import Layout, counted
from fedward.samples import Samples
from fedward.study.schema import Study


class Subgroups(TestQuery):
    name = "subgroups"
    what = "Test patients' risks, counted in a few groups by outcome, for each subgroup that the study names"
    never_negative = True

    def applies(self, study: Study) -> bool:
        return bool(study.subgroups)

    def share(self, study: Study) -> float:
        return 0.2 + 0.1 * len(study.subgroups)

    def releases(self, study: Study) -> int:
        return len(study.subgroups)

    def length(self, public: Public) -> int:
        return _levels(public) * Layout.of(public).size(public.study)

    def rows(self, samples: Samples, logits: np.ndarray, public: Public) -> np.ndarray:
        layout, unknown = Layout.of(public), np.full(len(samples), _levels(public) - 1)
        level = unknown if samples.subgroups is None else samples.subgroups[:, public.step].astype(int)
        return counted(level * layout.size(public.study) + layout.cells(samples, logits, public), self.length(public))


def _levels(public: Public) -> int:
    if public.step >= len(public.study.subgroups):
        raise Refusal("The approved study has no such subgroup.")
    return len(list(public.study.subgroup_levels().values())[public.step])


QUERY = Subgroups()
