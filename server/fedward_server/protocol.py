"""A run, from admitting the sites to handing them the model. A step that is done is never repeated."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path

import numpy as np
from scipy.special import logit

from fedward.errors import Refusal
from fedward.evaluation import convergence, noised
from fedward.evaluation.exact import Results
from fedward.models.build import build
from fedward.models.trained import Model
from fedward.privacy.accounting import Mechanism, epsilon
from fedward.privacy.plan import BINS, RESIDUALS, make_plan, size_of, training_of
from fedward.privacy.statement import bounded, statement
from fedward.privacy.statistics import BIN_COUNT
from fedward.study.charter import REHEARSAL
from fedward.study.schema import FUSION, VerticalStudy
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server import fedavg, vertical
from fedward_server.checkpoint import FILE, Checkpoint
from fedward_server.federation import Federation, Refused

_LARGEST_SIZE = 1e10

log = logging.getLogger("fedward")


class Coordinator:
    def __init__(self, federation: Federation, state: Checkpoint, folder: Path, assets: Path) -> None:
        self.federation, self.state, self.folder, self.assets = federation, state, folder, assets
        self.charter, self.study = federation.charter, federation.charter.study
        self.plan = make_plan(self.study, state.rounds)
        self.first_blocks = [block for block in self.study.blocks() if block != FUSION or not self.is_vertical]
        self.last = self.charter.last_block

    @property
    def is_vertical(self) -> bool:
        return isinstance(self.study, VerticalStudy)

    def conduct(self, *, synthetic: bool = False) -> None:
        if self.state.last_round:
            self.federation.audit.write_once(self.state.id, self.state.last_round)
        self._once("admit", self.admit)
        if self.is_vertical:
            self._once("align", self.align)
        self._once("sizes", lambda: self.ask_sizes(self.first_blocks))
        self.train(self.first_blocks)
        if self.is_vertical and not self.study.joint:
            self._once("evidence", self.send_evidence)
            self._once("fusion size", lambda: self.ask_sizes([FUSION]))
            self.train([FUSION])
        if self.study.recalibrate:
            self._once("calibrate", self.calibrate)
        if self.study.threshold == "youden":
            self._once("threshold", self.choose_threshold)
        self._once("evaluate", lambda: self.evaluate(synthetic=synthetic))
        self.finish()

    def admit(self) -> None:
        """Each site checks the run against its approval and its cap. Nothing is spent yet."""
        asked = self.federation.ask(list(self.charter.roster), Request(task="open", round=self.state.rounds))
        need = len(self.charter.roster) if self.is_vertical else self.federation.quorum(self.last)
        replies = self.federation.replies(asked, need=need, patient=True, unanimous=True)
        self.state.members = list(replies)
        self.state.allow_exact = [site for site, reply in replies.items() if reply.allows_exact]
        self.state.sites = {b: [s for s in self.charter.sites_of(b) if s in replies] for b in self.study.blocks()}
        self.state.intercept = float(logit(self.study.event_rate))
        for block in self.study.blocks():
            given = self.state.arrays.get(block)
            fedavg.start(self.state.arrays, block, build(self.study, block).weights() if given is None else given)

    def align(self) -> None:
        try:
            assigned = vertical.match(self.federation, self.state.sites)
        except Refused:
            if "match" not in self.state.steps_done:  # nothing is spent: the next attempt is a new run, on fresh data
                (self.folder / FILE).unlink()
            raise
        self._once("match", lambda: None)
        self.state.sites |= vertical.hand_over(self.federation, assigned)

    def ask_sizes(self, blocks: Sequence[str]) -> None:
        """A site that gives no size is out of the whole run. A vertical study cannot do without any."""
        asked = {
            block: self.federation.ask(self.state.sites[block], Request(task="size", block=block)) for block in blocks
        }
        for block in blocks:
            need = len(self.state.sites[block]) if self.is_vertical else self.federation.quorum(block)
            replies = self.federation.replies(asked[block], need=need, check=_check_size, patient=True)
            self.state.sizes[block] = {site: reply.size for site, reply in replies.items()}
            self.state.sites[block] = list(self.state.sizes[block])

    def train(self, blocks: Sequence[str]) -> None:
        """The round loop. The blocks train side by side."""
        state, rounds = self.state, self.plan[training_of(blocks[0])].releases
        first, started = state.rounds_done.get(blocks[0], 0) + 1, time.monotonic()
        for round_ in range(first, rounds + 1):
            sites = (self._joint_round if self.study.joint else self._round)(blocks, round_, rounds)
            spent = self._spent(state.rounds_done)
            state.last_round = {"round": round_, "blocks": list(blocks), "sites": sorted(sites)}
            state.last_round["epsilon"] = bounded(spent)
            state.save(self.folder)
            self.federation.audit.write(state.id, state.last_round)
            left = timedelta(seconds=round((time.monotonic() - started) / (round_ - first + 1) * (rounds - round_)))
            name = "Fusion round" if self.is_vertical and FUSION in blocks else "Round"
            cost = (
                "epsilon unbounded" if bounded(spent) is None else f"epsilon {spent:.2f} of {self.plan.epsilon():.2f}"
            )
            log.info("%s %d/%d  %d site(s)  %s  %s left", name, round_, rounds, len(sites), cost, left)

    def send_evidence(self) -> None:
        vertical.send_evidence(self.federation, self.state.sites, {b: self._weights(b) for b in self.first_blocks})

    def choose_threshold(self) -> None:
        from fedward.research import youden

        job = self.state.sites[self.last], self._scoring("validation"), youden.LENGTH
        found = youden.threshold(self.federation.secure_sums({self.last: job}, self._holders())[self.last][0])
        if found is None:
            log.warning("The validation set does not have both outcomes, so the threshold is the event rate.")
        self.state.threshold = found

    def calibrate(self) -> None:
        ((residuals, factor, _),) = self._means([self._scoring("residuals")], [2])
        self.state.intercept += noised.intercept_correction(residuals, factor * self.plan[RESIDUALS].noise)

    def evaluate(self, *, synthetic: bool) -> None:
        from fedward.evaluation.summary import summarise

        state, study = self.state, self.study
        ((bins, factor, sites),) = self._means([self._scoring("bins")], [2 * BIN_COUNT])
        tested = study.split.test / (1 - study.split.test) / self._sampling_variance(sites)
        test = noised.from_bins(bins, factor * self.plan[BINS].noise, tested, study.event_rate)
        state.summary = {
            "study": study.name,
            "run": state.id,
            "fingerprint": state.fingerprint,
            "synthetic": synthetic or state.id.startswith(REHEARSAL),
            "rounds_completed": state.rounds,
            "sites": len(state.members),
            "site_names": state.members,
            "privacy": self._privacy(),
            "epsilon_by_round": self._epsilon_by_round(),
            "convergence": convergence.distances(state.arrays, study),
            "test": test,
        }
        threshold = state.summary["threshold"] = self._model().threshold
        if set(state.sites[self.last]) <= set(state.allow_exact) and (exact := self._exact()):
            vector, sites = exact
            state.summary |= summarise(study, Results.unpack(study, vector), threshold) | {"noised_test": test}
            state.summary["privacy"]["outside_epsilon"].append(
                f"The exact test results and the cohort table, pooled over the {len(sites)} site(s) that were tested. "
                "Each allowed them. They did not steer the model."
            )

    def finish(self) -> None:
        """Write the outputs, and give the model to every site that does not have it yet."""
        from fedward.evaluation.report import write_report

        state, study = self.state, self.study
        self._once("model", lambda: self._model().save(self.folder / "model"))
        weights, summary = b"".join(map(self._weights, study.blocks())), json.dumps(state.summary, indent=1)
        request = Request(task="finish", weights=weights, intercept=state.intercept, summary=summary)
        self._once("report", lambda: write_report(self.folder, study, state.summary))
        asked = self.federation.ask([site for site in state.members if site not in state.delivered], request)
        confirmed = {*state.delivered, *self.federation.replies(asked, need=0)}
        state.delivered = [site for site in state.members if site in confirmed]
        state.save(self.folder)

    def _model(self) -> Model:
        state, study = self.state, self.study.with_threshold(self.state.threshold)
        blocks = {block: build(study, block).load(state.arrays[block]) for block in study.blocks()}
        return Model(
            study, blocks, state.intercept, state.id, state.summary["privacy"], self.assets, self.charter.assets
        )

    def _round(self, blocks: Sequence[str], round_: int, rounds: int) -> set[str]:
        """Update each block by its sites' mean, and return the sites that took part."""
        state = self.state
        requests = [Request(task="train", block=b, round=round_, weights=self._weights(b)) for b in blocks]
        means = self._means(requests, [len(state.arrays[block]) for block in blocks])
        for block, (update, factor, sites) in zip(blocks, means, strict=True):
            training = self.study.blocks()[block]
            gain = len(sites) if training.aggregation == "sum" else 1
            update = update * gain * fedavg.damping(gain * factor * self.plan.run_noise(block), training, rounds)
            fedavg.apply(state.arrays, block, update, training, round_=round_, rounds=rounds)
            convergence.record(state.arrays, self.study, block)
            state.rounds_done[block] = round_
        return {site for *_, sites in means for site in sites}

    def _joint_round(self, encoders: Sequence[str], round_: int, rounds: int) -> set[str]:
        """The encoders learn from the last round's fused logits, and then the fusion from their new embeddings."""
        if round_ > 1:
            vertical.send_fused_logits(self.federation, self.state.sites, self._weights(FUSION))
        sites = self._round(encoders, round_, rounds)
        self.send_evidence()
        if FUSION not in self.state.sizes:
            self.ask_sizes([FUSION])
        return sites | self._round([FUSION], round_, rounds)

    def _exact(self) -> tuple[np.ndarray, list[str]] | None:
        """The pooled exact results. They have no noise, so two sums over different sites would give one site's away."""
        state = self.state

        def fix(sites: list[str]) -> None:
            if state.exact_sites not in ([], sites):
                raise Refused("A site of their sum was lost, and a second sum without it would show its own results.")
            state.exact_sites = sites
            state.save(self.folder)

        job = state.exact_sites or state.sites[self.last], self._scoring("exact"), Results.packed_length(self.study)
        try:
            return self.federation.secure_sums({self.last: job}, self._holders(), fix)[self.last]
        except Refused as error:
            log.warning("The report will have no exact test results. %s", error)
            return None

    def _once(self, step: str, action: Callable[[], object]) -> None:
        if step not in self.state.steps_done:
            action()
            self.state.steps_done.append(step)
            self.state.save(self.folder)

    def _means(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[tuple[np.ndarray, float, list[str]]]:
        """For each request: the weighted mean a patient, the factor on one site's noise in it, and its sites."""
        jobs = {}
        for request, length in zip(requests, lengths, strict=True):
            request.sizes.update(self.state.sizes[request.block])
            share = self.study.federation.participation if request.task == "train" else 1
            seed = f"{self.state.id} {request.block} {request.round}"
            drawn = fedavg.draw(self.state.sites[request.block], share, seed, self.federation.lost)
            jobs[request.block] = drawn, request, length
        sums, means = self.federation.secure_sums(jobs, self._holders()), []
        for block in jobs:
            (total, sites), sizes = sums[block], self.state.sizes[block]
            present = np.isin(list(sizes), sites)
            weight = self.plan.weights(block, list(sizes.values()))[present].sum()
            factor = np.linalg.norm(self.plan.per_patient(block, list(sizes.values()))[present]) / weight
            means.append((total / weight, float(factor), sites))
        return means

    def _sampling_variance(self, sites: Sequence[str]) -> float:
        """1 over the number of training patients that would give the weighted mean its precision."""
        sizes = [self.state.sizes[self.last][site] for site in sites]
        return float(self.plan.weights(self.last, sizes) @ self.plan.per_patient(self.last, sizes))

    def _holders(self) -> list[str]:
        return [self.charter.label_site.name] if self.is_vertical else self.state.sites[self.last]

    def _weights(self, block: str) -> bytes:
        return codec.pack(self.state.arrays[block], codec.WEIGHTS)

    def _scoring(self, task: str) -> Request:
        return Request(task=task, block=self.last, weights=self._weights(self.last), intercept=self.state.intercept)

    def _spent(self, rounds_done: dict[str, int]) -> float:
        released = {training_of(block): done for block, done in rounds_done.items()}
        return self.plan.epsilon(released | {size_of(block): 1 for block in rounds_done})

    def _epsilon_by_round(self) -> list[tuple[int, float]]:
        if bounded(self.plan.epsilon()) is None:
            return []
        marks = np.unique(np.linspace(0, self.state.rounds, 16).round().astype(int)).tolist()
        return [(mark, self._spent(dict.fromkeys(self.first_blocks, mark))) for mark in marks]

    def _privacy(self) -> dict:
        privacy = statement(self.study, self.plan)
        if self.state.earlier:
            runs = [*map(Mechanism.load_all, self.state.earlier), self.plan.mechanisms]
            total = epsilon({str(number): mechanisms for number, mechanisms in enumerate(runs)}, self.plan.delta)
            privacy |= {"epsilon": bounded(total), "epsilon_of_this_run": privacy["epsilon"], "runs": len(runs)}
        return privacy


def _check_size(_: str, reply: Reply) -> None:
    if not abs(reply.size) < _LARGEST_SIZE:
        raise Refusal("Its size is not a number of patients.")
