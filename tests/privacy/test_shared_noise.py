"""Under shared noise, every sum that is opened holds one site's worth of noise that its reader does not know."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from executables import cli
from fedward.audit import report
from fedward.crypto import sums
from fedward.errors import FedwardError
from fedward.privacy.plan import Plan, make_plan
from fedward.study.load import load_study
from fedward.training.build import build
from fedward_client.accounts import accounts
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Encrypted, Reply, Request
from harness import SMALL_MS, DirectGrid, Network, summary

SHARED = "privacy.noise=shared"
AUDITED = load_study("ms", [SHARED, "model.deep_weight=0", "training.pgd.steps=0"])


class Crash(BaseException):
    pass


class Watched(DirectGrid):
    """Keeps each request and reply. `before(grid, site, request)` may interfere."""

    def __init__(self, network, before=lambda *_: None):
        super().__init__(network)
        self.before, self.seen = before, []

    def answer(self, site, content):
        self.before(self, site, request := Request.FromString(content))
        if site in self.down:
            return None
        self.seen.append((site, request, Reply.FromString(reply := super().answer(site, content))))
        return reply

    def of(self, task, round_=None):
        return [seen for seen in self.seen if seen[1].task == task and round_ in (None, codec.ordinal(seen[1]))]

    def ask(self, site, request):
        return Reply.FromString(self.responders[site](request.SerializeToString()))


def five_sites(root, *overrides, **options):
    """The quorum is 3, so two sites' shares make up the noise."""
    return Network.ms(root, sites=5, overrides=[SHARED, *overrides], allow_shared_noise=True, **options)


def assert_one_key_and_one_sum_a_step(*grids):
    keys, sums = {}, {}
    for site, request, reply in (seen for grid in grids for seen in grid.seen):
        if request.task in ("train", "residuals", "spread", "profile", "tested", "ranks", "bins"):
            assert keys.setdefault((request.task, codec.ordinal(request)), request.key.key) == request.key.key, site
        if request.task == "decrypt":
            assert (
                sums.setdefault((*request.sums, codec.ordinal(request)), reply.sum) == reply.sum and not reply.refusal
            )
    assert sums


def charged(network, name):
    entries = {site: folder.ledger.entries() for site, folder in network.sites.items()}
    return {site: Counter(entry["what"] for entry in log)[f"charged {name}"] for site, log in entries.items()}


@pytest.mark.parametrize(("sites", "shares"), [(1, 1), (2, 1), (3, 1), (4, 2), (10, 5), (50, 29)])
def test_shares_are_sized_for_a_quorum_less_one_and_the_charge_is_the_same(sites, shares):
    plan, local = make_plan(load_study("ms", [SHARED]), sites=sites), make_plan(load_study("ms"), sites=sites)
    assert (plan.shares, local.shares, plan.epsilon()) == (shares, 1, pytest.approx(local.epsilon()))
    assert plan["training/predictor"] == local["training/predictor"]
    whole = plan["training/predictor"]
    assert plan.share_of(whole).noise * shares**0.5 == pytest.approx(whole.noise)
    if shares > 1:
        assert plan.share_of(whole, step=0.01, length=100).noise * shares**0.5 == pytest.approx(1.1 * whole.noise)
        assert plan.share_of(replace(whole, noise=0.01), step=3).noise == 6
        assert len(set(plan.per_patient("predictor", [3, 40, 5000]).round(15))) == 1


@pytest.mark.parametrize(
    "setting",
    [
        "training.local_steps=2",
        "training.local_epochs=1",
        "training.optimiser=adam",
        "training.schedule=cosine",
        "training.weight_decay=0.01",
        "training.clip=null",
        "training.aggregation=sum",
        "federation.participation=0.5",
        "federation.topology=ring",
    ],
)
def test_a_setting_that_is_no_plain_sum_is_refused_by_name(setting):
    with pytest.raises(FedwardError, match=f"shared needs .*{setting.partition('=')[0]}"):
        load_study("ms", [SHARED, setting])


def test_a_vertical_study_cannot_share_its_noise():
    with pytest.raises(FedwardError, match="horizontal"):
        load_study("glaucoma", [SHARED])


def test_a_site_must_approve_it_by_name(tmp_path):
    with pytest.raises(FedwardError, match="--allow-shared-noise"):
        Network.ms(tmp_path, overrides=[SHARED])
    assert not list(tmp_path.glob("site-*/**/approval*"))


def test_the_smallest_sum_has_the_whole_noise_without_the_key_holders_share(tmp_path):
    network = five_sites(tmp_path, "training.rounds=1", "model.width=32", "model.feed_forward=64")

    def only_a_quorum(grid, _, request):
        if request.task == "train":
            grid.down |= {"site-04", "site-05"}

    results = network.train(grid := Watched(network, only_a_quorum))
    plan, training = make_plan(network.study, sites=5), network.study.training
    (_, asked, _), (*_, opened) = grid.of("train")[0], grid.of("decrypt", 1)[0]
    patient = training.learning_rate * training.clip * plan.per_patient("predictor", list(asked.sizes.values()))[0]
    # The output layer starts at zero, so every weight below it gets nothing but noise in the first round.
    below = build(network.study, "predictor").streams
    noise = np.frombuffer(opened.sum, codec.SUM)[: sum(p.numel() for p in below.parameters())] / patient
    assert noise.std() * (2 / 3) ** 0.5 == pytest.approx(plan["training/predictor"].noise, rel=0.03)
    assert summary(results)["privacy"]["noise"] == "shared"
    assert "colluding" in (results / "report.html").read_text()


def test_a_run_costs_each_site_its_epsilon_and_lists_nothing_outside_it(tmp_path):
    network = five_sites(tmp_path)
    found = summary(network.train(grid := Watched(network)))
    assert (found["rounds_completed"], found["abandoned"]) == (2, [])
    assert_one_key_and_one_sum_a_step(grid)
    for site in network.sites.values():
        (run,) = accounts(site)["datasets"]["patients"]["runs"]
        assert run["epsilon"] == pytest.approx(3, abs=0.01) and run["outside_epsilon"] == [] and run["shared_noise"]


@pytest.mark.parametrize(("step", "round_"), [("train", 1), ("ranks", 0), ("bins", 0)])
def test_a_step_whose_key_holder_is_lost_is_abandoned_and_stays_charged(tmp_path, step, round_):
    network = five_sites(tmp_path)

    def lose_the_holder(grid, site, request):
        if request.task == "decrypt" and (*request.sums, codec.ordinal(request)) == (step, round_):
            grid.down.add(site)

    found = summary(network.train(grid := Watched(network, lose_the_holder)))
    assert (found["abandoned"], found["rounds_completed"]) == ([f"{step} {round_}"], 2 - (step == "train"))
    assert ("sensitivity" in found["test"], "patients" in found["test"]) == (step != "bins", True)
    assert Counter(site for site, *_ in grid.of(step, round_)) == dict.fromkeys(network.sites, 1)
    assert charged(network, "training/predictor")["site-02"] == 2
    assert_one_key_and_one_sum_a_step(grid)


@pytest.mark.parametrize(("lost", "abandoned"), [(None, []), ("site-01", ["train 1"]), ("site-05", ["train 1"])])
def test_a_server_that_restarts_after_a_sum_was_opened_gets_no_second_one(tmp_path, lost, abandoned):
    network = five_sites(tmp_path)

    class Crashing(Watched):
        def answer(self, site, content):
            reply = super().answer(site, content)
            if self.of("decrypt"):
                raise Crash
            return reply

    with pytest.raises(Crash):
        network.train(first := Crashing(network))
    second = Watched(network)
    second.down = {lost}
    assert summary(network.train(second))["abandoned"] == abandoned
    assert_one_key_and_one_sum_a_step(first, second)
    assert charged(network, "training/predictor")["site-02"] == 2


@pytest.mark.parametrize("gone", [["site-03"], ["site-01", "site-02"]])
def test_a_sum_that_cannot_be_made_again_does_not_hold_up_a_quorum_of_other_sites(tmp_path, gone):
    network = five_sites(tmp_path)

    def three_sites_then_a_crash(grid, _, request):
        grid.down |= {"site-04", "site-05"} if request.task == "train" else set()
        if request.task == "decrypt":
            raise Crash

    with pytest.raises(Crash):
        network.train(Watched(network, three_sites_then_a_crash))
    second = Watched(network)
    second.down = set(gone)
    assert summary(network.train(second))["abandoned"] == ["train 1"]


def test_a_model_that_starts_from_a_shared_run_says_so(tmp_path):
    network = five_sites(tmp_path)
    network.train()
    network.enrol(load_study("ms", SMALL_MS))
    assert summary(network.train(new_run=True, start_from="last"))["privacy"]["noise"] == "shared"
    runs = accounts(network.sites["site-02"])["datasets"]["patients"]["runs"]
    assert [run["shared_noise"] for run in runs] == [True, False]


def test_a_site_and_a_key_holder_keep_to_one_key_and_one_sum_whatever_they_are_asked(tmp_path):
    network = five_sites(tmp_path, "training.rounds=3")

    def stop(_, __, request):
        if request.round == 2:
            raise Crash

    with pytest.raises(Crash):
        network.train(grid := Watched(network, stop))
    ((holder, opening, opened),), parts = grid.of("decrypt"), grid.of("train")

    def open_(terms, step="train", round_=1):
        total = codec.to_wire(sums.add(codec.from_wire(reply.encrypted) for *_, reply in terms))
        return grid.ask(
            holder, Request(study=opening.study, run=opening.run, task="decrypt", round=round_, sums={step: total})
        )

    assert open_(parts).sum == opened.sum
    for refused in (open_(parts[:4]), open_(parts[:2], round_=2), open_(parts, round_=4), open_(parts, "other")):
        assert refused.refusal and not refused.sum

    site, request, _ = parts[1]
    assert grid.ask(site, request).encrypted != Encrypted() and charged(network, "training/predictor")[site] == 1
    request.key.CopyFrom(grid.ask(site, Request(study=request.study, run=request.run, task="key")).key)
    assert grid.ask(site, request).encrypted != Encrypted() and charged(network, "training/predictor")[site] == 2
    for name in [name for name in network.sites if name != site][:3]:
        del request.sizes[name]
    assert "quorum" in grid.ask(site, request).refusal


def audited():
    return report.lower_bound(AUDITED, make_plan(AUDITED, sites=4), trials=200, confidence=0.99, sites=4)


def test_the_audit_stays_under_the_claim():
    assert 0.8 < audited() < 3


def test_the_audit_finds_shares_that_are_too_small(monkeypatch):
    share_of = Plan.share_of
    monkeypatch.setattr(Plan, "share_of", lambda plan, m: share_of(replace(plan, shares=6 * plan.shares), m))
    assert audited() > 3


def test_join_takes_shared_noise_only_with_its_flag(tmp_path):
    network = Network.ms(tmp_path, sites=1, patients=30, overrides=[SHARED], allow_shared_noise=True)
    join = [
        "join",
        "--dir",
        network.sites["site-01"].path,
        network.server.kit("ms", "site-01"),
        "--yes",
        "--cap",
        "inf",
    ]
    join += ["--data", tmp_path / "visits.csv"]
    assert "Nothing was approved" in cli("fedward-client", *join, ok=False)
    assert "colluding" in cli("fedward-client", *join, "--allow-shared-noise")
