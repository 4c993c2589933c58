"""The commands as users type them: real processes, real TLS and real encryption."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from executables import cli, installed
from fedward_deploy.simulate import free_port
from harness import ENVIRONMENT, SMALL_MS, command, summary, table_data

SMALL = [part for setting in SMALL_MS for part in ("--set", setting)]


@contextmanager
def clients(folders):
    with ExitStack() as stack:
        started = []
        for folder in folders:
            process = subprocess.Popen(command("fedward-client", "run", "--dir", folder), env=ENVIRONMENT)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield
        assert [process.wait(120) for process in started] == [0] * len(started)


@pytest.fixture(scope="module")
def ms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ms")
    cli("fedward", "synth", "ms", "--out", folder / "visits.csv", "--patients", 200)
    printed = installed(
        "fedward", "simulate", "ms", "--data", folder / "visits.csv", "--out", folder / "out", "--sites", 3, *SMALL
    )
    return folder / "visits.csv", folder / "out", printed


def test_a_simulation_shows_progress_and_leaves_a_model_at_every_site(ms):
    _, out, printed = ms
    found = summary(out)
    assert (found["rounds_completed"], found["sites"], found["test"]["exact"]) == (2, 3, True)
    assert 2.99 < found["privacy"]["epsilon"] <= 3
    assert (found["privacy"]["delta"], found["privacy"]["unit"]) == (1e-5, "patient")
    assert "Round 2/2  3 site(s)  epsilon" in printed
    assert str(out / "report.html") in printed
    copies = list(out.glob("sites/*/runs/ms/*/model"))
    assert len(copies) == 3
    for name in ("weights.safetensors", "model.json"):
        assert {(copy / name).read_bytes() for copy in copies} == {(out / "model" / name).read_bytes()}
    assert (
        json.loads(cli("fedward", "privacy", "ms", "--rounds", 2, "--json"))["epsilon"] == found["privacy"]["epsilon"]
    )


def test_a_finished_simulation_is_never_overwritten(ms):
    data, out, _ = ms
    before = summary(out)
    assert "Choose another --out" in cli("fedward", "simulate", "ms", "--data", data, "--out", out, ok=False)
    assert "Choose another --out" in cli("fedward", "evaluate", out / "model", "--data", data, "--out", out, ok=False)
    assert "left as it is" in cli("fedward", "predict", out / "model", "--data", data, "--out", data, ok=False)
    assert summary(out) == before


def test_predict_check_and_evaluate_agree_with_scikit_learn(ms, tmp_path):
    data, out, _ = ms
    installed("fedward", "predict", out / "model", "--data", data, "--out", tmp_path / "risks.csv")
    cli("fedward", "check", "ms", "--data", data, "--labels-out", tmp_path / "labels.csv")
    cli("fedward", "evaluate", out / "model", "--data", data, "--out", tmp_path / "report")
    risks, visits = pd.read_csv(tmp_path / "risks.csv"), pd.read_csv(data).sort_values("visit_date")
    assert list(risks) == ["patient_id", "visit_date", "risk", "flag"]
    assert len(risks) == (visits["edss"].notna() & visits["patient_id"].duplicated()).sum()
    assert len(risks) + len(pd.read_csv(tmp_path / "risks.unscored.csv")) == len(visits)
    both, test = pd.read_csv(tmp_path / "labels.csv").merge(risks), summary(tmp_path / "report")["test"]
    assert test["auroc"] == pytest.approx(metrics.roc_auc_score(both["label"], both["risk"]), abs=1e-3)
    assert test["brier"] == pytest.approx(metrics.brier_score_loss(both["label"], both["risk"]), abs=1e-5)
    assert test["f1"] == pytest.approx(metrics.f1_score(both["label"], both["flag"]))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("patient_id,visit_date,relapse\na,2020-01-01,0", ["edss"]),
        ("patient_id,visit_date,edss,relapse\na,2020-01-01,2,0\na,2020-06-01,11,0", ["row 3", "edss", "11"]),
        ("patient_id,visit_date,edss,relapse\na,2020-02-30,2,0", ["row 2", "visit_date", "2020-02-30"]),
        ("patient_id,visit_date,edss,relapse\na,2020-01-01,2,0", ["no eligible window"]),
    ],
)
def test_bad_data_gets_one_message_that_names_the_file_row_and_cause(tmp_path, rows, expected):
    (path := tmp_path / "bad.csv").write_text(rows)
    message = cli("fedward", "simulate", "ms", "--data", path, "--out", tmp_path / "out", ok=False)
    assert message.count("Error") == 1
    assert all(part in message for part in ["bad.csv", *expected]), message


def test_sites_enrol_by_hand_and_by_default_give_no_exact_results(ms, tmp_path):
    server, sites = tmp_path / "server", [tmp_path / name for name in ("north", "south")]
    cli("fedward-server", "init", "--dir", server, "--address", f"localhost:{free_port()}")
    for site in sites:
        cli("fedward-client", "init", "--dir", site, "--name", site.name)
    enrolled = cli("fedward-server", "enroll", "--dir", server, "ms", *tmp_path.glob("*/*.request.json"), *SMALL)
    for site, data in zip(sites, ms[1].glob("sites/*/data/visits.csv"), strict=False):
        joining = "fedward-client", "join", "--dir", site, server / "kits" / "ms" / f"{site.name}.kit", "--data", data
        cli(*joining, typed="n\n", ok=False)
        assert not list(site.glob("studies/*/approval.json"))
        assert enrolled.split()[1] in cli(*joining, typed="y\n\n")
    with clients(sites):
        installed("fedward-server", "run", "--dir", server, "ms", "--rounds", 3)
    (results,) = server.glob("runs/ms/*")
    assert (summary(results)["rounds_completed"], summary(results)["test"]["exact"]) == (3, False)
    assert "cohort" not in summary(results)
    assert "estimate" in (results / "report.html").read_text()
    assert "epsilon 3.00, cap 8.00" in cli("fedward-client", "ledger", "--dir", sites[0])
    assert "is complete" in cli("fedward-server", "run", "--dir", server, "ms")


def test_screening_at_the_sites_gives_the_risks_that_predict_gives_in_one_folder(tmp_path):
    study, data = table_data(tmp_path)
    cli("fedward", "simulate", study, "--data", data, "--out", out := tmp_path / "out", "--set", "clinic_model=false")
    assert summary(out)["sites"] == 3
    assert summary(out)["test"]["auroc"] > 0.6
    cli("fedward", "predict", out / "model", "--data", data, "--out", tmp_path / "risks.csv", "--prevalence", 0.02)
    pd.read_csv(data / "labels.csv").drop(columns="label").to_csv(tmp_path / "ids.csv", index=False)
    sites = sorted(out.glob("sites/*"))
    cli("fedward-client", "queue", "--dir", sites[-1], tmp_path / "ids.csv")
    with clients(sites):
        cli("fedward-server", "screen", "--dir", out / "server", "tables", "--prevalence", 0.02)
    written = [path for path in out.rglob("screenings/*.csv") if "unscored" not in path.name]
    assert [sites[-1] in path.parents for path in written] == [True]
    screened, predicted = pd.read_csv(written[0]), pd.read_csv(tmp_path / "risks.csv")
    assert list(screened) == ["patient_id", "eye", "risk", "flag", "attention_left", "attention_right", "modalities"]
    pd.testing.assert_frame_equal(screened, predicted, atol=1e-5)
    assert np.median(screened["risk"]) < 0.05
    assert "screening" in cli("fedward-client", "ledger", "--dir", sites[0], "--log")


def test_the_glaucoma_demo_runs_through_the_real_backbones(tmp_path):
    small = ["alignment.max_patients=200", "alignment.max_samples=200", "fusion.training.rounds=2"]
    small.append("sites=[{holds: [notes, signals]}, {holds: [images]}, {holds: [labels]}]")
    settings = [part for setting in small for part in ("--set", setting)]
    cli("fedward", "demo", "glaucoma", "--out", tmp_path, "--rounds", 2, "--patients", 100, *settings)
    found = summary(tmp_path)
    assert found["synthetic"]
    assert 0.49 < found["privacy"]["epsilon"] <= 0.5
    assert len({tuple(view["kept"]) for view in found["views"]}) == 7
    assert [path.parts[-3] for path in tmp_path.glob("sites/*/data/labels.csv")] == ["site-03"]
    (data,) = tmp_path.glob("synthetic-*/data")
    cli("fedward", "predict", tmp_path / "model", "--data", data, "--out", tmp_path / "risks.csv")
    assert pd.read_csv(tmp_path / "risks.csv")["risk"].between(0, 1).sum() > 90
