"""Crashes, absences and bad replies, through the real handlers in one process."""

import errno
import logging
import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from faults import books
from fedward.errors import FedwardError
from fedward.files import write_atomic
from fedward.inputs.modalities import read_queue
from fedward.privacy.ledger import Ledger
from fedward.privacy.plan import make_plan
from fedward.study.mapping import Mapping
from fedward_client.service import HANDLERS, DiskTrouble, Responder
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.patient_files import tidy, write_frame
from fedward_proto import link
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import FILE, Checkpoint
from fedward_server.federation import Refused
from fedward_server.tasks.vertical import screen
from harness import DirectGrid, Network, summary

FOUR_SITES = "sites=[{holds: [left]}, {holds: [left]}, {holds: [left]}, {holds: [right, labels]}]"
WITHOUT_CHANCE = {
    "ms": ["model.dropout=0", "training.pgd.steps=0"],
    "tables": ["fusion.training.sample_rate=1", "fusion.drop_rate=0", "fusion.corrupt_rate=0"],
}


def make(kind, root, *overrides, **approval):
    return getattr(Network, kind)(
        root, overrides=["training.rounds=2", "training.sample_rate=1", *overrides], allow_exact=True, **approval
    )


def events(network):
    return list(AuditLog(network.server.path).events(books.state_of(network).id))


class Crash(BaseException):
    pass


class Points(set):
    def crash_once(self, *point):
        if point not in self:
            self.add(point)
            raise Crash


class Scripted(DirectGrid):
    """`script(grid, site, request, answer)` gives a site's reply, or None. Sites that are down return when the
    server says that it waits for them."""

    def __init__(self, network, script, caplog=None):
        super().__init__(network)
        self.script, self.caplog, self.asked, self.waited_for = script, caplog, Counter(), set()
        self.last_answer = 0

    def answer(self, site, content):
        request = Request.FromString(content)
        self.asked[site, request.task] += 1
        return self.script(self, site, request, lambda: self.responders[site](content))

    def pull_messages(self, message_ids):
        for line in self.caplog.messages if self.caplog else ():
            if line.startswith("Waiting for"):
                self.waited_for |= {site for site in self.down if site in line}
        self.down -= self.waited_for
        replies = super().pull_messages(message_ids)
        self.last_answer = 0 if replies else self.last_answer + 1
        assert self.last_answer < 40, "The server waits for a reply that will never come."
        return replies


def lose(sites, task, round_=None):
    """A script: these sites go down, once, when they are asked for `task`."""

    def script(grid, site, request, answer):
        if site in set(sites) - grid.waited_for and request.task == task and round_ in (None, request.round):
            return grid.down.add(site)
        return answer()

    return script


def train_through_crashes(network, monkeypatch):
    """One run, in which the server dies before and after each thing that it writes, and each site dies before and
    after each answer and whenever it syncs a file."""
    server, sites = Points(), Points()

    def fragile(function, name):
        def wrapped(self, *arguments):
            server.crash_once("before", point := name(self, *arguments))
            function(self, *arguments)
            server.crash_once("after", point)

        return wrapped

    def dying(grid, site, request, answer):
        step, sync = (site, request.task, request.block, request.round, request.step), os.fsync
        while True:
            with monkeypatch.context() as patch, suppress(Crash):
                patch.setattr(
                    os, "fsync", lambda f: sites.crash_once(step, Path(f"/proc/self/fd/{f}").resolve()) or sync(f)
                )
                sites.crash_once(step, "before")
                reply = answer()
                sites.crash_once(step, "after")
                assert not Reply.FromString(reply).refusal
                return reply
            grid.responders[site] = Responder(SiteFolder(network.sites[site].path), network.study.name)

    def line(_, __, event):
        return str({name: value for name, value in event.items() if name not in ("bytes", "sites")})

    def progress(state, _):
        return str([state.steps_done, state.rounds_done, state.exact_sites, state.delivered])

    monkeypatch.setattr(Checkpoint, "save", fragile(Checkpoint.save, progress))
    monkeypatch.setattr(AuditLog, "write", fragile(AuditLog.write, line))
    while True:
        with suppress(Crash):
            folder = network.train(Scripted(network, dying))
            break
    monkeypatch.undo()
    tasks = {*HANDLERS, "latest", *(release.task for release in make_plan(network.study).releases)} - {
        "missed",
        "queued",
    }
    assert {step[1] for step, _ in sites} == tasks if network.study.kind == "vertical" else len(sites) > 50
    assert len(server) > 50
    return folder


@pytest.mark.parametrize("kind", ["ms", "tables"])
def test_crashes_at_every_step_charge_each_release_once(kind, tmp_path, monkeypatch):
    network = make(kind, tmp_path)
    assert summary(train_through_crashes(network, monkeypatch))["test"]["exact"]
    books.check(network)


@pytest.mark.parametrize("kind", ["ms", "tables"])
def test_crashes_at_every_step_do_not_change_the_model(kind, tmp_path, monkeypatch):
    network = make(kind, tmp_path, "privacy.epsilon=null", *WITHOUT_CHANCE[kind], cap=math.inf, runs=2)
    crashed = Checkpoint.load(train_through_crashes(network, monkeypatch))
    calm = Checkpoint.load(network.train(new_run=True))
    assert crashed.id != calm.id
    assert crashed.intercept == pytest.approx(calm.intercept, abs=1e-4)
    for block in network.study.blocks():
        assert np.abs(calm.arrays[f"{block}/velocity"]).max() > 1e-4  # so one round more or less would show
        np.testing.assert_allclose(crashed.arrays[block], calm.arrays[block], atol=1e-5)


def test_a_round_goes_on_with_a_quorum_and_the_site_gets_the_model_later(tmp_path):
    network = make("ms", tmp_path)
    network.train(Scripted(network, lose(["site-03"], "train", 2)))
    assert [e["sites"] for e in events(network) if "blocks" in e] == [list(network.sites), ["site-01", "site-02"]]
    assert books.state_of(network).delivered == ["site-01", "site-02"]
    network.train()
    books.check(network)


def test_a_slow_site_is_left_at_the_deadline_and_its_reply_enters_no_other_round(tmp_path):
    network, held, accepted = make("ms", tmp_path, "federation.deadline=0.01"), [], []

    def slow(grid, site, request, answer):
        if (site, request.task, request.round) == ("site-03", "train", 1):
            held[:] = [link.client_app(lambda _: answer())(grid.next_for(3, 0))]
            return None
        if (site, request.task) == ("site-03", "train"):
            accepted.append(grid.deliver(3, held[0]))
        return answer()

    network.train(Scripted(network, slow))
    assert accepted == [False]
    assert [e["sites"] for e in events(network) if "blocks" in e] == [["site-01", "site-02"], list(network.sites)]
    books.check(network)


@pytest.mark.parametrize(
    ("kind", "sites", "task"),
    [
        ("ms", ["site-02", "site-03"], "train"),
        ("ms", ["site-03"], "size"),
        ("tables", ["site-04"], "decrypt"),
        ("tables", ["site-02"], "answer"),
        ("tables", ["site-02"], "size"),
        ("tables", ["site-02"], "evidence"),
    ],
)
def test_the_server_waits_for_sites_that_it_needs_and_names_them(kind, sites, task, tmp_path, caplog):
    caplog.set_level(logging.INFO, "fedward")
    network = make(kind, tmp_path, *[FOUR_SITES] * (kind == "tables"))
    network.train(grid := Scripted(network, lose(sites, task), caplog))
    assert grid.waited_for == set(sites)
    assert not [event for event in events(network) if "missing" in event]
    books.check(network)


@pytest.mark.parametrize("task", ["key", "train", "decrypt"])
def test_a_lost_key_holder_is_replaced_at_no_cost(task, tmp_path):
    network = make("ms", tmp_path)
    folder = network.train(grid := Scripted(network, lose(["site-01"], task)))
    assert grid.asked["site-02", "key"] == 1
    assert summary(folder)["rounds_completed"] == 2
    network.train()
    books.check(network)


def test_a_run_outlives_the_loss_of_every_key_holder_in_turn(tmp_path):
    network, lost = make("ms", tmp_path), []

    def script(grid, site, request, answer):
        if request.task == "decrypt" and len(lost) < 3:
            lost.append(site)
            grid.down = {site}  # the one before is back, and the last is gone for good
            return None
        return answer()

    assert summary(network.train(Scripted(network, script)))["rounds_completed"] == 2
    assert sorted(lost) == list(network.sites)


def test_exact_results_are_never_opened_for_two_sets_of_sites(tmp_path):
    """Their difference would be one site's own."""
    network, opened = make("ms", tmp_path), []

    def script(grid, site, request, answer):
        if request.task == "decrypt" and grid.asked[site, "exact"]:
            opened.append(answer())
            return grid.down.add(site)
        return answer()

    assert not summary(network.train(Scripted(network, script)))["test"]["exact"]
    assert len(opened) == 1


def spoiled(reply):
    """A reply that decodes, with each field that it has made useless."""
    given = Reply.FromString(reply)
    del given.encrypted.parts[:1], given.sealed[:1]
    given.key.signature, given.sum, given.size = b"", given.sum[1:], math.nan
    return given.SerializeToString()


@pytest.mark.parametrize("kind", ["ms", "tables"])
def test_a_malformed_reply_at_any_step_is_logged_and_asked_for_again(kind, tmp_path):
    network = make(kind, tmp_path)

    def garbling(grid, site, request, answer):
        reply, attempt = answer(), grid.asked[site, request.task]
        return b"\xff" if attempt == 1 else spoiled(reply) if attempt == 2 else reply

    network.train(grid := Scripted(network, garbling))
    rejected = Counter((event["site"], event["rejected"]) for event in events(network) if "rejected" in event)
    assert rejected == {
        (site, task): 1 + (task not in ("open", "label", "fuse", "finish")) for site, task in grid.asked
    }
    assert not [event for event in events(network) if "refused" in event]
    books.check(network)


def test_a_site_that_only_sends_rubbish_is_left_out_even_as_key_holder(tmp_path):
    network = make("ms", tmp_path)

    def script(grid, site, request, answer):
        return b"\xff" if site == "site-01" and request.task in ("train", "decrypt") else answer()

    network.train(Scripted(network, script))
    assert [e["sites"] for e in events(network) if "blocks" in e] == [["site-02", "site-03"]] * 2
    books.check(network)


def test_refusals_that_break_the_quorum_stop_the_run_and_it_resumes(tmp_path):
    network, refusal = make("ms", tmp_path), Reply(refusal="Not\x1b today.").SerializeToString()
    with pytest.raises(Refused, match=r"(?s)'train'.*site-02: Not  today"):
        network.train(
            Scripted(network, lambda _, s, r, answer: refusal if r.task == "train" and s != "site-01" else answer())
        )
    network.train()
    books.check(network)


def test_a_site_that_cannot_write_its_ledger_sends_nothing(tmp_path, monkeypatch):
    network, connect = make("ms", tmp_path), Ledger._connect

    def full(ledger):
        db = connect(ledger)
        db.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size
        return db

    def script(grid, site, request, answer):
        if request.task == "train":
            before = books.releases(network.sites[site])
            with monkeypatch.context() as patch, pytest.raises(DiskTrouble, match="full"):
                patch.setattr(Ledger, "_connect", full)
                answer()
            assert books.releases(network.sites[site]) == before
        return answer()

    network.train(Scripted(network, script))
    books.check(network)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(b""), lambda path: os.truncate(path, 5000)]
)
def test_a_ledger_that_is_damaged_during_a_run_stops_the_site(damage, tmp_path):
    network = make("ms", tmp_path)

    def script(grid, site, request, answer):
        if request.task == "train":
            damage(network.sites[site].ledger.path)
        return answer()

    with pytest.raises(FedwardError, match="damaged or missing"):
        network.train(Scripted(network, script))


def test_a_site_killed_as_it_finishes_deletes_its_patient_files_at_its_next_start(tmp_path, monkeypatch):
    network = make("ms", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("fedward_client.run.SiteRun.clear", lambda *_: None)
        patch.setattr("fedward_client.service.tidy", lambda *_: None)
        network.train()
    site = network.sites["site-01"]
    assert list(site.work("ms").rglob("*.samples"))
    tidy(site, "ms")
    assert not [path for path in site.work("ms").rglob("*") if path.is_file()]


def test_a_screening_that_was_broken_off_leaves_nothing_after_the_next(tmp_path):
    network = make("tables", tmp_path)
    network.train()
    state, label_site = books.state_of(network), network.sites["site-03"]
    queued = read_queue(network.study, tmp_path / "data" / "labels.csv", Mapping())
    write_frame(label_site.queue("tables"), queued)

    def dying(grid, site, request, answer):
        if request.task == "fuse":
            raise Crash
        return answer()

    with pytest.raises(Crash):
        screen(
            network.coordinator(Scripted(network, dying)).federation, state.sites, state.members, "screening-1", None
        )
    screen(network.coordinator().federation, state.sites, state.members, "screening-2", None)
    assert (label_site.results("tables", state.id) / "screenings" / "screening-2.csv").exists()
    assert not [path for site in network.sites.values() for path in site.work("tables").glob("*/*")]


def test_a_damaged_checkpoint_is_named_and_not_replaced(tmp_path):
    network = make("ms", tmp_path)
    (coordinator := network.coordinator()).state.save(coordinator.folder)
    os.truncate(coordinator.folder / FILE, 20)
    with pytest.raises(FedwardError, match=f"{FILE} is damaged"):
        network.train()


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomic(path := tmp_path / "state", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="state"):
        write_atomic(path, "new")
    assert [(found, found.read_text()) for found in tmp_path.iterdir()] == [(path, "old")]


def test_a_torn_line_in_the_audit_log_spoils_no_other(tmp_path):
    audit = AuditLog(tmp_path)
    audit.write("run", {"round": 1})
    audit.write("run", {"round": 2})
    os.truncate(audit.path, audit.path.stat().st_size - 5)
    for round_ in (1, 2, 2):
        audit.write_once("run", {"round": round_})
    assert [event["round"] for event in audit.events("run")] == [1, 2]
