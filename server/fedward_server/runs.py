"""Which run a command means, and the server around it."""

import ipaddress
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from fedward.enrolment.charter import REHEARSAL, Charter
from fedward.enrolment.kit import split_address
from fedward.errors import FedwardError
from fedward.files import check_assets, exclusive
from fedward.privacy.tasks import check_task, plan_for
from fedward.status.live import publish_status
from fedward.study.schema import Study, VerticalStudy
from fedward.study.task import DESCRIBE, TRAIN, VALIDATE, Task, prefix_of, task_of
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward_proto import link
from fedward_server import status
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import Checkpoint, new_id, runs_in
from fedward_server.federation import Federation, nodes
from fedward_server.folder import ServerFolder
from fedward_server.given_model import GivenModel, ancestor
from fedward_server.tasks import screen as screen_daily
from fedward_server.tasks import vertical
from fedward_server.tasks.describe import Describing
from fedward_server.tasks.train import Coordinator
from fedward_server.tasks.validate import Validating, WithTestSites

_REHEARSAL_ROUNDS = 2

log = logging.getLogger("fedward")


def run_study(
    folder: ServerFolder,
    charter: Charter,
    *,
    task: Task = TRAIN,
    rounds: int | None = None,
    new_run: bool = False,
    abandon: bool = False,
    start_from: str | None = None,
    model: Path | None = None,
    rehearse: bool = False,
    listen: str | None = None,
    synthetic: bool = False,
) -> Path:
    """Carry on with the study's latest run of a task, or start one. Returns the folder of its results."""
    name = charter.study.name
    if rehearse and (new_run or start_from):
        raise FedwardError("A rehearsal is always new and starts from nothing. Leave out --new-run and --from.")
    with exclusive(folder.path):
        if rehearse:
            rounds = rounds or min(_REHEARSAL_ROUNDS, charter.study.training.max_rounds)
            state = Checkpoint(REHEARSAL + new_id(), charter.fingerprint, rounds, 0)
        elif task == TRAIN:
            state = choose_run(folder, charter, rounds=rounds, new_run=new_run, start_from=start_from, abandon=abandon)
        else:
            state = choose_untrained(folder, charter, task, model=model, new_run=new_run, abandon=abandon)
        results = folder.runs(name) / state.id
        if "report" in state.steps_done and set(state.delivered) >= set(state.members):
            log.info("Run %s is complete. --new-run starts another.", state.id)
            return results
        check_assets(folder.assets(name), charter.assets)
        plan_for(charter.study, task, state.rounds)
        with _serving(folder, charter, state, listen) as federation:
            log.info("%s run %s of %s.", "Resuming" if state.steps_done else "Starting", state.id, name)
            coordinator(folder, federation, state).conduct(synthetic=synthetic)
        if rehearse and (absent := [site for site in charter.roster if site not in state.delivered]):
            raise FedwardError(
                f"The rehearsal ended without {', '.join(absent)}. Ask for `fedward-client check` there."
            )
        if missing := [site for site in state.members if site not in state.delivered]:
            what = "model" if task == TRAIN else "results"
            log.warning("%s did not confirm the %s. The same command sends it again.", ", ".join(missing), what)
        return results


def coordinator(folder: ServerFolder, federation: Federation, state: Checkpoint) -> Coordinator:
    study = federation.charter.study
    training = WithTestSites if study.split.test_sites else Coordinator
    kind = {TRAIN: training, DESCRIBE: Describing, VALIDATE: Validating}[task_of(state.id)]
    return kind(federation, state, folder.runs(study.name) / state.id, folder.assets(study.name))


def choose_run(
    folder: ServerFolder,
    charter: Charter,
    *,
    rounds: int | None,
    new_run: bool,
    start_from: str | None,
    abandon: bool = False,
) -> Checkpoint:
    """`start_from` is a run of this study, `last`, or a model's folder."""
    study, runs = charter.study, runs_in(folder.runs(charter.study.name), TRAIN, strict=not new_run)
    given = GivenModel(Path(start_from)) if start_from and _is_folder(start_from, runs) else None
    origin, latest = given.digest if given else start_from, runs[-1] if runs else None
    options = f"rounds {rounds}, from {origin}" if new_run or given else ""
    if not new_run and (abandon or (start_from and not (given and (not latest or latest.options == options)))):
        raise FedwardError("--from and --abandon start a new run, so each needs --new-run.")
    if latest and not new_run:
        if latest.fingerprint != charter.fingerprint:
            raise FedwardError(f"The study or its roster has changed since run {latest.id}. Use --new-run.")
        if rounds not in (None, latest.rounds):
            raise FedwardError(
                f"Run {latest.id} has a fixed budget of {latest.rounds} rounds. Use --new-run for another."
            )
        return _with_architecture(_not_overtaken(folder, study, latest), study)
    if latest and _resumes(latest, options, charter, abandon=abandon):
        return _with_architecture(_not_overtaken(folder, study, latest), study)
    state = _new(folder, charter, TRAIN, rounds or study.training.rounds, options, abandon=abandon)
    if given:
        given.to_start_from(state, charter)
        if not (source := next(filter(given.is_of, runs), None)):
            given.as_import(state, study)
    else:
        source = _take_weights(state, study, _finished(folder, study.name, start_from)) if start_from else None
    if source:
        state.earlier = [*source.earlier, source.mechanisms]
        state.earlier_shared_noise = source.summary["privacy"].get("noise") == "shared"
        state.lineage = [*source.lineage, ancestor(source.id, study.name, source.summary["privacy"])]
        state.imported = source.imported
    return state


def choose_untrained(
    folder: ServerFolder, charter: Charter, task: Task, *, model: Path | None, new_run: bool, abandon: bool
) -> Checkpoint:
    """A changed study or another model is a new run, also without `new_run`."""
    study, given = charter.study, GivenModel(model) if model else None
    if abandon and not new_run:
        raise FedwardError("--abandon starts a new run, so it needs --new-run.")
    options = given.digest if given else ""
    runs = runs_in(folder.runs(study.name), check_task(study, task), strict=not new_run)
    same = [run for run in runs if (run.options, run.fingerprint) == (options, charter.fingerprint)]
    if same and (not new_run or _resumes(same[-1], options, charter, abandon=abandon)):
        return _not_overtaken(folder, study, same[-1])
    state = _new(folder, charter, task, 0, options, abandon=abandon)
    if given:
        given.to_validate(state, charter)
        trained = [run for run in runs_in(folder.runs(study.name), TRAIN) if given.is_of(run)]
        state.model["trained_here"] = [
            site for run in trained for site in run.summary["site_names"] if site in charter.roster
        ]
    return state


def _take_weights(state: Checkpoint, study: Study, source: Checkpoint) -> Checkpoint:
    state.linear_only = bool(_with_architecture(source, study).linear_only)
    for block in study.blocks():
        if len(source.arrays.get(block, ())) != build(as_trained(study, linear_only=state.linear_only), block).size():
            raise FedwardError(f"The model of run {source.id} does not have the shape of this study's.")
        state.arrays[block] = source.arrays[block]
    return source


def _is_folder(start_from: str, runs: list[Checkpoint]) -> bool:
    named = start_from == "last" or any(run.id == start_from for run in runs)
    return not named and (Path(start_from).exists() or os.sep in start_from)


def _resumes(latest: Checkpoint, options: str, charter: Charter, *, abandon: bool) -> bool:
    """Whether a command that asks for a new run is the one that started an unfinished one."""
    same = (latest.options, latest.fingerprint) == (options, charter.fingerprint)
    if resumes := same and not abandon and "report" not in latest.steps_done:
        log.info("This command started run %s, which is unfinished. --abandon would give it up.", latest.id)
    return resumes


def _not_overtaken(folder: ServerFolder, study: Study, state: Checkpoint) -> Checkpoint:
    """A site is in one run of a study at a time. A run that has its results needs the sites no more."""
    if "evaluate" not in state.steps_done:
        for later in runs_in(folder.runs(study.name)):
            if later.number > state.number and later.sizes:
                raise FedwardError(f"Run {state.id} was ended by run {later.id}. Use --new-run --abandon.")
    return state


def _new(folder: ServerFolder, charter: Charter, task: Task, rounds: int, options: str, *, abandon: bool) -> Checkpoint:
    runs = runs_in(folder.runs(charter.study.name))
    if runs and "report" not in (latest := runs[-1]).steps_done:
        if task != TRAIN and latest.sizes and latest.fingerprint == charter.fingerprint and not abandon:
            raise FedwardError(
                f"Run {latest.id} is unfinished, and a new one would end it. Finish it first, or give it up with "
                "--new-run --abandon."
            )
        log.warning("Run %s is unfinished. This run ends it, and what it spent stays charged.", latest.id)
    state = Checkpoint(
        prefix_of(task) + new_id(), charter.fingerprint, rounds, runs[-1].number + 1 if runs else 1, options
    )
    state.mechanisms = [asdict(mechanism) for mechanism in plan_for(charter.study, task, rounds).mechanisms]
    return state


def _with_architecture(state: Checkpoint, study: Study) -> Checkpoint:
    """Before version 3, only the number of a checkpoint's weights showed whether they include the deep path."""
    if state.linear_only is None:
        block, linear = list(study.blocks())[-1], as_trained(study, linear_only=True)
        state.linear_only = len(state.arrays.get(block, ())) in (0, build(linear, block).size())
    return state


def screen(
    folder: ServerFolder,
    charter: Charter,
    *,
    prevalence: float | None,
    listen: str | None,
    stay: bool = False,
    deadline: float | None = None,
) -> str:
    """Score the label site's queue with the latest model. Returns where the risks are in that site's folder."""
    if not isinstance(charter.study, VerticalStudy):
        raise FedwardError("Only a vertical study screens. For this one, each site uses `fedward predict`.")
    with exclusive(folder.path):
        state, screening = _finished(folder, charter.study.name, "last"), new_id()
        trained = folder.charter_of(charter.study.name, state.fingerprint)
        if trained is None or not trained.roster.items() <= charter.roster.items():
            raise FedwardError(
                f"A site of run {state.id} has since left the roster, or has other keys or another role. Train again."
            )
        with _serving(folder, trained, state, listen) as federation:
            federation.deadline = deadline or federation.deadline
            if stay:
                screen_daily.stay(federation, state, prevalence)
            vertical.screen(federation, state.sites, state.members, screening, prevalence)
    return (
        f"runs/{charter.study.name}/{state.id}/screenings/{screening}.csv\n"
        f"Some may rest on fewer modalities than others. {screening}.txt beside them says what each site could give."
    )


def _finished(folder: ServerFolder, study: str, run: str) -> Checkpoint:
    runs = runs_in(folder.runs(study), TRAIN, strict=run == "last")
    found = (state for state in runs if "report" in state.steps_done and run in ("last", state.id))
    if not (state := max(found, key=lambda state: state.number, default=None)):
        raise FedwardError(
            f"{study} has no finished run{'' if run == 'last' else f' named {run}'} in {folder.runs(study)}."
        )
    return state


@contextmanager
def _serving(folder: ServerFolder, charter: Charter, state: Checkpoint, listen: str | None) -> Iterator[Federation]:
    study, keys, node_of = charter.study, folder.keys, nodes(charter)
    if listen:
        split_address(listen)
    listen = listen or _default_listen(keys.address)
    grid = link.Mailboxes(node_of.values(), patience=study.federation.patience)
    federation, site_of = Federation(grid, charter, state.id, AuditLog(folder.path)), folder.gatekeeper(study.name)

    credentials = link.Credentials(keys.authority, keys.certificate, keys.key)
    with (
        link.serve(grid, listen, credentials, lambda pem: node_of.get(site_of(pem) or ""), sites=len(node_of)),
        publish_status(folder.path, lambda: status.of_running(federation, state)),
    ):
        log.info("Listening on %s for %d site(s).", listen, len(node_of))
        yield federation


def _default_listen(address: str) -> str:
    """A server for this machine alone listens only there. Any other may be behind a translated address."""
    host, port = split_address(address)
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    return address if local else f"[::]:{port}"
