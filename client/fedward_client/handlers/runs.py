"""The start and the end of a run. Nothing about patients leaves in either."""

import json
import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedward.enrolment.charter import REHEARSAL
from fedward.errors import Refusal
from fedward.files import read_record, write_atomic
from fedward.inputs.description import read_patients
from fedward.privacy.split import in_test, in_validation
from fedward.privacy.statement import bounded
from fedward.samples import Samples
from fedward.study.schema import PREDICTOR
from fedward.study.task import DESCRIBE, TRAIN, VALIDATE, task_of
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward.training.trained import Model
from fedward_client.gate import Gate
from fedward_client.handlers import clinic
from fedward_client.handlers.matching import MATCHES
from fedward_client.policy import check_consent, draw_for, ledger_run, reviewed
from fedward_client.run import SiteRun
from fedward_client.storage.draws import Draws
from fedward_client.storage.patient_files import write_frame
from fedward_client.storage.register import Register
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Request

# How alike the latest synthetic events and the real ones were, if the study makes any.
CLOSENESS = "closeness.json"

log = logging.getLogger("fedward")


def open_run(run: SiteRun, request: Request, _: Gate, prepare: Callable[[Samples], Samples] = lambda s: s) -> None:
    """Accept a run that is approved and fits under the cap, and fix its data and its round budget."""
    if run.ledger.run(run.id) is None:
        if not run.rehearsal:
            check_consent(run.folder, run.approval, task_of(run.id))
        checked, found = None if run.rehearsal else run.approval.read(quick=True), None
        if checked:
            found = reviewed(run.folder, run.approval, checked)
        draw = draw_for(run.folder, run.approval, checked) if checked and run.task == TRAIN else ""
        offered = ledger_run(run.approval, run.id, request.rounds, draw=draw)
        if run.task == DESCRIBE:
            for query in run.descriptions():
                patients = read_patients(run.study, query, run.approval.data, run.approval.mapping)
                run.keep(query.block, patients.without(run.folder.withdrawn(patients.keys["patient_id"])))
        elif study := run.horizontal():
            samples = run.source.windows(study, checked.windows if checked and study is run.charter.study else None)
            split = samples, study.split, bytes.fromhex(run.identity.split_key)
            keys = samples.keys.assign(test=in_test(*split) | (run.task == VALIDATE), validation=in_validation(*split))
            run.keep(PREDICTOR, prepare(replace(samples, keys=keys)))
        if draw:
            Draws(run.folder).begin(run.study, draw)
        if found:
            Register(run.folder).add_export(run.approval.dataset, run.study.name, run.id, found.patients)
        try:
            run.ledger.offer(offered)
        except Refusal:
            run.clear()
            raise
        for stale in run.work.parent.glob(f"{REHEARSAL}*/"):
            if stale != run.work:
                shutil.rmtree(stale)
    run.check_open()
    if run.plan().rounds != request.rounds:
        raise Refusal("The round budget of this run is fixed, and is not the one asked for.")


def missed(run: SiteRun, request: Request, _: Gate) -> None:
    log.warning(
        "%s: run %s has ended without this site, which came too late or could not take part. It is in the next run.",
        run.study.name,
        run.id,
    )


def finish(run: SiteRun, request: Request, _: Gate) -> None:
    """Keep a copy of the model, write the site's own report, close the run and delete its per-patient files."""
    if not request.screening and not run.rehearsal:
        trained = as_trained(run.study, linear_only=request.linear_only)
        blocks = {name: build(trained, name) for name in trained.blocks()}
        ends = np.cumsum([block.size() for block in blocks.values()])
        weights = np.split(codec.unpack(request.weights, codec.WEIGHTS, ends[-1]), ends[:-1])
        for block, own in zip(blocks.values(), weights, strict=True):
            block.load(own)
        if run.state() != "finished":
            summary, assets = json.loads(request.summary), run.folder.assets(run.study.name)
            parts = run.id, summary, assets, run.charter.assets
            model = Model.of_run(trained, blocks, request.intercept, *parts, baseline=request.baseline)
            model.save(run.results / "model")
            write_atomic(run.results / "summary.json", request.summary)
            _report(run, model, request.summary)
            if run.approval.keep_scores:
                _write_scores(run, model)
            clinic.finish(run)
            run.ledger.finish(run.id)
    run.clear(request.screening)


def _report(run: SiteRun, model: Model, summary: str) -> None:
    """A report that cannot be made must not keep the per-patient files on the disk."""
    from fedward.reports.local import write_site_report

    own = [block for block in model.blocks if run.identity.name in run.charter.sites_of(block)]
    try:
        held = {block: Samples.load(path) for block in own if (path := run.samples_file(block)).exists()}
        if run.study.split.validation:
            held = {block: samples.take(~samples.keys["validation"].to_numpy()) for block, samples in held.items()}
        closeness = json.loads(path.read_bytes()) if (path := run.work / CLOSENESS).exists() else None
        shared = pd.read_parquet(path) if (path := run.stage("") / "shared.parquet").exists() else None
        matches = read_record("matches", path)["matches"] if (path := run.stage("") / MATCHES).exists() else None
        dataset = run.approval.dataset
        costs = {
            "run": run.ledger.spent(dataset, run.id),
            "spent": run.ledger.spent(dataset),
            "cap": run.ledger.cap(dataset),
        }
        ledger = {"dataset": dataset} | {name: bounded(cost) for name, cost in costs.items()}
        details: dict[str, Any] = {"shared": shared, "closeness": closeness, "ledger": ledger, "matches": matches}
        details["clinic"] = clinic.figures(run, model)
        write_site_report(run.results, model, run.identity.name, held, json.loads(summary), **details)
    except OSError:
        raise
    except Exception:
        log.exception("%s: this site's own report could not be made.", run.study.name)


def _write_scores(run: SiteRun, model: Model) -> None:
    """Each sample's score, which only an experiment's simulated sites keep."""
    block = run.charter.last_block
    if run.identity.name in run.charter.sites_of(block):
        parts = [run.samples(block, test=test) for test in (False, True)]
        frames = [part.keys.assign(label=part.label, logit=model.last.logits(part) + model.intercept) for part in parts]
        scores = pd.concat(frames).assign(threshold=model.threshold)
        if timed := [part.follow_up for part in parts if part.follow_up is not None]:
            scores[["days", "status"]] = np.concatenate(timed)
        write_frame(run.results / "scores.parquet", scores)
