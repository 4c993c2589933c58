"""A site's folder: its keys, its ledger and the studies that it has approved."""

import hmac
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import PlainSerializer, PlainValidator

from fedward.crypto import certificates
from fedward.crypto.identity import Identity
from fedward.enrolment.charter import Charter
from fedward.enrolment.kit import Kit, SiteRequest
from fedward.errors import FedwardError
from fedward.files import dump_record, read_record, write_atomic
from fedward.location import Database, locate
from fedward.privacy.ledger import Ledger, Run
from fedward.study.mapping import Mapping
from fedward.study.settings import Name, Settings
from fedward.study.task import TRAIN, Task, task_of

if TYPE_CHECKING:
    from fedward.inputs.check import Checked

# The folder of a run's per-patient files.
TRAINING = "training"
# The part of a keyed hash that tells patients apart, and that the ledger keeps: 64 bits.
MARK_DIGITS = 16
# Kinds of event in the ledger.
APPROVAL, WITHDRAWAL = "approval", "withdrawal"


class Approval(Settings):
    """What the operator agreed to at `join`."""

    id: str
    kit: Kit
    data: Annotated[Path | Database, PlainValidator(locate), PlainSerializer(str, when_used="json")]
    # With every decision about a whole column written in, and as the operator gave it.
    mapping: Mapping
    given_mapping: Mapping | None = None
    dataset: Name
    runs: int
    allow_exact: bool
    # Each is approved for so many `runs`. Before there were other tasks, an approval was of training.
    tasks: tuple[Task, ...] = (TRAIN,)
    # In a vertical study: the most evidence about one patient. Screenings a year, samples, and label dates in training.
    screenings: int = 4
    samples: int = 12
    dates: int = 2
    # The departures from the study that the operator has confirmed.
    confirmed: tuple[str, ...] = ()
    # An experiment's simulated sites keep each sample's score.
    keep_scores: bool = False

    @cached_property
    def charter(self) -> Charter:
        return Charter.parse(self.kit.charter, "The kit")

    @property
    def holds(self) -> tuple[str, ...]:
        return self.charter.roster[self.kit.site].holds

    def read(self, *, quick: bool) -> "Checked":
        """The export as it is now."""
        from fedward.inputs.check import check_data

        return check_data(self.charter.study, self.data, self.mapping, parts=self.holds, allow_empty=True, quick=quick)


class _Named(Settings):
    name: Name


class SiteFolder:
    def __init__(self, path: Path) -> None:
        if not (path / "identity.json").exists():
            raise FedwardError(f"{path} is not a site's folder. Make one with `fedward-client init`.")
        self.path = _private(path)
        self.identity = Identity.load(path / "identity.json")
        self.ledger = Ledger(path / "ledger.sqlite")
        self.tls_key = (path / "tls.key").read_text()
        self.request = path / f"{self.identity.name}.request.json"

    @classmethod
    def create(
        cls, path: Path, name: str, *, split_key: str | None = None, replaces: "SiteFolder | None" = None
    ) -> "SiteFolder":
        """A folder that `replaces` another has new keys, and takes over that one's ledger and withdrawals."""
        _Named.parse({"name": name}, "A site's name takes letters, digits, '.', '_' and '-'")
        if (path / "identity.json").exists() or (path / "ledger.sqlite").exists():
            raise FedwardError(f"{path} already holds a site. Its keys and ledger are left as they are.")
        path.mkdir(0o700, parents=True, exist_ok=True)
        _private(path)
        identity, tls_key = Identity.generate(name), certificates.make_key()
        identity = replace(
            identity, split_key=replaces.identity.split_key if replaces else split_key or identity.split_key
        )
        write_atomic(path / "tls.key", tls_key, secret=True)
        withdrawn = replaces.marks() if replaces else []
        write_atomic(path / "withdrawn.json", dump_record("withdrawn", {"patients": withdrawn}), secret=True)
        SiteRequest.of(identity, certificates.public_key(tls_key)).write(path / f"{name}.request.json")
        if replaces:
            for study in replaces.studies():
                replaces.ledger.close_study(study)
            write_atomic(path / "ledger.sqlite", replaces.ledger.path.read_bytes(), secret=True)
        else:
            Ledger.create(path / "ledger.sqlite")
        identity.save(path / "identity.json")
        if replaces:  # two folders with one ledger could each spend its budget
            (replaces.path / "identity.json").rename(replaces.path / "identity.replaced.json")
        return cls(path)

    def studies(self) -> list[str]:
        return sorted(path.parent.name for path in self.path.glob("studies/*/approval.json"))

    def approval(self, study: str) -> Approval:
        path = self.of_study(study) / "approval.json"
        return Approval.parse(read_record("approval", path), path)

    def approvals(self, study: str | None = None) -> list[Approval]:
        """Every approved study, or the one that is named."""
        if not (names := [name for name in self.studies() if study in (None, name)]):
            raise FedwardError(f"This site has not joined {study or 'a study'}. Use `fedward-client join`.")
        return [self.approval(name) for name in names]

    def approval_to_screen(self, study: str, fingerprint: str) -> Approval:
        """The present approval, with the earlier charter that a finished model was made under.

        That needs every site of the earlier roster to be in the present one, with the same keys and role.
        """
        approval = self.approval(study)
        for path in self.of_study(study).glob("earlier/*.json"):
            earlier = Approval.parse(read_record("approval", path), path) if path.stem == fingerprint else None
            if earlier and earlier.charter.roster.items() <= approval.charter.roster.items():
                kept = {"kit": earlier.kit, "confirmed": (*earlier.confirmed, *approval.confirmed)}
                return Approval.parse(approval.model_dump() | kept, path)
        return approval

    def approve(self, approval: Approval) -> None:
        name = approval.charter.study.name
        path = self.of_study(name) / "approval.json"
        if path.exists() and (old := self.approval(name).charter.fingerprint) != approval.charter.fingerprint:
            write_atomic(self.of_study(name) / "earlier" / f"{old}.json", path.read_bytes(), secret=True)
        write_atomic(path, dump_record("approval", approval.model_dump(mode="json")), secret=True)

    def runs_left(self, approval: Approval, task: Task = TRAIN) -> int:
        """A run uses up its approval with its first release."""
        used = [run for run in self.ledger.runs() if run.approval == approval.id and run.state != "offered"]
        return approval.runs - sum(task_of(run.id) == task for run in used) if task in approval.tasks else 0

    def under_way(self, study: str) -> Run | None:
        return next((run for run in self.ledger.runs() if run.study == study and run.state == "started"), None)

    def of_study(self, study: str) -> Path:
        return self.path / "studies" / study

    def assets(self, study: str) -> Path:
        return self.of_study(study) / "assets"

    def queue(self, study: str) -> Path:
        return self.work(study) / "queue.parquet"

    def work(self, study: str) -> Path:
        """Per-patient files of runs under way."""
        return self.path / "work" / study

    def results(self, study: str, run: str) -> Path:
        return self.path / "runs" / study / run

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    def withdrawn(self, patient_ids: Iterable[str]) -> set[str]:
        """Those of the ids that were withdrawn."""
        marks = {mark[:MARK_DIGITS] for mark in self.marks()}
        return {id_ for id_ in set(patient_ids) if self.mark(id_)[:MARK_DIGITS] in marks} if marks else set()

    def withdraw(self, patient_ids: Iterable[str]) -> None:
        self.add_marks({*map(self.mark, patient_ids)} - {*self.marks()})

    def add_marks(self, new: Collection[str]) -> None:
        marks = sorted({*self.marks(), *new})
        self.ledger.record(WITHDRAWAL, patients=sorted(mark[:MARK_DIGITS] for mark in new))
        write_atomic(self.path / "withdrawn.json", dump_record("withdrawn", {"patients": marks}), secret=True)

    def marks(self) -> list[str]:
        """Of the patients who withdrew."""
        return read_record("withdrawn", self.path / "withdrawn.json")["patients"]

    def mark(self, patient_id: str) -> str:
        """A keyed hash, so that the list names nobody."""
        return hmac.digest(
            bytes.fromhex(self.identity.split_key), b"\0withdrawn " + patient_id.encode(), "sha256"
        ).hex()


def _private(path: Path) -> Path:
    """A folder that was made beforehand, or restored, may be open to other users."""
    if path.stat().st_mode & 0o077:
        try:
            path.chmod(0o700)
        except OSError as error:
            raise FedwardError(
                f"Other users can open {path}, and that cannot be changed ({error.strerror}). It will hold data about "
                "patients: make this user its owner, with mode 700."
            ) from None
    return path
