"""What a release stored opens, whole, in this version. Each release's own code, from git, writes the files."""

import io
import json
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from fedward.errors import FedwardError
from fedward.files import dump_record, parse_record
from fedward.inputs.modalities import read_queue
from fedward.migrations import MIGRATIONS
from fedward.reports.report import page_of
from fedward.study.inputs import scoring_study
from fedward.study.mapping import Mapping
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.patient_files import write_frame
from fedward_deploy import api
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import Checkpoint
from fedward_server.federation import Federation
from fedward_server.folder import ServerFolder
from fedward_server.given_model import GivenModel
from fedward_server.tasks.vertical import screen
from harness import ENVIRONMENT, DirectGrid, Network, summary

# A commit for each set of format versions that was released.
RELEASES = {"0.1.0": "d54a7f1", "0.2.0": "9db1ea6", "0.3.0": "2604589"}
DATA = {"ms": "visits.csv", "tables": "data"}

# For each kind of study: a finished run with its risks, and a second run that stops in round 2 or in calibration.
STORE = """
import json, sys
from pathlib import Path
import fedward
from fedward_deploy import api
from fedward_proto.payloads_pb2 import Request
from harness import DirectGrid, Network

class Stopping(DirectGrid):
    def answer(self, site, content):
        reply, request = super().answer(site, content), Request.FromString(content)
        if (request.task, request.round) == stop:
            raise KeyboardInterrupt
        return reply

assert Path(fedward.__file__).is_relative_to(Path.cwd())
for (kind, data), stop in zip(json.loads(sys.argv[2]).items(), [("train", 2), ("residuals", 0)]):
    (root := Path(sys.argv[1], kind)).mkdir()
    network = getattr(Network, kind)(root, runs=3, cap=50, allow_exact=True)
    results = network.train()
    api.predict(api.load_model(results), root / data).risks.to_parquet(root / "risks.parquet")
    try:
        network.train(Stopping(network), new_run=True)
    except KeyboardInterrupt:
        spent = {name: site.ledger.spent("patients") for name, site in network.sites.items()}
        (root / "stored.json").write_text(json.dumps({"run": results.name, "spent": spent}))
"""


@pytest.fixture(scope="module", params=RELEASES)
def stored(request, tmp_path_factory):
    code, root = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("stored")
    archive = subprocess.run(
        ["git", "archive", RELEASES[request.param]], cwd=Path(__file__).parents[1], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this copy has no git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(code)
    path = ":".join(str(code / part) for part in ("common", "proto", "server", "client", "deploy", "tests"))
    command = [sys.executable, "-c", STORE, root, json.dumps(DATA)]
    subprocess.run(command, cwd=code, env=ENVIRONMENT | {"PYTHONPATH": path}, check=True)
    return root


@pytest.mark.parametrize("kind", DATA)
def test_a_released_model_gives_the_same_risks(stored, kind):
    run = json.loads((stored / kind / "stored.json").read_text())["run"]
    for folder in (f"server/runs/{kind}/{run}", f"site-01/runs/{kind}/{run}"):
        found = api.predict(api.load_model(stored / kind / folder), stored / kind / DATA[kind]).risks
        found = found.drop(columns="modalities", errors="ignore")
        pd.testing.assert_frame_equal(found, pd.read_parquet(stored / kind / "risks.parquet"), atol=1e-5)


@pytest.mark.parametrize("kind", DATA)
def test_a_released_model_scores_alike_in_a_validation_of_todays_study(stored, kind):
    given = GivenModel(
        stored / kind / "server/runs" / kind / json.loads((stored / kind / "stored.json").read_text())["run"]
    )
    study = api.load_study("ms" if kind == "ms" else stored / "tables/tables.yaml")
    given.check_for_validation(study)
    found = api.predict(replace(given.model, study=scoring_study(study, given.model.study)), stored / kind / DATA[kind])
    assert found.risks["risk"].to_numpy() == pytest.approx(
        pd.read_parquet(stored / kind / "risks.parquet")["risk"], abs=1e-5
    )


@pytest.mark.parametrize("kind", DATA)
def test_a_released_summary_still_makes_a_report(stored, kind):
    folder = stored / kind / "server/runs" / kind / json.loads((stored / kind / "stored.json").read_text())["run"]
    model, found = api.load_model(folder), summary(folder)
    assert f"{found['test']['auroc']:.3f}" in page_of(model.study, found, model)
    assert "Exact test results" not in page_of(model.study, found | {"test": found["noised_test"]}, model)


@pytest.mark.parametrize("kind", DATA)
def test_released_ledgers_keys_and_checkpoints_carry_on(stored, kind):
    before, network = json.loads((stored / kind / "stored.json").read_text()), object.__new__(Network)
    network.server = ServerFolder(stored / kind / "server")
    network.sites = {name: SiteFolder(stored / kind / name) for name in before["spent"]}
    network.study = network.server.enrolment(kind).charter.study
    for name, site in network.sites.items():
        if kind == "tables" and "labels" not in site.approval(kind).holds:  # its own record was charged too little
            assert 1.1 * before["spent"][name] < site.ledger.spent("patients") < 2 * before["spent"][name]
        else:
            assert site.ledger.spent("patients") == pytest.approx(before["spent"][name])

    resumed = summary(network.train())
    assert resumed["run"] != before["run"] and resumed["rounds_completed"] == network.study.training.rounds
    assert resumed["privacy"]["epsilon"] == pytest.approx(3, abs=0.01)
    assert summary(network.train(new_run=True, start_from=before["run"]))["privacy"]["runs"] == 2
    for name, site in network.sites.items():
        assert [run.state for run in site.ledger.runs()] == ["finished"] * 3
        assert site.ledger.spent("patients") > before["spent"][name]


def test_a_released_vertical_model_still_screens(stored):
    root, network = stored / "tables", object.__new__(Network)
    network.server, run = ServerFolder(root / "server"), json.loads((root / "stored.json").read_text())["run"]
    network.sites = {path.name: SiteFolder(path) for path in root.glob("site-*")}
    network.study, state = (
        network.server.enrolment("tables").charter.study,
        Checkpoint.load(root / "server/runs/tables" / run),
    )
    write_frame(
        network.sites["site-03"].queue("tables"), read_queue(network.study, root / "data/labels.csv", Mapping())
    )
    federation = Federation(DirectGrid(network), network.charter, run, AuditLog(network.server.path))
    screen(federation, state.sites, state.members, "a-screening", None)
    risks = pd.read_csv(network.sites["site-03"].results("tables", run) / "screenings/a-screening.csv")
    assert risks["risk"].corr(pd.read_parquet(root / "risks.parquet")["risk"]) > 0.98


@pytest.mark.parametrize("kind", [*sorted(MIGRATIONS.keys() - {"key", "model"}), "identity"])
def test_a_later_or_a_missing_version_is_refused(kind):
    record = json.loads(dump_record(kind, {"a": 1}))
    assert parse_record(kind, json.dumps(record), "file") == {"a": 1}
    for version in (record["version"] + 1, 0, None, "1", [1]):
        with pytest.raises(FedwardError, match="format version"):
            parse_record(kind, json.dumps(record | {"version": version}), "file")
