"""One run as a site sees it. All of it is on the disk, so a site that restarts carries on."""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from scipy.special import logit

from fedward.crypto import sums
from fedward.enrolment.charter import REHEARSAL
from fedward.errors import Refusal
from fedward.files import dump_record, read_record, write_atomic
from fedward.privacy.adaptive_clip import widening
from fedward.privacy.description import Description, descriptions
from fedward.privacy.ledger import Ledger
from fedward.privacy.noise import flip_rate
from fedward.privacy.plan import Plan
from fedward.privacy.private_settings import non_private_settings
from fedward.privacy.tasks import plan_for, task_at
from fedward.samples import Samples
from fedward.study.schema import LABELS, HorizontalStudy, VerticalStudy
from fedward.study.task import TRAIN, task_of
from fedward.training.block import Block
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward.training.hazard import Hazard
from fedward.training.objective import Objective
from fedward.training.trained import Model
from fedward_client.adoption import ADOPTED, adopted
from fedward_client.sources import MadeUp, SiteData, Source
from fedward_client.storage.folder import TRAINING, Approval, SiteFolder
from fedward_proto import codec
from fedward_proto import payloads_pb2 as pb

# A restored server carries on from the weights of these steps.
_REMEMBERED = {"train", "evidence", "residuals", "spread", "bins"}


def checked_id(given: str) -> str:
    """An id from the server becomes a folder's name."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{7,63}", given):
        raise Refusal("The id of a run or screening is malformed.")
    return given


class SiteRun:
    def __init__(self, folder: SiteFolder, approval: Approval, run_id: str, device: str) -> None:
        self.folder, self.approval, self.id, self.device = folder, approval, checked_id(run_id), device
        self.charter, self.study, self.identity = approval.charter, approval.charter.study, folder.identity
        self.work = folder.work(self.study.name) / run_id
        self.results = folder.results(self.study.name, run_id)
        self.prior = float(logit(self.study.event_rate))
        self.task = task_at(self.study, task_of(run_id), self.identity.name)
        if (self.work / ADOPTED).exists():
            self.study = adopted(self.study, (self.work / ADOPTED).read_text())
        self.rehearsal = run_id.startswith(REHEARSAL)
        finished = (model := self.results / "model").exists()  # then a later study may have replaced its assets
        self.source: Source = SiteData(folder, approval, model / "assets" if finished else None)
        if self.rehearsal:
            sites = {block: self.charter.sites_of(block) for block in self.study.blocks()}
            self.source = MadeUp(self.study, self.identity.name, sites)
        self.allows_exact = approval.allow_exact or self.rehearsal
        self.private = not non_private_settings(self.study)
        self._plan: Plan | None = None
        self._samples: dict[str, Samples] = {}
        self._blocks: dict[tuple[str, bool], Block] = {}

    @property
    def ledger(self) -> Ledger:
        """A rehearsal has a ledger of its own, which is deleted with its other files."""
        if not self.rehearsal:
            return self.folder.ledger
        if (path := self.work / "ledger.sqlite").exists():
            return Ledger(path)
        self.work.mkdir(parents=True, exist_ok=True)
        ledger = Ledger.create(path)
        ledger.set_cap(self.approval.dataset, math.inf)
        return ledger

    def state(self) -> str:
        run = None if self.rehearsal and not self.work.exists() else self.ledger.run(self.id)
        return run.state if run else ""

    def check_open(self) -> None:
        """At each request: the run may have been closed since the last."""
        if self.state() in ("", "closed"):
            self._plan = None
        self.plan()

    def plan(self) -> Plan:
        """The noise is the ledger's, as it was worked out when the run was offered."""
        if self._plan is None:
            run = self.ledger.run(self.id) if self.state() else None
            if run is None or run.fingerprint != self.charter.fingerprint or run.state == "closed":
                raise Refusal("This site is not in that run. A site enters at the start of a new run.")
            sites = len(self.charter.roster) - (len(self.study.split.test_sites) if self.task == TRAIN else 0)
            self._plan = plan_for(self.study, self.task, run.rounds, sites=sites, stored=run.mechanisms)
        return self._plan

    def horizontal(self) -> HorizontalStudy | None:
        return self.study if isinstance(self.study, HorizontalStudy) else None

    def vertical(self, *, holding: str) -> VerticalStudy:
        if not isinstance(self.study, VerticalStudy) or holding not in self.approval.holds:
            raise Refusal("That is not this site's role in the study.")
        return self.study

    def stage(self, screening: str) -> Path:
        """Where a step keeps its files. Training is over once the run has finished, and only then can it screen."""
        finished = self.state() == "finished"
        if finished != bool(screening):
            raise Refusal("That run has finished." if finished else "This site has no finished model from that run.")
        return self.work / (checked_id(screening) if screening else TRAINING)

    def purpose(self, *step: str) -> tuple[str, ...]:
        return self.charter.fingerprint, self.id, *step

    def own_block(self, block: str) -> str:
        if block not in self.study.blocks() or self.identity.name not in self.charter.sites_of(block):
            raise Refusal("That is not this site's role in the study.")
        return block

    def descriptions(self) -> list[Description]:
        """Of the blocks that this site holds."""
        return [
            q for block, q in descriptions(self.study).items() if self.identity.name in self.charter.sites_of(block)
        ]

    def keep(self, block: str, samples: Samples, screening: str = "") -> None:
        """Fix a block's samples for the whole run. Their keys say which are for `test`."""
        samples.save(self.samples_file(block, screening))
        self._samples.pop(block, None)

    def samples_file(self, block: str, screening: str = "") -> Path:
        return self.stage(screening) / f"{self.own_block(block)}.samples"

    def samples(self, block: str, *, test: bool, validation: bool = False) -> Samples:
        if block not in self._samples:
            if not self.samples_file(block).exists():
                raise Refusal("This site has no samples for that step: the run has ended, or has not got that far.")
            self._samples[block] = Samples.load(self.samples_file(block))
        samples = self._samples[block]
        if self.task != TRAIN:  # every release reads every patient
            return samples
        wanted = (samples.keys["test"] == test) & (samples.keys.get("validation", False) == validation)
        return samples.take(wanted.to_numpy() & (samples.label >= 0))

    def model(self, request: pb.Request) -> Block:
        block, linear = self.own_block(request.block), request.linear_only
        if (block, linear) not in self._blocks:
            self._blocks[block, linear] = build(as_trained(self.study, linear_only=linear), block).to(self.device)
        model = self._blocks[block, linear]
        return model.load(codec.unpack(request.weights, codec.WEIGHTS, model.size()))

    def objective(self, block: str, sizes: Sequence[float] = ()) -> Objective:
        """A site without labels trains on randomised ones."""
        study, labels, flips = self.study, self.plan().labels, 0.0
        if isinstance(study, VerticalStudy) and labels and LABELS not in self.approval.holds:
            flips = flip_rate(labels, samples_per_patient=study.labels.samples_per_patient)
        wider = widening(study, self.plan(), block, sizes) if sizes else 1.0
        return Objective(study.blocks()[block], self.prior, flips, Hazard(study), wider)

    def keys(self, use: str, screening: str = "") -> tuple[bytes, bytes]:
        """This site's public and secret key for one use. Evidence has its own, so `decrypt` can never open it."""
        path = self.stage(screening) / f"{use}.key"
        if not path.exists() or not (keys := read_record("key", path)):
            public, secret = sums.make_keys()
            write_atomic(
                path, dump_record("key", keys := {"public": public.hex(), "secret": secret.hex()}), secret=True
            )
        return bytes.fromhex(keys["public"]), bytes.fromhex(keys["secret"])

    def remember(self, request: pb.Request) -> None:
        """Keep the last weights of a block. This is not synced: after a power cut an earlier step would serve."""
        if request.task in _REMEMBERED and not request.screening:
            fields = ("task", "round", "step", "weights", "intercept", "baseline", "linear_only", "abandoned")
            kept = pb.Request(key=pb.Key(holder=request.key.holder), **{f: getattr(request, f) for f in fields})
            draft = self.stage("") / f"{self.own_block(request.block)}.draft"
            draft.write_bytes(kept.SerializeToString())
            draft.replace(draft.with_suffix(".request"))

    def remembered(self, block: str) -> pb.Request:
        """How far the run has got with a block. All of it came from the server."""
        if self.state() != "finished":
            return pb.Request.FromString((self.stage("") / f"{self.own_block(block)}.request").read_bytes())
        model, summary = Model.load(self.results / "model"), (self.results / "summary.json").read_text()
        return pb.Request(
            task="finish",
            weights=b"".join(codec.pack(block.weights(), codec.WEIGHTS) for block in model.blocks.values()),
            intercept=model.intercept,
            baseline=model.baseline,
            summary=summary,
            linear_only=not json.loads(summary).get("deep_path", True),
        )

    def wanted_file(self, screening: str) -> Path:
        """At the label site: its samples, each with its label, split and slot."""
        return self.stage(screening) / "wanted.parquet"

    def ring_file(self, block: str) -> Path:
        """In a ring, a site's latest encrypted answer waits here for the running sum."""
        return self.stage("") / f"{self.own_block(block)}.ring"

    def clear(self, screening: str = "") -> None:
        """Delete the per-patient files and the keys of a screening, or of the whole run."""
        shutil.rmtree(self.work / checked_id(screening) if screening else self.work, ignore_errors=True)
        self._samples.clear()


def digest(request: pb.Request) -> str:
    """What an answer depends on. The key and the other sites' sizes only change how it is wrapped."""
    lists = "".join(f"{name}={list(own)} " for name in ("baseline", "given") if (own := getattr(request, name)))
    numbers = f"{codec.ordinal(request)} {request.intercept!r} {lists}"
    return hashlib.sha256(numbers.encode() + request.weights).hexdigest()
