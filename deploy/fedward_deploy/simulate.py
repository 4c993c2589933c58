"""A whole federation on this machine: real processes, real TLS and real encryption."""

import hashlib
import json
import logging
import shutil
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedward import diseases
from fedward.errors import FedwardError
from fedward.files import dump_record, exclusive, read_record, write_atomic
from fedward.study.charter import file_digest
from fedward.study.mapping import Mapping
from fedward.study.schema import Study, VerticalStudy
from fedward_deploy import network, partition
from fedward_deploy.prefetch import prefetch
from fedward_deploy.processes import run_network
from fedward_server.folder import ServerFolder

_OUTPUTS = ("model", "report.html", "summary.json")
_OWN = (*_OUTPUTS, "server", "sites")

log = logging.getLogger("fedward")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How patients are dealt to sites. The seed reaches no noise and no split."""

    sites: int | None = None
    alpha: float = 0.5
    site_column: str | None = None
    seed: int = 0
    # In an experiment: the split key of every site.
    experiment_key: str | None = None


def with_rounds(study: Study, rounds: int | None) -> Study:
    if rounds is None:
        return study
    training = study.training.model_dump() | {"rounds": rounds, "max_rounds": max(rounds, study.training.max_rounds)}
    return study.model_copy(update={"training": type(study.training).parse(training, "--rounds")})


def deal(study: Study, data: Path, mapping: Mapping, out: Path, layout: Layout) -> partition.Shards:
    if isinstance(study, VerticalStudy):
        return partition.deal_modalities(study, data, mapping, out, seed=layout.seed)
    return partition.deal_visits(
        study,
        data,
        mapping,
        out,
        sites=layout.sites,
        alpha=layout.alpha,
        site_column=layout.site_column,
        seed=layout.seed,
    )


def simulate(
    study: Study, data: Path, out: Path, *, mapping: Mapping, layout: Layout, synthetic: bool = False
) -> dict[str, Any]:
    """Train across simulated sites, put the results in `out`, and return the summary. The same call carries on."""
    study = partition.with_sites(study, layout.sites)
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out):
        _prepare(study, data, out, mapping, layout)
        if not (out / "summary.json").exists():
            arguments = ["run", study.name, *["--synthetic"] * synthetic]
            run_network(out / "server", arguments, sorted((out / "sites").iterdir()), warm=bool(layout.experiment_key))
            from fedward.evaluation.report import by_site, write_report  # torch, once the sites' memory is free

            (results,) = (path.parent for path in (out / "server" / "runs").glob("*/*/report.html"))
            for path in filter(Path.is_file, (results / "model").rglob("*")):
                write_atomic(out / path.relative_to(results), path.read_bytes())
            summary = json.loads((results / "summary.json").read_bytes())
            summary["by_site"] = by_site(out.glob(f"sites/*/runs/{study.name}/{results.name}"))
            write_report(out, study, summary)  # it writes the summary last, which marks the end
        else:
            log.info("This simulation is already complete. Another --out starts a new one.")
    return json.loads((out / "summary.json").read_bytes())


def _prepare(study: Study, data: Path, out: Path, mapping: Mapping, layout: Layout) -> None:
    """Deal and enrol, unless that was done for the same inputs. Nothing that a user has is overwritten."""
    given = [study.model_dump_json(), mapping.model_dump_json(), asdict(layout), *data_digests(data)]
    inputs, marker = hashlib.sha256(json.dumps(given).encode()).hexdigest(), out / "simulation.json"
    before = read_record("simulation", marker) if marker.exists() else None
    if before and before["ready"]:
        if before["inputs"] != inputs:
            raise FedwardError(f"{out} holds a simulation of other data or settings. Choose another --out.")
        return
    if not before and (taken := [name for name in _OWN if (out / name).exists()]):
        raise FedwardError(f"{out / taken[0]} is in the way. Choose another --out.")
    write_atomic(marker, dump_record("simulation", {"inputs": inputs, "ready": False}))
    for name in ("server", "sites"):
        shutil.rmtree(out / name, ignore_errors=True)
    shards = deal(study, data, mapping, out / "sites", layout)
    log.info("Enrolling %d sites.", len(shards))
    prefetch(study)
    server = ServerFolder.create(out / "server", f"127.0.0.1:{free_port()}")
    network.enrol(server, study, shards, out / "sites", experiment_key=layout.experiment_key)
    write_atomic(marker, dump_record("simulation", {"inputs": inputs, "ready": True}))


def data_digests(data: Path) -> list[str]:
    return [file_digest(path) for path in (sorted(data.iterdir()) if data.is_dir() else [data]) if path.is_file()]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def synthetic_data(disease: str, folder: Path, *, patients: int | None, seed: int) -> Path:
    """A synthetic cohort under `folder`. It appears whole or not at all, and is made once."""
    generator = diseases.generator(disease)
    cohort = folder / f"synthetic-{patients or generator.DEFAULT_PATIENTS}-{seed}"
    if not cohort.exists():
        log.info("Making a synthetic %s cohort.", disease)
        draft = cohort.with_name(f".{cohort.name}.part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        diseases.synthesise(disease, draft / generator.DATA_NAME, patients=patients, seed=seed)
        draft.rename(cohort)
    return cohort / generator.DATA_NAME
