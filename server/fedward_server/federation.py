"""Asking sites and waiting for them: quorum, deadlines, and the encrypted sum."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedward.crypto.sums import RunningSum
from fedward.enrolment.charter import Charter
from fedward.errors import FedwardError, Refusal
from fedward.progress import LOG_SECONDS, clock
from fedward.status.live import step_in_words
from fedward_proto import codec, link
from fedward_proto.payloads_pb2 import Encrypted, Key, Reply, Request
from fedward_server import ring
from fedward_server.audit import AuditLog
from fedward_server.histories import Histories

# A site whose reply is malformed is asked this many times in all.
_ATTEMPTS = 3
_ADMISSION_NOTICE_SECONDS = 15
_REMINDER_SECONDS = 300
_WORKING = "It is working on the step."
_ABSENT = "It is not connected. `fedward-client check` there says why."

Take = Callable[[str, Reply], object]
Job = tuple[Sequence[str], Request, int]  # sites, what they are asked, and the length of their vectors

log = logging.getLogger("fedward")


class Refused(FedwardError):
    """Sites refused a step that cannot go on without them."""


class Exhausted(Refused):
    """Sites refused a step because they have already made all such releases of the run."""


@dataclass(frozen=True)
class Asked:
    task: str
    about: dict[str, object]  # for the audit log
    payloads: dict[str, bytes]  # by site
    waiting: dict[str, str]  # the sites that are yet to answer, by message id
    at: float


class Federation:
    def __init__(self, grid: link.Mailboxes, charter: Charter, run_id: str, audit: AuditLog) -> None:
        self.grid, self.charter, self.run_id, self.audit = grid, charter, run_id, audit
        self.nodes = nodes(charter)
        self.settings = charter.study.federation
        self.deadline = self.settings.deadline
        self.key: Key | None = None
        self.histories = Histories(audit.path.parent)
        # For the status: the step that is being collected with its quorum and deadline, and the rounds' pace.
        self.waiting: tuple[Asked, int, float] | None = None
        self.progress: dict[str, float | None] = {}
        grid.names = {node: site for site, node in self.nodes.items()}

    def quorum(self, block: str, drawn: int | None = None) -> int:
        """Of the block's sites, or of the number that a round has `drawn`."""
        return self.settings.quorum_of(drawn or len(self.charter.sites_of(block)))

    def connected(self) -> list[str]:
        heard = set(self.grid.get_node_ids())
        return [site for site, node in self.nodes.items() if node in heard]

    def lost(self, site: str) -> bool:
        return self.grid.lost(self.nodes[site])

    def awaited(self) -> dict[str, str]:
        """Each site that has a request to answer, and why it has not."""
        connected = self.connected()
        return {
            site: _WORKING if site in connected else _ABSENT
            for site, node in self.nodes.items()
            if self.grid.next_for(node, 0)
        }

    def ask(self, sites: Sequence[str], request: Request) -> Asked:
        return self._ask(request, dict.fromkeys(sites, self._payload(request)))

    def ask_each(self, requests: Mapping[str, Request]) -> Asked:
        """For requests of one step that differ from site to site."""
        payloads = {site: self._payload(request) for site, request in requests.items()}
        return self._ask(next(iter(requests.values()), Request()), payloads)

    def collect(
        self,
        asked: Asked,
        take: Take,
        *,
        need: int,
        patient: bool = False,
        unanimous: bool = False,
        deadline: float | None = None,
    ) -> list[str]:
        """Hand each reply to `take`, which may refuse it, and return the sites whose replies were taken.

        Below `need` this waits as long as it takes. From there on it waits for a site until the deadline has passed
        or, unless `patient`, the site is lost. If `unanimous`, one site's refusal stops the run.
        """
        waiting, attempts, notice = asked.waiting, Counter[str](), _Notice(asked.task)
        taken: dict[str, int] = {}
        refusals: dict[str, str] = {}
        exhausted, deadline = False, deadline or self.deadline
        self.waiting = asked, need, deadline
        try:
            while waiting:
                for message in self.grid.pull_messages(waiting):
                    site, content = waiting.pop(message.metadata.reply_to_message_id), link.unwrap(message)
                    attempts[site] += 1
                    try:
                        if (reply := codec.read_reply(content)).refusal:
                            refusals[site], exhausted = reply.refusal, exhausted or reply.no_budget
                        else:
                            if reply.history:
                                self.histories.keep(self.charter.roster[site], reply.history)
                            take(site, reply)
                            taken[site] = len(content)
                    except Refusal as problem:
                        log.warning("Refused the reply of %s at the step '%s': %s", site, asked.task, problem)
                        self.audit.write(self.run_id, {"rejected": asked.task, "site": site, "why": str(problem)})
                        if attempts[site] < _ATTEMPTS:
                            waiting |= self._send({site: asked.payloads[site]})
                        else:
                            refusals[site] = str(problem)
                waited, lost = time.monotonic() - asked.at, list(filter(self.lost, waiting.values()))
                late = waited > deadline
                if refusals and (unanimous or len(taken) + len(waiting) < need):
                    break
                if len(taken) >= need and (late or (len(lost) == len(waiting) and not patient)):
                    break
                if late or (unanimous and waited > _ADMISSION_NOTICE_SECONDS):
                    notice.give(list(waiting.values()), need)
                elif patient or len(taken) + len(waiting) - len(lost) < need:
                    notice.give(lost, need)
                if deadline < math.inf:
                    notice.still_working([site for site in waiting.values() if site not in lost], waited)
        finally:
            self.waiting = None
            self.grid.withdraw(waiting)
            self.histories.save()
        if asked.payloads:
            outcome = {"bytes": taken, "refused": refusals, "missing": list(waiting.values())}
            self.audit.write(self.run_id, {"received": asked.task} | asked.about | _given(outcome))
        reasons = [f"{site}: {reason}" for site, reason in refusals.items()]
        if len(taken) < need or (refusals and unanimous):
            lines = [f"The run cannot go on at its step '{asked.task}'.", *reasons]
            raise (Exhausted if exhausted else Refused)("\n".join(lines))
        for line in reasons:
            log.warning("Going on without %s", line)
        if waiting:
            log.warning("Going on without %s at the step '%s'.", ", ".join(waiting.values()), asked.task)
        return [site for site in asked.payloads if site in taken]

    def replies(self, asked: Asked, *, need: int, check: Take | None = None, **manner: Any) -> dict[str, Reply]:
        """`collect`, keeping the replies that `check` does not refuse."""
        found: dict[str, Reply] = {}

        def take(site: str, reply: Reply) -> None:
            if check:
                check(site, reply)
            found[site] = reply

        return {site: found[site] for site in self.collect(asked, take, need=need, **manner)}

    def one(self, site: str, request: Request, check: Take | None = None) -> Reply:
        return self.replies(self.ask([site], request), need=1, check=check)[site]

    def add(self, asked: Asked, *, length: int, need: int, **manner: Any) -> tuple[Encrypted, list[str]]:
        """Add the sites' encrypted vectors as they come."""
        running = RunningSum()

        def take(_: str, reply: Reply) -> None:
            if reply.encrypted.length != length:
                raise Refusal("Its vector does not have the shape that the study gives it.")
            running.add(codec.from_wire(reply.encrypted))

        sites = self.collect(asked, take, need=need, **manner)
        return codec.to_wire(running.total()) if sites else Encrypted(), sites

    def secure_sums(
        self, jobs: Mapping[str, Job], holders: Sequence[str], before_opening: Callable[[list[str]], None] | None = None
    ) -> dict[str, tuple[np.ndarray, list[str]]]:
        """For each block, the sum of its sites' answers to a request, and the sites that are in it.

        If the key holder is lost, another of `holders` makes a key, and the sites encrypt their stored answers again.
        `before_opening` is told the sites of each sum before the key holder gets it.
        """
        found: dict[str, tuple[np.ndarray, list[str]]] = {}
        while todo := {block: job for block, job in jobs.items() if block not in found}:
            key = self.key_from(holders)
            for _, request, _ in todo.values():
                request.key.CopyFrom(key)
            asked = {block: self.ask(sites, request) for block, (sites, request, _) in todo.items()}
            totals = {block: sum_ for block, job in todo.items() if (sum_ := self._total(asked[block], block, job))}
            for block, (to_open, sites) in totals.items():
                if before_opening:
                    before_opening(sites)
                if (total := self.open(to_open, todo[block][2], need=int(len(holders) == 1))) is not None:
                    found[block] = total, sites
                    continue
                # One that refused or was too slow is not asked again. One that is lost may return, and is asked last.
                others = [site for site in holders if site != key.holder]
                holders = [*others, key.holder] if self.lost(key.holder) else others
                break
        return found

    def open(self, request: Request, length: int, *, need: int) -> np.ndarray | None:
        """Have the key holder open a sum. If it does not, its key is not used again."""
        assert self.key
        holder, read = self.key.holder, partial(_sum, length)
        if replies := self.replies(self.ask([holder], request), need=need, check=read):
            return read(holder, replies[holder])
        self.key = None
        return None

    def check_key(self, site: str, reply: Reply, use: str = "sums", screening: str = "") -> None:
        """Every site would refuse a key that its holder has not signed, so it goes no further."""
        purpose = self.charter.key_purpose(self.run_id, use, screening)
        self.charter.roster[site].verify(reply.key.key, reply.key.signature, purpose)
        reply.key.holder = site

    def _total(self, asked: Asked, block: str, job: Job) -> tuple[Request, list[str]] | None:
        """The request that opens a job's sum, and the sites in it. None if the job has to start again."""
        sites, request, length = job
        need = self.quorum(block, len(sites) if request.task == "train" and self.settings.participation < 1 else None)
        if self.settings.topology == "star":
            total, added = self.add(asked, length=length, need=need)
            return Request(task="decrypt", sums={"": total}), added
        ready = list(self.replies(asked, need=need))
        if (found := ring.go_round(self, ready, request, need)) is None and not any(map(self.lost, ready)):
            raise Refused(f"The run cannot go on at its step '{request.task}': too few sites pass on the ring's sum.")
        return found

    def key_from(self, holders: Sequence[str]) -> Key:
        """The key in use, unless its holder is lost and can be replaced."""
        if self.key is None or (len(holders) > 1 and self.lost(self.key.holder)):
            first = [site for site in holders if not self.lost(site)][:1] if len(holders) > 1 else []
            replies = self.replies(self.ask(first, Request(task="key")), need=0, check=self.check_key)
            replies = replies or self.replies(self.ask(holders, Request(task="key")), need=1, check=self.check_key)
            self.key = next(iter(replies.values())).key
            log.info("The key holder is %s.", self.key.holder)
        return self.key

    def _payload(self, request: Request) -> bytes:
        request.study, request.run = self.charter.fingerprint, self.run_id
        if len(payload := request.SerializeToString()) > link.MAX_MESSAGE_BYTES:
            raise FedwardError(
                f"The step '{request.task}' needs a message of {len(payload) >> 20} MB, and the limit is "
                f"{link.MAX_MESSAGE_BYTES >> 20} MB. Use a smaller model or alignment.max_samples."
            )
        return payload

    def _ask(self, request: Request, payloads: dict[str, bytes]) -> Asked:
        """A request is in the audit log before it leaves."""
        about = _given(
            {"block": request.block, "round": request.round, "step": request.step, "screening": request.screening}
        )
        if sizes := {site: len(payload) for site, payload in payloads.items()}:
            self.audit.write(self.run_id, {"sent": request.task, **about, "bytes": sizes})
        return Asked(request.task, about, payloads, self._send(payloads), time.monotonic())

    def _send(self, payloads: Mapping[str, bytes]) -> dict[str, str]:
        """Each site gets its own history. Protobuf reads two messages in a row as one."""
        own = {site: Request(history=self.histories.of(self.charter.roster[site])) for site in payloads}
        messages = [
            link.request_message(payload + own[site].SerializeToString(), self.nodes[site])
            for site, payload in payloads.items()
        ]
        return dict(zip(self.grid.push_messages(messages), payloads, strict=True))


class _Notice:
    """Says whom a step waits for: at once, when more are missing, and every few minutes."""

    def __init__(self, task: str) -> None:
        self._task, self._sites, self._at = task, list[str](), 0.0
        self._next_report: float = LOG_SECONDS

    def still_working(self, sites: list[str], waited: float) -> None:
        """A long step shows that it is alive: often at first, and then every few minutes."""
        if sites and not self._sites and waited > self._next_report:
            log.info("%s: %s still at work, after %s.", step_in_words(self._task), ", ".join(sites), clock(waited))
            self._next_report = waited + min(max(LOG_SECONDS, waited / 4), _REMINDER_SECONDS)

    def give(self, sites: list[str], need: int) -> None:
        since = time.monotonic() - self._at
        if sites and (
            set(sites) - set(self._sites) or since > (_REMINDER_SECONDS if sites == self._sites else LOG_SECONDS)
        ):
            log.info("Waiting for %s. The step '%s' needs %d site(s).", ", ".join(sites), self._task, need)
            self._sites, self._at = sites, time.monotonic()


def nodes(charter: Charter) -> dict[str, int]:
    return {site: number for number, site in enumerate(charter.roster, 1)}


def _sum(length: int, _: str, reply: Reply) -> np.ndarray:
    return codec.unpack(reply.sum, codec.SUM, length)


def _given(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}
