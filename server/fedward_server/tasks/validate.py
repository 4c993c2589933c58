"""`validate`: the private test of a finished model, over all sites and at each. Nothing is trained."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedward.reports import noised
from fedward.reports.answers import Answer
from fedward.study.inputs import scoring_study
from fedward.study.load import parse_study
from fedward.study.schema import FUSION, Study
from fedward.study.task import VALIDATE
from fedward_proto.payloads_pb2 import Request
from fedward_server.checkpoint import FILE, Checkpoint
from fedward_server.federation import Federation
from fedward_server.tasks import assess
from fedward_server.tasks.train import Coordinator, Mean
from fedward_server.tasks.untrained import Untrained

_POOLED_ONLY = ("calibration", "roc", "subgroups", "by_horizon")


class Validating(Untrained):
    """The checkpoint starts with the model's weights and, unless this study trained it, its settings."""

    task = VALIDATE

    @cached_property
    def study(self) -> Study:
        if not self.state.model:
            return super().study
        return scoring_study(self.charter.study, parse_study(self.state.model["study"], "The model"))

    def conduct(self, *, synthetic: bool = False) -> None:
        from fedward.reports.validation import write_validation

        state = self.state
        self.once("admit", self.admit)
        self.test(synthetic=synthetic)
        self.once("report", lambda: write_validation(self.folder, self.study, state.summary))
        model: dict[str, Any] = {"block": self.last, "weights": self.weights(self.last), "intercept": state.intercept}
        self.deliver(self.request("finish", summary=json.dumps(state.summary), **model))

    def test(self, *, synthetic: bool = False) -> None:
        if self.is_vertical:
            self.once("align", self.align)
        self.once("sizes", lambda: self.ask_sizes(self.first_blocks))
        if self.is_vertical:
            self.once("evidence", self.send_evidence)
            self.once("fusion size", lambda: self.ask_sizes([FUSION]))
        self.once("evaluate", partial(self.evaluate, synthetic=synthetic))

    def evaluate(self, *, synthetic: bool) -> None:
        state, answers = self.state, assess.ask_test(self)
        tested = [site for site in state.sites[self.last] if all(site in state.summed[name] for name in answers)]
        found: dict[str, Any] = {
            "threshold": self.study.flag_from(),
            "test": noised.figures(self.study, self.plan, answers),
        }
        found["test_by_site"] = [self._of_site(site, answers) for site in tested] if self._opens_parts(tested) else []
        found["model"] = {key: value for key, value in state.model.items() if key != "study"}
        state.summary = self.heading(state.members if self.is_vertical else tested, synthetic=synthetic) | found

    def means(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Mean | None]:
        """With each sum, the checkpoint gets its sites and their parts of it."""
        (request,), found = requests, super().means(requests, lengths)
        if mean := found[0]:
            self.state.arrays |= self._parts(request, mean.sites, lengths[0])
            self.state.summed[f"{request.task} {request.step}"] = mean.sites
        return found

    def _opens_parts(self, sites: list[str]) -> bool:
        return len(sites) > 1 and self.study.federation.topology == "star"

    def _parts(self, request: Request, sites: list[str], length: int) -> dict[str, np.ndarray]:
        """Each site's own sum, which has its full noise. It is the stored answer, so it costs nothing more."""
        federation, found = self.federation, {}
        if self._opens_parts(sites):
            whole = self.divisor(self.last, list(self.state.sizes[self.last]))
            for site in sites:
                request.key.CopyFrom(federation.key_from(self.holders()))
                part, added = federation.add(federation.ask([site], request), length=length, need=0)
                opened = federation.open(Request(task="decrypt", sums={"": part}), length, need=0) if added else None
                if opened is not None:
                    found[f"{request.task} {request.step} at {site}"] = opened * whole
        return found

    def _of_site(self, site: str, answers: dict[str, Answer]) -> dict[str, Any]:
        own = {}
        for name, answer in answers.items():
            if (total := self.state.arrays.get(f"{name} at {site}")) is None:
                return {"site": site, "exact": False, "auroc": None, "note": "its own part could not be opened"}
            own[name] = answer._replace(
                total=total, noise=self.plan[answer.name].noise, sizes=(self.state.sizes[self.last][site],)
            )
        figures = noised.figures(self.study, self.plan, own)
        return {"site": site} | {key: value for key, value in figures.items() if key not in _POOLED_ONLY}


class WithTestSites(Coordinator):
    """`split.by: site`. The other sites train, and the test sites then validate their model."""

    def __init__(self, federation: Federation, state: Checkpoint, folder: Path, assets: Path) -> None:
        held_out, self._everyone = federation.charter.study.split.test_sites, federation
        super().__init__(_among(federation, federation.nodes.keys() - set(held_out)), state, folder, assets)
        path = folder / "test-sites"
        own = Checkpoint.load(path) if (path / FILE).exists() else Checkpoint(state.id, state.fingerprint, 0, 0)
        self._testing = partial(Validating, _among(federation, held_out), own, path, assets)

    def admit(self) -> None:
        """A test site that refuses stops the run before anything is spent."""
        testing = self._testing()
        testing.once("admit", testing.admit)
        super().admit()

    def finish(self) -> None:
        state, own = self.state, self._testing().state
        if "test_sites" not in state.summary:
            own.arrays |= {self.last: state.arrays[self.last], f"{self.last}/baseline": self.baseline}
            own.intercept, own.linear_only = state.intercept, state.linear_only
            testing = self._testing()
            if "sizes" not in own.steps_done:  # a site that has joined again since has forgotten the run
                testing.admit()
            testing.test()
            for key in ("releases", "leaves"):
                listed = state.summary["privacy"][key]
                tested = [
                    row | {"patients": "test"} if key == "releases" else row for row in own.summary["privacy"][key]
                ]
                listed += [row for row in tested if row not in listed]
            state.summary |= {key: own.summary[key] for key in ("test", "test_by_site")}
            state.summary["test_sites"] = own.summary["site_names"]
            state.summary["absent_sites"] += own.summary["absent_sites"]
        state.members += [site for site in own.members if site not in state.members]
        self.federation, self.charter = self._everyone, self._everyone.charter
        super().finish()


def _among(federation: Federation, sites: Collection[str]) -> Federation:
    """The same run, with only these sites in its roster and its quorum."""
    part = copy.copy(federation)
    part.charter = replace(
        federation.charter, roster={s: m for s, m in federation.charter.roster.items() if s in sites}
    )
    part.nodes = {site: federation.nodes[site] for site in part.charter.roster}
    return part
