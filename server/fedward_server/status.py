"""The server's status: what a running server publishes, and what `fedward-server status` makes of the folder.

It is all about sites, steps and budgets. Nothing here is about patients.
"""

import time
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedward.enrolment.charter import REHEARSAL
from fedward.errors import FedwardError
from fedward.progress import clock
from fedward.status.live import read_status, step_in_words
from fedward.status.view import Panel, RunRow, SiteRow, View, epsilon_in_words, time_left
from fedward_server.checkpoint import FILE, Checkpoint
from fedward_server.folder import ServerFolder

if TYPE_CHECKING:
    from fedward_server.federation import Federation

_FINISHED, _UNFINISHED = "finished", "unfinished"


def of_running(federation: "Federation", state: Checkpoint) -> dict[str, Any]:
    """Another thread calls this while the run goes on."""
    connected, waiting = federation.connected(), federation.waiting
    found = {
        "study": federation.charter.study.name,
        "run": state.id,
        "round": next(iter(state.rounds_done.copy().values()), 0),
        "rounds": state.rounds,
        "connected": connected,
        "absent": [site for site in federation.charter.roster if site not in connected],
        "awaited": federation.awaited(),
    }
    if waiting:
        asked, need, deadline = waiting
        found |= {"step": asked.task, "step_seconds": time.monotonic() - asked.at, "needs": need}
        found |= {"asked": len(asked.payloads), "deadline": deadline if need < len(asked.payloads) else None}
        if asked.task == "queued":
            found["awaited"] = {site: why for site, why in federation.awaited().items() if site not in connected}
        found["screening"] = bool(asked.about.get("screening"))
    return found | federation.progress


def look(path: Path) -> View:
    folder, live = ServerFolder(path), read_status(path)
    view = View("fedward server", f"No server is running in {path}.", bool(live), live or {})
    if live:
        _add_running(view, live)
    for study in folder.studies():
        checkpoints = [file for file in folder.runs(study).glob(f"*/{FILE}") if REHEARSAL not in file.parent.name]
        written = {file: file.stat().st_mtime_ns for file in checkpoints}
        runs = [_row(study, file.parent, written[file]) for file in sorted(written, key=written.__getitem__)]
        counts = Counter(run.state.partition(",")[0] for run in runs)
        for state in (_FINISHED, _UNFINISHED):
            view.gauge("runs", "Runs in the folder.", counts[state], study=study, state=state)
        for run in reversed(runs):
            under_way = live and live["run"] == run.id and run.state != _FINISHED
            view.runs.append(run._replace(state="running") if under_way else run)
    return view


def _add_running(view: View, live: dict[str, Any]) -> None:
    study, done, rounds, awaited = live["study"], live["round"], live["rounds"], live.get("awaited", {})
    training = bool(rounds) and not live.get("screening")
    view.headline = f"{study}, run {live['run']}" + (f": {done} of {rounds} rounds done" if training else "")
    facts = {"Step": "Working between steps"}
    if "step" in live:
        facts["Step"] = f"{step_in_words(live['step'])}, for {clock(live['step_seconds'])}"
        if not live["deadline"]:
            facts["Needs"] = f"all {live['asked']} site(s) that it asked"
        else:
            facts["Needs"] = f"{live['needs']} of {live['asked']} site(s), after at most {clock(live['deadline'])}"
    if training:
        facts["Round"] = f"{done} of {rounds} done"
        facts["Time left"] = time_left(live.get("seconds_left"), "the rounds")
    if "epsilon" in live:
        spent, whole = map(epsilon_in_words, (live["epsilon"], live["epsilon_of_run"]))
        facts["Budget used"] = f"epsilon {spent} by the last round, of {whole} for the whole run"
    view.panels.append(
        Panel(f"{study}: screening" if live.get("screening") else study, facts, done / rounds if training else None)
    )
    view.gauge("rounds_done", "Rounds of the run that are done.", done, study=study)
    view.gauge("rounds", "The run's round budget.", rounds, study=study)
    view.gauge("step_seconds", "How long the present step has taken.", live.get("step_seconds"), study=study)
    view.gauge("seconds_left", "The time that the remaining rounds should take.", live.get("seconds_left"), study=study)
    view.gauge("epsilon_spent", "Epsilon of the run by its last round.", live.get("epsilon"), study=study)
    view.gauge("epsilon_budget", "Epsilon of the whole run.", live.get("epsilon_of_run"), study=study)
    for site in sorted([*live["connected"], *live["absent"]]):
        view.sites.append(SiteRow(site, connected := site in live["connected"], awaited.get(site, "")))
        view.gauge("site_connected", "1 if the site was heard from lately.", connected, study=study, site=site)
        view.gauge("site_awaited", "1 if the site has a request to answer.", site in awaited, study=study, site=site)


@lru_cache(maxsize=1024)
def _row(study: str, results: Path, _written: int) -> RunRow:
    try:
        state = Checkpoint.load(results)
    except FedwardError:
        return RunRow(study, results.name, "damaged", "", None)
    if "report" not in state.steps_done:
        done = next(iter(state.rounds_done.values()), 0)
        stage = f"{_UNFINISHED}, after {done} of {state.rounds} rounds" if state.rounds else _UNFINISHED
        return RunRow(study, state.id, stage, "", None)
    privacy, report = state.summary["privacy"], results / "report.html"
    cost = epsilon_in_words(privacy.get("epsilon_of_this_run", privacy["epsilon"]))
    return RunRow(study, state.id, _FINISHED, cost, report if report.exists() else None)
