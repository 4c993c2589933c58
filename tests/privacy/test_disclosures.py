"""What a vertical study gives away outside epsilon is bounded, and its ledgers hold for each site's own records."""

import json
import os
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from dp_accounting import get_epsilon_gaussian

from fedward.errors import FedwardError
from fedward.privacy.plan import make_plan
from fedward.samples import Samples
from fedward.study.load import load_study
from fedward.training import evidence
from fedward_client.storage import register
from fedward_client.storage.patient_files import write_frame
from fedward_proto.payloads_pb2 import Request
from fedward_server import runs
from fedward_server.checkpoint import new_id
from fedward_server.tasks.vertical import screen
from harness import DirectGrid, Network, table_data
from operators import join, server, site, spent

LABEL_SITE, HOLDER = "site-03", "site-01"


def held_at_finish(network, **options):
    """A whole run, and each site's samples of each block just before it deleted them."""
    held = {}

    class Watching(DirectGrid):
        def answer(self, name, content):
            if Request.FromString(content).task == "finish":
                for path in network.sites[name].path.glob("work/*/*/training/*.samples"):
                    held[name, path.stem] = Samples.load(path)
            return super().answer(name, content)

    network.train(Watching(network), **options)
    return held


def screened(network, queue):
    """The risks, the modalities that are lacking, and the notes of one screening."""
    label_site, coordinator, name = network.sites[LABEL_SITE], network.coordinator(), new_id()
    frame = pd.DataFrame({"label": np.int8(-1), "date": np.datetime64("NaT", "s")} | queue)
    write_frame(label_site.queue("tables"), frame)
    screen(coordinator.federation, coordinator.state.sites, coordinator.state.members, name, None)
    path = label_site.results("tables", coordinator.state.id) / "screenings" / f"{name}.csv"
    lacking = path.with_suffix(".unscored-modalities.csv")
    return pd.read_csv(path), pd.read_csv(lacking) if lacking.exists() else None, path.with_suffix(".txt").read_text()


def table(network, name, part):
    return network.shards[name][0] / f"{part}.csv"


def edit(path, change):
    change(pd.read_csv(path)).to_csv(path, index=False)


def at_both(network):
    ids = [
        set(pd.read_csv(table(network, *where))["patient_id"]) for where in [(HOLDER, "left"), (LABEL_SITE, "right")]
    ]
    return sorted(ids[0] & ids[1])


def test_evidence_is_one_byte_so_a_look_up_cannot_find_a_row(tmp_path):
    held = held_at_finish(Network.tables(tmp_path))
    seen = held[LABEL_SITE, "fusion"].rows[:, 0]
    seen = seen[seen[:, 0] > 0]
    assert len(seen) > 400 and len(np.unique(seen, axis=0)) <= len(evidence.LOGITS)
    np.testing.assert_allclose(evidence.decode(evidence.encode(seen)), seen, atol=1e-6)


def test_any_evidence_fits_a_byte_and_keeps_its_order():
    random = np.random.default_rng(0)
    rows = np.column_stack([np.ones(5000), np.sort(random.standard_cauchy(5000)), random.random((5000, 2))])
    codes = evidence.encode(rows)
    assert codes.dtype == np.uint8 and not np.isin(codes, [evidence.ABSENT, evidence.WITHHELD]).any()
    assert (np.diff(evidence.decode(codes)[:, 1]) >= 0).all()
    assert not evidence.decode(np.array([evidence.ABSENT, evidence.WITHHELD])).any()


@pytest.fixture
def dated(tmp_path):
    """The `left` tables have no eye. One patient has four visits there, with values far apart."""
    network = Network.tables(tmp_path, runs=2)
    victim = at_both(network)[0]
    days = ["2020-02-01", "2020-05-01", "2020-08-01", "2020-11-01"]
    visits = pd.DataFrame({"patient_id": victim, "date": days, "a": [-3, 3, -3, 3], "b": [-3, 3, -3, 3]})
    edit(
        table(network, HOLDER, "left"),
        lambda rows: pd.concat([rows[rows["patient_id"] != victim].drop(columns="eye").assign(date=days[0]), visits]),
    )
    network.join(HOLDER, runs=2)
    every_day = pd.date_range("2020-01-01", "2020-12-31").to_numpy("M8[s]")
    return network, victim, {"patient_id": [victim] * 366, "sample": [f"{n:03}" for n in range(366)], "date": every_day}


def test_one_patient_under_many_keys_and_dates_shows_no_visit_in_a_screening(dated):
    network, victim, queue = dated
    network.train()
    risks, lacking, _ = screened(network, {key: values[40:] for key, values in queue.items()})
    assert (len(risks), risks["risk"].nunique()) == (network.sites[HOLDER].approval("tables").samples, 1)
    assert lacking["reason"].str.startswith("withheld").sum() == 326 - len(risks)
    pd.DataFrame(queue).rename(columns={"sample": "eye"}).to_csv(path := network.root / "queue.csv", index=False)
    assert f"{victim} several dates" in site(network, LABEL_SITE, "queue", path, ok=False)


@pytest.mark.parametrize(("samples", "answered"), [(1, 1), (12, 2)])
def test_nor_does_training_answer_for_many_samples_or_dates(dated, samples, answered):
    network, victim, queue = dated
    many = pd.DataFrame(queue).rename(columns={"sample": "eye"}).assign(label=0).iloc[40:200]
    edit(table(network, LABEL_SITE, "labels"), lambda rows: pd.concat([rows[rows["patient_id"] != victim], many]))
    network.join(LABEL_SITE), network.join(HOLDER, samples=samples)
    keys = held_at_finish(network)[HOLDER, "left"].keys
    assert (keys["patient_id"] == victim).sum() == answered


def test_a_patient_is_screened_a_bounded_number_of_times_a_year_and_the_site_can_say_when(tmp_path, monkeypatch):
    network = Network.tables(tmp_path)
    network.train()
    first, second = at_both(network)[:2]

    def rests_on(*patients):
        return screened(network, {"patient_id": list(patients), "sample": "OD"})[0]["modalities"].tolist()

    assert [rests_on(first) for _ in range(4)] == [["left+right"]] * 4
    assert rests_on(first, second) == ["right", "left+right"]
    (run,) = json.loads(site(network, HOLDER, "ledger", "--json"))["datasets"]["patients"]["runs"]
    assert [screening["patients"] for screening in run["screenings"]] == [1] * 5
    told = site(network, HOLDER, "ledger", "--patient", first)
    assert told.count(f"to {LABEL_SITE}: evidence for left at site-01: 1 sample(s), in screening") == 4
    assert "noised sums" in told and "nothing about" in site(network, HOLDER, "ledger", "--patient", "unknown")
    assert first.encode() not in network.sites[HOLDER].ledger.path.read_bytes()

    assert "at most 5 screenings" in join(network, HOLDER, "--screenings", 5)
    assert [rests_on(first), rests_on(first)] == [["left+right"], ["right"]]

    class NextYear(datetime):
        now = staticmethod(lambda _: datetime.now(UTC) + timedelta(days=366))

    monkeypatch.setattr(register, "datetime", NextYear)
    assert rests_on(first) == ["left+right"]
    join(network, HOLDER, "--screenings", 0)
    assert rests_on(second) == ["right"]


def test_a_screening_from_a_stale_export_says_who_is_lacking(tmp_path):
    network = Network.tables(tmp_path)
    network.train()
    new, known = at_both(network)[:2]
    edit(path := table(network, HOLDER, "left"), lambda rows: rows[rows["patient_id"] != new])
    os.utime(path, (0, datetime(2021, 3, 4, 12).timestamp()))
    risks, lacking, notes = screened(network, {"patient_id": [new, known], "sample": "OD"})
    assert risks["modalities"].tolist() == ["right", "left+right"]
    assert lacking.to_numpy().tolist() == [[new, "OD", "left", "no site's export has this patient"]]
    assert "export of 2021-03-04" in notes and "1 of 2 sample(s) lack left" in notes


def test_a_finished_model_still_screens_after_the_study_is_changed(tmp_path, monkeypatch):
    from contextlib import contextmanager

    from fedward_server.audit import AuditLog
    from fedward_server.federation import Federation

    @contextmanager
    def direct(folder, charter, state, _):
        yield Federation(DirectGrid(network), charter, state.id, AuditLog(folder.path))

    network = Network.tables(tmp_path)
    network.train()
    monkeypatch.setattr(runs, "_serving", direct)
    server(network, "enroll", "tables", "--set", "privacy.epsilon=1")
    join(network, HOLDER), join(network, LABEL_SITE)  # and the third site has yet to
    site(network, LABEL_SITE, "queue", table(network, LABEL_SITE, "labels"))
    written = server(network, "screen", "tables").split(" at ")[1].split()[0]
    assert len(pd.read_csv(network.sites[LABEL_SITE].path / written)) > 400


@pytest.mark.parametrize("spelling", [{"OD": "R", "OS": "L"}, {"OS": "os"}])
def test_other_sample_keys_stop_the_run_before_anything_is_spent(tmp_path, caplog, spelling):
    caplog.set_level("INFO", "fedward")
    network = Network.tables(tmp_path)
    edit(table(network, HOLDER, "left"), lambda rows: rows.replace(spelling))
    for _ in range(6):
        with pytest.raises(FedwardError, match="write 'eye' differently"):
            network.train()
    assert [spent(network, name) for name in network.sites] == [0, 0, 0]
    assert ("(0%)" if len(spelling) == 2 else "(50%)") in caplog.text
    with pytest.raises(FedwardError, match="too often"):
        network.train()


def told(held):
    parts = [part.keys.assign(told=part.label) for (_, block), part in held.items() if block == "left"]
    return pd.concat(parts).query("told >= 0").set_index(["patient_id", "sample"])["told"].sort_index()


def test_labels_are_drawn_once_and_charged_once(tmp_path):
    network = Network.tables(tmp_path, overrides=["privacy.epsilon=0.5"], runs=6)
    first = told(held_at_finish(network))
    assert spent(network, LABEL_SITE) == pytest.approx(2.5, abs=0.02)
    (page,) = network.sites[LABEL_SITE].path.glob("runs/*/*/report.html")
    assert "0.50" in page.read_text() and "2.49" in page.read_text().replace("2.50", "2.49")
    (changed, _), labels = first.index[0], table(network, LABEL_SITE, "labels")
    edit(labels, lambda rows: rows.assign(label=rows["label"] ^ (rows["patient_id"] == changed)))
    for _ in range(4):
        pd.testing.assert_series_equal(told(held_at_finish(network, new_run=True)), first)
    assert spent(network, LABEL_SITE) < 3.3

    edit(labels, lambda rows: rows.assign(label=np.random.default_rng(0).permutation(rows["label"])))
    with pytest.raises(FedwardError, match="not as it was approved"):
        network.train(new_run=True)
    network.join(LABEL_SITE)
    assert not told(held_at_finish(network, new_run=True)).equals(first)  # another outcome is a new draw
    assert spent(network, LABEL_SITE) > 5


def test_a_label_site_is_asked_before_it_draws_again_for_a_patient_with_another_id(tmp_path):
    network = Network.tables(tmp_path, runs=2)
    merged = told(held_at_finish(network)).index[0][0]
    edit(table(network, LABEL_SITE, "labels"), lambda rows: rows.replace({merged: "merged"}))
    assert "--confirm patients-left" in join(network, LABEL_SITE, ok=False)
    assert "4.97 spent" in join(network, LABEL_SITE, "--dataset", "later", "--confirm", "other-patients", ok=False)
    join(network, LABEL_SITE, "--confirm", "patients-left")
    network.train(new_run=True)
    assert spent(network, LABEL_SITE) < 7
    for name in (HOLDER, "site-02"):
        patient = pd.read_csv(table(network, name, "left")).merge(pd.read_csv(table(network, LABEL_SITE, "labels")))
        assert f"to {name}: sample keys" in site(network, LABEL_SITE, "ledger", "--patient", patient["patient_id"][0])


def test_two_outcomes_at_one_label_site_each_keep_their_draw(tmp_path):
    network = Network.tables(tmp_path, overrides=["privacy.epsilon=0.5"], runs=2)
    first, studies, shard = told(held_at_finish(network)), [network.study], network.shards[LABEL_SITE]
    other = shutil.copytree(shard[0], tmp_path / "other")
    edit(other / "labels.csv", lambda rows: rows.assign(label=np.random.default_rng(0).permutation(rows["label"])))
    network.shards[LABEL_SITE] = other, shard[1]
    network.enrol(network.study.model_copy(update={"name": "severity"}))
    assert not told(held_at_finish(network)).equals(first)
    network.study = studies[0]
    pd.testing.assert_series_equal(told(held_at_finish(network, new_run=True)), first)


def test_a_screening_may_read_an_export_of_only_the_new_patients(tmp_path):
    network = Network.tables(tmp_path)
    network.train()
    rows = pd.DataFrame({"patient_id": [f"later-{n}" for n in range(20)], "eye": "OD", "a": np.linspace(-1, 1, 20)})
    rows.assign(b=-rows["a"]).to_csv(table(network, HOLDER, "left"), index=False)
    assert screened(network, {"patient_id": ["later-3"], "sample": "OD"})[0]["modalities"].tolist() == ["left"]


def test_a_screening_does_not_read_an_export_whose_ids_have_changed(tmp_path):
    network = Network.tables(tmp_path)
    network.train()
    site(network, HOLDER, "exclude", gone := at_both(network)[0])
    edit(table(network, HOLDER, "left"), lambda rows: rows.assign(patient_id="new-" + rows["patient_id"]))
    risks, _, notes = screened(network, {"patient_id": [f"new-{gone}"], "sample": "OD"})
    assert risks.empty and f"INCOMPLETE: {HOLDER} refused" in notes


def test_a_patient_at_two_sites_of_a_modality_trains_at_neither_and_still_has_evidence(tmp_path):
    network = Network.tables(tmp_path)
    twice = pd.read_csv(table(network, HOLDER, "left")).sort_values("patient_id").head(40)
    edit(table(network, "site-02", "left"), lambda rows: pd.concat([rows, twice]))
    held = held_at_finish(network)
    assert not told(held).index.get_level_values(0).isin(twice["patient_id"]).any()
    fusion = held[LABEL_SITE, "fusion"]
    assert fusion.rows[fusion.keys["patient_id"].isin(twice["patient_id"]), 0, 0].sum() > 25


@pytest.mark.parametrize("name", ["glaucoma", "examples/acrima.yaml", "examples/kim2017.yaml"])
def test_epsilon_holds_when_only_one_site_s_record_is_removed(name):
    """The patient then leaves that site's encoder, and their term in each later sum is replaced by any other."""
    study = load_study(name)
    plan = make_plan(study)

    def shift(**moved):
        return sum(plan[m].steps * plan[m].releases * (by / plan[m].noise) ** 2 for m, by in moved.items()) ** 0.5

    later = {"size/fusion": 1, "training/fusion": 2, "residuals": 2}
    shifts = [shift(**later, **{f"size/{m}": 1, f"training/{m}": 1}) for m in study.modalities]
    cost = get_epsilon_gaussian(1 / max(*shifts, shift(spread=2, profile=2, ranks=2, tested=2**0.5, bins=2**0.5)), 1e-5)
    assert 0.99 * study.privacy.epsilon < cost <= plan.epsilon() + 1e-9 <= study.privacy.epsilon


def test_sampling_gets_no_credit_where_a_record_replaces_a_term(tmp_path):
    study = table_data(tmp_path)[0]
    whole, sampled = (
        make_plan(load_study(study, [f"fusion.training.sample_rate={rate}"]))["training/fusion"] for rate in (1, 0.3)
    )
    assert replace(sampled, sample_rate=1, noise=0) == replace(whole, noise=0)
    assert sampled.noise == pytest.approx(whole.noise, rel=0.02)
