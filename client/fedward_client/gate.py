"""The gate: the only code that can put anything into a reply. It lets out what the run's plan lists, and no more.

A noised release or a relay needs no handler: the gate makes it. A handler prepares a disclosure, and hands it to the
gate. What a handler returns goes nowhere. The kinds of release are in fedward/privacy/releases.py.
"""

import errno
import hashlib
import logging
import sqlite3
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError

from fedward.crypto import sums
from fedward.crypto.identity import Member
from fedward.errors import FedwardError, NoBudget, OverLimit, Refusal
from fedward.files import write_atomic
from fedward.privacy import ledger, step
from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import at_most
from fedward.privacy.plan import has_full_noise, size_of
from fedward.privacy.queries import Public
from fedward.privacy.queries.count import Count
from fedward.privacy.releases import Disclosure, Noised, Relay, Release, Unbounded
from fedward.privacy.statistics import noised_sum
from fedward.samples import UNLABELLED
from fedward.study.schema import LABELS
from fedward.training.evidence import WITHHELD
from fedward_client import bounds
from fedward_client.run import SiteRun, digest
from fedward_client.scale import Scale
from fedward_client.storage import history
from fedward_client.storage.draws import Draws
from fedward_client.storage.folder import SiteFolder
from fedward_client.storage.register import Register
from fedward_proto import codec, link
from fedward_proto.payloads_pb2 import Encrypted, Key, Reply, Request, Sealed

Handler = Callable[[SiteRun, Request, "Gate"], object]
Draw = Callable[[Mechanism], np.ndarray]
Kind = TypeVar("Kind", bound=Release)

# All that the server learns of an error whose own text may be about patients.
PROBLEM = "The site met a problem. Its operator will find it in the site's log."
# A statistic scores this many of a patient's samples, chosen at random.
_MOST_SCORED = 64

log = logging.getLogger("fedward")


def respond(
    folder: SiteFolder,
    request: Request,
    content: bytes,
    run_for: Callable[[Request], SiteRun],
    handler_for: Callable[[SiteRun, str], Handler | None],
) -> Reply:
    """The reply to `content`, which is read into `request`, or a refusal. Trouble with the disk is raised."""
    run = None
    try:
        codec.parse(request, content)
        codec.check_request(request)
        kept = history.compare(folder, request.history)
        gate = Gate(run := run_for(request), request)
        if request.task not in ("open", "missed"):
            run.check_open()
        if handler := handler_for(run, request.task):
            handler(run, request, gate)
        elif isinstance(gate._planned(Release), Relay):
            gate._relay()
        else:
            gate.release()
        if gate._reply.ByteSize() > link.MAX_MESSAGE_BYTES:
            raise Refusal("The answer is larger than a message may be.")
        run.remember(request)
        gate._reply.allows_exact = request.task == "open" and run.allows_exact
        if (now := history.history_of(folder.ledger)) != kept:
            gate._reply.history = history.seal(folder, now)
        return gate._reply
    except Refusal as refusal:
        log.warning("Refused a request: %s", refusal)
        text = str(refusal) if _is_public(refusal, run) else PROBLEM
        return Reply(refusal=text, no_budget=isinstance(refusal, NoBudget))
    except Exception as error:
        if isinstance(error, sqlite3.Error) or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
            raise
        log.error("%s", error, exc_info=not isinstance(error, FedwardError | OSError))
        return Reply(refusal=PROBLEM)


def _is_public(refusal: Refusal, run: SiteRun | None) -> bool:
    """A refusal leaves if its text is written in the code that raised it, and all that it names is in the charter."""
    *_, (frame, _) = traceback.walk_tb(refusal.__traceback__)
    named = all(run and f'"{name}"' in run.charter.text for name in refusal.names)
    return (isinstance(refusal, OverLimit) and frame.f_globals["__package__"] == ledger.__package__) or (
        refusal.template in frame.f_code.co_consts and named
    )


class Gate:
    def __init__(self, run: SiteRun, request: Request) -> None:
        self._run, self._request, self._reply = run, request, Reply()

    def release(self, draw: Draw | None = None) -> None:
        """Sample, clip, sum, noise, charge and encrypt. Only a study with no bound on epsilon may give a `draw`."""
        run, request = self._run, self._request
        release, block = self._planned(Unbounded if draw else Noised), run.own_block(request.block)
        if release.task == "size":
            self._reply.size = self._size(draw)
        elif isinstance(release, Noised) and release.query:
            self._statistic(release)
        else:
            mechanism, model = run.plan()[release.name], run.model(request)
            if not 1 <= request.round <= mechanism.releases:
                raise Refusal("That round is outside the run's budget.")
            scale, encrypt = Scale.of_update(run, request, release.name, model.size()), self._encryptor()
            size, progress = run.plan().size(block, self.size()), (request.round - 1) / mechanism.releases
            given = model, run.samples(block, test=False), run.objective(block, sorted(request.sizes.values()))
            draw = draw or partial(step.local_update, *given, size=size, progress=progress)
            try:
                encrypt(self._part(release.name, draw, scale) * (size * scale.factor), scale.exponent, scale)
            except sums.Overflow:
                raise Refusal(
                    "Training has diverged: this site's update is too large to encrypt. Lower training.learning_rate "
                    "(for a fusion, fusion.training.learning_rate) or set a clip, and start a new run."
                ) from None

    def size(self) -> float:
        return self._size(None)

    def _size(self, draw: Draw | None) -> float:
        """The site's noised size. It is drawn once: every later call gets the stored answer."""
        run, block = self._run, self._run.own_block(self._request.block)

        def count(mechanism: Mechanism) -> np.ndarray:
            samples = run.samples(block, test=False)
            return noised_sum(Count(), samples, np.zeros(len(samples)), Public(run.study), mechanism, per_patient=1)

        return float(self._charged(size_of(block), Request(), draw or count)[0])

    def _statistic(self, release: Noised) -> None:
        run, request, plan, query = self._run, self._request, self._run.plan(), release.query
        assert query
        public = codec.public(run.study, request)
        scale, encrypt = Scale.of_statistic(run, request, query, query.length(public)), self._encryptor()
        size = plan.size(request.block, request.sizes[run.identity.name])
        if has_full_noise(query.reads) and (own := run.ledger.latest(run.id, query.reads)):
            public = public._replace(own=(*np.frombuffer(own, codec.WEIGHTS).tolist(), size))
        samples = at_most(run.samples(request.block, test=query.test), max(_MOST_SCORED, int(scale.per_patient) + 1))
        logits = run.model(request).logits(samples) if query.scored else np.zeros(len(samples))
        draw = partial(noised_sum, query, samples, logits, public, per_patient=scale.per_patient)
        if has_full_noise(release.name):
            values = self._charged(release.name, request, draw)
            values = np.append(values, query.derived(values, size).clip(-scale.largest, scale.largest))
        else:
            values = self._part(release.name, draw, scale)
        encrypt(values * scale.factor, scale.exponent, scale)

    def _part(self, name: str, draw: Draw, scale: Scale) -> np.ndarray:
        """Under shared noise this has only the site's share of the noise, and may leave only as a term of the sum."""
        if self._run.plan().shares > 1:
            self._run.ledger.record_once(self._run.id, ledger.SHARED_NOISE, "shared noise", "")
        return self._charged(name, self._request, lambda mechanism: draw(scale.share_of(mechanism)))

    def _charged(self, name: str, request: Request, draw: Draw) -> np.ndarray:
        """Charge the ledger for `draw`, or return what the same request got before.

        A share of the noise is encrypted under one key and on one scale, so there another key or size is a new request.
        """
        asked = digest(request)
        if self._run.plan().shares > 1:
            asked += hashlib.sha256(request.key.key + repr(sorted(request.sizes.items())).encode()).hexdigest()
        stored = self._run.ledger.release(self._run.id, name, asked, lambda m: codec.pack(draw(m), codec.WEIGHTS))
        return np.frombuffer(stored, codec.WEIGHTS).astype(float)

    def disclose(
        self,
        content: bytes | np.ndarray,
        *,
        to: Sealed | None = None,
        about: pd.DataFrame | None = None,
        exponent: int = 0,
    ) -> None:
        """Check consent and bounds, record, and seal or encrypt. The label site says `to` which site and block.

        `about` has the patient_id, slot and date of the samples. Labels and evidence have a value for each of them.
        """
        run, request, release = self._run, self._request, self._planned(Disclosure)
        if release.sender == "block":
            run.own_block(request.block)
        else:
            run.vertical(holding=LABELS if release.sender == LABELS else run.own_block(request.block))
        if release.optional and not run.allows_exact:
            raise Refusal("This site does not allow exact test results.")
        end = to if to and release.sender == LABELS else Sealed(site=run.identity.name, block=request.block)
        if end.site not in run.charter.sites_of(end.block):
            raise Refusal("That site does not hold that modality in the approved roster.")
        bounds.check_occasion(run, request.screening)
        encrypt = self._encryptor(release.key) if release.form in ("evidence", "sum") else None
        reader = end.site if release.sender == LABELS else run.charter.label_site.name if release.by_patient else ""

        if release.by_patient:
            assert about is not None
            allowed = bounds.within_bounds(run, about, request.screening)
            if release.form != "sealed":
                content = self._in_slots(release, np.asarray(content), about, allowed, own=reader == run.identity.name)
        if release.size is not None and len(content) != release.size:
            raise ValueError(f"The disclosure '{release.task}' must have a length of {release.size}.")
        if release.one_model:
            self._record_once(release)
        if release.by_patient and reader != run.identity.name and not run.rehearsal:
            what = f"{release.name} for {end.block} at {end.site}"
            Register(run.folder).add_disclosure(run.id, request.screening, what, reader, allowed)

        if encrypt:
            encrypt(np.asarray(content), exponent)
        else:
            member = run.charter.roster[end.site] if release.sender == LABELS else run.charter.label_site
            box = run.identity.seal(bytes(content), member, run.purpose(release.task, request.screening, end.block))
            self._reply.sealed.add(site=end.site, block=end.block, box=box)

    def _in_slots(
        self, release: Disclosure, values: np.ndarray, about: pd.DataFrame, allowed: pd.DataFrame, *, own: bool
    ) -> np.ndarray:
        """A byte a slot. Only the site's `own` encoder gets the true labels."""
        if values.dtype.itemsize != 1:
            raise ValueError(f"The disclosure '{release.task}' has one byte for each sample.")
        slots = np.full(release.size or 0, UNLABELLED if release.form == "labels" else 0, values.dtype)
        if release.form == "evidence":
            slots[about["slot"]] = np.where(about["slot"].isin(allowed["slot"]), values, WITHHELD)
        else:
            randomised = self._charged(LABELS, Request(), self._randomised_labels)
            slots[about["slot"]] = values if own else randomised[about["slot"]]
        return slots

    def _randomised_labels(self, mechanism: Mechanism) -> np.ndarray:
        study, labels = self._run.vertical(holding=LABELS), pd.read_parquet(self._run.wanted_file("")).query("not test")
        by_slot = np.full(study.alignment.max_samples, UNLABELLED)
        by_slot[labels["slot"]] = Draws(self._run.folder).told(study, labels, mechanism)
        return by_slot

    def _record_once(self, release: Disclosure) -> None:
        """A second answer after a withdrawal would show the withdrawn patient's own part of a sum."""
        run, request, name = self._run, self._request, f"{release.name} from {self._request.block}"
        if release.form == "sum":
            samples = len(run.samples(request.block, test=False)) + len(run.samples(request.block, test=True))
            run.ledger.record_once(run.id, ledger.DISCLOSURE, release.name, f"{digest(request)} {samples}")
        elif request.screening and name not in run.ledger.recorded(run.id, ledger.EVIDENCE):
            raise Refusal("This site screens only with a model that it gave evidence for.")
        else:
            run.ledger.record_once(run.id, ledger.EVIDENCE, name, digest(request))

    def _relay(self) -> None:
        run, request, reply = self._run, self._request, self._reply
        if request.task in ("key", "evidence_key"):
            use = "sums" if request.task == "key" else "evidence"
            public = run.keys(use, request.screening)[0]
            signature = run.identity.sign(public, run.charter.key_purpose(run.id, use, request.screening))
            reply.key.CopyFrom(Key(holder=run.identity.name, key=public, signature=signature))
        elif request.task == "latest":
            reply.gave_exact = bool(run.ledger.recorded(run.id, ledger.DISCLOSURE))
            with suppress(FileNotFoundError, DecodeError):
                reply.latest.CopyFrom(run.remembered(request.block))
        elif request.task == "ring":  # the first sealed entry names the next site, and a second holds the running sum
            if not request.sealed or not run.ring_file(request.block).exists():
                raise Refusal("This site has no answer that waits for the ring.")
            own = codec.from_wire(Encrypted.FromString(run.ring_file(request.block).read_bytes()))
            total = codec.to_wire(sums.add([own, *map(self._running_sum, request.sealed[1:2])]))
            reply.sealed.add(box=run.identity.seal(total.SerializeToString(), *self._ring_end(request.sealed[0])))
        else:
            reply.sum = self._opened()

    def _opened(self) -> bytes:
        """Evidence has its own key, so this never opens it. Under shared noise it opens one sum a step, of a quorum."""
        run, request, plan = self._run, self._request, self._run.plan()
        task, number = next(iter(request.sums), ""), codec.ordinal(request)
        total = self._running_sum(request.sealed[0]) if request.sealed else codec.from_wire(request.sums[task])
        if plan.shares > 1 and (number not in plan.steps_of(task) or total.terms <= plan.shares):
            raise Refusal("Under shared noise, this site opens only a quorum's sum of one of the run's steps.")
        opened = codec.pack(sums.decrypt(total, run.keys("sums")[1]), codec.SUM)
        if plan.shares > 1:
            name = f"shared noise: the sum of {task or 'exact'} {number}"
            run.ledger.record_once(run.id, ledger.SHARED_NOISE, name, hashlib.sha256(opened).hexdigest())
        return opened

    def _ring_end(self, end: Sealed) -> tuple[Member, tuple[str, ...]]:
        if end.site not in self._run.charter.roster:
            raise Refusal("That site is not in the approved roster.")
        return self._run.charter.roster[end.site], self._run.purpose(
            "ring", self._request.block, str(codec.ordinal(self._request))
        )

    def _running_sum(self, sealed: Sealed) -> sums.Encrypted:
        return codec.from_wire(Encrypted.FromString(self._run.identity.unseal(sealed.box, *self._ring_end(sealed))))

    def _planned(self, kind: type[Kind]) -> Kind:
        for release in self._run.plan().releases:
            asked = release.task == self._request.task and release.block in ("", self._request.block)
            if asked and isinstance(release, kind):
                return release
        raise Refusal("The approved study has no such release.")

    def _encryptor(self, use: str = "sums") -> Callable[..., None]:
        """It takes only a key that a site of the approved roster signed for this run and use.

        Get it before anything is charged, so that a request with another key costs nothing.
        """
        run, request = self._run, self._request
        if request.key.holder not in run.charter.key_holders():
            raise Refusal("That key is not from a key holder of the approved roster.")
        purpose = run.charter.key_purpose(run.id, use, request.screening)
        run.charter.roster[request.key.holder].verify(request.key.key, request.key.signature, purpose)

        def encrypt(values: np.ndarray, exponent: int, scale: Scale | None = None) -> None:
            packing, headroom = (scale.packing, scale.headroom) if scale else (sums.UNPACKED, None)
            encrypted = codec.to_wire(sums.encrypt(values, exponent, request.key.key, packing, headroom))
            if use == "sums" and run.study.federation.topology == "ring":  # it waits for the running sum
                write_atomic(run.ring_file(request.block), encrypted.SerializeToString(), secret=True)
            else:
                self._reply.encrypted.CopyFrom(encrypted)

        return encrypt
