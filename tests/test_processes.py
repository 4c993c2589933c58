"""Real processes: what is left when one is stopped, and that the same command carries on."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedward.files import exclusive
from fedward_server.audit import AuditLog
from harness import ENVIRONMENT, SMALL_MS, Network, cli, command, ms_data, summary

ROUNDS = 30


def alive(processes):
    found = []
    for process in processes:
        try:
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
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
                assert any(line.startswith("Round") for line in simulation.stdout)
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
