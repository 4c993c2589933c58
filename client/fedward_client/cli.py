"""`fedward-client`. Each command imports what it needs, so that help is quick."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedward.commands import DataOption, MappingOption, TetheredOption, exit_with_input, make_app, run_app
from fedward.errors import FedwardError
from fedward.startup import loading
from fedward.status.command import HttpOption, show

app = make_app("One site of a fedward study. Its records never leave it.")
Folder = Annotated[Path, typer.Option("--dir", help="The site's folder: its keys, ledger and results.")]
KitArgument = Annotated[Path, typer.Argument(metavar="KIT", exists=True, dir_okay=False)]
IdsArgument = Annotated[Path, typer.Argument(metavar="IDS", exists=True, help="A table with a patient_id column.")]
ConfirmOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Confirm one thing that is asked.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", envvar="FEDWARD_DEVICE")]
StudyOption = Annotated[str | None, typer.Option(help="One of the studies that this site has joined.")]


@app.command()
def init(
    folder: Folder,
    name: Annotated[str, typer.Option(help="The site's name in the roster.")],
    replaces: Annotated[
        Path | None, typer.Option(help="This site's old folder, whose ledger and withdrawals the new one takes over.")
    ] = None,
) -> None:
    """Make the site's keys and ledger, and a request to send to the coordinator."""
    from fedward.files import exclusive
    from fedward_client.storage.folder import SiteFolder
    from fedward_client.storage.history import stop_if_behind

    if replaces:
        stop_if_behind(old := SiteFolder(replaces))
        with exclusive(replaces):
            site = SiteFolder.create(folder, name, replaces=old)
        print(f"{replaces} is no longer a site's folder. Take any models from its runs/, and then delete it.")
    else:
        site = SiteFolder.create(folder, name)
    print(f"Send this file to the coordinator. It holds nothing secret.\n{site.request}")


@app.command()
def join(
    folder: Folder,
    kit: KitArgument,
    data: DataOption,
    mapping: MappingOption = None,
    dataset: Annotated[str | None, typer.Option(help="Your name for these patients. Each name has one cap.")] = None,
    runs: Annotated[int, typer.Option(min=0, help="How many runs of each task to approve.")] = 1,
    tasks: Annotated[
        list[str] | None, typer.Option("--task", help="Approve only this task: train, describe or validate.")
    ] = None,
    cap: Annotated[float | None, typer.Option(help="The most epsilon that the data set may spend. At first 8.")] = None,
    fingerprint: Annotated[str | None, typer.Option(help="Stop unless the kit has this fingerprint.")] = None,
    allow_exact: Annotated[bool | None, typer.Option(help="Allow exact pooled test results, outside epsilon.")] = None,
    allow_shared_noise: Annotated[
        bool, typer.Option("--allow-shared-noise", help="Accept a study whose privacy rests on other sites' noise.")
    ] = False,
    screenings: Annotated[
        int | None, typer.Option(min=0, help="Vertical: the most screenings of a patient in a year. At first 4.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help="Vertical: the most samples of a patient with evidence. At first 12.")
    ] = None,
    dates: Annotated[
        int | None, typer.Option(min=1, help="Vertical: the most label dates of a patient in training. At first 2.")
    ] = None,
    confirm: ConfirmOption = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve without being asked. It confirms nothing.")] = False,
) -> None:
    """Show a study, its cost and its roster, and approve it."""
    from fedward.study.mapping import load_mapping
    from fedward.study.schema import LABELS
    from fedward_client.policy import Proposal
    from fedward_client.review import OTHER_PATIENTS
    from fedward_client.storage.folder import SiteFolder

    confirmed = set(confirm or ())
    proposal = Proposal.of(
        SiteFolder(folder),
        kit,
        data,
        load_mapping(mapping) if mapping else None,
        dataset=dataset,
        runs=runs,
        tasks=tasks or (),
        cap=cap,
        screenings=screenings,
        samples=samples,
        dates=dates,
        other_patients=OTHER_PATIENTS in confirmed,
    )
    if fingerprint not in (None, proposal.approval.charter.fingerprint):
        raise FedwardError(f"{kit} has the fingerprint {proposal.approval.charter.fingerprint}. Nothing was approved.")
    if not mapping and proposal.approval.given_mapping != load_mapping(None):
        print("The mapping is the one that was last approved. --mapping gives another.\n")
    print(f"{proposal.checked}\n\n{proposal.terms()}\n")
    if not yes:
        for question in proposal.review.unanswered([*proposal.approval.confirmed, *confirmed]):
            typer.confirm(f"{question.text}\nIs that as it should be?", abort=True)
            confirmed.add(question.name)
        typer.confirm("Approve this study?", abort=True)
        if LABELS in proposal.approval.holds:
            typer.confirm("Give the other sites training labels, as described above?", abort=True)
        if proposal.relies_on_others() and not allow_shared_noise:
            allow_shared_noise = typer.confirm("Rely on the other sites' noise, as described above?", abort=True)
        if allow_exact is None:
            allow_exact = typer.confirm("Allow exact pooled test results and a cohort table, outside epsilon?")
    sheet = proposal.accept(allow_exact=bool(allow_exact), allow_shared_noise=allow_shared_noise, confirm=confirmed)
    print(f"Approved. The sheet to sign is {sheet}")


@app.command()
def check(folder: Folder, study: StudyOption = None, device: DeviceOption = "auto") -> None:
    """Test the data, budget, device, certificate, network, version and clock."""
    from fedward_client.preflight import checks
    from fedward_client.storage.folder import SiteFolder

    site, failed = SiteFolder(folder), False
    for approval in site.approvals(study):
        print(approval.charter.study.name)
        for name, passed, found in checks(site, approval, device):
            print(f"  {'ok' if passed else 'FAILED':<8}{name:<14}" + found.replace("\n", "\n" + " " * 24))
            failed |= not passed
    raise typer.Exit(failed)


@app.command()
def run(
    folder: Folder,
    stay: Annotated[bool, typer.Option("--stay", help="Keep serving when the approved runs are done.")] = False,
    device: DeviceOption = "auto",
    tethered: TetheredOption = False,
) -> None:
    """Serve the approved studies. After any stop, the same command carries on."""
    if tethered:
        exit_with_input()
    with loading():
        from fedward.files import exclusive
        from fedward_client.storage.folder import SiteFolder

    site = SiteFolder(folder)
    with exclusive(folder):
        with loading():
            from fedward.training.device import choose_device
            from fedward_client.service import serve

        serve(site, device=choose_device(device), stay=stay)


@app.command()
def status(folder: Folder, as_json: Annotated[bool, typer.Option("--json")] = False, http: HttpOption = None) -> None:
    """Show the connection, the step, the budget used, and past runs."""
    from fedward_client.status import Watcher

    show(Watcher(folder).look, as_json=as_json, http=http, private_reports=True)


@app.command()
def ledger(
    folder: Folder,
    log: Annotated[bool, typer.Option("--log", help="List everything that has left the site.")] = False,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="List what has left about one patient.")] = None,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Show what each data set has spent."""
    from fedward_client import accounts
    from fedward_client.storage.folder import SiteFolder

    if patient is None:
        found, as_text = accounts.accounts(SiteFolder(folder), with_log=log), accounts.as_text
    else:
        found, as_text = accounts.about_patient(SiteFolder(folder), patient), accounts.patient_as_text
    print(json.dumps(found, indent=1) if as_json else as_text(found))


@app.command("catch-up")
def catch_up(
    folder: Folder,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="IDS...", help="Who has withdrawn: ids, or tables.")
    ] = None,
    mapping: MappingOption = None,
    confirm: ConfirmOption = None,
) -> None:
    """After a restore: charge the ledger for what the server has seen from this site, and withdraw patients again."""
    from fedward.files import exclusive
    from fedward.study.mapping import load_mapping
    from fedward_client.storage import history
    from fedward_client.storage.folder import SiteFolder
    from fedward_client.storage.patient_files import in_exports, read_ids, tidy, withdraw

    site, given = SiteFolder(folder), ids or []
    with exclusive(folder):
        for line in history.catch_up(site, ledger_is_lost=history.LOST_LEDGER in (confirm or ())):
            print(line)
        if not given and sys.stdin.isatty():
            asked = "Who has withdrawn since this site's last answer? Give ids or a table's path, or nothing for nobody"
            given = shlex.split(typer.prompt(asked, default="", show_default=False))
        patients = {patient for each in given for patient in read_ids(each, load_mapping(mapping))}
        withdraw(site, patients | site.withdrawn(in_exports(site)))
        for study in site.studies():
            tidy(site, study)
    print(
        "No server can know of a withdrawal after this site's last answer: "
        "`fedward-client exclude` anyone who withdrew since then."
    )


@app.command()
def queue(
    folder: Folder,
    ids: IdsArgument,
    study: StudyOption = None,
    sensitivity: Annotated[float | None, typer.Option(help="Flag at this sensitivity. At first 0.9.")] = None,
    specificity: Annotated[float | None, typer.Option(help="Flag at this specificity instead.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Drop those who are queued and not yet screened.")] = False,
) -> None:
    """At the label site: name the patients for the next screening."""
    from fedward.inputs.linkage import with_queued_keys
    from fedward.inputs.modalities import read_queue
    from fedward.study.schema import LABELS, VerticalStudy
    from fedward_client.storage.clinic import choose_target
    from fedward_client.storage.folder import SiteFolder
    from fedward_client.storage.queue import add

    site = SiteFolder(folder)
    approvals = [approval for approval in site.approvals(study) if LABELS in approval.holds]
    if len(approvals) != 1 or not isinstance(chosen := approvals[0].charter.study, VerticalStudy):
        raise FedwardError("Name, with --study, a vertical study of which this is the label site.")
    frame = read_queue(chosen, ids, approvals[0].mapping)
    frame = frame[~frame["patient_id"].isin(site.withdrawn(frame["patient_id"]))]
    if several := sorted(frame.loc[frame.groupby("patient_id")["date"].transform("nunique") > 1, "patient_id"]):
        raise FedwardError(
            f"{ids} gives patient {several[0]} several dates. Sites answer at one date a patient: give all of a "
            "patient's rows the same one, or leave the column out."
        )
    choose_target(site, chosen, sensitivity=sensitivity, specificity=specificity)
    if chosen.alignment.match_on:
        frame, notes = with_queued_keys(chosen, frame, ids, approvals[0].data, approvals[0].mapping)
        for note in notes:
            print(note)
    beside = f", beside {others} who still wait" if (others := add(site, chosen, frame, replace=replace)) else ""
    print(f"Queued {frame['patient_id'].nunique()} patient(s){beside}. `fedward-server screen` takes them from here.")


@app.command()
def exclude(
    folder: Folder,
    ids: Annotated[list[str], typer.Argument(metavar="IDS...", help="Ids, or tables with a patient_id column.")],
    mapping: MappingOption = None,
) -> None:
    """Withdraw patients for good, and delete what fedward has stored about them here."""
    from fedward.files import exclusive
    from fedward.study.mapping import load_mapping
    from fedward_client.storage.folder import SiteFolder
    from fedward_client.storage.patient_files import in_exports, read_ids, withdraw

    site = SiteFolder(folder)
    patients = {patient for given in ids for patient in read_ids(given, load_mapping(mapping))}
    with exclusive(folder):
        unknown = sorted(patients - site.withdrawn(patients) - in_exports(site))
        withdraw(site, patients)
    print(f"Withdrew {len(patients)} patient(s). What has already left the site cannot be called back.")
    if unknown:
        print(f"No study here uses {', '.join(unknown)}. An id must be written exactly as it is in the data.")


@app.command()
def renew(folder: Folder, kit: KitArgument) -> None:
    """Take the new certificate from a kit of a study that has not changed."""
    from fedward_client.policy import is_renewal, open_kit
    from fedward_client.storage.folder import SiteFolder

    site = SiteFolder(folder)
    renewed = open_kit(site, kit)
    for approval in site.approvals():
        if is_renewal(renewed, of=approval.kit):
            site.approve(approval.model_copy(update={"kit": renewed}))
            return print("The new certificate is in place.")
    raise FedwardError(f"{kit} is an older kit, or changes more than the certificate. For a changed study, use `join`.")


def main() -> None:
    run_app(app)
