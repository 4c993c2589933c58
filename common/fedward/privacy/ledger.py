"""A site's record of all that has left it. A release is on the disk before it is handed out."""

import json
import math
import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from fedward.errors import FedwardError, NoBudget, OverLimit, Refusal
from fedward.privacy.accounting import Mechanism, epsilon
from fedward.privacy.cap import filtered
from fedward.privacy.ledger_format import VERSION, upgrade

DELTA = 1e-5
DEFAULT_CAP = 8.0
# The kinds of record of what a run gives out once: a sum with no noise, a model's evidence, or a shared-noise step.
DISCLOSURE, EVIDENCE, SHARED_NOISE = "disclosure", "evidence", "shared noise"
# Stored answers of each mechanism. The server repeats only its latest request.
_KEPT_ANSWERS = 2


@dataclass(frozen=True, kw_only=True)
class Run:
    """Runs with one `split_key` put each patient on the same side of the split. A `prepaid` run costs its whole plan
    from its first release, because other sites release things about the same patients."""

    id: str
    study: str
    fingerprint: str
    approval: str
    dataset: str
    rounds: int
    split_key: str
    prepaid: bool
    mechanisms: tuple[Mechanism, ...]
    state: str = "offered"  # then "started" at its first release, then "finished" or "closed"


class Event(NamedTuple):
    id: str
    time: str
    kind: str
    detail: dict[str, Any]


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        problem = "is damaged or missing"
        try:
            with closing(self._connect()) as db:
                version = db.execute("PRAGMA user_version").fetchone()[0]
                sound = version > 0 and db.execute("PRAGMA integrity_check").fetchone()[0] == "ok"
        except sqlite3.Error as error:
            problem, sound = f"{problem} ({error})", False
        if not sound:
            raise FedwardError(
                f"The ledger {path} {problem}. The site will not run without it, since it would forget what was spent. "
                "Restore the latest copy."
            )
        if version > VERSION:
            raise FedwardError(f"{path} has format version {version}; this fedward reads {VERSION}.")
        if version < VERSION:
            with self.transaction() as db:
                upgrade(db)

    @classmethod
    def create(cls, path: Path) -> "Ledger":
        path.touch(0o600, exist_ok=False)
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript("PRAGMA auto_vacuum = FULL; BEGIN;")
            upgrade(db)
            db.execute("COMMIT")
        return cls(path)

    def caps(self) -> dict[str, float]:
        with self.transaction() as db:
            return dict(db.execute("SELECT name, cap FROM datasets ORDER BY name").fetchall())

    def set_cap(self, dataset: str, cap: float) -> None:
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO datasets VALUES (?, ?)", (dataset, cap))
            db.execute("UPDATE datasets SET cap = ? WHERE name = ?", (cap, dataset))
            _log(db, "", f"cap of data set {dataset} set to {cap:g}")

    def set_overlap(self, dataset: str, others: Collection[str], *, shared: bool) -> None:
        with self.transaction() as db:
            _set_overlap(db, dataset, others, shared=shared)

    def overlaps(self, dataset: str) -> dict[str, bool]:
        """The data sets that are known to have patients in common with this one, or known not to."""
        with self.transaction() as db:
            query = "SELECT other, shared FROM overlaps WHERE one = ?"
            return {other: bool(shared) for other, shared in db.execute(query, (dataset,))}

    def runs(self) -> list[Run]:
        with self.transaction() as db:
            return _runs(db)

    def run(self, run_id: str) -> Run | None:
        with self.transaction() as db:
            return next(iter(_runs(db, "WHERE id = ?", run_id)), None)

    def spent(self, dataset: str, run_id: str | None = None) -> float:
        """Epsilon at DELTA for the data set's most exposed patient, over every run or one."""
        with self.transaction() as db:
            return _cost(db, [run for run in _runs_on(db, _sharing(db, dataset)) if run_id in (None, run.id)])

    def forecast(self, run: Run, cap: float, overlaps: Collection[str]) -> tuple[float, float, float]:
        """For the patients of `run` and of the data sets in `overlaps`: what is spent, what will be once `run` and
        other studies' runs under way are complete, and what the cap's filter makes of that."""
        with self.transaction() as db:
            datasets = {run.dataset, *overlaps}
            spent = _cost(db, _runs_on(db, datasets))
            return spent, _cost_with(db, run, math.inf, datasets), _cost_with(db, run, cap, datasets)

    def cap(self, dataset: str) -> float:
        """The lowest cap of any data set with these patients."""
        with self.transaction() as db:
            return _cap(db, _sharing(db, dataset))

    def offer(self, run: Run) -> None:
        """Take note of a run that fits under the cap. It costs nothing until its first release."""
        with self.transaction() as db:
            _check_cap(db, run)
            db.execute("DELETE FROM runs WHERE study = ? AND state = 'offered'", (run.study,))
            db.execute(
                "INSERT INTO runs VALUES (:id, :study, :fingerprint, :approval, :dataset, :rounds, :split_key, "
                ":prepaid, :mechanisms, 'offered')",
                asdict(run) | {"mechanisms": json.dumps([asdict(m) for m in run.mechanisms])},
            )

    def latest(self, run_id: str, name: str) -> bytes:
        """The last answer that was released under this name, or nothing."""
        with self.transaction() as db:
            query = "SELECT plaintext FROM releases JOIN answers ON id = release WHERE (run, name) = (?, ?) ORDER BY id"
            return b"".join(row[0] for row in db.execute(query, (run_id, name)).fetchall()[-1:])

    def release(self, run_id: str, name: str, request: str, draw: Callable[[Mechanism], bytes]) -> bytes:
        """Charge for one release and return it. A repeated request gets the stored answer, and costs nothing.

        `draw` is given the mechanism that is charged, so the noise and the accounting cannot disagree.
        """
        with self.transaction() as db:
            query = "SELECT plaintext FROM releases JOIN answers ON id = release WHERE (run, name, request) = (?, ?, ?)"
            if stored := db.execute(query, (run_id, name, request)).fetchone():
                return bytes(stored[0])
            mechanism = _admit(db, run_id, name)
        plaintext = draw(mechanism)
        with self.transaction() as db:
            _admit(db, run_id, name)
            (run,) = _runs(db, "WHERE id = ?", run_id)
            if run.state == "offered":
                _check_cap(db, run)
                _end(db, "closed", "study = ? AND state = 'started'", run.study)
                db.execute("UPDATE runs SET state = 'started' WHERE id = ?", (run_id,))
            row = db.execute("INSERT INTO releases VALUES (NULL, ?, ?, ?)", (run_id, name, request)).lastrowid
            db.execute(
                "DELETE FROM answers WHERE release IN "
                "(SELECT id FROM releases WHERE (run, name) = (?, ?) ORDER BY id DESC LIMIT 1 OFFSET ?)",
                (run_id, name, _KEPT_ANSWERS),
            )
            db.execute("INSERT INTO answers VALUES (?, ?)", (row, plaintext))
            _log(db, run_id, f"charged {name}", cost=_cost(db, _runs(db, "WHERE id = ?", run_id)))
        return plaintext

    def record_once(self, run_id: str, kind: str, name: str, request: str) -> None:
        """Allow `name` for one request a run, and refuse it for any other.

        A run that is only offered has used no approval, so it could be offered again and again with other models.
        """
        with self.transaction() as db:
            if not _released(db, run_id):
                raise Refusal("This site gives that only in a run that it has taken part in.")
            db.execute("INSERT OR IGNORE INTO pins VALUES (?, ?, ?, ?)", (run_id, name, request, kind))
            if (
                db.execute("SELECT request FROM pins WHERE (run, name) = (?, ?)", (run_id, name)).fetchone()[0]
                != request
            ):
                raise Refusal("This site gives that for one model a run, and has given a different answer.")

    def recorded(self, run_id: str, *kinds: str) -> list[str]:
        with self.transaction() as db:
            return [
                name
                for name, kind in db.execute("SELECT name, kind FROM pins WHERE run = ?", [run_id])
                if kind in kinds
            ]

    def finish(self, run_id: str) -> None:
        with self.transaction() as db:
            _end(db, "finished", "id = ? AND state IN ('offered', 'started')", run_id)

    def close_study(self, study: str) -> None:
        """End the study's unfinished runs. What they spent stays charged; what they had reserved is free again."""
        with self.transaction() as db:
            db.execute("DELETE FROM runs WHERE study = ? AND state = 'offered'", (study,))
            _end(db, "closed", "study = ? AND state = 'started'", study)

    def log(self, run_id: str, what: str, size: int = 0) -> None:
        with self.transaction() as db:
            _log(db, run_id, what, size)

    def record(self, kind: str, *, id_: str = "", **detail: object) -> None:
        """An event with the same `id_` is recorded once."""
        with self.transaction() as db:
            row = id_ or secrets.token_hex(8), now(), kind, json.dumps(detail)
            db.execute("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?)", row)

    def events(self, kind: str) -> list[Event]:
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM events WHERE kind = ? ORDER BY time, rowid", (kind,))
            return [Event(id_, time, kind, json.loads(detail)) for id_, time, _, detail in rows]

    def entries(self) -> list[dict[str, object]]:
        with self.transaction() as db:
            query = "SELECT time, run, what, bytes, nullif(epsilon, 1e999) AS epsilon FROM log ORDER BY id"
            return [dict(row) for row in db.execute(query)]

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(f"{self.path.resolve().as_uri()}?mode=rw", uri=True, timeout=60, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(self._connect()) as db:
            db.executescript("PRAGMA synchronous = EXTRA; PRAGMA foreign_keys = ON; BEGIN IMMEDIATE;")
            yield db
            db.execute("COMMIT")


def _runs(db: sqlite3.Connection, where: str = "", *values: str) -> list[Run]:
    runs = []
    for row in db.execute(f"SELECT * FROM runs {where} ORDER BY rowid", values):
        mechanisms = Mechanism.load_all(json.loads(row["mechanisms"]))
        runs.append(replace(Run(**row), mechanisms=mechanisms, prepaid=bool(row["prepaid"])))
    return runs


def _released(db: sqlite3.Connection, run_id: str) -> dict[str, int]:
    return dict(db.execute("SELECT name, count(*) FROM releases WHERE run = ? GROUP BY name", (run_id,)).fetchall())


def _admit(db: sqlite3.Connection, run_id: str, name: str) -> Mechanism:
    for run in _runs(db, "WHERE id = ? AND state IN ('offered', 'started')", run_id):
        for mechanism in run.mechanisms:
            if mechanism.name == name and _released(db, run_id).get(name, 0) < mechanism.releases:
                return mechanism
    raise NoBudget("The run has no budget left for this step.")


def _set_overlap(db: sqlite3.Connection, dataset: str, others: Collection[str], *, shared: bool) -> None:
    for other in others:
        rows = [(dataset, other, shared), (other, dataset, shared)]
        db.executemany("INSERT OR REPLACE INTO overlaps VALUES (?, ?, ?)", rows)


def _sharing(db: sqlite3.Connection, dataset: str) -> set[str]:
    return {
        dataset,
        *(name for (name,) in db.execute("SELECT other FROM overlaps WHERE one = ? AND shared", [dataset])),
    }


def _runs_on(db: sqlite3.Connection, datasets: Collection[str]) -> list[Run]:
    return [run for run in _runs(db) if run.dataset in datasets]


def _cap(db: sqlite3.Connection, datasets: Collection[str]) -> float:
    return min((cap for name, cap in db.execute("SELECT * FROM datasets") if name in datasets), default=DEFAULT_CAP)


def _charged(db: sqlite3.Connection, runs: Sequence[Run], complete: Sequence[Run] = ()) -> list[list[Mechanism]]:
    """What each run has released or, if it is among `complete`, will. A draw that runs reuse is in the first."""
    found, drawn = [], set[str]()
    for run in runs:
        released = _released(db, run.id)
        whole = run in complete or (run.prepaid and released)
        counted = [m if whole else replace(m, releases=released.get(m.name, 0)) for m in run.mechanisms]
        found.append([m for m in counted if m.releases and m.once not in drawn])
        drawn |= {m.once for m in found[-1] if m.once}
    return found


def _cost(db: sqlite3.Connection, runs: Sequence[Run]) -> float:
    by_key: dict[str, list[Mechanism]] = defaultdict(list)
    for run, charged in zip(runs, _charged(db, runs), strict=True):
        by_key[run.split_key] += charged
    return epsilon(by_key, DELTA)


def _cost_with(db: sqlite3.Connection, run: Run, cap: float, datasets: Collection[str]) -> float:
    runs = [*(other for other in _runs_on(db, datasets) if other.id != run.id and other.state != "offered"), run]
    under_way = [other for other in runs if other.state == "started" and other.study != run.study]
    return filtered(_charged(db, runs, [*under_way, run]), first=runs[0].mechanisms, cap=cap, delta=DELTA)


def _check_cap(db: sqlite3.Connection, run: Run) -> None:
    cap = _cap(db, datasets := _sharing(db, run.dataset))
    if (cost := _cost_with(db, run, cap, datasets)) > cap:
        total = "an unbounded epsilon" if math.isinf(cost) else f"epsilon {cost:.2f}"
        raise OverLimit(f"This run would take the site's data set to {total}, over its cap of {cap:g}.")


def _end(db: sqlite3.Connection, state: str, where: str, value: str) -> None:
    for run in _runs(db, f"WHERE {where}", value):
        db.execute("UPDATE runs SET state = ? WHERE id = ?", (state, run.id))
        db.execute("DELETE FROM answers WHERE release IN (SELECT id FROM releases WHERE run = ?)", (run.id,))
        _log(db, run.id, f"run {state}")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _log(db: sqlite3.Connection, run_id: str, what: str, size: int = 0, cost: float | None = None) -> None:
    db.execute("INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?)", (now(), run_id, what, size, cost))
