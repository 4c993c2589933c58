"""Run the real executables on this machine, and leave none behind."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from fedward.errors import FedwardError
from fedward_deploy.warm import Forked


def run_network(server: Path, server_arguments: Sequence[str], sites: Sequence[Path], *, warm: bool = False) -> None:
    """Run a server and a client for each site until the server ends.

    The server's output is this process's. `warm` processes start at once, and the server's output goes to a file.
    """
    threads = str(max(1, (os.cpu_count() or 1) // len(sites)))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1"}
    environment["MALLOC_ARENA_MAX"] = "2"  # or each of gRPC's threads keeps its own freed messages
    with ExitStack() as stack:

        def start(package: str, arguments: Sequence[str], log: Path | None) -> subprocess.Popen[bytes] | Forked:
            if warm and log:
                forked = Forked(package, arguments, log, environment)
                stack.callback(forked.kill)
                return forked
            # Its own session keeps Ctrl-C for this process. It ends when its input closes, however this one dies.
            command = [sys.executable, "-P", "-u", "-m", package, *arguments, "--exit-with-input"]
            with log.open("ab") if log else nullcontext() as output:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    start_new_session=True,
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        coordinator = start(
            "fedward_server", [*server_arguments, "--dir", str(server)], server / "server.log" if warm else None
        )
        clients = {
            site: start("fedward_client", ["run", "--stay", "--dir", str(site)], site / "site.log") for site in sites
        }
        while (status := coordinator.poll()) is None:
            for site, client in clients.items():
                if client.poll() is not None:
                    raise FedwardError(f"{site.name} stopped. The same command carries on. See {site / 'site.log'}")
            time.sleep(0.1)
    if status:
        told = f" Its log is {server / 'server.log'}." * warm
        raise FedwardError(
            f"The server stopped.{told} Each site's log is site.log in its folder under {sites[0].parent}"
        )
