"""Evidence, in training and in a screening: each site with a modality gives it, and the label site fuses it."""

import logging

import numpy as np
import pandas as pd

from fedward.clinic.fusion import rows_of
from fedward.crypto import sums
from fedward.data.codes import is_in
from fedward.data.table import write_csv
from fedward.errors import Refusal
from fedward.files import read_record, write_atomic
from fedward.prediction import Inputs, as_written, cautions, places, risks, with_evidence
from fedward.privacy.disclosures import CLINIC_EVIDENCE, evidence_sums
from fedward.samples import Samples
from fedward.study.schema import FUSION, LABELS, VerticalStudy
from fedward.training import fusion
from fedward.training.block import Block
from fedward.training.evidence import decode, encode
from fedward.training.trained import Model
from fedward_client.gate import Gate
from fedward_client.handlers import clinic
from fedward_client.handlers.matching import MATCHES, write_gaps
from fedward_client.handlers.screening import unanswered
from fedward_client.handlers.vertical import shared_patients, wanted_samples, with_places
from fedward_client.run import SiteRun
from fedward_client.storage import queue
from fedward_client.storage.patient_files import write_frame
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Request

log = logging.getLogger("fedward")


def evidence(run: SiteRun, request: Request, gate: Gate) -> None:
    """From the published encoder."""
    study, (samples, encoder) = run.vertical(holding=request.block), _samples_and_encoder(run, request)
    slots = _in_slots(study, samples, fusion.evidence(encoder, samples))
    if study.joint:
        return gate.disclose(slots, exponent=sums.grid_for(fusion.LARGEST_LOGIT))
    assigned = _assigned(run, request, samples)
    gate.disclose(encode(slots[assigned["slot"]]), about=assigned)


def clinic_evidence(run: SiteRun, request: Request, gate: Gate) -> None:
    """From the encoder that stays at the site. Asked again after a withdrawal, it gives the rest the same bytes."""
    if not (study := run.vertical(holding=request.block)).has_clinic_model:
        raise Refusal("The approved study has no such release.")
    samples, published = _samples_and_encoder(run, request)
    if not (path := run.samples_file(request.block, request.screening).with_suffix(".given.parquet")).exists():
        logits = clinic.screening_logits if request.screening else clinic.training_logits
        rows, assigned = fusion.evidence(published, samples), _assigned(run, request, samples)
        rows[:, 1] = logits(run, request.block, published, samples)
        write_frame(path, assigned.assign(byte=encode(_in_slots(study, samples, rows)[assigned["slot"]])))
    given = pd.read_parquet(path)
    gate.disclose(given["byte"].to_numpy(), about=given)


def fuse(run: SiteRun, request: Request, _: Gate) -> None:
    study = run.vertical(holding=LABELS)
    if run.samples_file(FUSION, request.screening).exists() and not study.joint:
        return
    wanted = wanted_samples(run, request.screening)
    sent = _opened(run, request, wanted)
    if request.screening:  # a site that stopped between its two answers has given half of its evidence
        for opened in sent.values():
            opened[_unanswered(run, request, wanted)] = 0
    rows = sent["evidence"] if study.joint else decode(sent["evidence"][..., 0].astype(np.uint8))
    published = both = with_evidence(wanted, rows, {})
    if CLINIC_EVIDENCE in sent:
        shared = shared_patients(run, request)
        held = shared[shared["site"] == run.identity.name]
        own = [is_in(wanted["patient_id"], held.loc[held["block"] == name, "patient_id"]) for name in study.modalities]
        refitted = decode(sent[CLINIC_EVIDENCE][..., 0].astype(np.uint8))
        both = with_evidence(wanted, rows_of(refitted, rows, np.column_stack(own)), {})
    if request.screening:
        return _write_screening(run, request, both, wanted, sent["evidence"][..., 0])
    if CLINIC_EVIDENCE in sent:
        clinic.keep_evidence(run, with_places(both.samples, wanted))
    run.keep(FUSION, with_places(published.samples, wanted))


def _unanswered(run: SiteRun, request: Request, wanted: pd.DataFrame) -> np.ndarray:
    """In a screening, the server names the sites that it went on without, as sealed entries with no message."""
    return unanswered(list(run.study.modalities), wanted, shared_patients(run, request), request.sealed)


def _opened(run: SiteRun, request: Request, wanted: pd.DataFrame) -> dict[str, np.ndarray]:
    """By request: what was sent about each wanted sample and modality."""
    study, secret = run.vertical(holding=LABELS), run.keys("evidence", request.screening)[1]
    shape, names = (study.alignment.max_samples, fusion.sent_width(study)), evidence_sums(study, run.task)
    absent = {(end.site, end.block) for end in request.sealed} if request.screening else set()
    given = {
        name for (_, block), name in names.items() if any((s, block) not in absent for s in run.charter.sites_of(block))
    }
    if not given <= set(request.sums) or any(s.length != np.prod(shape) for s in request.sums.values()):
        raise Refusal("The evidence does not have the shape that the study gives it.")
    found: dict[str, list[np.ndarray]] = {}
    for (task, _), name in names.items():
        slots = sums.decrypt(codec.from_wire(request.sums[name]), secret) if name in given else np.zeros(shape)
        found.setdefault(task, []).append(slots.reshape(shape))
    return {task: np.stack(slots, axis=1)[wanted["slot"]] for task, slots in found.items()}


def _write_screening(run: SiteRun, request: Request, inputs: Inputs, wanted: pd.DataFrame, sent: np.ndarray) -> None:
    prevalence = request.prevalence if request.HasField("prevalence") else None
    if prevalence is not None and not 0 < prevalence < 1:
        raise Refusal("A prevalence is between 0 and 1.")
    model = _own_model(run)
    notes = [f"These are the risks of the published model. A risk of {model.threshold:.3g} or more is flagged."]
    if run.vertical(holding=LABELS).has_clinic_model:
        own = clinic.model_of(run, model)
        model, notes = own.as_model(), own.in_words()
    path = run.results / "screenings" / f"{request.screening}.csv"
    table, lacking = risks(model, inputs.samples, prevalence=prevalence), _unanswered(run, request, wanted)
    if request.sealed:
        names, sites = (
            np.array(list(run.study.modalities)),
            {end.site for end in request.sealed} & {*run.charter.roster},
        )
        table["unanswered"] = ["+".join(names[row]) for row in lacking[places(inputs.samples.keys, wanted)]]
        notes.insert(0, f"INCOMPLETE: {', '.join(sorted(sites))} refused, or did not answer by the deadline.")
        log.warning("%s: %s", run.study.name, notes[0])
    write_csv(table, path)
    if len(inputs.unscored):
        write_csv(as_written(model, inputs.unscored), path.with_suffix(".unscored.csv"))
    if prevalence is not None:
        notes.append("The threshold moves with the prevalence, so the same samples are flagged.")
    for caution in cautions(model, prevalence):
        log.warning("%s: %s", run.study.name, caution)
        notes.append(caution)
    matches = read_record("matches", run.stage(request.screening) / MATCHES)["matches"]
    write_gaps(path, model, wanted, shared_patients(run, request), sent, matches, lacking)
    write_atomic(text := path.with_suffix(".txt"), "\n".join([*notes, text.read_text()]), secret=True)
    queue.mark_done(run.folder, run.study.name, wanted)
    log.info("%s: the risks are in %s.", run.study.name, path)


def _samples_and_encoder(run: SiteRun, request: Request) -> tuple[Samples, Block]:
    samples = Samples.load(run.samples_file(request.block, request.screening))
    encoder = _own_model(run).blocks[request.block] if request.screening else run.model(request)
    request.weights = codec.pack(encoder.weights(), codec.WEIGHTS)  # the ledger knows a model by these
    return samples, encoder


def _in_slots(study: VerticalStudy, samples: Samples, rows: np.ndarray) -> np.ndarray:
    slots = np.zeros((study.alignment.max_samples, rows.shape[1]))
    slots[samples.keys["slot"]] = rows
    return slots


def _assigned(run: SiteRun, request: Request, samples: Samples) -> pd.DataFrame:
    if (path := run.samples_file(request.block, request.screening).with_suffix(".parquet")).exists():
        return pd.read_parquet(path)
    return samples.keys.assign(date=np.datetime64("NaT", "s"))  # an earlier version aligned this run


def _own_model(run: SiteRun) -> Model:
    """A screening uses the site's copy of the model, never weights from the server."""
    if not (run.results / "model" / "model.json").exists():
        raise Refusal("This site has no finished model from that run.")
    return Model.load(run.results / "model")
