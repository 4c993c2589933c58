"""Real processes: what is left when one is stopped, and that the same command carries on."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from executables import cli
from fedward.errors import FedwardError
from fedward.files import exclusive
from fedward_deploy.fork_server import ForkServer, Job
from fedward_server.audit import AuditLog
from harness import ENVIRONMENT, SMALL_MS, Network, command, ms_data, summary

ROUNDS = 30


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def test_a_stopped_simulation_leaves_no_process_and_the_same_command_carries_on(tmp_path):
    out = tmp_path / "out"
    arguments = ["simulate", "ms", "--data", ms_data(tmp_path, 30), "--out", out, "--sites", 1, "--rounds", ROUNDS]
    arguments += [f"--set={setting}" for setting in SMALL_MS]
    for stop in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(
            command("fedward", *arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=ENVIRONMENT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
        ) as simulation:
            try:
                assert any(" INFO Round " in line for line in simulation.stdout)
                children = psutil.Process(simulation.pid).children(recursive=True)
                simulation.send_signal(stop)
                assert "Traceback" not in simulation.communicate(timeout=120)[0]
            finally:
                simulation.kill()
        assert len(children) == 3
        for _ in range(120):
            psutil.wait_procs(alive(children), timeout=0.5)
        assert not alive(children)
        assert simulation.returncode
        assert not (out / "summary.json").exists()
    assert "Resuming run" in cli("fedward", *arguments)
    events = AuditLog(out / "server").events(summary(out)["run"])
    assert [event["round"] for event in events if "blocks" in event] == list(range(1, ROUNDS + 1))
    assert (out / "model" / "model.json").exists()


def test_a_script_with_no_main_guard_simulates_once_and_is_left_as_it_was(tmp_path):
    script = f"""
import os, sys, psutil
from fedward_deploy import api
from fedward.study.load import load_study
import fedward_proto
print("The script starts.")
before = dict(os.environ)
api.simulate(load_study("ms", {SMALL_MS}), "{ms_data(tmp_path, 30).name}", "out", sites=2)
assert os.environ == before and "torch" not in sys.modules and not psutil.Process().children()
"""
    (tmp_path / "script.py").write_text(script)
    shown = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=ENVIRONMENT, text=True)
    assert shown.count("The script starts.") == shown.count("Round 2/2") == 1
    assert summary(tmp_path / "out")["rounds_completed"] == 2


def test_forked_jobs_draw_their_own_numbers_and_end_with_the_first_or_with_the_fork_server(tmp_path, monkeypatch):
    (tmp_path / "draw.py").write_text("import numpy; print(numpy.random.random()); raise SystemExit(3)")
    (tmp_path / "linger.py").write_text("import time; time.sleep(600)")
    (tmp_path / "orphan.py").write_text(
        "import os, time; print(os.getpid()); os.kill(os.getppid(), 9); time.sleep(600)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    before, draw = set(psutil.Process().children(recursive=True)), Job("draw", [], str(tmp_path / "draws"))
    with closing(ForkServer(["numpy.random", "a_module_that_is_missing"])) as forks:
        assert [forks.run([Job("linger", []), draw]) for _ in range(2)] == [(draw, 3)] * 2
        assert len(set((tmp_path / "draws").read_text().split())) == 2
        assert len(set(psutil.Process().children(recursive=True)) - before) == 1
        with pytest.raises(FedwardError, match="were stopped"):
            forks.run([Job("orphan", [], str(tmp_path / "pid"))])
    with suppress(psutil.NoSuchProcess):
        orphan = [psutil.Process(int((tmp_path / "pid").read_text()))]
        for _ in range(120):
            psutil.wait_procs(alive(orphan), timeout=0.5)
        assert not alive(orphan)


def test_a_fork_server_that_is_stopped_as_it_forks_ends(tmp_path, monkeypatch):
    hook = "import os, signal; os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))"
    (tmp_path / "interrupt.py").write_text(hook)
    (tmp_path / "nothing.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with closing(ForkServer(["interrupt"])) as forks, pytest.raises(FedwardError, match="were stopped"):
        forks.run([Job("nothing", [])])


@pytest.mark.parametrize("program", ["fedward-server", "fedward-client", "fedward"])
def test_two_processes_cannot_share_a_folder(program, tmp_path):
    network = Network.ms(tmp_path, sites=1, patients=30)
    arguments = {
        "fedward-server": ["run", "ms", "--dir", network.server.path],
        "fedward-client": ["run", "--dir", network.sites["site-01"].path],
        "fedward": ["simulate", "ms", "--data", tmp_path / "visits.csv", "--out", tmp_path],
    }[program]
    with exclusive(arguments[-1]):
        assert f"Another fedward process is using {arguments[-1]}" in cli(program, *arguments, ok=False)


def test_the_short_fault_campaign_passes():
    campaign = Path(__file__).parent / "faults" / "campaign.py"
    found = json.loads(subprocess.check_output([sys.executable, campaign, "--short"], env=ENVIRONMENT))
    assert [set(study["kinds"]) for study in found.values()] == [{"kill server", "kill holder", "kill site"}] * 2
