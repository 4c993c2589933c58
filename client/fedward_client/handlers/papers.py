"""A site's steps under the papers' recipes. Only a study with no bound on epsilon loads this."""

import json
from dataclasses import replace
from functools import partial

import numpy as np

from fedward.files import write_atomic
from fedward.papers import step, youden
from fedward.papers.standardise import standardised
from fedward.privacy.accounting import Mechanism
from fedward.privacy.noise import add_noise
from fedward.privacy.plan import training_of
from fedward.samples import Samples
from fedward.study.schema import FUSION, LABELS, VerticalStudy
from fedward_client.gate import Gate, Handler
from fedward_client.handlers import runs, vertical
from fedward_client.run import SiteRun
from fedward_client.sources import DEALT
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Request, Sealed


def open_run(run: SiteRun, request: Request, gate: Gate) -> None:
    if run.study.augmentation.method == "smotetomek":
        from fedward.papers import smotetomek

        smotetomek.require()
    runs.open_run(run, request, gate, prepare=partial(_prepared, run))


def size(run: SiteRun, request: Request, gate: Gate) -> None:
    samples = step.as_units(run.samples(request.block, test=False), run.study.blocks()[request.block])
    gate.release(partial(add_noise, np.array([samples.keys["patient_id"].nunique()]), sensitivity=1))


def train(run: SiteRun, request: Request, gate: Gate) -> None:
    def draw(mechanism: Mechanism) -> np.ndarray:
        plan, block, study = run.plan(), request.block, run.study
        kl_weight = study.fusion.kl_weight if isinstance(study, VerticalStudy) else 0.0
        return step.local_update(
            run.model(request),
            _augmented(run, run.samples(block, test=False)),
            step.Distillation(**vars(run.objective(block)), kl_weight=kl_weight),
            mechanism,
            size=plan.size(block, gate.size()),
            progress=(request.round - 1) / plan[training_of(block)].releases,
            noise_on=study.privacy.noise_on,
        )

    gate.release(draw)


def validation(run: SiteRun, request: Request, gate: Gate) -> None:
    samples = run.samples(request.block, test=False, validation=True)
    logits = run.model(request).logits(samples) + request.intercept
    gate.disclose(youden.histogram(samples, logits, run.study.horizons))


def fused_logits(run: SiteRun, request: Request, gate: Gate) -> None:
    """The label site tells each site what the fusion makes of the training samples that they share."""
    study, samples = run.vertical(holding=LABELS), run.samples(FUSION, test=False)
    fused = samples.keys.assign(logit=run.model(request).logits(samples) + run.prior)
    shared = vertical.shared_patients(run, request)
    for end in (Sealed(site=site, block=block) for block in study.modalities for site in run.charter.sites_of(block)):
        own, slots = (
            vertical.assigned_to(end, fused, shared),
            np.full(study.alignment.max_samples, np.nan, codec.WEIGHTS),
        )
        slots[own["slot"]] = own["logit"]
        gate.disclose(slots.tobytes(), to=end)


def distil(run: SiteRun, request: Request, _: Gate) -> None:
    slots = np.frombuffer(vertical.from_label_site(run, request, "fused_logits"), codec.WEIGHTS)
    samples = Samples.load(run.samples_file(request.block))
    run.keep(request.block, replace(samples, keys=samples.keys.assign(**{step.FUSED: slots[samples.keys["slot"]]})))


def _prepared(run: SiteRun, samples: Samples) -> Samples:
    """From windows that have their split to those that the run keeps."""
    if DEALT in samples.keys:
        samples = samples.take(samples.keys[DEALT].to_numpy())
    if (study := run.horizontal()) and study.standardise == "site":
        samples = standardised(study, samples, ~np.asarray(samples.keys["test"] | samples.keys["validation"]))
    return samples


def _augmented(run: SiteRun, samples: Samples) -> Samples:
    """A round's training samples. The generator is trained anew each time, so a withdrawn patient is not in it."""
    settings, study = run.study.augmentation, run.horizontal()
    if settings.method == "none":
        return samples
    from fedward.papers import closeness, proxiwganp, smotetomek

    if study is None:
        return smotetomek.resampled(samples)
    more = proxiwganp.augmented(samples, settings, study.model, run.device)
    real, made = samples.inputs(samples.label == 1), more.inputs(slice(len(samples), None))
    write_atomic(run.work / runs.CLOSENESS, json.dumps(closeness.closeness(real, made)), secret=True)
    return more


HANDLERS: dict[str, Handler] = {
    "open": open_run,
    **{handler.__name__: handler for handler in (size, train, validation, fused_logits, distil)},
}
