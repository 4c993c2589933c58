"""`fedward`. Each command imports what it needs, so that help is quick."""

import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedward import diseases
from fedward.commands import (
    DataOption,
    MappingOption,
    PrevalenceOption,
    RoundsOption,
    SetOption,
    StudyArgument,
    make_app,
    run_app,
)
from fedward.errors import FedwardError
from fedward.startup import loading

if TYPE_CHECKING:
    from fedward.study.schema import Study
    from fedward.training.trained import Model

app = make_app("Hospitals train one model together while every record stays at home.")
Out = Annotated[Path, typer.Option("--out")]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL_DIR", exists=True, file_okay=False)]
Patients = Annotated[int | None, typer.Option(min=1, max=1_000_000)]
Seed = Annotated[int, typer.Option(min=0, help="It reaches no noise and no split.")]
Sites = Annotated[int | None, typer.Option(min=1, max=1024)]
TaskOption = Annotated[str, typer.Option(help="train, describe or validate.")]
Json = Annotated[bool, typer.Option("--json")]


@app.command()
def init(
    kind: Annotated[str, typer.Argument(help="table, survival, visits, modalities or vertical.")],
    out: Out = Path("study.yaml"),
) -> None:
    """Write a commented study file to start from."""
    from fedward.files import write_atomic
    from fedward.study.load import template

    text = template(kind)
    if out.exists():
        raise FedwardError(f"{out} already exists, and is left as it is. Choose another --out.")
    write_atomic(out, text)
    print(f"Wrote {out}. Edit it, then try it on your data: fedward check {out} --data PATH")


@app.command()
def synth(
    disease: str,
    out: Out,
    patients: Patients = None,
    seed: Seed = 0,
    variant: Annotated[str, typer.Option(help="For ms: `order` adds an effect of the order of visits.")] = "",
) -> None:
    """Make a synthetic cohort: ms or glaucoma."""
    if out.is_file() or any(out.glob("*")):
        raise FedwardError(f"{out} already exists, and is left as it is. Choose another --out.")
    diseases.synthesise(disease, out, patients=patients, seed=seed, variant=variant)
    print(f"Wrote a synthetic cohort to {out}")


@app.command()
def check(
    study: StudyArgument,
    data: DataOption,
    mapping: MappingOption = None,
    labels_out: Annotated[Path | None, typer.Option(help="Write each sample's label to this CSV.")] = None,
    write_mapping: Annotated[Path | None, typer.Option(help="Write a suggested mapping to this file.")] = None,
    every_row: Annotated[bool, typer.Option("--all", help="List the rows that a note sums up.")] = False,
    overrides: SetOption = None,
) -> None:
    """Count what a study would use of your data, and list every exclusion and problem."""
    from fedward.data.table import write_csv
    from fedward.inputs.check import check_data
    from fedward.inputs.visits import windows as horizontal
    from fedward.study.mapping import load_mapping

    chosen, given = _study(study, overrides), load_mapping(mapping)
    _keep_inputs([data, mapping], labels_out, write_mapping)
    if write_mapping:
        if chosen.kind == "horizontal" and chosen.features:
            given = horizontal.suggest_mapping(chosen, data, given)
        horizontal.write_mapping(given, write_mapping)
        print(f"Wrote {write_mapping}. Read it before you use it. With that mapping:")
    checked = check_data(chosen, data, given)
    print(checked)
    for found in checked.findings.values() if every_row else ():
        print(*found.details, sep="\n")
    if labels_out:
        if checked.labels is None:
            raise FedwardError(f"{data} has no labels to write.")
        write_csv(checked.labels, labels_out)


@app.command()
def privacy(
    study: StudyArgument,
    rounds: RoundsOption = None,
    patients: Annotated[int, typer.Option(min=1, max=10**9, help="For the forecast: patients in all.")] = 500,
    sites: Annotated[int, typer.Option(min=1, max=1024, help="For the forecast: sites of a horizontal study.")] = 10,
    task: TaskOption = "train",
    overrides: SetOption = None,
    as_json: Json = False,
) -> None:
    """Show what a run costs, before any data is touched."""
    from fedward.privacy import advice
    from fedward.privacy.statement import as_text, statement
    from fedward.privacy.tasks import check_task, plan_for
    from fedward.reports import forecast

    chosen = _study(study, overrides)
    sites, where = (sites, f" at {sites} equal site(s)") if chosen.kind == "horizontal" else (1, "")
    plan = plan_for(chosen, check_task(chosen, task), rounds, sites=sites)
    found = statement(chosen, plan)
    if (width := forecast.forecast(chosen, plan, patients=patients, sites=sites)) is None:
        return print(json.dumps(found) if as_json else as_text(found))
    size = advice.advice(chosen, rounds, patients=patients, sites=sites) if found["epsilon"] and task == "train" else {}
    found["forecast"] = {"patients": patients, "sites": sites, "auroc_width": width} | size
    if as_json:
        return print(json.dumps(found))
    print(f"{as_text(found)}\n\nForecast for {patients:,} patients{where}")
    if size:
        print(advice.as_text(size))
    print(forecast.as_text(chosen, width))


@app.command()
def audit(
    study: StudyArgument,
    rounds: RoundsOption = None,
    trials: Annotated[int, typer.Option(min=20, help="For each test. More give a tighter bound.")] = 200,
    confidence: Annotated[float, typer.Option(min=0.9, max=0.999999)] = 0.99,
    sites: Annotated[int, typer.Option(min=1, max=1024, help="In the roster. Only shared noise reads it.")] = 10,
    task: TaskOption = "train",
    overrides: SetOption = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Attack every noised release with made-up patients, and fail if one gives away more than the study claims."""
    from fedward.audit import report
    from fedward.privacy.tasks import check_task, plan_for

    chosen = _study(study, overrides)
    plan = plan_for(chosen, check_task(chosen, task), rounds, sites=sites)
    found = report.audit(chosen, plan, trials=trials, confidence=confidence, seed=seed, sites=sites)
    print(json.dumps(found) if as_json else report.as_text(found))
    raise typer.Exit(0 if found["passed"] else 1)


@app.command()
def simulate(
    study: StudyArgument,
    data: DataOption,
    out: Out,
    mapping: MappingOption = None,
    sites: Sites = None,
    rounds: RoundsOption = None,
    overrides: SetOption = None,
    alpha: Annotated[float, typer.Option(min=0.01, help="Dirichlet concentration: lower makes sites differ.")] = 0.5,
    site_column: Annotated[str | None, typer.Option(help="Take each patient's site from this column.")] = None,
    seed: Seed = 0,
    policy: Annotated[
        str, typer.Option(help="open, or default: sites refuse exact results, as real ones do.")
    ] = "open",
    task: TaskOption = "train",
    model: Annotated[Path | None, typer.Option(metavar="MODEL_DIR", exists=True, help="The model to validate.")] = None,
    start_from: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL_DIR", exists=True, help="Start training from this model.")
    ] = None,
) -> None:
    """Partition your data among simulated sites, and do a task across real processes on this machine."""
    from fedward_deploy import api

    chosen = _study(study, overrides)
    layout: dict[str, Any] = {"sites": sites, "alpha": alpha, "site_column": site_column, "seed": seed}
    job: dict[str, Any] = {"task": task, "model": model, "start_from": start_from}
    summary = api.simulate(chosen, data, out, mapping=mapping, rounds=rounds, policy=policy, **layout, **job)
    _conclude(summary, out)


@app.command()
def demo(
    out: Out,
    disease: Annotated[str | None, typer.Argument(help="A preset. Default: both ms and glaucoma.")] = None,
    rounds: RoundsOption = None,
    patients: Patients = None,
    overrides: SetOption = None,
    seed: Seed = 0,
) -> None:
    """Make a synthetic cohort, and train on it across ten simulated sites."""
    from fedward.study.load import disease_of
    from fedward_deploy.demo import results, run

    ends = []
    for name in [disease] if disease else sorted(diseases.names(), reverse=True):
        folder = out if disease else out / name
        summary = run(_study(name, overrides), disease_of(name), folder, patients=patients, rounds=rounds, seed=seed)
        ends.append(results(summary, folder))
    print("", *ends, sep="\n")


@app.command()
def experiment(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    out: Out,
    data: Annotated[Path | None, typer.Option(exists=True, help="Default: the file's synthetic cohort.")] = None,
    mapping: MappingOption = None,
    reduced: Annotated[bool, typer.Option("--reduced", help="Run the file's small form, to try it.")] = False,
) -> None:
    """Compare settings and baselines over seeds. The same command carries on."""
    from fedward.papers.experiment import Experiment
    from fedward.study.mapping import load_mapping
    from fedward_deploy.experiment import run_experiment

    arms = run_experiment(Experiment.read(file, reduced=reduced), data, load_mapping(mapping), out)
    print(f"{arms.round(3).to_string(index=False)}\nReport: {out / 'report.html'}")


@app.command()
def predict(
    model: ModelArgument,
    data: DataOption,
    out: Out,
    mapping: MappingOption = None,
    prevalence: PrevalenceOption = None,
    explain: Annotated[bool, typer.Option("--explain", help="Also write what drove each risk.")] = False,
) -> None:
    """Write a risk for each visit or patient."""
    explained, listed = out.with_suffix(".explained.csv"), out.with_suffix(".unscored.csv")
    _keep_inputs([data, mapping], out, explained if explain else None, listed)
    from fedward.data.table import write_csv
    from fedward_deploy import api

    maps = out.with_suffix(".heat-maps") if explain else None
    found = api.predict(_load(model), data, mapping=mapping, prevalence=prevalence, explain=explain, heat_maps=maps)
    write_csv(found.risks, out)
    for note in found.notes:
        print(note)
    print(f"Wrote {len(found.risks)} risk(s) to {out}")
    if found.explanation is not None:
        write_csv(found.explanation, explained)
        print(f"Wrote what drove them to {explained}")
    if len(found.unscored):
        write_csv(found.unscored, listed)
        print(f"Not scored, and listed in {listed}:")
        for reason, count in found.unscored["reason"].value_counts().items():
            print(f"{count:>7}  {reason}")


@app.command()
def evaluate(model: ModelArgument, data: DataOption, out: Out, mapping: MappingOption = None) -> None:
    """Test a model on your own labelled data. The report is exact, and stays here."""
    from fedward_deploy import api

    _conclude(api.evaluate(_load(model), data, out, mapping=mapping), out)


@app.command()
def recalibrate(model: ModelArgument, data: DataOption, out: Out, mapping: MappingOption = None) -> None:
    """Fit a copy of a model to your own labelled patients. The copy is not private, and stays here."""
    from fedward_deploy import api

    own = api.recalibrate(_load(model), data, out, mapping=mapping)
    from fedward.recalibration import as_text

    print(f"{as_text(own)}\nWrote the copy to {out}")


@app.command()
def export(
    model: ModelArgument,
    out: Out,
    data: Annotated[Path | None, typer.Option(exists=True, help="Also write this data as the file's inputs.")] = None,
    mapping: MappingOption = None,
) -> None:
    """Write a model as one ONNX file, for other software."""
    if out.suffix != ".onnx":
        raise FedwardError(f"--out must be a file whose name ends in .onnx, and {out} does not.")
    import numpy as np

    from fedward.files import write_atomic
    from fedward_deploy import api

    loaded = _load(model)
    from fedward.prediction import cautions

    inputs: dict[str, Any] = api.export_inputs(loaded, data, mapping=mapping) if data else {}
    api.export(loaded, out)
    print(*cautions(loaded, None), f"Wrote {out}. Its metadata says how to prepare the inputs.", sep="\n")
    if inputs:
        np.savez_compressed(arrays := io.BytesIO(), **inputs)
        write_atomic(path := out.with_suffix(".inputs.npz"), arrays.getvalue(), secret=True)
        print(f"Wrote {path}, with a row for each risk of `predict`. It is patient data: keep it where the data is.")


def _study(name: str, overrides: list[str] | None) -> "Study":
    from fedward.study.load import load_study

    return load_study(name, overrides or ())


def _load(model: Path) -> "Model":
    with loading():
        from fedward_deploy import api

        return api.load_model(model)


def _keep_inputs(inputs: list[Path | None], *outputs: Path | None) -> None:
    """Refuse to write over a file that the command reads, or a table in a folder that it reads."""
    read = {path.resolve() for path in inputs if path}
    for output in filter(None, outputs):
        if output.resolve() in read or (output.exists() and output.resolve().parent in read):
            raise FedwardError(f"{output} is part of this command's input, and is left as it is. Write elsewhere.")


def _conclude(summary: dict[str, Any], out: Path) -> None:
    from fedward.reports.conclusion import conclusion
    from fedward_deploy.clinic_model import where_to_look

    print(conclusion(summary, out), *where_to_look(out, summary["run"]), sep="\n")


def main() -> None:
    run_app(app)
