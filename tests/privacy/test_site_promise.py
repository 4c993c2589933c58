"""What a site's real handlers give to requests inside and outside the study that it approved."""

import numpy as np
import pandas as pd
import pytest

from fedward.crypto import sums
from fedward.crypto.identity import Identity
from fedward.errors import FedwardError
from fedward.files import read_record
from fedward.samples import Samples
from fedward_client.gate import PROBLEM
from fedward_client.storage.patient_files import withdraw, write_frame
from fedward_proto.payloads_pb2 import Key, Reply, Request
from fedward_server.tasks.vertical import screen
from harness import DirectGrid, Network
from operators import RUN, Site


def small(root, **options):
    return Network.ms(root, sites=2, patients=30, **options)


def test_a_request_outside_the_approved_study_is_refused_and_costs_nothing(tmp_path):
    site = Site(small(tmp_path))
    good, fingerprint = site.begin(), site.network.charter.fingerprint
    stranger, public = Identity.generate(site.name), sums.make_keys()[0]
    signature = stranger.sign(public, (fingerprint, RUN, "key", "sums", ""))
    earlier = Site(site.network, list(site.network.sites)[1], "run-00000000").begin()["key"]
    keys = [Key(holder=holder, key=public, signature=signature) for holder in (site.name, "stranger")]
    keys += [earlier, Key(holder=site.name, key=public, signature=good["key"].signature), Key()]
    changes = [
        *({"key": key} for key in keys),
        {"study": fingerprint[::-1]},
        {"run": "run-00000002"},
        {"run": "../../../escape"},
        {"block": "fusion"},
        {"weights": good["weights"][4:]},
        {"weights": np.float32("nan").tobytes() + good["weights"][4:]},
        *({"sizes": sizes} for sizes in ({}, {site.name: np.nan}, {site.name: 1e300})),
    ]
    asked = [(task, good | change) for task in ("train", "residuals", "bins") for change in changes]
    asked += [("train", good | {"round": round_}) for round_ in (0, 3)]
    asked += [(task, good) for task in ("exact", "offer", "answer", "assign", "evidence", "evidence_key", "unknown")]
    asked += [("open", {"rounds": 3}), ("open", {"run": "run-00000002", "rounds": 10_001})]
    for task, fields in asked:
        reply = site.ask(task, **fields)
        assert reply.refusal not in ("", PROBLEM), (task, fields.keys())
        assert reply == Reply(refusal=reply.refusal)
    assert site.spent() == 0
    assert site.ask("train", **good).encrypted.parts


def test_a_repeat_gets_the_same_noise_after_a_restart_and_a_change_uses_the_budget(tmp_path):
    site = Site(small(tmp_path))
    good = site.begin()
    first, size, spent = site.opened("train", **good), site.ask("size", block="predictor").size, site.spent()
    site = Site(site.network)
    assert site.opened("train", **good) == first
    assert (site.ask("size", block="predictor", round=9).size, site.spent()) == (size, spent)
    assert site.opened("train", **good | {"weights": bytes(len(good["weights"]))}) != first
    assert site.spent() > spent
    assert "no budget" in site.ask("train", **good | {"round": 2}).refusal
    site.opened("residuals", **good | {"round": 0})
    for task in ("residuals", "bins"):
        site.opened(task, **good)
        assert "no budget" in site.ask(task, **good | {"intercept": 1.0}).refusal
    for task, given in (("spread", [0, 1, 1]), ("profile", [0, 1, 1, 0.2])):
        site.opened(task, **good, given=given)
        assert "no budget" in site.ask(task, **good, given=[1, *given[1:]]).refusal
    assert site.spent() == pytest.approx(site.network.study.privacy.epsilon, rel=0.01)
    assert "no further run" in site.ask("open", run="run-00000002", rounds=2).refusal


def test_exact_results_are_for_one_model_and_use_up_the_approval(tmp_path):
    site = Site(small(tmp_path, allow_exact=True))
    assert "taken part" in site.ask("exact", **site.begin()).refusal
    site.run = "run-00000002"
    good = site.begin()
    site.ask("size", block="predictor")
    assert "key" in site.ask("exact", **good | {"key": Key(), "intercept": 2.0}).refusal
    first = site.opened("exact", **good)
    assert "one model" in site.ask("exact", **good | {"intercept": 1.0}).refusal
    assert site.opened("exact", **good) == first
    (kept,) = site.folder.work("ms").rglob("*.samples")
    withdraw(site.folder, [Samples.load(kept).keys["patient_id"][0]])
    assert "different answer" in Site(site.network, run=site.run).ask("exact", **good).refusal


def test_a_run_over_one_site_s_cap_is_refused_before_anything_is_spent_anywhere(tmp_path):
    network = small(tmp_path)
    network.join(list(network.sites)[-1], cap=0.9 * network.study.privacy.epsilon)
    grid = DirectGrid(network)
    with pytest.raises(FedwardError, match="over its cap"):
        network.train(grid)
    assert {Request.FromString(request).task for _, request, _ in grid.traffic} == {"open"}
    assert [site.ledger.spent("patients") for site in network.sites.values()] == [0, 0]


def test_an_error_s_text_stays_at_the_site(tmp_path, caplog):
    site = Site(small(tmp_path))
    path = site.network.shards[site.name][0]
    pd.read_csv(path).assign(edss=77).to_csv(path, index=False)
    assert site.ask("open", rounds=2) == Reply(refusal=PROBLEM)
    assert "77" in caplog.text


def test_a_rehearsal_reads_no_data_and_survives_a_repeated_finish(tmp_path):
    site = Site(small(tmp_path), run="rehearsal-0001")
    site.network.shards[site.name][0].unlink()
    assert site.opened("train", **site.begin())
    assert not site.ask("finish").refusal
    assert "not in that run" in site.ask("finish").refusal
    assert (site.spent(), list(site.folder.work("ms").iterdir())) == (0, [])


@pytest.fixture(scope="module")
def vertical(tmp_path_factory):
    """A whole vertical run, and what its sites held just before they deleted it."""
    network, held = Network.tables(tmp_path_factory.mktemp("vertical")), {}
    label_site = network.charter.label_site.name

    class Watching(DirectGrid):
        def answer(self, site, content):
            request = Request.FromString(content)
            stage = network.sites[site].work("tables") / request.run / "training"
            if request.task == "fuse":
                held["opened"] = Site(network, site, request.run).ask("decrypt", sums={"": request.sums["left"]})
            if request.task == "finish" and site == label_site:
                held["fusion"], held["wanted"] = (
                    Samples.load(stage / "fusion.samples"),
                    pd.read_parquet(stage / "wanted.parquet"),
                )
                held["keys"] = [read_record("key", path)["secret"] for path in stage.glob("*.key")]
            elif request.task == "finish":
                held[site] = Samples.load(stage / "left.samples")
            return super().answer(site, content)

    grid = Watching(network)
    return network, network.train(grid).name, grid.traffic, held


def test_the_server_receives_and_keeps_no_id_label_evidence_or_decryption_key(vertical):
    network, _, traffic, held = vertical
    received = b"".join(reply for *_, reply in traffic)
    kept = b"".join(path.read_bytes() for path in network.server.path.rglob("*") if path.is_file())
    logits = held["fusion"].rows[..., 1][np.abs(held["fusion"].rows[..., 1]) > 1e-3]
    labels = held["wanted"].sort_values("slot")["label"], held["wanted"]["label"], held["fusion"].label
    secrets = [b"patient-0", *(b"patient-0".hex().encode(), b"cGF0aWVudC0w")]  # plain, in hex and in base64
    secrets += [np.asarray(label, kind)[:64].tobytes() for label in labels for kind in ("i1", "<i8", "<f4", "<f8")]
    secrets += [logit.astype("<f8").tobytes() for logit in logits[:100]]
    secrets += [row.tobytes() for row in held["fusion"].rows[:50, :, :2].reshape(-1, 2) if abs(row[1]) > 1e-3]
    for key in [*held["keys"], *(site.identity.sealing_key for site in network.sites.values())]:
        secrets += [key[-64:].encode(), bytes.fromhex(key)[-32:]]
    assert len(held["keys"]) == 2 and len(logits) > 100
    assert not [secret for secret in secrets if secret in received or secret in kept]

    # A search finds only what it knows the form of. So also: which fields each reply has at all.
    allowed = {"key": {"key"}, "evidence_key": {"key"}, "size": {"size"}, "decrypt": {"sum"}}
    allowed |= {task: {"sealed"} for task in ("offer", "answer", "assign", "accept", "review")}
    allowed |= {
        task: {"encrypted"}
        for task in (
            "train",
            "evidence",
            "clinic_evidence",
            "residuals",
            "spread",
            "profile",
            "tested",
            "ranks",
            "bins",
        )
    }
    for _, request, reply in traffic:
        fields = {field.name for field, _ in Reply.FromString(reply).ListFields()} - {"history"}
        assert fields == allowed.get(Request.FromString(request).task, set())


def test_the_key_holder_cannot_be_asked_to_open_evidence(vertical):
    assert vertical[3]["opened"] == Reply(refusal="This is not a sum under this site's key.")


def test_message_sizes_follow_from_the_study_alone(vertical):
    network, _, traffic, _ = vertical
    sizes = {}
    for _, request, content in traffic:
        task, reply = Request.FromString(request).task, Reply.FromString(content)
        if task in ("offer", "answer", "assign", "accept", "review", "evidence"):
            sizes.setdefault(task, set()).update([len(end.box) for end in reply.sealed] or [reply.encrypted.length])
    limits = network.study.alignment
    assert sizes["offer"] == {32 * limits.max_patients + 112}
    assert sizes["answer"] == {64 * limits.max_patients + 112}
    assert [(size - 112) % limits.max_samples for size in sizes["assign"]] == [0]
    assert len(sizes["accept"]) == 1 and sizes["review"] == {limits.max_samples + 112}
    assert sizes["evidence"] == {limits.max_samples}


def test_a_site_without_labels_gets_one_randomised_training_label_a_patient(vertical):
    network, *_, held = vertical
    told = pd.concat(held[site].keys.assign(told=held[site].label) for site in network.sites if site in held)
    told = told[told["told"] >= 0].merge(held["wanted"], on=["patient_id", "sample"], suffixes=("_told", ""))
    assert len(told) > 100 and not told["test"].any()
    assert told.groupby("patient_id").size().max() == network.study.labels.samples_per_patient
    assert 0 < (told["told"] != told["label"]).mean() < 0.5


def test_every_site_of_a_vertical_study_is_charged_for_all_of_it(vertical):
    network = vertical[0]
    for name, site in network.sites.items():
        if name == network.charter.label_site.name:
            assert site.ledger.spent("patients") > 2.5 + network.study.labels.epsilon
        else:
            assert site.ledger.spent("patients") == pytest.approx(3, rel=0.01)


def test_a_finished_run_reads_no_patient_again(vertical):
    network, run, *_ = vertical
    site = Site(network, network.charter.label_site.name, run)
    for task in ("offer", "assign", "key", "evidence_key", "fuse"):
        assert site.ask(task).refusal == "That run has finished."
    assert not list(site.folder.work("tables").rglob("*.*"))


def test_a_rehearsal_cannot_reach_the_screening_queue(vertical):
    network, *_, held = vertical
    site = Site(network, network.charter.label_site.name, "rehearsal-0001")
    write_frame(queue := site.folder.queue("tables"), held["wanted"])
    assert not site.ask("open", rounds=1).refusal
    reply = site.ask("offer", screening="screening-1")
    queue.unlink(), site.ask("finish")
    assert "no finished model" in reply.refusal


def test_a_screening_sends_no_label_and_uses_the_site_s_own_model(vertical):
    network, run, _, held = vertical
    label_site, told = network.sites[network.charter.label_site.name], []
    write_frame(label_site.queue("tables"), held["wanted"])  # with its labels, which a real queue lacks

    class OtherWeights(DirectGrid):
        def answer(self, site, content):
            request = Request.FromString(content)
            if request.task == "evidence":
                request.weights = b"not the model"
                if request.block == "left":
                    stage = network.sites[site].work("tables") / run / "screening-2"
                    told.extend(Samples.load(stage / "left.samples").label)
            return super().answer(site, request.SerializeToString())

    coordinator = network.coordinator(OtherWeights(network))
    screen(coordinator.federation, coordinator.state.sites, coordinator.state.members, "screening-2", None)
    label_site.queue("tables").unlink(missing_ok=True)
    assert set(told) == {-1}
    assert len(pd.read_csv(label_site.results("tables", run) / "screenings/screening-2.csv")) == len(held["fusion"])
    assert any("screening-2" in entry["what"] for entry in label_site.ledger.entries())
