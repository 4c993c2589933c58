"""A simulation's processes: the real executables, and the steps around them that need torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fedward.cores import cores
from fedward.errors import FedwardError
from fedward.study.schema import Study
from fedward_deploy.fork_server import ForkServer, Job

_MODULES = (
    "fedward_client.service",
    "fedward_client.cli",
    "fedward_server.runs",
    "fedward_server.cli",
    "fedward.reports.local",
    "matplotlib.backends.backend_svg",
    "pyarrow.dataset",
    "pyarrow.pandas_compat",
    "pyarrow.parquet",
)
# What the sites of a modality with a pretrained backbone import besides.
_BACKBONE_MODULES = {"text": ("nltk.sentiment.util",), "image": ("timm", "cv2")}
_CHORES = "fedward_deploy.chores"


def start(study: Study) -> ForkServer:
    """A fork server with all that the study's processes import."""
    return ForkServer([*_MODULES, *_backbone_modules(study)])


def fetch(forks: ForkServer, study: Study) -> None:
    """Fill the cache of public assets. If that fails, enrolment tries again and says why."""
    if _backbone_modules(study):
        forks.run([Job(_CHORES, ["fetch", study.model_dump_json()], os.devnull, cores())])


def run_network(forks: ForkServer, out: Path, arguments: Sequence[str], *, quiet: bool) -> None:
    """Run a server, and a client for each site, until the server ends. If `quiet`, its output goes to a file."""
    server, sites = out / "server", sorted((out / "sites").iterdir())
    threads, log = max(1, cores() // len(sites)), str(server / "server.log") if quiet else None
    coordinator = Job("fedward_server", [*arguments, "--dir", str(server), "--exit-with-input"], log, threads)
    clients = [Job("fedward_client", ["run", "--stay", "--dir", str(s)], str(s / "site.log"), threads) for s in sites]
    ended, status = forks.run([coordinator, *clients])
    if ended != coordinator:
        raise FedwardError(f"{sites[clients.index(ended)].name} stopped. The same command carries on. See {ended.log}")
    if status:
        told = f" Its log is {log}." if quiet else ""
        raise FedwardError(f"The server stopped.{told} Each site's log is site.log in its folder under {out / 'sites'}")


def check_model(forks: ForkServer, study: Study, task: str, folder: Path) -> None:
    """Before any site is made, so that a refused model leaves nothing behind."""
    with TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        if forks.run([Job(_CHORES, ["check-model", study.model_dump_json(), task, str(folder.absolute())], str(log))])[
            1
        ]:
            raise FedwardError(log.read_text().strip().removeprefix("Error: "))


def publish(forks: ForkServer, study: Study, out: Path, task: str) -> None:
    _, status = forks.run([Job(_CHORES, ["publish", study.name, str(out.absolute()), task])])
    if status:
        raise FedwardError(f"The results could not be written to {out}. The same command carries on.")


def _backbone_modules(study: Study) -> list[str]:
    kinds = {modality.kind for modality in study.modalities.values()}
    return [module for kind, modules in _BACKBONE_MODULES.items() if kind in kinds for module in modules]
