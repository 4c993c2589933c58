"""No copy, restore, new name or fresh export gets a patient's budget back, or brings back one who withdrew."""

import errno
import json
import os
import shutil
import sqlite3
import stat
from dataclasses import replace

import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian

from executables import cli
from fedward import diseases
from fedward.errors import FedwardError
from fedward.privacy.accounting import EVERYONE, Mechanism, epsilon, neighbours
from fedward.privacy.cap import filtered
from fedward.privacy.plan import make_plan
from fedward.privacy.statement import in_words, statement
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward_client.storage.folder import SiteFolder
from fedward_proto.payloads_pb2 import Request
from harness import DirectGrid, Network, ms_data
from operators import join, running, server, site, spent, train_until

ONE = "site-01"


@pytest.fixture
def network(tmp_path):
    return Network.ms(tmp_path, sites=2, patients=120, runs=3)


def export(network, change=lambda visits: visits, name="fresh.csv"):
    change(pd.read_csv(network.shards[ONE][0], dtype=str)).to_csv(network.root / name, index=False)
    return network.root / name


def renamed(visits):
    return visits.assign(patient_id="new-" + visits["patient_id"])


def shuffled(visits):
    """The same ids, as when pseudonyms are row numbers, but each is now another patient's."""
    ids = visits["patient_id"].unique()
    return visits.assign(patient_id=visits["patient_id"].map(dict(zip(ids, [*ids[1:], ids[0]], strict=True))))


def backup(network, name=ONE):
    """Returns what restores it."""
    copy = shutil.copytree(path := network.sites[name].path, network.root / "backup")

    def restore():
        shutil.rmtree(path)
        shutil.copytree(copy, path)

    return restore


def in_run(network):
    (path,) = network.sites[ONE].path.glob("work/**/*.samples")
    return set(Samples.load(path).keys["patient_id"])


def first_patient(network):
    return pd.read_csv(network.shards[ONE][0])["patient_id"].value_counts().index[0]


def test_a_restored_site_stops_catches_up_and_keeps_its_cap_and_its_withdrawals(network):
    join(network, ONE, "--cap", "4", "--runs", "3")
    restore, gone = backup(network), first_patient(network)
    site(network, ONE, "exclude", gone)
    network.train()
    restore()
    with pytest.raises(FedwardError, match="restored from a backup"):
        network.train(new_run=True)
    assert "catch-up" in join(network, ONE, ok=False)
    assert "catch-up" in cli("fedward-client", "run", "--dir", network.sites[ONE].path, ok=False)
    done = site(network, ONE, "catch-up", "withdrew-later")
    assert "charged in the ledger again" in done and "1 patient(s) who withdrew" in done
    assert network.sites[ONE].withdrawn([gone, "withdrew-later", "another"]) == {gone, "withdrew-later"}
    assert spent(network, ONE) == pytest.approx(3, abs=0.01)
    with pytest.raises(FedwardError, match="over its cap"):
        network.train(new_run=True)
    join(network, ONE, "--cap", "8")
    train_until(network, "train", new_run=True)
    assert gone not in in_run(network)


def test_a_site_restored_within_a_run_answers_no_round_twice(tmp_path):
    network = Network.ms(tmp_path, sites=3, overrides=["training.rounds=4"])
    train_until(network, "train", 2)
    restore = backup(network)
    train_until(network, "train", 4)
    cost = spent(network, ONE)
    restore()
    network.train(grid := DirectGrid(network))
    assert all(b"restored" in reply for name, _, reply in grid.traffic if name == ONE)
    site(network, ONE, "catch-up")
    assert spent(network, ONE) == cost
    assert not list(network.sites[ONE].path.glob("work/**/*.samples"))


def test_a_restore_does_not_bring_back_an_approval_that_was_withdrawn(network):
    restore = backup(network)
    join(network, ONE, "--cap", "3.5")
    train_until(network, "size")
    restore()
    with pytest.raises(FedwardError, match="restored"):
        network.train(new_run=True)
    assert "later approval of ms is lost" in site(network, ONE, "catch-up")
    folder = network.sites[ONE]
    assert (folder.runs_left(folder.approval("ms")), folder.ledger.cap("patients")) == (0, 3.5)


def test_the_server_cannot_read_a_history_and_its_size_says_little(network):
    network.train()
    site(network, ONE, "exclude", first_patient(network))
    network.train(grid := DirectGrid(network), new_run=True)
    kept = [Request.FromString(request).history for _, request, _ in grid.traffic]
    assert len({len(history) for history in kept}) == 1
    assert not [history for history in kept if b"withdrawal" in history or b"residuals" in history]


def test_a_second_live_copy_stops_and_the_first_goes_on(tmp_path):
    network = Network.ms(tmp_path, sites=2, patients=50, overrides=["federation.quorum=1"])
    copy = shutil.copytree(network.sites[ONE].path, tmp_path / "copy")
    with running("fedward-server", network.server.path, "ms"), running("fedward-client", tmp_path / ONE) as first:
        assert "connected" in next(line for line in first.stdout if "Trying again" not in line)
        assert "Two copies" in cli("fedward-client", "run", "--dir", copy, ok=False)
        assert first.poll() is None
    assert not SiteFolder(copy).ledger.runs()


def test_a_folder_with_new_keys_takes_over_the_ledger_and_ends_the_old_one(network):
    site(network, ONE, "exclude", gone := first_patient(network))
    network.train()
    site(network, "new", "init", "--name", ONE, "--replaces", network.sites[ONE].path)
    new = SiteFolder(network.root / "new")
    assert (new.withdrawn([gone]), spent(network, "new")) == ({gone}, pytest.approx(3, abs=0.01))
    assert new.identity.signing_key != network.sites[ONE].identity.signing_key
    assert "not a site's folder" in site(network, ONE, "ledger", ok=False)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Patients", renamed),
        ("other", lambda v: v),
        ("other", renamed),
        ("other", shuffled),
        ("other", lambda v: renamed(v)[v["patient_id"].duplicated()]),
    ],
)
def test_another_name_for_the_same_patients_shares_their_budget_and_cap(network, name, change):
    join(network, ONE, "--cap", "4")
    network.train()
    shown = join(
        network,
        ONE,
        "--dataset",
        name,
        "--confirm",
        "new-ids",
        "--confirm",
        "smaller-export",
        data=export(network, change),
    )
    assert "share one budget" in shown and "over the cap" in shown
    with pytest.raises(FedwardError, match="over its cap of 4"):
        network.train(new_run=True)


def test_no_cap_for_one_data_set_lifts_none_for_another(network):
    join(network, ONE, "--cap", "4")
    assert "cap 4" in join(network, ONE, "--dataset", "demo", "--cap", "inf")
    assert network.sites[ONE].ledger.caps()["patients"] == 4


@pytest.mark.parametrize("replaces", [True, False])
def test_new_keys_do_not_escape_the_site_s_history(network, replaces):
    restore = backup(network)
    network.train()
    restore()
    site(network, "new", "init", "--name", ONE, *(["--replaces", network.sites[ONE].path] if replaces else []))
    network.sites[ONE] = SiteFolder(network.root / "new")
    network.enrol(network.study)
    with pytest.raises(FedwardError, match="restored from a backup"):
        network.train(new_run=True)
    if replaces:
        site(network, "new", "catch-up")
        assert spent(network, "new") == pytest.approx(3, abs=0.01)
    else:
        assert "--replaces" in site(network, "new", "catch-up", ok=False)
        site(network, "new", "catch-up", "--confirm", "lost-ledger")
        network.train(new_run=True)


def test_many_vertical_runs_are_one_case_for_the_accountant():
    assert len(neighbours(make_plan(load_study("glaucoma")).mechanisms)) == 1


def test_other_people_have_their_own_budget_even_if_their_ids_are_the_same(network, tmp_path):
    network.train()
    diseases.synthesise("ms", others := tmp_path / "others.csv", patients=120, seed=2)
    assert "may have some of these" in join(network, ONE, "--dataset", "b", data=others)
    assert "0.00 spent" in join(network, ONE, "--dataset", "b", "--confirm", "other-patients", data=others)
    network.train(new_run=True)
    datasets = json.loads(site(network, ONE, "ledger", "--json"))["datasets"]
    assert [found["epsilon"] for found in datasets.values()] == pytest.approx([3, 3], abs=0.01)


def test_it_cannot_be_said_of_the_same_records_that_they_are_other_people(network):
    network.train()
    assert "3.00 spent" in join(network, ONE, "--dataset", "b", "--confirm", "other-patients")


def test_runs_compose_as_if_each_had_its_own_split(network):
    train_until(network, "train", 2)
    network.train(new_run=True, abandon=True)
    first, second = (run.split_key for run in network.sites[ONE].ledger.runs())
    assert first != second


@pytest.mark.parametrize("change", [renamed, shuffled])
def test_new_ids_are_asked_about_and_a_withdrawn_patient_is_named(network, change):
    site(network, ONE, "exclude", gone := first_patient(network))
    fresh = export(network, change)
    (new_id,) = set(pd.read_csv(fresh)["patient_id"][pd.read_csv(network.shards[ONE][0])["patient_id"] == gone])
    refused = join(network, ONE, data=fresh, ok=False)
    assert "--confirm new-ids" in refused and f"withdrawn patient's record: {new_id}." in refused
    site(network, ONE, "exclude", new_id)
    join(network, ONE, "--confirm", "new-ids", data=fresh)
    train_until(network, "train")
    assert new_id not in in_run(network)


def test_one_withdrawn_patient_under_a_new_id_is_noticed(network):
    site(network, ONE, "exclude", gone := first_patient(network))
    join(network, ONE, data=export(network, lambda visits: visits[visits["patient_id"] != gone]))
    fresh = export(network, lambda visits: visits.replace({gone: "returned"}))
    assert "record: returned." in join(network, ONE, data=fresh, ok=False)
    site(network, ONE, "exclude", "returned")
    join(network, ONE, data=fresh)


@pytest.mark.parametrize(
    ("change", "question"),
    [(lambda visits: visits.head(39), "smaller-export"), (renamed, "new-ids"), ("another site's", "new-ids")],
)
def test_an_export_that_was_replaced_between_runs_is_not_used_in_silence(network, change, question):
    network.train()
    cost, path = spent(network, ONE), network.shards[ONE][0]
    shutil.copy(export(network, change) if callable(change) else network.shards["site-02"][0], path)
    with pytest.raises(FedwardError, match="not as it was approved") as refusal:
        network.train(new_run=True)
    assert not any(character.isdigit() for character in str(refusal.value).split(ONE)[1])
    assert spent(network, ONE) == cost
    assert f"--confirm {question}" in site(network, ONE, "check", ok=False)


def test_an_export_that_only_grew_is_used(tmp_path):
    network = Network.ms(tmp_path, sites=1, patients=60)
    path = network.shards[ONE][0]
    whole = pd.read_csv(path, dtype=str)
    whole[whole["visit_date"] < whole["visit_date"].sort_values().iloc[len(whole) // 2]].to_csv(path, index=False)
    network.join(ONE)
    whole.to_csv(path, index=False)
    network.train()
    assert spent(network, ONE) > 2.9


def test_join_keeps_the_mapping_for_a_fresh_export(network):
    (mapping := network.root / "mapping.yaml").write_text("columns: {t2_lesion_count: plaques}")
    own = export(network, lambda visits: visits.rename(columns={"t2_lesion_count": "plaques"}))
    join(network, ONE, "--mapping", mapping, data=own)
    shown = join(network, ONE, data=shutil.copy(own, network.root / "later.csv"))
    assert "plaques (t2_lesion_count)" in shown and "last approved" in shown
    assert "plaques" in max(network.sites[ONE].path.glob("studies/ms/*.txt"), key=os.path.getmtime).read_text()


def test_a_departure_is_refused_at_join_and_at_the_start_until_that_one_is_confirmed(network):
    path = network.shards[ONE][0]
    visits = pd.read_csv(path)
    litres = visits.assign(t2_lesion_volume=visits["t2_lesion_volume"] / 1000)
    litres.to_csv(path, index=False)
    with pytest.raises(FedwardError, match="not as it was approved"):
        network.train()
    assert "--confirm t2_lesion_volume" in join(network, ONE, "--confirm", "sex", ok=False)
    join(network, ONE, "--confirm", "t2_lesion_volume", "--runs", "2")
    network.train()
    litres.assign(mri_activity=1 - litres["mri_activity"]).to_csv(path, index=False)
    with pytest.raises(FedwardError, match="not as it was approved"):
        network.train(new_run=True)


def test_an_exclude_that_meets_a_full_disk_still_keeps_the_patient_out_of_the_run(network, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_until(network, "train", 2)
    gone = min(in_run(network))
    with monkeypatch.context() as patch:
        patch.setattr(Samples, "save", full)
        assert "sends nothing until" in site(network, ONE, "exclude", gone, ok=False)
    train_until(network, "residuals")
    assert gone not in in_run(network)


def test_an_abandoned_run_s_samples_go_when_the_next_run_starts(network):
    train_until(network, "train", 2)
    train_until(network, "train", new_run=True, abandon=True)
    assert len(list(network.sites[ONE].path.glob("work/**/*.samples"))) == 1
    server(network, "enroll", "ms", "--set", "privacy.epsilon=1")
    join(network, ONE)
    assert not list(network.sites[ONE].path.glob("work/**/*.samples"))


def test_a_folder_that_was_made_beforehand_becomes_private(tmp_path):
    (path := tmp_path / "site").mkdir(0o755)
    SiteFolder.create(path, "north")
    assert stat.S_IMODE(path.stat().st_mode) == 0o700
    path.chmod(0o755)
    SiteFolder(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o700


def test_the_ledger_uses_no_upsert_or_returning(tmp_path, monkeypatch):
    """SQLite 3.26, of RHEL 8, has no RETURNING, and its upsert needs a target."""
    statements, connect = [], sqlite3.connect

    def traced(*arguments, **options):
        (db := connect(*arguments, **options)).set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    Network(tmp_path, "ms", ms_data(tmp_path, 30), sites=1, overrides=["training.rounds=1"]).train()
    assert len(statements) > 100 and not [s for s in statements if "ON CONFLICT" in s or "RETURNING" in s]


@pytest.mark.parametrize("noise", ["local", "shared"])
def test_the_statement_gives_the_cost_at_several_sites_and_a_study_can_calibrate_to_it(noise):
    def costs(most):
        study = load_study("ms", [f"privacy.sites_per_patient={most}", f"privacy.noise={noise}"])
        return make_plan(study), statement(study, make_plan(study))

    (plan, one), (_, three) = costs(1), costs(3)
    if noise == "local":
        assert one["epsilon_by_sites"]["3"] == pytest.approx(5.66, abs=0.02)
        assert "at one site" in in_words(one) and "5.65 at 3" in in_words(one)
    else:
        step = plan["training/predictor"]
        assert one["epsilon_by_sites"]["3"] > epsilon({"": [replace(step, noise=step.noise / 3)]}, 1e-5) > 8
    assert 2.99 < three["epsilon"] == three["epsilon_by_sites"]["3"] <= 3
    assert three["epsilon_by_sites"]["1"] < 1.7


GAUSSIAN = Mechanism(name="step", patients=EVERYONE, noise=2.0)
SAMPLED = Mechanism(name="step", patients=EVERYONE, noise=1.5, sample_rate=0.1, releases=30)
COIN = Mechanism(name="labels", patients=EVERYONE, pure_epsilon=2.0)


def test_the_cap_gives_full_batches_their_exact_cost():
    found = filtered([[GAUSSIAN]] * 4, first=[GAUSSIAN], cap=8, delta=1e-5)
    assert 1 < found / get_epsilon_gaussian(1.0, 1e-5) < 1.001


@pytest.mark.parametrize("runs", [[[SAMPLED]] * 3, [[GAUSSIAN, COIN], [GAUSSIAN]], [[GAUSSIAN], [SAMPLED, COIN]]])
def test_the_cap_takes_sampling_and_randomised_response_through_a_renyi_filter(runs):
    """Its order is fixed by the cap and the first run, so a further run adds the same, whatever came between."""

    def cost(some):
        return filtered(some, first=runs[0], cap=8, delta=1e-5)

    planned = epsilon({str(number): run for number, run in enumerate(runs)}, 1e-5)
    assert planned < cost(runs) < 1.6 * planned
    step = cost([*runs, [SAMPLED]]) - cost(runs)
    assert cost([*runs, [COIN], [SAMPLED]]) - cost([*runs, [COIN]]) == pytest.approx(step)
