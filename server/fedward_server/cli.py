"""`fedward-server`. Each command imports what it needs, so that help is quick."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedward.commands import (
    PrevalenceOption,
    RoundsOption,
    SetOption,
    StudyArgument,
    TetheredOption,
    exit_with_input,
    make_app,
    run_app,
)
from fedward.startup import loading
from fedward.status.command import HttpOption, show

app = make_app("The coordinator of a fedward study. It never sees a record or a decryption key.")
Folder = Annotated[Path, typer.Option("--dir", help="The server's folder: its keys, kits and runs.")]
Listen = Annotated[str | None, typer.Option(help="HOST:PORT to listen on, if not the port of the server's address.")]
NewRun = Annotated[bool, typer.Option("--new-run", help="Start another run.")]
Abandon = Annotated[bool, typer.Option("--abandon", help="With --new-run: give up an unfinished run.")]
Synthetic = Annotated[bool, typer.Option("--synthetic", help="Say in the report that the data is synthetic.")]
Site = Annotated[str, typer.Argument(metavar="SITE")]


@app.command()
def init(folder: Folder, address: Annotated[str, typer.Option(help="HOST:PORT, as the sites will dial it.")]) -> None:
    """Make the server's TLS keys."""
    from fedward_server.folder import ServerFolder

    ServerFolder.create(folder, address).withdrawals.begin()
    print(f"The server at {address} is ready to enrol sites.")


@app.command()
def enroll(
    folder: Folder,
    study: StudyArgument,
    requests: Annotated[list[Path] | None, typer.Argument(metavar="REQUEST...", exists=True, dir_okay=False)] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="SITE", help="Take a site out of the roster.")] = None,
    patients: Annotated[int | None, typer.Option(min=1, help="How many you expect, at all sites together.")] = None,
    overrides: SetOption = None,
) -> None:
    """Add sites to a study, or change it, and write a kit for each site."""
    from fedward.enrolment.kit import SiteRequest
    from fedward.files import exclusive
    from fedward.privacy.size_warning import expected_size
    from fedward_server.folder import ServerFolder

    server = ServerFolder(folder)
    chosen = server.study(study, [*(overrides or ()), *([f"expected_patients={patients}"] if patients else [])])
    with exclusive(folder):
        enrolment = server.enrol(chosen, [SiteRequest.read(path) for path in requests or ()], remove=remove or ())
    print(f"Fingerprint {enrolment.charter.fingerprint}\nSend each site its kit. A kit holds nothing secret.")
    for name, member in enrolment.charter.roster.items():
        kit = server.kit(chosen.name, name) if name in enrolment.certificates else f"{name} is revoked"
        print(f"{kit}  {', '.join(member.holds)}".rstrip())
    if words := expected_size(chosen, len(enrolment.charter.roster)):
        print(words, file=sys.stderr)


@app.command()
def run(
    folder: Folder,
    study: StudyArgument,
    rounds: RoundsOption = None,
    new_run: NewRun = False,
    abandon: Abandon = False,
    start_from: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN|MODEL_DIR", help="Start from a run, `last`, or a model's folder."),
    ] = None,
    rehearse: Annotated[bool, typer.Option("--rehearse", help="Try the network on made-up data, for free.")] = False,
    listen: Listen = None,
    synthetic: Synthetic = False,
    tethered: TetheredOption = False,
) -> None:
    """Train. After any stop, the same command carries on."""
    options = {"new_run": new_run, "abandon": abandon, "listen": listen, "synthetic": synthetic}
    results = _conduct(folder, study, tethered, rounds=rounds, start_from=start_from, rehearse=rehearse, **options)
    if rehearse:
        print("The rehearsal reached every site and passed. It used made-up data, and cost nothing.")
    elif not tethered:
        print(f"Model:  {results / 'model'}\nReport: {results / 'report.html'}")


@app.command()
def describe(
    folder: Folder,
    study: StudyArgument,
    new_run: NewRun = False,
    abandon: Abandon = False,
    listen: Listen = None,
    synthetic: Synthetic = False,
    tethered: TetheredOption = False,
) -> None:
    """Count the patients across sites, and make Table 1. After any stop, the same command carries on."""
    options = {"new_run": new_run, "abandon": abandon, "listen": listen, "synthetic": synthetic}
    _conclude(_conduct(folder, study, tethered, task="describe", **options), tethered)


@app.command()
def validate(
    folder: Folder,
    study: StudyArgument,
    model: Annotated[Path, typer.Option(metavar="MODEL_DIR", exists=True, file_okay=False, help="The model to test.")],
    new_run: NewRun = False,
    abandon: Abandon = False,
    listen: Listen = None,
    synthetic: Synthetic = False,
    tethered: TetheredOption = False,
) -> None:
    """Test a finished model on every patient of the study's sites. After any stop, the same command carries on."""
    options = {"new_run": new_run, "abandon": abandon, "listen": listen, "synthetic": synthetic}
    _conclude(_conduct(folder, study, tethered, task="validate", model=model, **options), tethered)


@app.command()
def screen(
    folder: Folder,
    study: StudyArgument,
    prevalence: PrevalenceOption = None,
    stay: Annotated[bool, typer.Option("--stay", help="Keep screening whenever patients are queued.")] = False,
    deadline: Annotated[
        float | None, typer.Option(min=1, max=1e7, help="Seconds to wait for a site. Default: the study's.")
    ] = None,
    listen: Listen = None,
) -> None:
    """Score the patients that the label site has queued. The risks stay there."""
    with loading():
        from fedward_server import runs
        from fedward_server.folder import ServerFolder

    server = ServerFolder(folder)
    server.warn_of_a_new_host(enrolment := server.find(study))
    charter = enrolment.charter
    written = runs.screen(server, charter, prevalence=prevalence, listen=listen, stay=stay, deadline=deadline)
    print(f"The risks are in the folder of {charter.label_site.name}, at {written}")


@app.command()
def status(folder: Folder, as_json: Annotated[bool, typer.Option("--json")] = False, http: HttpOption = None) -> None:
    """Show the step, who is connected and awaited, the budget used, and past runs."""
    from fedward_server.status import look

    show(lambda: look(folder), as_json=as_json, http=http)


@app.command()
def revoke(folder: Folder, study: StudyArgument, site: Site) -> None:
    """Turn a site's certificate away at once, also in a running server."""
    from fedward_server.folder import ServerFolder

    server = ServerFolder(folder)
    server.revoke(server.find(study), site)
    print(f"{site} can no longer connect. `enroll --remove {site}` also takes it out of the roster.")


@app.command()
def renew(
    folder: Folder,
    study: StudyArgument,
    site: Site,
    reinstate: Annotated[bool, typer.Option("--reinstate", help="Let a revoked site back in.")] = False,
) -> None:
    """Write a kit with a new certificate for a site. The old certificate stops working."""
    from fedward_server.folder import ServerFolder

    server = ServerFolder(folder)
    enrolment = server.find(study)
    server.renew(enrolment, site, reinstate=reinstate)
    print(f"Send {site} this kit, for `fedward-client renew`:\n{server.kit(enrolment.charter.study.name, site)}")


def _conduct(folder: Path, study: str, tethered: bool, **options: Any) -> Path:
    if tethered:
        exit_with_input()
    from fedward_server.folder import ServerFolder

    server = ServerFolder(folder)
    enrolment = server.find(study)
    if not tethered:  # a simulation's server does not outlive it
        server.warn_of_a_new_host(enrolment)
    with loading():
        from fedward_server.runs import run_study

    return run_study(server, enrolment.charter, **options)


def _conclude(results: Path, tethered: bool) -> None:
    from fedward.reports.conclusion import conclusion

    if not tethered:
        print(conclusion(json.loads((results / "summary.json").read_bytes()), results))


def main() -> None:
    run_app(app)
