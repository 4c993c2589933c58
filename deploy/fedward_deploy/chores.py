"""A simulation's steps before and after the run. Each has a process of its own, so the caller never loads torch."""

import json
import tempfile
from pathlib import Path

from fedward.commands import make_app, run_app
from fedward.files import write_atomic
from fedward.study.load import parse_study
from fedward.study.schema import VerticalStudy
from fedward.study.task import TRAIN, task_of
from fedward_server.checkpoint import Checkpoint
from fedward_server.folder import ServerFolder

app = make_app("The steps of `fedward simulate`.")


@app.command()
def fetch(study: str) -> None:
    """Build the public assets of a study, given as JSON, in the user's cache."""
    from fedward.inputs.assets import fetch_assets

    with tempfile.TemporaryDirectory() as scratch:
        fetch_assets(VerticalStudy.parse(json.loads(study), "The study"), Path(scratch))


@app.command()
def check_model(study: str, task: str, folder: Path) -> None:
    """Refuse a model that a study, given as JSON, cannot validate or start from."""
    from fedward_server.given_model import GivenModel

    given, chosen = GivenModel(folder), parse_study(json.loads(study), "The study")
    (given.start_for if task == TRAIN else given.check_for_validation)(chosen)


@app.command()
def publish(name: str, out: Path, task: str) -> None:
    """Copy the model to `out`, and write the report again there, with the table of sites."""
    from fedward.reports.report import by_site, write_report
    from fedward.training.trained import Model

    server = ServerFolder(out / "server")
    (results,) = (path.parent for path in server.runs(name).glob("*/report.html") if task_of(path.parent.name) == task)
    if task != TRAIN:
        for path in sorted(results.rglob("*"), key=lambda path: path.name == "summary.json"):
            if path.suffix in (".csv", ".html", ".json", ".yaml"):
                write_atomic(out / path.relative_to(results), path.read_bytes())
        return
    for path in filter(Path.is_file, (results / "model").rglob("*")):
        write_atomic(out / path.relative_to(results), path.read_bytes())
    summary = json.loads((results / "summary.json").read_bytes())
    if Checkpoint.load(results).allow_exact:  # or else each site's figures stay in its own folder
        summary["by_site"] = by_site(out.glob(f"sites/*/runs/{name}/{results.name}"))
    model = Model.load(out)
    write_report(out, model.study, summary, model)  # the summary is last, and marks the end


if __name__ == "__main__":
    run_app(app)
