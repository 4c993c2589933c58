"""A site's record of all that has left it. A release is on the disk before it is handed out."""

import json
import math
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from fedward.errors import FedwardError, Refusal
from fedward.privacy.accounting import Mechanism, epsilon

VERSION = 1
DELTA = 1e-5
DEFAULT_CAP = 8.0
# Stored answers of each mechanism. The server repeats only its latest request.
_KEPT_ANSWERS = 2

_APPEND_ONLY = "".join(
    f"CREATE TRIGGER keep_{table}_{verb} BEFORE {verb} ON {table} BEGIN SELECT RAISE(ABORT, 'append only'); END;"
    for table in ("releases", "pins", "log")
    for verb in ("UPDATE", "DELETE")
)
_SCHEMA = f"""
CREATE TABLE datasets (name TEXT PRIMARY KEY, cap REAL NOT NULL);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, study TEXT NOT NULL, fingerprint TEXT NOT NULL, approval TEXT NOT NULL,
    dataset TEXT NOT NULL REFERENCES datasets, rounds INTEGER NOT NULL, split_key TEXT NOT NULL,
    prepaid INTEGER NOT NULL, mechanisms TEXT NOT NULL, state TEXT NOT NULL);
CREATE TABLE releases (id INTEGER PRIMARY KEY, run TEXT NOT NULL REFERENCES runs, name TEXT NOT NULL,
    request TEXT NOT NULL);
CREATE INDEX releases_by_run ON releases (run, name);
CREATE TABLE answers (release INTEGER PRIMARY KEY REFERENCES releases, plaintext BLOB NOT NULL);
CREATE TABLE pins (run TEXT NOT NULL REFERENCES runs, name TEXT NOT NULL, request TEXT NOT NULL,
    PRIMARY KEY (run, name));
CREATE TABLE log (id INTEGER PRIMARY KEY, time TEXT NOT NULL, run TEXT NOT NULL, what TEXT NOT NULL,
    bytes INTEGER NOT NULL, epsilon REAL);
{_APPEND_ONLY}
PRAGMA user_version = {VERSION};
"""


@dataclass(frozen=True, kw_only=True)
class Run:
    """`split_key` names the site whose key splits the patients. A `prepaid` run costs its whole plan from its first
    release, because other sites release things about the same patients."""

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


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        problem = "is damaged or missing"
        try:
            with closing(self._connect()) as db:
                version = db.execute("PRAGMA user_version").fetchone()[0]
                if version == VERSION and db.execute("PRAGMA integrity_check").fetchone()[0] == "ok":
                    return
                if version > VERSION:
                    raise FedwardError(f"{path} has format version {version}; this fedward reads {VERSION}.")
        except sqlite3.Error as error:
            problem += f" ({error})"
        raise FedwardError(
            f"The ledger {path} {problem}. The site will not run without it, since it would forget what was spent. "
            "Restore the latest copy."
        )

    @classmethod
    def create(cls, path: Path) -> "Ledger":
        path.touch(0o600, exist_ok=False)
        with closing(sqlite3.connect(path)) as db:
            db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN; {_SCHEMA} COMMIT;")
        return cls(path)

    def caps(self) -> dict[str, float]:
        with self._transaction() as db:
            return dict(db.execute("SELECT name, cap FROM datasets ORDER BY name").fetchall())

    def set_cap(self, dataset: str, cap: float) -> None:
        with self._transaction() as db:
            db.execute(
                "INSERT INTO datasets VALUES (?, ?) ON CONFLICT DO UPDATE SET cap = excluded.cap", (dataset, cap)
            )
            _log(db, "", f"cap of data set {dataset} set to {cap:g}")

    def runs(self) -> list[Run]:
        with self._transaction() as db:
            return _runs(db)

    def run(self, run_id: str) -> Run | None:
        with self._transaction() as db:
            return next(iter(_runs(db, "WHERE id = ?", run_id)), None)

    def spent(self, dataset: str, run_id: str | None = None) -> float:
        """Epsilon at DELTA for the data set's most exposed patient, over every run or one."""
        with self._transaction() as db:
            return _cost(db, [run for run in _runs(db, "WHERE dataset = ?", dataset) if run_id in (None, run.id)])

    def cost_with(self, run: Run) -> float:
        """What the data set will have cost once `run`, and other studies' runs under way, are complete."""
        with self._transaction() as db:
            return _cost_with(db, run)

    def offer(self, run: Run) -> None:
        """Take note of a run that fits under the cap. It costs nothing until its first release."""
        with self._transaction() as db:
            _check_cap(db, run)
            db.execute("DELETE FROM runs WHERE study = ? AND state = 'offered'", (run.study,))
            db.execute(
                "INSERT INTO runs VALUES (:id, :study, :fingerprint, :approval, :dataset, :rounds, :split_key, "
                ":prepaid, :mechanisms, 'offered')",
                asdict(run) | {"mechanisms": json.dumps([asdict(m) for m in run.mechanisms])},
            )

    def release(self, run_id: str, name: str, request: str, draw: Callable[[Mechanism], bytes]) -> bytes:
        """Charge for one release and return it. A repeated request gets the stored answer, and costs nothing.

        `draw` is given the mechanism that is charged, so the noise and the accounting cannot disagree.
        """
        with self._transaction() as db:
            query = "SELECT plaintext FROM releases JOIN answers ON id = release WHERE (run, name, request) = (?, ?, ?)"
            if stored := db.execute(query, (run_id, name, request)).fetchone():
                return bytes(stored[0])
            mechanism = _admit(db, run_id, name)
        plaintext = draw(mechanism)
        with self._transaction() as db:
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

    def pin(self, run_id: str, name: str, request: str) -> None:
        """Allow something outside epsilon for one model a run, and refuse it for any other.

        A run that is only offered has used no approval, so it could be offered again and again with other models.
        """
        with self._transaction() as db:
            if not _released(db, run_id):
                raise Refusal(f"This site gives {name} only in a run that it has taken part in.")
            db.execute("INSERT OR IGNORE INTO pins VALUES (?, ?, ?)", (run_id, name, request))
            if not db.execute(
                "SELECT 1 FROM pins WHERE (run, name, request) = (?, ?, ?)", (run_id, name, request)
            ).fetchone():
                raise Refusal(f"This site gives {name} for one model a run, and has given a different answer.")

    def pinned(self, run_id: str) -> list[str]:
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT name FROM pins WHERE run = ?", (run_id,))]

    def finish(self, run_id: str) -> None:
        with self._transaction() as db:
            _end(db, "finished", "id = ? AND state IN ('offered', 'started')", run_id)

    def close_study(self, study: str) -> None:
        """End the study's unfinished runs. What they spent stays charged; what they had reserved is free again."""
        with self._transaction() as db:
            db.execute("DELETE FROM runs WHERE study = ? AND state = 'offered'", (study,))
            _end(db, "closed", "study = ? AND state = 'started'", study)

    def log(self, run_id: str, what: str, size: int = 0) -> None:
        with self._transaction() as db:
            _log(db, run_id, what, size)

    def entries(self) -> list[dict[str, object]]:
        with self._transaction() as db:
            query = "SELECT time, run, what, bytes, nullif(epsilon, 1e999) AS epsilon FROM log ORDER BY id"
            return [dict(row) for row in db.execute(query)]

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(f"{self.path.resolve().as_uri()}?mode=rw", uri=True, timeout=60, isolation_level=None)
        db.row_factory = sqlite3.Row
        return db

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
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
    raise Refusal(f"The run has no budget left for {name}.")


def _cost(db: sqlite3.Connection, runs: Sequence[Run], complete: Sequence[Run] = ()) -> float:
    by_key: dict[str, list[Mechanism]] = defaultdict(list)
    for run in runs:
        released = _released(db, run.id)
        whole = run in complete or (run.prepaid and released)
        by_key[run.split_key] += [m if whole else replace(m, releases=released.get(m.name, 0)) for m in run.mechanisms]
    return epsilon(by_key, DELTA)


def _cost_with(db: sqlite3.Connection, run: Run) -> float:
    others = _runs(db, "WHERE dataset = ? AND id != ?", run.dataset, run.id)
    under_way = [other for other in others if other.state == "started" and other.study != run.study]
    return _cost(db, [*others, run], [*under_way, run])


def _check_cap(db: sqlite3.Connection, run: Run) -> None:
    cap = db.execute("SELECT cap FROM datasets WHERE name = ?", (run.dataset,)).fetchone()[0]
    if (cost := _cost_with(db, run)) > cap:
        reach = "an unbounded epsilon" if math.isinf(cost) else f"epsilon {cost:.2f}"
        raise Refusal(f"This run would take the site's data set to {reach}, over its cap of {cap:g}.")


def _end(db: sqlite3.Connection, state: str, where: str, value: str) -> None:
    for run in _runs(db, f"WHERE {where}", value):
        db.execute("UPDATE runs SET state = ? WHERE id = ?", (state, run.id))
        db.execute("DELETE FROM answers WHERE release IN (SELECT id FROM releases WHERE run = ?)", (run.id,))
        _log(db, run.id, f"run {state}")


def _log(db: sqlite3.Connection, run_id: str, what: str, size: int = 0, cost: float | None = None) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    db.execute("INSERT INTO log VALUES (NULL, ?, ?, ?, ?, ?)", (now, run_id, what, size, cost))
