"""A whole federation on this machine: real processes, real TLS and real encryption."""

import hashlib
import json
import logging
import shutil
import socket
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedward import diseases
from fedward.data.source import digests
from fedward.errors import FedwardError
from fedward.files import dump_record, exclusive, file_digest, read_record, write_atomic
from fedward.location import Data
from fedward.study.mapping import Mapping
from fedward.study.schema import Study
from fedward.study.task import DESCRIBE, TRAIN, VALIDATE
from fedward_deploy import processes
from fedward_deploy.fork_server import ForkServer
from fedward_deploy.partition import Layout, as_name, partition, with_sites

_OWN = (
    "model",
    "report.html",
    "summary.json",
    "server",
    "sites",
    "report-tables",
    "table1.csv",
    "flow.csv",
    "validation.csv",
    "study.yaml",
)
_MARKER = "simulation.json"

log = logging.getLogger("fedward")


def with_rounds(study: Study, rounds: int | None) -> Study:
    if rounds is None:
        return study
    training = study.training.model_dump() | {"rounds": rounds, "max_rounds": max(rounds, study.training.max_rounds)}
    return study.model_copy(update={"training": type(study.training).parse(training, "--rounds")})


def simulate(
    study: Study,
    data: Data,
    mapping: Mapping,
    out: Path,
    layout: Layout,
    *,
    synthetic: bool,
    forks: ForkServer | None,
    task: str = TRAIN,
    model: Path | None = None,
    start_from: Path | None = None,
) -> dict[str, Any]:
    """Do a task across simulated sites, put the results in `out`, and return the summary. The same call carries on."""
    study, arguments = with_sites(study, layout.sites), _command(study, task, model, start_from)
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out), ExitStack() as stack:
        given = [study.model_dump_json(), mapping.model_dump_json(), asdict(layout), *digests(data, mapping)]
        folder = model or start_from
        marker = {"inputs": hashlib.sha256(json.dumps(given).encode()).hexdigest(), "task": task}
        marker["model"] = " ".join(map(file_digest, sorted(_model_files(folder)))) if folder else ""
        if (prepared := _is_prepared(out, marker)) and (out / "summary.json").exists():
            log.info("This simulation is already complete. Another --out starts a new one.")
        else:
            forks = forks or stack.enter_context(closing(processes.start(study)))
            if folder:
                processes.check_model(forks, study, task, folder)
            if not prepared:
                write_atomic(out / _MARKER, dump_record("simulation", marker | {"ready": False}))
                _prepare(study, data, mapping, out, layout, forks)
            write_atomic(out / _MARKER, dump_record("simulation", marker | {"ready": True}))
            arguments += ["--synthetic"] if synthetic else []
            processes.run_network(forks, out, arguments, quiet=bool(layout.experiment_key))
            processes.publish(forks, study, out, task)
    return json.loads((out / "summary.json").read_bytes())


def task_in(out: Path) -> str | None:
    """The latest task that was begun in `out`."""
    return read_record("simulation", out / _MARKER).get("task", TRAIN) if (out / _MARKER).exists() else None


def _command(study: Study, task: str, model: Path | None, start_from: Path | None) -> list[str]:
    """The server's."""
    if task != TRAIN:
        from fedward.privacy.tasks import check_task  # it loads the accountant, which training does later

        check_task(study, task)
    if (task == VALIDATE) != bool(model):
        raise FedwardError("--task validate and --model go together. To train from a model, give it as --from.")
    if start_from and task != TRAIN:
        raise FedwardError("--from is for training.")
    arguments = ["run" if task == TRAIN else task, study.name]
    for flag, folder in {"--model": model, "--from": start_from}.items():
        arguments += [flag, str(folder.absolute())] if folder else []
    return arguments


def _model_files(folder: Path) -> list[Path]:
    if not (found := [*folder.glob("model.json")] or [*folder.glob("model/model.json")]):
        raise FedwardError(f"{folder} is not a model folder: it has no model.json.")
    return [*found, *found[0].parent.glob("weights.safetensors")]


def _is_prepared(out: Path, marker: dict[str, str]) -> bool:
    """Whether these inputs were partitioned and enrolled in `out`. Nothing that a user has there is overwritten.

    Training may follow a description of the same sites. Its report then has Table 1, and the description's own files
    stay in the server's folder.
    """
    before = (
        {"task": TRAIN, "model": ""} | read_record("simulation", out / _MARKER) if (out / _MARKER).exists() else None
    )
    if not before and (taken := [name for name in _OWN if (out / name).exists()]):
        raise FedwardError(f"{out / taken[0]} is in the way. Choose another --out.")
    if not before or not before["ready"]:
        return False
    if (before["inputs"], before["task"], marker["task"]) == (marker["inputs"], DESCRIBE, TRAIN):
        (out / "summary.json").unlink(missing_ok=True)
    elif any(before[key] != value for key, value in marker.items()):
        raise FedwardError(f"{out} holds a simulation of other data or settings. Choose another --out.")
    return True


def _prepare(study: Study, data: Data, mapping: Mapping, out: Path, layout: Layout, forks: ForkServer) -> None:
    from fedward_deploy import network  # the accountant loads while the fork server does
    from fedward_server.folder import ServerFolder

    for name in ("server", "sites"):
        shutil.rmtree(out / name, ignore_errors=True)
    shards = partition(study, data, mapping, out / "sites", layout)
    log.info("Enrolling %d sites.", len(shards))
    processes.fetch(forks, study)
    server = ServerFolder.create(out / "server", f"127.0.0.1:{free_port()}")
    network.enrol(server, _with_test_sites(study, list(shards)), shards, out / "sites", (data, mapping), layout)


def _with_test_sites(study: Study, sites: list[str]) -> Study:
    """A test site may be named by its value in the site column, which a simulated site has after its number."""
    by_value = {site.split("-", 2)[-1]: site for site in sites}
    named = {by_value.get(as_name(site), site) for site in study.split.test_sites}
    return study.model_copy(update={"split": study.split.model_copy(update={"test_sites": tuple(sorted(named))})})


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def synthetic_data(disease: str, folder: Path, *, patients: int | None, seed: int, variant: str = "") -> Path:
    """A synthetic cohort under `folder`. It appears whole or not at all, and is made once."""
    generator = diseases.generator(disease)
    cohort = folder / f"synthetic-{patients or generator.DEFAULT_PATIENTS}-{seed}-{variant}".removesuffix("-")
    if not cohort.exists():
        log.info("Making a synthetic %s cohort.", disease)
        draft = cohort.with_name(f".{cohort.name}.part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        diseases.synthesise(disease, draft / generator.DATA_NAME, patients=patients, seed=seed, variant=variant)
        draft.rename(cohort)
    return cohort / generator.DATA_NAME
