"""Asking sites and waiting for them: quorum, deadlines, and the encrypted sum."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedward.crypto.sums import RunningSum
from fedward.errors import FedwardError, Refusal
from fedward.study.charter import Charter
from fedward_proto import codec, link
from fedward_proto.payloads_pb2 import Encrypted, Key, Reply, Request
from fedward_server.audit import AuditLog

_REMINDER_SECONDS = 15

log = logging.getLogger("fedward")


class Refused(FedwardError):
    """Sites refused a step that cannot go on without them."""


@dataclass(frozen=True)
class Asked:
    task: str
    sites: dict[str, str]  # by message id
    at: float


class Federation:
    def __init__(self, grid: link.Mailboxes, charter: Charter, run_id: str, audit: AuditLog) -> None:
        self.grid, self.charter, self.run_id, self.audit = grid, charter, run_id, audit
        self.nodes = nodes(charter)
        self.settings = charter.study.federation
        self.key: Key | None = None

    def quorum(self, block: str) -> int:
        return math.ceil(self.settings.quorum * len(self.charter.sites_of(block)) - 1e-9)

    def connected(self) -> list[str]:
        heard = set(self.grid.get_node_ids())
        return [site for site, node in self.nodes.items() if node in heard]

    def ask(self, sites: Sequence[str], request: Request) -> Asked:
        return self.ask_each(dict.fromkeys(sites, request))

    def ask_each(self, requests: Mapping[str, Request]) -> Asked:
        payloads = {}
        for request in requests.values():
            if id(request) not in payloads:
                request.study, request.run = self.charter.fingerprint, self.run_id
                payloads[id(request)] = request.SerializeToString()
        messages = [link.request_message(payloads[id(request)], self.nodes[site]) for site, request in requests.items()]
        task = next((request.task for request in requests.values()), "")
        return Asked(task, dict(zip(self.grid.push_messages(messages), requests, strict=True)), time.monotonic())

    def collect(
        self, asked: Asked, take: Callable[[str, Reply], None], *, need: int, admitting: bool = False
    ) -> list[str]:
        """Hand each reply to `take`, which may refuse it, and return the sites whose replies were taken.

        Below `need` this waits as long as it takes. From there on it waits for a site until that site is lost or the
        deadline has passed. When `admitting` sites to a run, it waits for absent ones too, and any refusal stops it.
        """
        waiting, taken, refusals = dict(asked.sites), [], []
        reminded, events = time.monotonic(), []
        try:
            while waiting:
                for message in self.grid.pull_messages(waiting):
                    site, content = waiting.pop(message.metadata.reply_to_message_id), link.unwrap(message)
                    events.append({"site": site, "task": asked.task, "bytes": len(content)})
                    try:
                        take(site, _read(content))
                        taken.append(site)
                    except Refusal as refusal:
                        events[-1]["refused"] = str(refusal)
                        refusals.append(f"{site}: {refusal}")
                now = time.monotonic()
                late = now - asked.at > self.settings.deadline
                lost = [site for site in waiting.values() if self.grid.lost(self.nodes[site])]
                if refusals and (admitting or len(taken) + len(waiting) < need):
                    break
                if len(taken) >= need and (late or (len(lost) == len(waiting) and not admitting)):
                    break
                if (lost or late or admitting) and waiting and now - reminded > _REMINDER_SECONDS:
                    log.info("Waiting for %s.", ", ".join(lost or waiting.values()))
                    reminded = now
        finally:
            self.grid.withdraw(asked.sites)
            self.audit.write(self.run_id, events)
        if len(taken) < need or (refusals and admitting):
            raise Refused(f"The run cannot go on at its step '{asked.task}'.\n" + "\n".join(refusals))
        for line in refusals:
            log.warning("Going on without %s", line)
        if waiting:
            log.warning("Going on without %s at the step '%s'.", ", ".join(waiting.values()), asked.task)
        return [site for site in asked.sites.values() if site in taken]

    def replies(self, asked: Asked, *, need: int, admitting: bool = False) -> dict[str, Reply]:
        found: dict[str, Reply] = {}
        return {site: found[site] for site in self.collect(asked, found.__setitem__, need=need, admitting=admitting)}

    def one(self, site: str, request: Request) -> Reply:
        return self.replies(self.ask([site], request), need=1)[site]

    def add(self, asked: Asked, *, length: int, need: int) -> tuple[Encrypted, list[str]]:
        """Add the sites' encrypted vectors as they come."""
        running = RunningSum()

        def take(_: str, reply: Reply) -> None:
            if reply.encrypted.length != length:
                raise Refusal("Its vector does not have the shape that the study gives it.")
            running.add(codec.from_wire(reply.encrypted))

        sites = self.collect(asked, take, need=need)
        return codec.to_wire(running.total()), sites

    def secure_sums(
        self, jobs: Mapping[str, tuple[Sequence[str], Request, int]], holders: Sequence[str]
    ) -> dict[str, tuple[np.ndarray, list[str]]]:
        """For each block, the sum of its sites' answers to a request, and the sites that are in it.

        If the key holder is lost, another of `holders` makes a key, and the sites encrypt their stored answers again.
        """
        found: dict[str, tuple[np.ndarray, list[str]]] = {}
        failures = 0
        while todo := {block: job for block, job in jobs.items() if block not in found}:
            key = self._key(holders)
            for _, request, _ in todo.values():
                request.key.CopyFrom(key)
            asked = {block: self.ask(sites, request) for block, (sites, request, _) in todo.items()}
            totals = {block: self.add(asked[block], length=todo[block][2], need=self.quorum(block)) for block in todo}
            for block, (total, sites) in totals.items():
                opening = self.ask([key.holder], Request(task="decrypt", sums={"": total}))
                if not (reply := self.replies(opening, need=int(failures + 1 >= len(holders))).get(key.holder)):
                    self.key, failures = None, failures + 1
                    holders = [*(site for site in holders if site != key.holder), key.holder]
                    break
                found[block] = codec.unpack(reply.sum, codec.SUM, total.length), sites
        return found

    def _key(self, holders: Sequence[str]) -> Key:
        """The key in use, unless its holder is lost and can be replaced."""
        if self.key is None or (len(holders) > 1 and self.grid.lost(self.nodes[self.key.holder])):
            present = [site for site in holders if not self.grid.lost(self.nodes[site])]
            replies = self.replies(self.ask(present[:1], Request(task="key")), need=0) if len(holders) > 1 else {}
            replies = replies or self.replies(self.ask(holders, Request(task="key")), need=1)
            self.key = next(iter(replies.values())).key
            self.key.holder = next(iter(replies))
            log.info("The key holder is %s.", self.key.holder)
        return self.key


def nodes(charter: Charter) -> dict[str, int]:
    return {site: number for number, site in enumerate(charter.roster, 1)}


def _read(content: bytes) -> Reply:
    reply = Reply()
    codec.parse(reply, content)
    if reply.refusal:
        raise Refusal("".join(character if character.isprintable() else " " for character in reply.refusal[:500]))
    return reply
