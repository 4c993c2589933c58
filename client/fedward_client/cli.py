"""`fedward-client`. Each command imports what it needs, so that help is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedward.commands import DataOption, MappingOption, TetheredOption, exit_with_input, make_app, run_app
from fedward.errors import FedwardError
from fedward.startup import loading

app = make_app("One site of a fedward study. Its records never leave it.")
Folder = Annotated[Path, typer.Option("--dir", help="The site's folder: its keys, ledger and results.")]
KitArgument = Annotated[Path, typer.Argument(metavar="KIT", exists=True, dir_okay=False)]
IdsArgument = Annotated[Path, typer.Argument(metavar="IDS", exists=True, help="A table with a patient_id column.")]
StudyOption = Annotated[str | None, typer.Option(help="One of the studies that this site has joined.")]


@app.command()
def init(folder: Folder, name: Annotated[str, typer.Option(help="The site's name in the roster.")]) -> None:
    """Make the site's keys and ledger, and a request to send to the coordinator."""
    from fedward_client.folder import SiteFolder

    print(f"Send this file to the coordinator. It holds nothing secret.\n{SiteFolder.create(folder, name).request}")


@app.command()
def join(
    folder: Folder,
    kit: KitArgument,
    data: DataOption,
    mapping: MappingOption = None,
    dataset: Annotated[str | None, typer.Option(help="Your name for these patients. Each name has one cap.")] = None,
    runs: Annotated[int, typer.Option(min=0, help="How many runs to approve.")] = 1,
    cap: Annotated[float | None, typer.Option(help="The most epsilon that the data set may spend. At first 8.")] = None,
    fingerprint: Annotated[str | None, typer.Option(help="Stop unless the kit has this fingerprint.")] = None,
    allow_exact: Annotated[bool | None, typer.Option(help="Allow exact pooled test results, outside epsilon.")] = None,
    allow_shared_noise: Annotated[
        bool, typer.Option("--allow-shared-noise", help="Accept a study whose privacy rests on other sites' noise.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve without being asked.")] = False,
) -> None:
    """Show a study, its cost and its roster, and approve it."""
    from fedward.study.mapping import load_mapping
    from fedward.study.schema import LABELS
    from fedward_client.folder import SiteFolder
    from fedward_client.policy import Proposal

    proposal = Proposal.of(SiteFolder(folder), kit, data, load_mapping(mapping), dataset=dataset, runs=runs, cap=cap)
    if fingerprint not in (None, proposal.approval.charter.fingerprint):
        raise FedwardError(f"{kit} has the fingerprint {proposal.approval.charter.fingerprint}. Nothing was approved.")
    print(f"{proposal.checked}\n\n{proposal.terms()}\n")
    if not yes:
        typer.confirm("Approve this study?", abort=True)
        if LABELS in proposal.approval.holds:
            typer.confirm("Give the other sites training labels, as described above?", abort=True)
        if proposal.relies_on_others() and not allow_shared_noise:
            allow_shared_noise = typer.confirm("Rely on the other sites' noise, as described above?", abort=True)
        if allow_exact is None:
            allow_exact = typer.confirm("Allow exact pooled test results and a cohort table, outside epsilon?")
    sheet = proposal.accept(allow_exact=bool(allow_exact), allow_shared_noise=allow_shared_noise)
    print(f"Approved. The sheet to sign is {sheet}")


@app.command()
def check(folder: Folder, study: StudyOption = None) -> None:
    """Test the data, budget, certificate, network, version and clock."""
    from fedward_client.folder import SiteFolder
    from fedward_client.preflight import checks

    site, failed = SiteFolder(folder), False
    for approval in site.approvals(study):
        print(approval.charter.study.name)
        for name, passed, found in checks(site, approval):
            print(f"  {'ok' if passed else 'FAILED':<8}{name:<14}" + found.replace("\n", "\n" + " " * 24))
            failed |= not passed
    raise typer.Exit(failed)


@app.command()
def run(
    folder: Folder,
    stay: Annotated[bool, typer.Option("--stay", help="Keep serving when the approved runs are done.")] = False,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.", envvar="FEDWARD_DEVICE")] = "auto",
    tethered: TetheredOption = False,
) -> None:
    """Serve the approved studies. After any stop, the same command carries on."""
    if tethered:
        exit_with_input()
    with loading():
        from fedward.files import exclusive
        from fedward_client.folder import SiteFolder

    site = SiteFolder(folder)
    with exclusive(folder):
        with loading():
            from fedward.models.block import choose_device
            from fedward_client.service import serve

        serve(site, device=choose_device(device), stay=stay)


@app.command()
def ledger(
    folder: Folder,
    log: Annotated[bool, typer.Option("--log", help="List everything that has left the site.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Show what each data set has spent."""
    from fedward_client.accounts import accounts, as_text
    from fedward_client.folder import SiteFolder

    found = accounts(SiteFolder(folder).ledger, with_log=log)
    print(json.dumps(found, indent=1) if as_json else as_text(found))


@app.command()
def queue(folder: Folder, ids: IdsArgument, study: StudyOption = None) -> None:
    """At the label site: name the patients for the next screening."""
    from fedward.data.vertical import read_queue
    from fedward.study.schema import LABELS, VerticalStudy
    from fedward_client.folder import SiteFolder
    from fedward_client.stored import write_frame

    site = SiteFolder(folder)
    approvals = [approval for approval in site.approvals(study) if LABELS in approval.holds]
    if len(approvals) != 1 or not isinstance(chosen := approvals[0].charter.study, VerticalStudy):
        raise FedwardError("Name, with --study, a vertical study of which this is the label site.")
    frame = read_queue(chosen, ids, approvals[0].mapping)
    frame = frame[~frame["patient_id"].isin(site.withdrawn(frame["patient_id"]))]
    write_frame(site.queue(chosen.name), frame)
    print(f"Queued {frame['patient_id'].nunique()} patient(s). The coordinator can now run `fedward-server screen`.")


@app.command()
def exclude(
    folder: Folder,
    ids: Annotated[list[str], typer.Argument(metavar="IDS...", help="Ids, or tables with a patient_id column.")],
    mapping: MappingOption = None,
) -> None:
    """Withdraw patients for good, and delete what fedward has stored about them here."""
    from fedward.files import exclusive
    from fedward.study.mapping import load_mapping
    from fedward_client.folder import SiteFolder
    from fedward_client.stored import in_use, read_ids, withdraw

    site = SiteFolder(folder)
    patients = {patient for given in ids for patient in read_ids(given, load_mapping(mapping))}
    with exclusive(folder):
        unknown = sorted(patients - site.withdrawn(patients) - in_use(site))
        withdraw(site, patients)
    print(f"Withdrew {len(patients)} patient(s). What has already left the site cannot be called back.")
    if unknown:
        print(f"No study here uses {', '.join(unknown)}. An id must be written exactly as it is in the data.")


@app.command()
def renew(folder: Folder, kit: KitArgument) -> None:
    """Take the new certificate from a kit of a study that has not changed."""
    from fedward_client.folder import SiteFolder
    from fedward_client.policy import is_renewal, open_kit

    site = SiteFolder(folder)
    renewed = open_kit(site, kit)
    for approval in site.approvals():
        if is_renewal(renewed, of=approval.kit):
            site.approve(approval.model_copy(update={"kit": renewed}))
            return print("The new certificate is in place.")
    raise FedwardError(f"{kit} is an older kit, or changes more than the certificate. For a changed study, use `join`.")


def main() -> None:
    run_app(app)
