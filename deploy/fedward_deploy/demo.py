"""`fedward demo`, and what `docker compose up` shares with it: the size of each cohort, and the last lines."""

from contextlib import closing
from pathlib import Path
from typing import Any

from fedward import diseases
from fedward.privacy.tasks import tasks_of
from fedward.reports.conclusion import conclusion
from fedward.reports.figures import headline
from fedward.study.mapping import Mapping
from fedward.study.schema import Study
from fedward.study.task import DESCRIBE, TRAIN
from fedward_deploy import processes, simulate
from fedward_deploy.partition import Layout


def patients_of(disease: str) -> int:
    generator = diseases.generator(disease)
    return int(getattr(generator, "DEMO_PATIENTS", generator.DEFAULT_PATIENTS))


def run(
    study: Study, disease: str, out: Path, *, patients: int | None, rounds: int | None, seed: int
) -> dict[str, Any]:
    """Describe the cohort, which gives the report its Table 1, and train. The same call carries on."""
    study = simulate.with_rounds(study, rounds)
    if DESCRIBE in tasks_of(study):  # a paper's recipe keeps the size of the paper's cohort
        patients = patients or patients_of(disease)
    with closing(processes.start(study)) as forks:
        data = simulate.synthetic_data(disease, out, patients=patients, seed=seed)
        given = study, data, Mapping(), out, Layout(seed=seed)
        if DESCRIBE in tasks_of(study) and simulate.task_in(out) != TRAIN:
            simulate.simulate(*given, synthetic=True, forks=forks, task=DESCRIBE)
        return simulate.simulate(*given, synthetic=True, forks=forks)


def results(summary: dict[str, Any], folder: Path) -> str:
    model = ", with the deep path" if summary.get("deep_path") else ""
    lines = [f"{summary['study']}: {summary['sites']} sites, {summary['rounds_completed']} rounds{model}."]
    if "noised_test" in summary:  # what real sites would let out by default
        lines.append(headline(summary | {"test": summary["noised_test"]}))
    return "\n  ".join([*lines, *conclusion(summary, folder).splitlines()])
