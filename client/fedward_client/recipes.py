"""How a site prepares its samples under the papers' recipes. Under default settings both functions change nothing."""

import json

import numpy as np

from fedward.data.samples import Samples
from fedward.files import write_atomic
from fedward.study.schema import HorizontalStudy
from fedward_client.run import SiteRun
from fedward_client.sources import DEALT


def prepared(study: HorizontalStudy, samples: Samples) -> Samples:
    """From windows that have their split to those that the run keeps."""
    if DEALT in samples.keys:
        samples = samples.take(samples.keys[DEALT].to_numpy())
    if study.standardise == "site":
        from fedward.research.standardise import standardised

        samples = standardised(study, samples, ~np.asarray(samples.keys["test"] | samples.keys["validation"]))
    return samples


def augmented(run: SiteRun, samples: Samples) -> Samples:
    """A round's training samples. The generator is trained anew each time, so a withdrawn patient is not in it."""
    settings, study = run.study.augmentation, run.horizontal()
    if settings.method == "none":
        return samples
    from fedward.research import proxiwganp, smotetomek

    if study is None:
        return smotetomek.resampled(samples)
    samples, closeness = proxiwganp.augmented(samples, settings, study.model, run.device)
    if closeness and not run.rehearsal:
        write_atomic(run.results / "synthetic-windows.json", json.dumps(closeness, indent=1), secret=True)
    return samples
