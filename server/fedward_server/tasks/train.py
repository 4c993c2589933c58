"""A run, from admitting the sites to handing them the model. A step that is done is never repeated."""

import json
import logging
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from fedward.errors import FedwardError, Refusal
from fedward.privacy.accounting import Mechanism, epsilon
from fedward.privacy.adaptive_clip import widening
from fedward.privacy.plan import RESIDUALS, at_sites, size_of, training_of
from fedward.privacy.statement import bounded, statement
from fedward.privacy.tasks import plan_for
from fedward.reports import convergence
from fedward.study.schema import FUSION, HorizontalStudy, Study, VerticalStudy
from fedward.study.task import TRAIN, VALIDATE, Task
from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.deep_path import as_trained, with_deep_path
from fedward.training.hazard import Hazard
from fedward.training.trained import Model
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server import fedavg
from fedward_server.checkpoint import FILE, Checkpoint, calibration_step
from fedward_server.federation import Exhausted, Federation, Refused
from fedward_server.shared import SharedSums
from fedward_server.tasks import assess, context, ratios, restored, vertical
from fedward_server.tasks.calibrate import calibrate

_LARGEST_SIZE = 1e10
_LARGEST_WEIGHT = 1e15

log = logging.getLogger("fedward")


class Mean(NamedTuple):
    """The sites' weighted mean a patient, and the factor on the mechanism's noise in it."""

    values: np.ndarray
    noise: float
    sites: list[str]


class Coordinator:
    task: Task = TRAIN

    def __init__(self, federation: Federation, state: Checkpoint, folder: Path, assets: Path) -> None:
        self.federation, self.state, self.folder, self.assets = federation, state, folder, assets
        self.charter, self.last = federation.charter, federation.charter.last_block
        stored = Mechanism.load_all(state.mechanisms)
        self.plan = plan_for(self.study, self.task, state.rounds, sites=len(self.charter.roster), stored=stored)
        self._networks: dict[str, Block] = {}  # of the blocks that have trained, so the model is chosen by then
        self._declined: set[str] = set()  # latecomers that were asked
        self.shared = SharedSums(federation, state, folder) if self.plan.shares > 1 else None
        self.first_blocks = [block for block in self.study.blocks() if block != FUSION or not self.is_vertical]

    @property
    def study(self) -> Study:
        return as_trained(self.charter.study, linear_only=bool(self.state.linear_only))

    @property
    def is_vertical(self) -> bool:
        return isinstance(self.study, VerticalStudy)

    @property
    def baseline(self) -> np.ndarray:
        """Of the hazard. It is empty for a yes/no outcome."""
        return Hazard(self.study, self.state.arrays.get(f"{self.last}/baseline", ())).baseline

    @baseline.setter
    def baseline(self, values: np.ndarray) -> None:
        self.state.arrays[f"{self.last}/baseline"] = values

    def conduct(self, *, synthetic: bool = False) -> None:
        if self.state.last_round:
            self.federation.audit.write_once(self.state.id, self.state.last_round)
        if "admit" in self.state.steps_done and "evaluate" not in self.state.steps_done and not self.study.joint:
            restored.catch_up(self)
        if "evaluate" not in self.state.steps_done:
            self._make_model(synthetic=synthetic)
        self.finish()

    def _make_model(self, *, synthetic: bool) -> None:
        self.once("admit", self.admit)
        if self.is_vertical:
            self.once("align", self.align)
        self.once("sizes", lambda: self.ask_sizes(self.first_blocks))
        self.once("deep path", self.choose_model)
        self.train(self.first_blocks)
        if self.is_vertical and not self.study.joint:
            self.once("evidence", self.send_evidence)
            self.once("fusion size", lambda: self.ask_sizes([FUSION]))
            self.train([FUSION])
        if self.study.recalibrate:
            for step in range(self.plan[RESIDUALS].releases):
                self.once(calibration_step(step), partial(calibrate, self, step))
        if self.study.threshold == "youden":
            self.once("threshold", partial(assess.choose_threshold, self))
        self.once("ratios", partial(ratios.fit, self))
        self.once("evaluate", partial(self.evaluate, synthetic=synthetic))

    def evaluate(self, *, synthetic: bool) -> None:
        assess.evaluate(self, synthetic=synthetic)
        self.state.summary |= ratios.summary(self)

    def admit(self) -> None:
        replies = self.open(Request(task="open", rounds=self.state.rounds))
        self.state.allow_exact = [
            site for site, reply in replies.items() if reply.allows_exact and self.plan.test_ratio
        ]
        self.state.intercept = float(logit(self.study.event_rate))
        for block in self.study.blocks():
            given = self.state.arrays.get(block)
            fedavg.start(self.state.arrays, block, build(self.study, block).weights() if given is None else given)

    def open(self, request: Request) -> dict[str, Reply]:
        """Each site checks the run against its approval and its cap. Nothing is spent yet."""
        asked = self.federation.ask(list(self.charter.roster), request)
        need = len(self.charter.roster) if self.is_vertical else self.federation.quorum(self.last)
        replies = self.federation.replies(asked, need=need, patient=True, unanimous=True)
        self.state.members = list(replies)
        self.state.sites = {b: [s for s in self.charter.sites_of(b) if s in replies] for b in self.study.blocks()}
        return replies

    def admit_latecomers(self, round_: int) -> None:
        """A site of a horizontal study that connects during training takes part from the next round."""
        state, federation = self.state, self.federation
        late = [site for site in federation.connected() if site not in {*state.sites[self.last], *self._declined}]
        # Under shared noise, a step that has begun must keep its sizes.
        if not late or self.is_vertical or state.opening.get("step") == f"train {round_}":
            return
        opened = federation.replies(federation.ask(late, Request(task="open", rounds=state.rounds)), need=0)
        asked = federation.ask(list(opened), Request(task="size", block=self.last))
        for site, reply in federation.replies(asked, need=0, check=_check_size).items():
            log.info("%s has arrived, and takes part from round %d.", site, round_)
            state.sizes[self.last][site] = reply.size
            state.sites[self.last].append(site)
            if site not in state.members:
                state.members.append(site)
            if opened[site].allows_exact:
                state.allow_exact.append(site)
        self._declined |= {site for site in late if not federation.lost(site)}
        state.save(self.folder)

    def align(self) -> None:
        try:
            labels = vertical.match(self.federation, self.state.sites)
        except Refused:
            if "match" not in self.state.steps_done:  # nothing is spent: the next attempt is a new run, on fresh data
                (self.folder / FILE).unlink()
            raise
        self.once("match", lambda: None)
        vertical.send_labels(self.federation, labels)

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

    def choose_model(self) -> None:
        """Add the deep path if the noised sizes say that it can learn more than its noise costs."""
        study, arrays = self.charter.study, self.state.arrays
        if isinstance(study, HorizontalStudy) and self.study != study:
            effective = self.plan.effective_size(self.last, list(self.state.sizes[self.last].values()))
            if study.trains_deep_path(effective):
                fedavg.start(arrays, self.last, with_deep_path(study, arrays[self.last]))
                self.state.linear_only = False
            else:
                log.info(
                    "With its noise the effective sample size is about %d, and the deep path needs %d "
                    "(model.deep_patients). The model is the linear path alone.",
                    effective,
                    study.model.deep_patients,
                )

    def train(self, blocks: Sequence[str]) -> None:
        """The round loop. The blocks train side by side."""
        state, rounds = self.state, self.plan[training_of(blocks[0])].releases
        first, started = min(state.rounds_done.get(block, 0) for block in blocks) + 1, time.monotonic()
        for round_ in range(first, rounds + 1):
            self.admit_latecomers(round_)
            due = [block for block in blocks if state.rounds_done.get(block, 0) < round_]
            sites = (self._joint_round if self.study.joint else self._round)(due, round_, rounds)
            spent = self.spent(state.rounds_done)
            state.last_round = {"round": round_, "blocks": list(blocks), "sites": sorted(sites)}
            state.last_round["epsilon"] = bounded(spent)
            state.save(self.folder)
            self.federation.audit.write(state.id, state.last_round)
            left = timedelta(seconds=round((time.monotonic() - started) / (round_ - first + 1) * (rounds - round_)))
            costs = {"epsilon": bounded(spent), "epsilon_of_run": bounded(self.plan.epsilon())}
            self.federation.progress = costs | {"seconds_left": left.total_seconds()}
            name = "Fusion round" if self.is_vertical and FUSION in blocks else "Round"
            cost = (
                "epsilon unbounded" if bounded(spent) is None else f"epsilon {spent:.2f} of {self.plan.epsilon():.2f}"
            )
            log.info("%s %d/%d  %d site(s)  %s  %s left", name, round_, rounds, len(sites), cost, left)

    def send_evidence(self) -> None:
        vertical.send_evidence(self.federation, self.state.sites, {b: self.weights(b) for b in self.first_blocks})

    def finish(self) -> None:
        """Write the outputs, and give the model to every site that does not have it yet."""
        from fedward.reports.report import write_report

        state, study = self.state, self.study
        if "model" not in state.steps_done:
            context.complete(self)
        self.once("model", lambda: self.model().save(self.folder / "model"))
        weights, summary = b"".join(map(self.weights, study.blocks())), json.dumps(state.summary, indent=1)
        request = self.request("finish", weights=weights, intercept=state.intercept, summary=summary)
        self.once("report", lambda: write_report(self.folder, study, state.summary, self.model()))
        self.deliver(request)

    def deliver(self, request: Request) -> None:
        """End the run at every site that has not confirmed that yet."""
        state = self.state
        asked = self.federation.ask([site for site in state.members if site not in state.delivered], request)
        confirmed = {*state.delivered, *self.federation.replies(asked, need=0)}
        state.delivered = [site for site in state.members if site in confirmed]
        state.save(self.folder)
        if absent := [site for site in self.charter.roster if site not in state.members]:
            log.warning("%s took no part in this run.", ", ".join(absent))
            here = [site for site in self.federation.connected() if site in absent]
            self.federation.replies(self.federation.ask(here, Request(task="missed")), need=0)

    def blocks(self) -> dict[str, Block]:
        return {block: build(self.study, block).load(self.state.arrays[block]) for block in self.study.blocks()}

    def model(self) -> Model:
        state = self.state
        parts = state.id, state.summary, self.assets, self.charter.assets
        return Model.of_run(self.study, self.blocks(), state.intercept, *parts, baseline=self.baseline.tolist())

    def _round(self, blocks: Sequence[str], round_: int, rounds: int) -> set[str]:
        """Update each block by its sites' mean, and return the sites that took part."""
        state = self.state
        requests = [self.request("train", block=b, round=round_, weights=self.weights(b)) for b in blocks]
        means = self.means(requests, [len(state.arrays[block]) for block in blocks])
        for block, mean in zip(blocks, means, strict=True):
            training, update = self.study.blocks()[block], np.zeros_like(state.arrays[block])
            network = self._networks[block] = self._networks.get(block) or build(self.study, block)
            if mean:
                gain = len(mean.sites) if training.aggregation == "sum" else 1
                noise = gain * mean.noise * self.plan.run_noise(block) / network.rate_multipliers()
                damping = fedavg.damping(noise, training, rounds)
                update = damping * (mean.values * gain + damping * self._prior(block, network))
            fedavg.apply(state.arrays, block, update, training, round_=round_, rounds=rounds)
            if not np.abs(state.arrays[block]).max() < _LARGEST_WEIGHT:
                group = "fusion.training" if self.is_vertical and block == FUSION else "training"
                raise FedwardError(
                    f"Training diverged in round {round_}. Lower {group}.learning_rate, and start a new run."
                )
            convergence.record(state.arrays, self.study, block, network)
            state.rounds_done[block] = round_
        return {site for mean in means if mean for site in mean.sites}

    def _prior(self, block: str, network: Block) -> np.ndarray | float:
        """Noise keeps steps short, and so the weights near their start. Where there is little, a prior does that."""
        training, sizes = self.study.blocks()[block], list(self.state.sizes[block].values())
        if not training.adaptive_clip:
            return 0.0
        patients = self.plan.unweighted(block, sizes) * widening(self.study, self.plan, block, sizes)
        step = training.learning_rate * training.local_steps / patients
        return fedavg.pull(self.state.arrays, block, network.prior_precision(), step)

    def _joint_round(self, encoders: Sequence[str], round_: int, rounds: int) -> set[str]:
        """The encoders learn from the last round's fused logits, and then the fusion from their new embeddings."""
        if round_ > 1:
            vertical.send_fused_logits(self.federation, self.state.sites, self.weights(FUSION))
        sites = self._round(encoders, round_, rounds)
        self.send_evidence()
        if FUSION not in self.state.sizes:
            self.ask_sizes([FUSION])
        return sites | self._round([FUSION], round_, rounds)

    def once(self, step: str, action: Callable[[], object]) -> None:
        if step not in self.state.steps_done:
            action()
            self.state.steps_done.append(step)
            self.state.save(self.folder)

    def means(self, requests: Sequence[Request], lengths: Sequence[int]) -> list[Mean | None]:
        """None for a step that was abandoned: under shared noise, or because the sites have no budget left for it."""
        jobs = {}
        for request, length in zip(requests, lengths, strict=True):
            request.sizes.update(self.state.sizes[request.block])
            share = self.study.federation.participation if request.task == "train" else 1
            seed = f"{self.state.id} {request.block} {codec.ordinal(request)}"
            drawn = fedavg.draw(self.state.sites[request.block], share, seed, self.federation.lost)
            jobs[request.block] = drawn, request, length
        try:
            if self.shared:
                found = self.shared.of(jobs[self.last])
                return [found and self._mean(requests[0], *found)]
            sums = self.federation.secure_sums(jobs, self.holders())
        except Exhausted:
            self.state.abandoned.append(step := f"{requests[0].task} {codec.ordinal(requests[0])}")
            log.warning("The sites have no budget left for the step '%s', so the run goes on without it.", step)
            return [None] * len(requests)
        return [self._mean(request, *sums[request.block]) for request in requests]

    def _mean(self, request: Request, total: np.ndarray, sites: list[str]) -> Mean:
        block, plan = request.block, self.plan.for_task(request.task)
        sizes, present = list(self.state.sizes[block].values()), np.isin(list(self.state.sizes[block]), sites)
        weight = plan.weights(block, sizes)[present].sum()
        return Mean(total / weight, plan.noise_factor(plan.per_patient(block, sizes)[present]) / weight, sites)

    def divisor(self, block: str, sites: Sequence[str]) -> float:
        """What a mean over these sites divides their plain sum by."""
        return sum(self.plan.size(block, self.state.sizes[block][site]) for site in sites)

    def request(self, task: str, **fields: Any) -> Request:
        """For a request that has weights."""
        if "intercept" in fields:
            fields["baseline"] = self.baseline.tolist()
        return Request(task=task, linear_only=bool(self.state.linear_only), abandoned=self.state.abandoned, **fields)

    def holders(self) -> list[str]:
        return self.state.sites[self.last]

    def weights(self, block: str) -> bytes:
        return codec.pack(self.state.arrays[block], codec.WEIGHTS)

    def spent(self, rounds_done: dict[str, int]) -> float:
        released = {training_of(block): done for block, done in rounds_done.items()}
        return self.plan.epsilon(released | {size_of(block): 1 for block in rounds_done})

    def epsilon_by_round(self) -> list[tuple[int, float]]:
        if bounded(self.plan.epsilon()) is None:
            return []
        marks = np.unique(np.linspace(0, self.state.rounds, 16).round().astype(int)).tolist()
        return [(mark, self.spent(dict.fromkeys(self.first_blocks, mark))) for mark in marks]

    def epsilon_with(
        self, others: Sequence[Sequence[Mechanism]] = (), *, shared: bool = False, sites: int = 0
    ) -> float | None:
        """Of this run, those that it started from and `others`, for a patient at so many `sites`."""
        plans = [self.plan, plan_for(self.study, VALIDATE)] if self.study.split.test_sites else [self.plan]
        return bounded(max(self._epsilon([*others, plan.mechanisms], shared, sites) for plan in plans))

    def _epsilon(self, runs: Sequence[Sequence[Mechanism]], shared: bool, sites: int) -> float:
        runs = [*runs, *map(Mechanism.load_all, self.state.earlier)]
        shared = shared or self.plan.shared_noise or self.state.earlier_shared_noise
        each = [at_sites(run, sites or self.plan.sites_per_patient, shared=shared).values() for run in runs]
        return epsilon({str(n): met for n, met in enumerate(chain.from_iterable(each))}, self.plan.delta)

    def privacy(self) -> dict:
        privacy = statement(self.study, self.plan)
        if self.state.earlier:
            whole = self.epsilon_with()
            privacy |= {
                "epsilon": whole,
                "epsilon_of_this_run": privacy["epsilon"],
                "runs": len(self.state.earlier) + 1,
            }
            by_sites = privacy.pop("epsilon_by_sites", ())
            if whole and by_sites:
                privacy["epsilon_by_sites"] = {sites: self.epsilon_with(sites=int(sites)) for sites in by_sites}
        if self.state.earlier_shared_noise:
            privacy["noise"] = "shared"
        return privacy


def _check_size(_: str, reply: Reply) -> None:
    if not abs(reply.size) < _LARGEST_SIZE:
        raise Refusal("Its size is not a number of patients.")
