"""Start the executables by forking a process that has imported them. An experiment starts hundreds."""

import multiprocessing
import os
import runpy
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

_PRELOADED = ["fedward_client.service", "fedward_client.cli", "fedward_server.runs", "fedward.evaluation.local"]


class Forked:
    """As much of `subprocess.Popen` as a simulation needs."""

    def __init__(self, package: str, arguments: Sequence[str], output: Path, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        os.environ.update(environment)  # the numerical libraries read it when the fork server imports them
        self._process = context.Process(target=_main, args=(package, arguments, output))
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()
        self._process.join()


def _main(package: str, arguments: Sequence[str], output: Path) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.setsid()
    with output.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = [package, *arguments]
    runpy.run_module(package, run_name="__main__")
