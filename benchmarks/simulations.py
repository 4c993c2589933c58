"""Many horizontal runs through the real executables, from one fork server, and pooled models to set beside them."""

import secrets
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from fedward.privacy.split import in_test
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.training import ridge
from fedward.training.hazard import Hazard
from fedward.training.trained import Model
from fedward_client.sources import SiteData
from fedward_client.storage.folder import SiteFolder
from fedward_deploy import processes
from fedward_deploy.simulate import simulate


class Simulations:
    def __init__(self, study):
        self.forks, self.scratch = processes.start(study), tempfile.TemporaryDirectory()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.forks.close()
        self.scratch.cleanup()

    def train(self, study, data, layout):
        """The model, and its training and test samples, whose keys name their site.

        Sites keep their default policy, unless the study needs more: shared noise, or none.
        """
        out, plain = Path(tempfile.mkdtemp(dir=self.scratch.name)), study.privacy.noise == "local"
        policy = "default" if plain and study.privacy.epsilon else "open"
        layout = replace(layout, policy=policy, experiment_key=layout.experiment_key or secrets.token_hex(32))
        simulate(study, data, Mapping(), out, layout, synthetic=False, forks=self.forks)
        parts = []
        for site in map(SiteFolder, sorted((out / "sites").iterdir())):
            samples = SiteData(site, site.approval(study.name)).windows(study)
            test = in_test(samples, study.split, bytes.fromhex(site.identity.split_key))
            parts.append(replace(samples, keys=samples.keys.assign(site=site.identity.name, test=test)))
        samples = _joined(parts)
        test = samples.keys["test"].to_numpy()
        return Model.load(out / "model"), samples.take(~test), samples.take(test)


def _joined(parts):
    """With dense rows in place of windows."""
    follow_up = None if parts[0].follow_up is None else np.concatenate([part.follow_up for part in parts])
    keys, label = pd.concat([part.keys for part in parts], ignore_index=True), [part.label for part in parts]
    return Samples(keys, np.concatenate([part.inputs() for part in parts]), np.concatenate(label), follow_up=follow_up)


def flat(study, samples, *, every_mean=False):
    """The linear path's inputs."""
    dense = samples.inputs()
    if study.modalities:
        return dense
    values, real = dense[..., :-1], dense[..., -1:]
    means = values.sum(1) / real.sum(1)
    return np.hstack([values[:, -1], means[:, [every_mean or column.averaged for column in study.inputs()]]])


def pooled(study, samples, *, toward=0.0, every_mean=False):
    """A ridge fit, whose penalty is chosen by cross-validation by patient."""
    x = flat(study, samples, every_mean=every_mean)

    def held_out(penalty):
        total = 0.0
        for own, other in GroupKFold(5).split(x, groups=samples.patients()):
            fit = ridge.fit(study, x[own], samples.take(own), penalty=penalty, toward=toward)
            total += Hazard(study, fit.baseline).log_likelihood(fit.logits(x[other]), samples.take(other)).sum()
        return total

    return ridge.fit(
        study,
        x,
        samples,
        penalty=max(np.geomspace(0.001, 1, 7) if study.modalities else np.geomspace(1, 1000, 7), key=held_out),
        toward=toward,
    )
