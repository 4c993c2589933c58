"""What the containers of docker-compose.yml run, apart from the sites, which run plain `fedward-client`."""

import json
import logging
import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from fedward import diseases
from fedward.commands import make_app, run_app
from fedward.errors import FedwardError
from fedward.files import exclusive
from fedward.study.task import DESCRIBE, TRAIN, task_of
from fedward_server.folder import ServerFolder

FIRST_PORT = 9443

app = make_app("The steps of `docker compose up`.")
log = logging.getLogger("fedward")


@app.command()
def setup(
    root: Path,
    host: str,
    study: Annotated[str | None, typer.Option(envvar="STUDY")] = None,
    rounds: Annotated[int | None, typer.Option(envvar="ROUNDS", min=1)] = None,
    patients: Annotated[int | None, typer.Option(envvar="PATIENTS", min=1)] = None,
) -> None:
    """Replace the last demo with a new synthetic cohort, new keys and new ledgers."""
    from fedward.study.load import load_study
    from fedward.study.mapping import Mapping
    from fedward_deploy import demo, network, simulate
    from fedward_deploy.partition import Layout, partition

    if study and study not in diseases.names():
        raise FedwardError(f"STUDY is '{study}'. Choose from {', '.join(diseases.names())}, or leave it unset for all.")
    names = [study] if study else sorted(diseases.names(), reverse=True)
    studies = [simulate.with_rounds(load_study(name), rounds) for name in names]
    with ExitStack() as stack:
        folders = sorted(root.iterdir())
        for folder in folders:
            stack.enter_context(exclusive(folder))
        for path in (path for folder in folders for path in folder.iterdir() if path.name != ".lock"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        layout = Layout(seed=secrets.randbits(32), policy="default")
        for port, chosen in enumerate(studies, FIRST_PORT):  # so that a site which waits for one is not turned away
            server = ServerFolder.create(root / "server" / str(port), f"{host}:{port}")
            with tempfile.TemporaryDirectory() as scratch:
                size = patients or demo.patients_of(chosen.name)
                data = simulate.synthetic_data(chosen.name, Path(scratch), patients=size, seed=layout.seed)
                shards = partition(chosen, data, Mapping(), root, layout)
                for site, (shard, mapping) in shards.items():  # out of the next study's way
                    own = root / site / "data"
                    shards[site] = own.rename(root / site / f"{chosen.name}-data") / shard.relative_to(own), mapping
                log.info("Enrolling %d sites in %s.", len(shards), chosen.name)
                network.enrol(server, chosen, shards, root, (data, Mapping()), layout)


@app.command()
def serve(folder: Path) -> None:
    """Describe and train each enrolled study in turn."""
    from fedward_server.runs import run_study

    for server in map(ServerFolder, sorted(folder.glob("*/"))):
        for name in server.studies():
            for task in (DESCRIBE, TRAIN):
                run_study(server, server.enrolment(name).charter, task=task, synthetic=True)


@app.command()
def publish(folder: Path, runs: Path, owned: Path) -> None:
    """Copy each study's results into a new folder under `runs`, as the user who owns the file `owned`."""
    from fedward_deploy.demo import results

    owner = owned.stat()
    if runs.stat().st_uid == 0:  # Docker makes a missing folder as root
        os.chown(runs, owner.st_uid, owner.st_gid)
    os.setgid(owner.st_gid)
    os.setuid(owner.st_uid)
    out = runs / f"compose-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    for report in sorted(folder.glob("*/runs/*/*/report.html")):
        if task_of(report.parent.name) != TRAIN:
            continue
        target = out / report.parent.parent.name
        shutil.copytree(report.parent, target, ignore=shutil.ignore_patterns("checkpoint.*"))
        print(results(json.loads((target / "summary.json").read_bytes()), Path(f".{target}")))


if __name__ == "__main__":
    run_app(app)
