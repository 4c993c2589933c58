"""A site's status: what its running client publishes, and what `fedward-client status` makes of the folder.

Every user of the machine can read the page, so it names no patient and counts none.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedward import progress
from fedward.errors import printable
from fedward.privacy.statement import bounded
from fedward.status.live import read_status, step_in_words
from fedward.status.view import Panel, RunRow, View, epsilon_in_words, time_left
from fedward_client.storage import queue
from fedward_client.storage.folder import SiteFolder

_STATES = {"offered": "admitted", "started": "unfinished", "finished": "finished", "closed": "ended unfinished"}
# Working out epsilon holds the ledger, which the client needs for every answer.
_LEDGER_SECONDS = 10


class Activity:
    """What the client is doing for one study. The study's thread writes it, and the publishing thread reads it."""

    def __init__(self) -> None:
        self.trouble = "Not yet connected."
        self._fields: dict[str, Any] = {"run": "", "step": "", "round": 0, "rounds": 0}
        self._since, self._first_round, self._rounds = time.monotonic(), 0, progress.Work("")
        self._left: float | None = None

    def begin(self, run: str, task: str, round_: int, rounds: int) -> None:
        if run != self._fields["run"] or task == "finish":
            self._fields, self._first_round, self._left = self._fields | {"round": 0, "rounds": 0}, 0, None
        self._fields, self._since = self._fields | {"run": run, "step": printable(task)[:40]}, time.monotonic()
        if task == "train" and 1 <= round_ <= rounds:
            if not 0 < self._first_round <= round_:
                self._first_round, self._rounds = round_, progress.Work("")
            self._rounds.share = (round_ - self._first_round) / (rounds - self._first_round + 1)
            self._fields, self._left = self._fields | {"round": round_, "rounds": rounds}, self._rounds.seconds_left()

    def end(self) -> None:
        self._fields, self._since = self._fields | {"step": ""}, time.monotonic()

    def as_json(self) -> dict[str, Any]:
        times = {"step_seconds": time.monotonic() - self._since, "seconds_left": self._left}
        return {"connected": not self.trouble, "trouble": self.trouble} | self._fields | times


def of_running(activities: Mapping[str, Activity], device: str) -> dict[str, Any]:
    work = [{"what": w.what, "share": round(w.share, 2), "seconds_left": w.seconds_left()} for w in progress.under_way]
    return {"device": device, "studies": {study: each.as_json() for study, each in activities.items()}, "work": work}


class Watcher:
    def __init__(self, path: Path) -> None:
        self._folder, self._read = SiteFolder(path), -float("inf")
        self._budgets: dict[str, dict[str, float | None]] = {}
        self._runs: list[RunRow] = []

    def look(self) -> View:
        folder, live = self._folder, read_status(self._folder.path)
        if time.monotonic() - self._read > _LEDGER_SECONDS:
            self._read_ledger()
        headline = f"The client is running, on {live['device']}." if live else f"No client is running in {folder.path}."
        view = View(f"fedward site {folder.identity.name}", headline, bool(live), live or {})
        view.fields["datasets"], studies = self._budgets, live["studies"] if live else {}
        for study in folder.studies():
            _add_study(view, study, studies.get(study), folder.runs_left(folder.approval(study)))
            if words := queue.in_words(folder, study):
                view.panels[-1].facts["Queue"] = words
        for work in live["work"] if live else ():
            facts = {"Done": f"{work['share']:.0%}", "Time left": time_left(work["seconds_left"], "this")}
            view.panels.append(Panel(work["what"], facts, work["share"]))
        for name, budget in self._budgets.items():
            spent, cap = budget["epsilon"], budget["cap"]
            words = f"epsilon {epsilon_in_words(spent)}, " + (f"of a cap of {cap:g}" if cap else "with no cap")
            view.panels.append(Panel(f"Data set {name}", {"Budget used": words}, (spent or 0) / cap if cap else None))
            spent = float("inf") if spent is None else spent
            view.gauge("epsilon_spent", "Epsilon that the data set has spent.", spent, dataset=name)
            view.gauge("epsilon_cap", "The data set's cap.", cap, dataset=name)
        active = {each["run"] for each in studies.values() if each["connected"]}
        view.runs = [
            run._replace(state="running") if run.id in active and run.state == "unfinished" else run
            for run in self._runs
        ]
        return view

    def _read_ledger(self) -> None:
        ledger, runs = self._folder.ledger, []
        self._budgets = {
            name: {"epsilon": bounded(ledger.spent(name)), "cap": bounded(ledger.cap(name))} for name in ledger.caps()
        }
        for run in reversed(ledger.runs()):
            report = self._folder.results(run.study, run.id) / "report.html"
            cost = epsilon_in_words(bounded(ledger.spent(run.dataset, run.id)))
            runs.append(RunRow(run.study, run.id, _STATES[run.state], cost, report if report.exists() else None))
        self._runs, self._read = runs, time.monotonic()


def _add_study(view: View, study: str, live: dict[str, Any] | None, runs_left: int) -> None:
    facts, share = {}, None
    view.gauge("connected", "1 if the study's server answers.", bool(live and live["connected"]), study=study)
    view.gauge("runs_approved", "Training runs that are approved and not yet begun.", runs_left, study=study)
    if live:
        facts["Server"] = live["trouble"] or "connected"
        if live["step"] or live["connected"]:
            step = step_in_words(live["step"]) or "Waiting for the server's next request"
            facts["Step"] = f"{step}, for {progress.clock(live['step_seconds'])}"
        if live["rounds"]:
            facts["Round"], share = f"{live['round']} of {live['rounds']}", live["round"] / live["rounds"]
            facts["Time left"] = time_left(live["seconds_left"], "the rounds")
            view.gauge("round", "The latest round that the site was asked for.", live["round"], study=study)
            view.gauge("rounds", "The run's round budget.", live["rounds"], study=study)
    facts["Approved"] = f"{runs_left} more training run(s)"
    view.panels.append(Panel(f"Study {study}", facts, share))
