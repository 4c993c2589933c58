"""Run the real executables on this machine, and leave none behind."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from fedward.errors import FedwardError


def run_network(server: Path, server_arguments: Sequence[str], sites: Sequence[Path]) -> None:
    """Run a server and a client for each site until the server ends. The server's output is this process's."""
    threads = str(max(1, (os.cpu_count() or 1) // len(sites)))
    environment = os.environ | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1"}
    with ExitStack() as stack:

        def start(package: str, arguments: Sequence[str], output: IO[bytes] | None) -> subprocess.Popen[bytes]:
            # Its own session keeps Ctrl-C for this process. It ends when its input closes, however this one dies.
            command = [sys.executable, "-P", "-u", "-m", package, *arguments, "--exit-with-input"]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        coordinator = start("fedward_server", [*server_arguments, "--dir", str(server)], None)
        clients = {
            site: start(
                "fedward_client",
                ["run", "--stay", "--dir", str(site)],
                stack.enter_context((site / "site.log").open("ab")),
            )
            for site in sites
        }
        while coordinator.poll() is None:
            for site, client in clients.items():
                if client.poll() is not None:
                    raise FedwardError(f"{site.name} stopped. The same command carries on. See {site / 'site.log'}")
            with suppress(subprocess.TimeoutExpired):
                coordinator.wait(0.2)
    if coordinator.returncode:
        raise FedwardError(f"The server stopped. Each site's log is site.log in its folder under {sites[0].parent}")
