"""Calls to a real Docker engine. Everything that the tests make there has PROJECT in its name."""

import json
import os
import secrets
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = f"fedward-test-{secrets.token_hex(3)}"
IMAGE = f"{PROJECT}:latest"


def run(*command, ok=True, env=None, **options):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | (env or {}), capture_output=True, text=True, timeout=1500, **options
    )
    assert (done.returncode == 0) == ok, f"{command}\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout if ok else done.stdout + done.stderr


def docker(*arguments, **options):
    return run("docker", *arguments, **options)


def succeeds(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def until(condition, *alive):
    """Wait for a condition, unless one of these processes ends first."""
    for _ in range(900):
        if condition():
            return
        assert all(process.poll() is None for process in alive), "A process ended early."
        time.sleep(1)
    pytest.fail("It never happened.")
