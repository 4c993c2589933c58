"""A site's part in the papers' recipes. Every setting that reaches these makes the plan unbounded.

validation  a fine histogram of validation scores by outcome: exact, encrypted
teach       label site -> each site: the fused logits of the training samples that they share; padded and sealed
learn       nothing
"""

import json
from dataclasses import replace

import numpy as np

from fedward.data.samples import Samples
from fedward.errors import Refusal
from fedward.files import write_atomic
from fedward.study.schema import FUSION, LABELS
from fedward_client.run import SiteRun, digest
from fedward_proto.payloads_pb2 import Reply, Request


def augmented(run: SiteRun, samples: Samples) -> Samples:
    """The round's training samples. The generator is trained anew each time, so a withdrawn patient is not in it."""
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
