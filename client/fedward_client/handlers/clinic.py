"""A site's part of the clinic's model in a run. Only `evidence.clinic_evidence` lets any of it leave."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedward.clinic import encoder
from fedward.errors import Refusal
from fedward.samples import Samples
from fedward.study.schema import FUSION, LABELS, VerticalStudy
from fedward.training.block import Block
from fedward.training.trained import Model
from fedward_client.run import SiteRun
from fedward_client.storage import clinic as stored

if TYPE_CHECKING:
    from fedward.clinic.model import ClinicModel


def training_logits(run: SiteRun, block: str, published: Block, samples: Samples) -> np.ndarray:
    """Fit the site's encoder, and keep it with its samples. The logits of those samples are cross-fitted."""
    test = samples.keys["test"].to_numpy(bool)
    samples.take(~test).save(_folder(run) / f"{block}.samples")
    fitted, cross_fitted = _fit(run, block, published)
    logits = fitted.logits(published, samples)
    logits[~test] = cross_fitted
    return logits


def screening_logits(run: SiteRun, block: str, published: Block, samples: Samples) -> np.ndarray:
    """A withdrawal deletes the encoder. It is then fitted again, on the samples that are left."""
    if (path := _samples_file(run, block).with_suffix(stored.FITTED)).exists():
        return encoder.Encoder(**stored.read_encoder(path)).logits(published, samples)
    return _fit(run, block, published)[0].logits(published, samples)


def keep_evidence(run: SiteRun, evidence: Samples) -> None:
    evidence.save(_folder(run) / f"{FUSION}.samples")


def model_of(run: SiteRun, published: Model) -> "ClinicModel":
    """At the label site. The fusion is fitted each time from the kept evidence, so a withdrawal is in it at once."""
    from fedward.clinic.model import ClinicModel

    evidence = Samples.load(_samples_file(run, FUSION))
    return ClinicModel(published, evidence, stored.chosen_target(run.folder, run.study.name))


def figures(run: SiteRun, published: Model) -> dict[str, Any] | None:
    """For the label site's own report."""
    made = isinstance(run.study, VerticalStudy) and run.study.has_clinic_model and LABELS in run.approval.holds
    return model_of(run, published).figures() if made else None


def finish(run: SiteRun) -> None:
    """The run's other per-patient files are about to be deleted."""
    stored.keep(_folder(run), stored.kept(run.folder, run.study.name, run.id))


def _fit(run: SiteRun, block: str, published: Block) -> tuple[encoder.Encoder, np.ndarray]:
    path, flip_rate = _samples_file(run, block), run.objective(block).flip_rate
    fitted, cross_fitted = encoder.fit(run.vertical(holding=block), published, Samples.load(path), flip_rate)
    stored.write_encoder(path.with_suffix(stored.FITTED), vars(fitted))
    return fitted, cross_fitted


def _samples_file(run: SiteRun, block: str) -> Path:
    if not (path := _folder(run) / f"{block}.samples").exists():
        raise Refusal(
            "This site no longer has its part of that run's clinic's model: it was deleted, or a later run replaced it."
        )
    return path


def _folder(run: SiteRun) -> Path:
    if run.state() == "finished":
        return stored.kept(run.folder, run.study.name, run.id)
    return run.stage("") / stored.CLINIC
