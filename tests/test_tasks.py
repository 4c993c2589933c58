"""`describe`, `validate`, test sites and `--from MODEL_DIR`, through the real handlers, with default policies."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fedward.errors import FedwardError
from fedward.files import dump_record, read_record
from fedward.privacy.description import descriptions
from fedward.privacy.queries import Public
from fedward.privacy.size_warning import expected_size
from fedward.privacy.tasks import plan_for
from fedward.study.load import load_study
from fedward.training.build import build
from fedward.training.trained import Model
from fedward_client.policy import Proposal
from fedward_deploy import api
from fedward_proto.payloads_pb2 import Request
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import Checkpoint
from fedward_server.federation import Federation
from fedward_server.given_model import GivenModel
from fedward_server.runs import choose_run, choose_untrained, coordinator
from harness import DirectGrid, Network, summary

ROOT = Path(__file__).parents[1]
STUDY = """
name: clinic
event_rate: 0.3
time_axis: none
endpoint: {label: ill}
include: {age: {min: 30}}
features:
  age: {centre: 45, scale: 10}
  marker: {centre: 5, scale: 2}
  smoker: {kind: binary, centre: 0.2}
training: {rounds: 2}
"""
# So little noise that a wrong figure cannot hide in its interval.
SHARP = ["privacy.describe_epsilon=50", "privacy.epsilon=50"]


def network_in(root, overrides=(), *, patients=600, **approval):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"patient_id": [f"p{n}" for n in range(patients)], "age": random.normal(55, 14, patients)})
    table = table.assign(marker=random.normal(5, 2, patients), smoker=(random.random(patients) < 0.2) * 1).round(1)
    table["ill"] = ((table["marker"] - 6) / 2 + random.logistic(size=patients) > 0).astype("Int64")
    table.loc[::10, "marker"], table.loc[::25, "ill"] = None, None
    root.mkdir(exist_ok=True)
    table.to_csv(root / "patients.csv", index=False)
    (root / "study.yaml").write_text(STUDY)
    network = Network(root, root / "study.yaml", root / "patients.csv", sites=3, overrides=overrides, **approval)
    network.table = table
    return network


def conduct(network, task, grid=None, *, model=None, new_run=False, abandon=False, start_from=None):
    server, charter = network.server, network.charter
    if task == "train":
        state = choose_run(server, charter, rounds=None, new_run=new_run, start_from=start_from)
    else:
        state = choose_untrained(server, charter, task, model=model, new_run=new_run, abandon=abandon)
    run = coordinator(server, Federation(grid or DirectGrid(network), charter, state.id, AuditLog(server.path)), state)
    run.conduct()
    return run.folder


def model_in(folder, study, weights, intercept=0.0):
    """As another consortium's, with its own centres and scales."""
    block = build(study, "predictor").load(np.array(weights, np.float32))
    Model(study, {"predictor": block}, intercept, "their-run", {"epsilon": 2.0, "delta": 1e-5}, folder, {}).save(folder)
    return folder


class Stopping(DirectGrid):
    """The server stops once all sites have answered the `nth` request for a sum. A new grid restarts the sites."""

    def __init__(self, network, nth=1):
        super().__init__(network)
        self.left = nth * len(network.sites)

    def answer(self, site, content):
        reply, request = super().answer(site, content), Request.FromString(content)
        self.left -= request.HasField("key")
        if not self.left:
            raise KeyboardInterrupt
        return reply


def spent(network):
    return [site.ledger.spent("patients") for site in network.sites.values()]


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """One site writes its marker in another unit, and one patient has withdrawn."""
    network = network_in(tmp_path_factory.mktemp("described"), SHARP, cap=500)
    path = network.shards["site-01"][0]
    own = pd.read_csv(path)
    own.assign(marker=own["marker"] / 4).to_csv(path, index=False)
    network.join("site-01")
    network.sites["site-01"].withdraw(own["patient_id"][:1])
    network.table = pd.concat(pd.read_csv(path) for path, _ in network.shards.values()).iloc[1:]
    return network, conduct(network, "describe")


def test_describe_gives_the_flow_and_table_1_of_all_sites(described):
    network, results = described
    everyone = network.table
    adults = everyone[everyone["age"] >= 30]
    kept = adults.dropna(subset="ill")
    flow = pd.read_csv(results / "flow.csv")
    assert flow["value"].tolist() == pytest.approx([599, 599 - len(adults), len(adults) - len(kept), len(kept)], abs=4)
    table = pd.read_csv(results / "table1.csv")
    assert list(table) == ["variable", "level", "statistic", "value", "low", "high"]
    assert ((table["low"] <= table["value"]) & (table["value"] <= table["high"]) & (table["low"] < table["high"])).all()
    found = table.set_index(["variable", "statistic"])["value"]
    assert found["age", "mean"] == pytest.approx(kept["age"].mean(), abs=0.5)
    assert found["marker", "sd"] == pytest.approx(kept["marker"].std(), abs=0.2)
    shares = [found["marker", "missing"], found["smoker", "share"], found["outcome", "share"]]
    assert shares == pytest.approx([kept["marker"].isna().mean(), kept["smoker"].mean(), kept["ill"].mean()], abs=0.02)
    assert load_study(results / "study.yaml").features["age"].centre == pytest.approx(kept["age"].mean(), abs=0.5)


def test_only_the_site_itself_is_told_what_it_codes_differently(described):
    network, results = described
    folder = network.sites["site-01"].results("clinic", results.name)
    assert any(
        "marker" in text and "another unit" in text
        for text in json.loads((folder / "site.json").read_text())["remarks"]
    )
    assert "This site (exact)" in (folder / "report.html").read_text()
    assert "This site" not in (results / "report.html").read_text()
    assert not list(network.sites["site-01"].work("clinic").rglob("*.samples"))


def test_training_reports_the_description_its_cost_and_its_start(described, tmp_path):
    network, described = described
    theirs = load_study(network.root / "study.yaml", ["features.marker.scale=4"])
    start = model_in(tmp_path, theirs, [0, 2, 0, 0])
    assert GivenModel(start).start_for(network.study)["predictor"].tolist() == [0, 1, 0, 0]
    found = summary(results := conduct(network, "train", start_from=str(start)))
    assert found["description"]["table1"] == summary(described)["table1"]
    assert (results / "table1.csv").read_text() == (described / "table1.csv").read_text()
    privacy = found["privacy"]
    assert privacy["epsilon_with_description"] == pytest.approx(max(spent(network)), rel=0.01)
    assert privacy["with_start"]["epsilon"] == privacy["epsilon"] + 2
    assert [entry["run"] for entry in Model.load(results).lineage] == ["their-run"]
    again = choose_run(network.server, network.charter, rounds=None, new_run=True, start_from=str(results / "model"))
    assert ([entry["run"] for entry in again.lineage], len(again.earlier)) == (["their-run", results.name], 1)


def test_an_imported_models_epsilon_keeps_its_conditions(described, tmp_path):
    network, _ = described
    given, state = GivenModel(model_in(tmp_path, network.study, [0, 0, 0, 0])), Checkpoint("run", "", 1, 1)
    at_two = load_study(network.root / "study.yaml", ["privacy.sites_per_patient=2"])
    given.model.privacy.update(noise="shared", sites_per_patient=1, epsilon_by_sites={"1": 2.0, "2": 4.5})
    given.as_import(state, at_two)
    assert (state.imported["epsilon"], state.imported["noise"]) == (4.5, "shared")
    given.model.privacy["with_start"] = {"epsilon": None, "delta": 2e-5}
    given.to_validate(state, network.charter)
    assert state.model["privacy"]["epsilon"] is None


def test_test_sites_cannot_spend_more_than_the_study_states():
    with pytest.raises(FedwardError, match="takes no sigma"):
        load_study("ms", ["split={by: site, test_sites: [north]}", "privacy.sigma=60"])


def test_a_vertical_validation_allows_for_a_patient_who_moves_between_two_sizes():
    plan = plan_for(load_study("glaucoma"), "validate")
    assert max(plan["size/images"].by_role) == pytest.approx(2**0.5) and plan.epsilon() <= 0.5


def test_validation_scores_with_the_models_own_scaling_and_survives_a_stop(tmp_path):
    network = network_in(tmp_path, SHARP, cap=500)
    theirs = load_study(tmp_path / "study.yaml", ["features.marker.centre=7", "features.marker.scale=4"])
    model = model_in(tmp_path / "model", theirs, [0.3, 2, 0, 0], 0.2)
    with pytest.raises(KeyboardInterrupt):
        conduct(network, "validate", Stopping(network, 3), model=model)
    found = summary(results := conduct(network, "validate", model=model))
    assert spent(network) == pytest.approx([50] * 3, rel=0.01)
    scored = (
        api.predict(api.load_model(model), tmp_path / "patients.csv").risks.merge(network.table).dropna(subset="ill")
    )
    assert found["test"]["mean_risk"] == pytest.approx(scored["risk"].mean(), abs=0.02)
    assert found["test"]["pooled_auroc"] == pytest.approx(
        roc_auc_score(scored["ill"].astype(int), scored["risk"]), abs=0.03
    )
    for row in found["test_by_site"]:
        own = json.loads((network.sites[row["site"]].results("clinic", results.name) / "site.json").read_text())["test"]
        assert row["patients"] == pytest.approx(own["patients"], abs=6)
        if own["patients"] > 100:
            assert row["auroc"] == pytest.approx(own["auroc"], abs=0.03)
    assert "Forest plot" in (results / "report.html").read_text()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("features.smoker=null", "the study has the input smoker, and the model does not"),
        ("features.marker={centre: 90, scale: 36}", "marker may be in another unit"),
        (
            "endpoint={rule: event_time, label: null, time: t, status: s, horizons: [365]}",
            r"endpoint.horizons is \[365\] in the model",
        ),
    ],
)
def test_a_model_of_other_inputs_is_refused_with_the_difference(described, tmp_path, change, named):
    network = described[0]
    theirs = load_study(network.root / "study.yaml", [change])
    model = model_in(tmp_path, theirs, np.zeros(build(theirs, "predictor").size()))
    with pytest.raises(FedwardError, match=named):
        conduct(network, "validate", model=model)


def test_a_site_answers_only_the_tasks_that_it_approved_and_only_under_its_cap(tmp_path):
    network = network_in(tmp_path, ["privacy.epsilon=0.5"], patients=90)
    site = network.sites["site-02"]
    terms = Proposal.of(site, network.server.kit("clinic", "site-02"), *network.shards["site-02"]).terms()
    assert all(f"Task: {task}" in terms for task in ("train", "describe", "validate"))
    assert "too small for its epsilon" in terms
    path = site.of_study("clinic") / "approval.json"  # as an earlier release stored it
    path.write_bytes(dump_record("approval", {k: v for k, v in read_record("approval", path).items() if k != "tasks"}))
    with pytest.raises(FedwardError, match="site-02: This site has not approved this task"):
        conduct(network, "describe")
    network.join("site-02", cap=0.9)
    with pytest.raises(FedwardError, match=r"over its cap of 0\.9"):
        conduct(network, "describe")
    assert spent(network) == [0, 0, 0]

    network.join("site-02", cap=8, tasks=["describe"])
    with pytest.raises(KeyboardInterrupt):
        conduct(network, "describe", Stopping(network))
    charged = spent(network)
    assert charged == pytest.approx([1] * 3, abs=0.01)
    with pytest.raises(FedwardError, match="is unfinished, and a new one would end it"):
        conduct(network, "validate", model=model_in(tmp_path / "model", network.study, [0] * 4))
    conduct(network, "describe", grid := DirectGrid(network))
    assert spent(network) == charged
    assert [responder.idle() for responder in grid.responders.values()] == [False, True, False]
    with pytest.raises(FedwardError, match="approved no further run"):
        conduct(network, "describe", new_run=True)


def test_test_sites_are_tested_and_never_train(tmp_path):
    network = network_in(tmp_path, [*SHARP, "split={by: site, test_sites: [site-03]}"], cap=500)
    with pytest.raises(KeyboardInterrupt):
        conduct(network, "train", Stopping(network))
    found = summary(results := conduct(network, "train"))
    assert (found["site_names"], found["test_sites"], found["absent_sites"]) == (
        ["site-01", "site-02"],
        ["site-03"],
        [],
    )
    held_out = pd.read_csv(network.shards["site-03"][0]).query("age >= 30").dropna(subset="ill")
    assert found["test"]["patients"] == pytest.approx(len(held_out), abs=6)
    assert spent(network) == pytest.approx([50] * 3, rel=0.01)
    for name, site in network.sites.items():
        assert any("sent train" in entry["what"] for entry in site.ledger.entries()) == (name != "site-03")
        assert (site.results("clinic", results.name) / "report.html").exists()
    with pytest.raises(FedwardError, match="north is not enrolling"):
        network.enrol(load_study(tmp_path / "study.yaml", ["split={by: site, test_sites: [north]}"]))


def test_a_vertical_study_is_described_and_validated_and_no_label_leaves(tmp_path):
    network = Network.tables(tmp_path, overrides=[*SHARP, "training.rounds=1", "fusion.training.rounds=1"], cap=500)
    counts = {
        row["level"]: row["value"]
        for row in summary(conduct(network, "describe"))["table1"]
        if row["variable"] == "patients"
    }
    assert counts == pytest.approx({"left": 270, "right": 270, "labels": 270}, abs=6)
    blocks = {name: build(network.study, name) for name in network.study.blocks()}
    Model(network.study, blocks, 0.0, "their-run", {"epsilon": 1.0}, tmp_path, {}).save(tmp_path / "model")
    found = summary(conduct(network, "validate", grid := DirectGrid(network), model=tmp_path / "model"))
    assert found["test"]["patients"] == pytest.approx(267, abs=12)
    assert not any(Request.FromString(request).task == "label" for _, request, _ in grid.traffic)
    assert not any("labels" in entry["what"] for entry in network.sites["site-03"].ledger.entries())


@pytest.mark.parametrize("study", ["ms", "glaucoma", ROOT / "examples/tcga_brca.yaml"])
def test_no_patient_is_cut_by_the_gates_clip(study):
    """The clip would keep the promise, but the figures would be biased with no sign of it."""
    for query in descriptions(study := load_study(study)).values():
        samples = query.example_samples(300, np.random.default_rng(0))
        for radius in (-1, query.radius(), query.longest(), 1e9):
            rows = query.rows(samples, np.zeros(300), Public(study, given=(radius,)))
            assert rows.shape[1] == query.length(Public(study))
            assert np.linalg.norm(rows, axis=1).max() <= 1 + 1e-9


@pytest.mark.parametrize("kind", ["timed", "far off"])
def test_the_intervals_hold_the_exact_figures(kind):
    coverage = runpy.run_path(str(ROOT / "benchmarks/description.py"))["coverage"]
    assert np.concatenate(list(coverage(900, 2, kind, "local", 15).values()))[:, 0].mean() > 0.91


def test_enrolment_says_what_size_is_too_small():
    assert "too small for its epsilon. It expects 100 patients" in expected_size(
        load_study("ms", ["expected_patients=100"]), 10
    )
    assert expected_size(load_study("ms", ["expected_patients=20000"]), 10) == ""
    assert "With less than about" in expected_size(load_study("ms"), 10)
