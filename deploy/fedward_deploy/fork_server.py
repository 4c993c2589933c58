"""A fork server: one process does the imports and forks the others, which start at once and share that memory.

It is a new interpreter, and computes nothing, so its children are free to start threads, gRPC and CUDA. All of them end
when their input closes, which it does however the caller dies. The fork server of `multiprocessing` will not do: each
of its children runs the caller's script again, and it takes the caller's environment and lasts as long as the caller.
"""

import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple, cast

from fedward.commands import exit_with_input
from fedward.errors import FedwardError
from fedward.startup import loading

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin make a step many times slower on a busy machine
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",  # or each of gRPC's threads keeps its own freed messages
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # this and the next keep a step's memory, so that it is paged in once
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or a library that asks for a GPU as it is imported keeps it from children
    "no_grpc_proxy": "127.0.0.1",
}


class Job(NamedTuple):
    """`python -m module arguments`. Its output is appended to the file `log`, or else is the caller's."""

    module: str
    arguments: Sequence[str]
    log: str | None = None
    threads: int = 1


class ForkServer:
    """Imports `modules` in the background. A module that cannot be imported is left for the job that needs it."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._orders, theirs = multiprocessing.Pipe()
        with theirs:  # its own session keeps Ctrl-C for the caller
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno()), *modules],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,
            )

    def run(self, jobs: Sequence[Job]) -> tuple[Job, int]:
        """Run jobs side by side until one ends, and stop the rest. Returns that one, and its exit status."""
        try:
            with suppress(OSError, EOFError):
                self._orders.send((Path.cwd(), jobs))
                return cast(tuple[Job, int], self._orders.recv())
            raise FedwardError("The simulation's processes were stopped. The same command carries on.")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._orders, self._process:
            self._process.terminate()
            self._process.wait()


def _serve(orders: Connection, modules: Sequence[str]) -> None:
    with loading():
        for module in modules:
            with suppress(Exception):
                importlib.import_module(module)
    signal.signal(signal.SIGTERM, _stop)
    while True:
        folder, jobs = orders.recv()
        os.chdir(folder)
        children = [multiprocessing.get_context("fork").Process(target=_run, args=[orders, job]) for job in jobs]
        try:
            for child in children:
                child.start()
            ended = wait([child.sentinel for child in children])
            index = [child.sentinel in ended for child in children].index(True)
            children[index].join()
        finally:
            _end_children()
        orders.send((jobs[index], children[index].exitcode))


def _end_children() -> None:
    for left in multiprocessing.active_children():
        left.kill()
    for left in multiprocessing.active_children():
        left.join()


def _stop(*_: object) -> None:
    """It raises nothing, since Python ignores an exception that comes while the hooks of a fork run."""
    _end_children()
    os._exit(0)


def _run(orders: Connection, job: Job) -> None:
    orders.close()
    exit_with_input()
    if job.log:
        with Path(job.log).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    os.environ["OMP_NUM_THREADS"] = str(job.threads)
    # A fork copies the state of each random generator, so each child seeds its own.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(job.threads)
        torch.seed()
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    sys.argv = [job.module, *job.arguments]
    runpy.run_module(job.module, run_name="__main__")


if __name__ == "__main__":
    exit_with_input()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # unloading torch takes most of a second
