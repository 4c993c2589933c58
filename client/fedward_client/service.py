"""The warm process: it dials the server of each approved study and answers one request at a time."""

import logging
import queue
import random
import sqlite3
import threading
import time
from contextlib import suppress

import torch

from fedward.cores import cores
from fedward.errors import FedwardError, Refusal
from fedward.files import write_atomic
from fedward.privacy.ledger import Ledger
from fedward.startup import keep_freed_memory
from fedward.status.live import publish_status
from fedward.study.task import DESCRIBE, TRAIN, VALIDATE, Task, task_of
from fedward.training.device import backbones_on
from fedward_client import gate, status
from fedward_client.handlers import evidence, exact, runs, screening, untrained, vertical
from fedward_client.preflight import connect, explain
from fedward_client.run import SiteRun
from fedward_client.storage import history
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.patient_files import purge, tidy
from fedward_proto import link
from fedward_proto.payloads_pb2 import Reply, Request

# The tasks that need more than the gate. It makes the plan's noised releases and relays by itself.
HANDLERS: dict[str, gate.Handler] = {
    "open": runs.open_run,
    "missed": runs.missed,
    "finish": runs.finish,
    "exact": exact.exact,
    "queued": screening.queued,
    "offer": vertical.offer,
    "answer": vertical.answer,
    "assign": vertical.assign,
    "accept": vertical.accept,
    "review": vertical.review,
    "label": vertical.label,
    "evidence": evidence.evidence,
    "clinic_evidence": evidence.clinic_evidence,
    "fuse": evidence.fuse,
}
# The handlers of the tasks that train nothing. A vertical validation aligns and scores as training does.
_UNTRAINED: dict[Task, dict[str, gate.Handler]] = {
    DESCRIBE: {"open": runs.open_run, "missed": runs.missed, "finish": untrained.finish_description},
    VALIDATE: {
        **{
            step: HANDLERS[step]
            for step in ("missed", "offer", "answer", "assign", "accept", "review", "evidence", "fuse")
        },
        "open": untrained.open_validation,
        "finish": untrained.finish_validation,
    },
}
# A run ends at its finish, or at the next run's opening or first release.
_ENDING_RUNS = {"open", "size", "review", "finish"}
_LONGEST_PAUSE = 5.0
_QUEUE_SECONDS = 2

log = logging.getLogger("fedward")


class DiskTrouble(Exception):
    """Nothing was sent. The server keeps the request until the site can answer it, which takes about `room` bytes."""

    def __init__(self, error: Exception, room: int) -> None:
        super().__init__(error)
        self.room = room


class Responder:
    """Answers the requests of one study."""

    def __init__(self, folder: SiteFolder, study: str, device: str = "cpu") -> None:
        self.folder, self.study, self.device = folder, study, device
        self.finished = False
        self._run: SiteRun | None = None
        self.activity = status.Activity()

    def __call__(self, content: bytes) -> bytes:
        screening.hold_until_queued(self.folder, self.study, content)
        request = Request()
        try:
            with backbones_on(self.device):
                reply = gate.respond(self.folder, request, content, self._run_for, _handler_for)
            if request.task in _ENDING_RUNS:
                tidy(self.folder, self.study)
            sent = reply.SerializeToString()
            self.folder.ledger.log(*self._entry(request, reply), len(sent))
        except (OSError, sqlite3.Error) as error:
            Ledger(self.folder.ledger.path)  # a damaged ledger stops the site
            raise DiskTrouble(error, 3 * len(content) + 2**18) from None
        finally:
            self.activity.end()
        self.finished = request.task == "finish" and not reply.refusal and not (self._run and self._run.rehearsal)
        if self.finished and self._run and self._run.task != TRAIN:
            log.info("%s: this site's own report is %s.", self.study, self._run.results / "report.html")
        if self.finished and self._run and not self.folder.under_way(self.study):
            self._run.clear()  # with what any broken-off screening left
        return sent

    def idle(self) -> bool:
        """A site that approved training waits for that alone: the coordinator may never ask for the other tasks."""
        approval = self.folder.approval(self.study)
        awaited = [task for task in approval.tasks if task == TRAIN] or approval.tasks
        done = all(self.folder.runs_left(approval, task) < 1 for task in awaited)
        return done and not self.folder.under_way(self.study)

    def _run_for(self, request: Request) -> SiteRun:
        approval = self.folder.approval(self.study)  # the operator may have joined again
        if request.screening:
            approval = self.folder.approval_to_screen(self.study, request.study)
        if self._run and self._run.approval == approval:
            approval = self._run.approval  # with its charter parsed
        if request.study != approval.charter.fingerprint:
            raise Refusal("This site approved another version of the study or roster. It needs to join with a new kit.")
        if not self._run or self._run.id != request.run or self._run.approval is not approval:
            purge(self.folder)
            self._run = SiteRun(self.folder, approval, request.run, self.device)
        rounds = self._run.plan().rounds if request.task == "train" else 0
        self.activity.begin(self._run.id, request.task, request.round, rounds)
        return self._run

    def _entry(self, request: Request, reply: Reply) -> tuple[str, str]:
        run = self._run.id if self._run and self._run.id == request.run else ""
        if reply.refusal:
            return run, f"refused: {reply.refusal}"
        details = {"block": request.block, "round": request.round, "step": request.step, "screening": request.screening}
        what = f"sent {request.task}" + "".join(f", {k} {ascii(v)[:70]}" for k, v in details.items() if v)
        log.info("%s: %s", self.study, what)
        return run, what


def _handler_for(run: SiteRun, task: str) -> gate.Handler | None:
    if task_of(run.id) != TRAIN:
        return _UNTRAINED[task_of(run.id)].get(task)
    if run.private:
        return HANDLERS.get(task)
    from fedward_client.handlers import papers

    return (HANDLERS | papers.HANDLERS).get(task)


def serve(folder: SiteFolder, *, device: str, stay: bool) -> None:
    """Serve every approved study until its approved runs are done or, if `stay`, until the process is stopped."""
    history.stop_if_behind(folder)
    purge(folder)
    torch.set_num_threads(cores())  # torch's own count does not know of a container's quota
    keep_freed_memory()
    one_at_a_time = threading.Lock()
    ended: queue.Queue[BaseException | None] = queue.Queue()

    def attend(responder: Responder) -> None:
        try:
            _attend(responder, one_at_a_time, stay=stay)
            ended.put(None)
        except BaseException as error:
            ended.put(error)

    threads, activities = [], {}
    for approval in folder.approvals():
        responder = Responder(folder, approval.charter.study.name, device)
        tidy(folder, responder.study)
        if responder.idle() and not stay and not approval.holds:
            log.info("%s: every approved run is done. `fedward-client join` approves another.", responder.study)
            if left := [task for task in approval.tasks if folder.runs_left(approval, task) > 0]:
                log.info("%s: to answer `%s`, run with --stay.", responder.study, "` or `".join(left))
        else:
            threads.append(threading.Thread(target=attend, args=[responder], daemon=True))
            threads[-1].start()
            activities[responder.study] = responder.activity
    serving = len(threads)
    with publish_status(folder.path, lambda: status.of_running(activities, device)):
        while serving:
            with suppress(OSError):
                (folder.path / "alive").touch()  # for health checks
            with suppress(queue.Empty):
                if error := ended.get(timeout=5):
                    raise error
                serving -= 1
    for thread in threads:  # one that is still freeing its tensors as Python exits would abort the process
        thread.join()


def _attend(responder: Responder, one_at_a_time: threading.Lock, *, stay: bool) -> None:
    folder, app = responder.folder, link.client_app(responder)
    pause, trouble, room = 0.1, "not yet connected", 0
    second_copy = 0.0  # since when the server has said that another process speaks for this site
    while True:
        approval = folder.approval(responder.study)  # a renewed certificate is used from the next connection
        connection, closed = connect(folder, approval), threading.Event()
        try:
            _check_room(folder, room)
            connection.heartbeat()
            responder.activity.trouble = ""
            if trouble:
                log.info("%s: connected to %s.", responder.study, approval.kit.address)
            threading.Thread(target=_beat, args=[connection, closed], daemon=True).start()
            while not (responder.finished and not stay and responder.idle()):
                if message := connection.pull():
                    try:
                        with one_at_a_time:
                            reply = app(message)
                        connection.push(reply)
                    except screening.NobodyQueued:
                        time.sleep(_QUEUE_SECONDS)
                    history.stop_if_behind(folder)
                pause, trouble, room, second_copy = 0.1, "", 0, 0.0
        except (link.LinkDown, Refusal, DiskTrouble) as error:
            if isinstance(error, DiskTrouble):
                now, room = f"Cannot write to {folder.path} ({error}), so nothing is sent.", error.room
            else:
                now = explain(error) if isinstance(error, link.LinkDown) else f"Refused the server's message: {error}"
            if isinstance(error, link.LinkDown) and error.status == "ALREADY_EXISTS":
                second_copy = second_copy or time.monotonic()
                if time.monotonic() - second_copy > link.TAKEOVER_SECONDS:
                    raise FedwardError(
                        f"{now} Two copies of a site's folder would each spend the patients' budget, so this one "
                        "stops. Keep the one that has been running, and delete the other."
                    ) from None
            else:
                second_copy = 0.0
            if now != trouble:
                log.warning("%s: %s Trying again.", responder.study, now)
            trouble = responder.activity.trouble = now
        finally:
            closed.set()
            connection.close()
        if responder.finished and not stay and responder.idle():
            log.info("%s: done. Results are in %s.", responder.study, folder.results(responder.study, ""))
            return
        time.sleep(pause * random.uniform(0.5, 1))  # sites that lost the server together do not return together
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _check_room(folder: SiteFolder, room: int) -> None:
    """A site that cannot write stays silent, so that the others do not wait for it until each round's deadline."""
    if room:
        try:
            write_atomic(folder.path / "room", bytes(room))
            (folder.path / "room").unlink()
        except OSError as error:
            raise DiskTrouble(error, room) from None


def _beat(connection: link.Connection, closed: threading.Event) -> None:
    """A site that is busy training is not lost."""
    while not closed.wait(link.HEARTBEAT_SECONDS):
        with suppress(link.LinkDown, Refusal, ValueError):  # the last: the channel closed meanwhile
            connection.heartbeat()
