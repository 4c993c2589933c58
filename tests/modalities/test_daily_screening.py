"""The label site queues patients and gets their risks, with nobody else acting, also when a site is absent."""

import shutil
from contextlib import ExitStack

import pandas as pd
import pytest

from faults import forked
from fedward.status.live import read_status
from fedward_client.storage import queue
from fedward_client.storage.folder import SiteFolder
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server.federation import Refused
from fedward_server.tasks.vertical import screen
from harness import DirectGrid, Network
from operators import site, until

CLINIC = "site-03"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    network = Network.tables(tmp_path_factory.mktemp("daily"), overrides=["federation.patience=3"])
    network.train()
    return network


@pytest.fixture
def network(trained):
    """With no queue and no earlier risks."""
    trained.sites[CLINIC].queue("tables").unlink(missing_ok=True)
    for folder in trained.root.glob(f"{CLINIC}/runs/tables/*/screenings"):
        shutil.rmtree(folder)
    return trained


def add(network, patients, *options, **outcome):
    ids = [f"patient-{number:05}" for number in patients]
    pd.DataFrame({"patient_id": ids, "eye": "OD"}).to_csv(path := network.root / "ids.csv", index=False)
    return site(network, CLINIC, "queue", path, *options, **outcome)


def screened(network):
    """The text of each screening, the oldest first."""
    return sorted(network.root.glob(f"{CLINIC}/runs/tables/*/screenings/*.txt"), key=lambda path: path.stat().st_mtime)


def risks(text):
    return pd.read_csv(text.with_suffix(".csv"), keep_default_na=False).set_index("patient_id")


def everyone_in(text):
    tables = [path for path in (text.with_suffix(".csv"), text.with_suffix(".unscored.csv")) if path.exists()]
    return sorted(int(id_[-5:]) for path in tables for id_ in pd.read_csv(path)["patient_id"])


def run_screening(network, name, *, refuses=lambda site, task: False):
    class Grid(DirectGrid):
        def answer(self, site, content):
            if refuses(site, Request.FromString(content).task):
                return Reply(refusal="No.").SerializeToString()
            return super().answer(site, content)

    run = network.coordinator(Grid(network))
    screen(run.federation, run.state.sites, run.state.members, name, None)
    return screened(network)[-1]


def test_real_processes_screen_each_batch_and_mark_those_of_an_absent_site(network, tmp_path):
    with ExitStack() as stack:

        def start(package, *arguments):
            stack.callback(forked.kill, process := forked.start(package, arguments, tmp_path / f"{package}.log"))
            return process

        def batch(patients):
            before = len(screened(network))
            add(network, patients)
            until(lambda: queue.in_words(network.sites[CLINIC], "tables") == "everyone is screened")
            (text,) = screened(network)[before:]
            assert everyone_in(text) == list(patients)
            return text

        clients = {
            name: start("fedward_client", "run", "--dir", network.root / name, "--stay") for name in network.sites
        }
        service = "fedward_server", "screen", "--dir", network.server.path, "tables", "--stay"
        first = start(*service)
        whole = risks(batch(range(40)))
        assert "unanswered" not in whole
        forked.kill(clients["site-01"])
        first.terminate()
        first.join()
        start(*service, "--deadline", 10)
        until(lambda: (read_status(network.server.path) or {}).get("absent") == ["site-01"])
        text = batch(range(30))
    held = pd.read_csv(network.shards["site-01"][0] / "left.csv")["patient_id"]
    part = risks(text)
    lacking, complete = part[part.index.isin(held)], part[part["unanswered"] == ""]
    assert len(lacking) and {*lacking["unanswered"]} == {"left"} and {*lacking["modalities"]} == {"right"}
    assert len(complete) and complete["risk"].tolist() == pytest.approx(whole.loc[complete.index, "risk"], abs=1e-5)
    assert text.read_text().startswith("INCOMPLETE: site-01 refused, or did not answer")
    assert sum("sent queued" in entry["what"] for entry in SiteFolder(network.root / CLINIC).ledger.entries()) == 2


@pytest.mark.parametrize("step", ["accept", "clinic_evidence"])
def test_a_modality_that_drops_out_at_any_step_leaves_the_risks_of_one_that_never_came(network, step):
    first = {"accept": 50, "clinic_evidence": 70}[step]
    found = []
    for at in ("answer", step):
        add(network, range(first, first + 20))
        text = run_screening(
            network, f"screening-{first}-{at[:2]}", refuses=lambda s, task, at=at: s != CLINIC and task == at
        )
        found.append(risks(text))
    pd.testing.assert_frame_equal(*found)
    assert {*found[0]["modalities"]} == {"right"} and {*found[0]["unanswered"]} == {"left"}


def test_nobody_who_waits_is_lost_or_screened_twice(network):
    add(network, range(100, 105))
    assert "beside 3 who still wait" in add(network, range(103, 108))
    assert "Nobody was queued" in add(network, range(200, 600), ok=False)

    def queue_meanwhile(site, task):
        if task == "review":
            add(network, range(110, 113))

    assert everyone_in(run_screening(network, "screening-a", refuses=queue_meanwhile)) == list(range(100, 108))
    assert everyone_in(run_screening(network, "screening-b")) == [110, 111, 112]
    add(network, [120])
    assert "beside" not in add(network, [121], "--replace")


def test_a_screening_that_keeps_failing_is_tried_twice(network):
    add(network, [130])
    for number in range(2):
        assert queue.has_waiting(network.sites[CLINIC], "tables")
        with pytest.raises(Refused, match="no site answered"):
            run_screening(network, f"screening-{number}", refuses=lambda _, task: task == "answer")
    assert not queue.has_waiting(network.sites[CLINIC], "tables")
    assert "queue them again" in site(network, CLINIC, "status")
