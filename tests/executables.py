"""The three executables as real processes. Most are forked from a warm one, since importing torch takes seconds."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from faults import forked
from fedward_deploy import fork_server, processes
from harness import ENVIRONMENT, command

PACKAGES = {"fedward": "fedward_deploy", "fedward-server": "fedward_server", "fedward-client": "fedward_client"}
forked.preload("fedward_deploy.cli", "fedward_deploy.api", *processes._MODULES, "timm", "nltk")


class ForkServer(fork_server.ForkServer):
    """A simulation's fork server, itself forked."""

    def __init__(self, modules):
        self._orders, theirs = multiprocessing.Pipe()
        tether, self._tether = os.pipe()
        if not os.fork():
            try:
                os.dup2(tether, 0)
                self.close()
                fork_server.exit_with_input()
                fork_server._serve(theirs, modules)
            finally:
                os._exit(0)
        theirs.close()

    def close(self):
        if not self._orders.closed:
            self._orders.close()
            os.close(self._tether)


def _enter(folder, environment, typed):
    os.environ.clear()  # the warm process has that of the test that started it
    os.environ.update(environment)
    os.chdir(folder)
    reading, writing = os.pipe()
    os.write(writing, typed.encode())
    os.close(writing)
    sys.stdin = os.fdopen(reading)
    processes.ForkServer = ForkServer


def start(program, arguments, log, folder=".", typed=""):
    before = partial(_enter, Path(folder).resolve(), ENVIRONMENT, typed)
    return forked.start(PACKAGES[program], arguments, log, before=before)


def checked(status, output, ok=True):
    """A command must succeed or fail as expected, and never with a traceback."""
    assert status is not None and (status == 0) == ok, output
    assert "Traceback" not in output and "nanobind: leaked" not in output, output
    return output


def cli(program, *arguments, ok=True, typed=""):
    with tempfile.TemporaryDirectory() as scratch:
        process = start(program, arguments, log := Path(scratch, "log"), typed=typed)
        try:
            process.join(600)
            return checked(process.exitcode, log.read_text(), ok)
        finally:
            forked.kill(process)


def installed(program, *arguments):
    """The installed script in a new interpreter, which also tests its imports and its exit."""
    done = subprocess.run(command(program, *arguments), capture_output=True, text=True, env=ENVIRONMENT, timeout=600)
    return checked(done.returncode, done.stdout + done.stderr)
