"""The clinic's model of a vertical study, beside the published one, the label site alone and pooled data.

    python benchmarks/screening.py STUDY --data PATH [--splits 20] [--real] [--corrupt] [--useless MODALITY]...

Figures are AUROCs on the test patients, as means over new splits with new noise. The pooled model has every record and
true labels in one place, and no privacy. `X alone` is the same regression on that modality, and `X only` is the
clinic's model with that modality's evidence alone; both count a sample without it as a tie.

--real      runs `fedward simulate --policy default` for each split, and reads the sites' folders. Without it, the same
            training and fitting code runs in this process, with no encryption, transport or calibration.
--corrupt   degrades each modality's files in turn, and gives its attention before and after, where it has input.
--useless   shuffles a modality among the samples.
--patients  keeps a fixed random choice of this many patients.
"""

import argparse
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

import fedward_proto  # noqa: F401  switches Flower's telemetry off
from corrupt import corrupt
from fedward.clinic import encoder
from fedward.clinic.fusion import as_published, has_own, own_only, rows_of
from fedward.clinic.model import ClinicModel
from fedward.inputs.assets import fetch_assets
from fedward.inputs.modalities import KEYS, read_labels, read_modality
from fedward.prediction import places
from fedward.privacy.noise import flip_rate, randomise_labels
from fedward.privacy.plan import make_plan, size_of, training_of
from fedward.privacy.step import local_update
from fedward.samples import UNLABELLED, Samples
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.schema import FUSION, LABELS
from fedward.training.build import build
from fedward.training.evidence import decode, encode
from fedward.training.fusion import EVIDENCE, evidence
from fedward.training.objective import Objective
from fedward.training.trained import Model
from fedward_client.storage.clinic import FITTED, read_encoder
from fedward_server import fedavg


class Cohort:
    """Features are computed once, for all splits."""

    def __init__(self, study, data, scratch, options):
        self.study, self.data, self.scratch = study, data, scratch
        if options.patients or options.useless:
            self.data = altered(study, data, scratch / "data", options.patients, options.useless)
        self.cache = options.cache or scratch / "cache"
        fetch_assets(study, scratch / "assets")
        self.labels = read_labels(study, self.data, Mapping()).frame
        self.clean = {name: self.read(name, self.data) for name in study.modalities}
        self.corrupted = {}
        for name in study.modalities if options.corrupt else ():
            corrupt(study, self.data, name, scratch / f"corrupt-{name}", share=1, seed=0)
            self.corrupted[name] = self.read(name, scratch / f"corrupt-{name}")

    def read(self, name, data):
        found = read_modality(self.study, name, data, Mapping())
        return found.samples(self.labels, self.scratch / "assets", self.cache)[0]

    def regression(self, names, test):
        """Each sample's logit. The penalty is chosen by cross-validation on the training patients."""
        columns = []
        for samples in (self.clean[name] for name in names):
            x = samples.rows
            if x.ndim == 3:  # a signal: each channel's mean and mean deviation
                values, seen = x[..., :-1], x[..., -1:] / x[..., -1:].sum(axis=1, keepdims=True)
                mean = (values * seen).sum(axis=1)
                x = np.hstack([mean, (np.abs(values - mean[:, None]) * seen).sum(axis=1)])
            columns.append(np.tile(x.mean(axis=0), (len(self.labels), 1)))
            columns[-1][places(samples.keys, self.labels)] = x
        x, y, patient = np.hstack(columns), self.labels["label"].to_numpy(), self.labels["patient_id"].to_numpy()
        folds = list(GroupKFold(5).split(x[~test], groups=patient[~test]))
        settings = {"scoring": "neg_log_loss", "l1_ratios": [0], "max_iter": 2000, "use_legacy_attributes": False}
        model = LogisticRegressionCV(Cs=np.geomspace(0.01, 100, 7), cv=folds, **settings)
        return model.fit(x[~test], y[~test]).decision_function(x)


def altered(study, data, out, patients, useless):
    out.mkdir()
    random, ids = np.random.default_rng(0), read_labels(study, data, Mapping()).frame["patient_id"].unique()
    chosen = ids[np.sort(random.permutation(len(ids))[:patients])]
    for name in (LABELS, *study.modalities):
        table = pd.read_csv(data / f"{name}.csv", dtype=str, keep_default_na=False)
        table = table[table["patient_id"].isin(chosen)]
        if name in useless:
            keys = [key for key in ("patient_id", study.sample_key) if key in table]
            number, distinct = table.groupby(keys, sort=False).ngroup(), table[keys].drop_duplicates().to_numpy()
            table[keys] = random.permutation(distinct)[number]
        for path in table.get("path", ()):
            (out / path).parent.mkdir(exist_ok=True)
            (out / path).write_bytes((data / path).read_bytes())
        table.to_csv(out / f"{name}.csv", index=False)
    return out


def through_the_executables(cohort, options, split):
    """The published model, the label site's evidence, and each site's encoder with the patients that it holds."""
    out = cohort.scratch / f"run-{split}"
    arguments = [options.study, "--data", cohort.data, "--out", out, "--seed", str(split), "--policy", "default"]
    arguments += [part for override in options.set for part in ("--set", override)]
    subprocess.run([sys.executable, "-m", "fedward_deploy", "simulate", *arguments], check=True, capture_output=True)
    encoders = []
    for path in out.glob(f"sites/*/clinic/*/*/*{FITTED}"):
        held = pd.read_csv(path.parents[3] / "data" / f"{path.stem}.csv", dtype=str)["patient_id"]
        encoders.append((path.stem, held, encoder.Encoder(**read_encoder(path))))
    (kept,) = out.glob(f"sites/*/clinic/*/*/{FUSION}.samples")
    return Model.load(out / "model"), Samples.load(kept), encoders


def in_this_process(cohort, _, split):
    study, labels, plan, random = cohort.study, cohort.labels, make_plan(cohort.study), np.random.default_rng(split)
    patient, ids = pd.factorize(labels["patient_id"])
    test, true = (random.random(len(ids)) < study.split.test)[patient], labels["label"].to_numpy()
    told = randomise_labels(true, patient, plan.labels, per_patient=study.labels.samples_per_patient)
    flips = flip_rate(plan.labels, samples_per_patient=study.labels.samples_per_patient)
    refitted, published = np.zeros((2, len(labels), len(study.modalities), EVIDENCE))
    own, blocks, encoders = np.zeros(refitted.shape[:2]), {}, []
    for index, (name, samples) in enumerate(cohort.clean.items()):
        roles, at = [role for role in study.sites if name in role.holds], places(samples.keys, labels)
        site = (random.permutation(len(ids)) % len(roles))[patient][at]
        parts = []
        for number, role in enumerate(roles):
            label, flipped = (true, 0.0) if LABELS in role.holds else (told, flips)
            given = replace(samples, label=np.where(test, UNLABELLED, label)[at].astype(np.int8))
            parts.append((given.take((site == number) & ~test[at]), flipped))
            own[at[site == number], index] = LABELS in role.holds
        blocks[name] = trained(study, plan, name, parts)
        published[at, index] = decode(encode(rows := evidence(blocks[name], samples)))
        for number, part in enumerate(parts):
            fitted, cross_fitted = encoder.fit(study, blocks[name], *part)
            rows[site == number, 1] = fitted.logits(blocks[name], samples.take(site == number))
            rows[(site == number) & ~test[at], 1] = cross_fitted
            encoders.append((name, samples.keys["patient_id"][site == number], fitted))
        refitted[at, index] = decode(encode(rows))
    both = Samples(labels[KEYS].assign(test=test), rows_of(refitted, published, own), true)
    both = both.take(both.rows[..., 0].any(axis=1))
    blocks[FUSION] = trained(study, plan, FUSION, [(as_published(both.take(~both.keys["test"].to_numpy())), 0.0)])
    return Model(study, blocks, float(logit(study.event_rate)), "", {}, cohort.scratch, {}), both, encoders


def trained(study, plan, block, parts):
    """The round loop, over each site's training samples and flip rate."""
    network, training, mechanism, arrays = build(study, block), study.blocks()[block], plan[training_of(block)], {}
    parts = [(part.take(part.label >= 0), Objective(training, logit(study.event_rate), flips)) for part, flips in parts]
    sizes = [np.random.default_rng().normal(len(set(part.patients())), plan[size_of(block)].noise) for part, _ in parts]
    noise = plan.noise_factor(plan.per_patient(block, sizes)) * plan.run_noise(block)
    weights = plan.weights(block, sizes) * fedavg.damping(noise, training, mechanism.releases)
    fedavg.start(arrays, block, network.weights())
    for round_ in range(1, mechanism.releases + 1):
        updates = [
            local_update(network.load(arrays[block]), *part, mechanism, size=plan.size(block, size))
            for part, size in zip(parts, sizes, strict=True)
        ]
        fedavg.apply(arrays, block, weights @ updates, training, round_=round_, rounds=mechanism.releases)
    return network.load(arrays[block])


def measured(cohort, published, both, encoders):
    model, names = ClinicModel(published, both), list(cohort.study.modalities)
    test, fusion, at = model.test, model.fusion, places(model.test.keys, cohort.labels)
    tested = cohort.labels["patient_id"].isin(test.keys["patient_id"]).to_numpy()
    logits, scorers = (
        fusion.logits(test),
        {"clinic": (fusion, lambda s: s), "published": (published.last, as_published)},
    )

    def auroc(scores, chosen=slice(None)):
        return roc_auc_score(test.label[chosen], scores)

    found = {name: auroc(scorer.logits(shown(test))) for name, (scorer, shown) in scorers.items()}
    found["pooled"] = auroc(cohort.regression(names, tested)[at])
    found["clinic: sensitivity"] = np.mean(expit(logits[test.label == 1]) >= model.threshold)
    found["clinic: specificity"] = np.mean(expit(logits[test.label == 0]) < model.threshold)
    if fusion.alone:
        own = has_own(test.rows)
        found["label site alone"] = auroc(fusion.alone.logits(own_only(test).rows), own)
        found["clinic, less label site alone"] = auroc(logits[own], own) - found["label site alone"]
    for index, name in enumerate(names if len(names) > 1 else ()):
        found[f"{name} alone"] = auroc(cohort.regression([name], tested)[at])
        found[f"{name} only"] = auroc(fusion.together.logits(test.rows * (np.arange(len(names)) == index)[:, None]))
    for name, degraded in cohort.corrupted.items():
        index, rows = names.index(name), test.rows.copy()
        rows[:, index] = 0
        for _, held, fitted in (each for each in encoders if each[0] == name):
            part = degraded.take(
                (places(degraded.keys, test.keys) >= 0) & degraded.keys["patient_id"].isin(held).values
            )
            exact = evidence(published.blocks[name], part)
            sent = [decode(encode(exact))[:, None]]
            exact[:, 1] = fitted.logits(published.blocks[name], part)
            own = test.rows[place := places(part.keys, test.keys), index, -1:]
            rows[place, index] = rows_of(decode(encode(exact))[:, None], *sent, own)[:, 0]
        after, hit = replace(test, rows=rows), (rows[:, index, 0] > 0) & (test.rows[:, index, 0] > 0)
        for which, (scorer, shown) in scorers.items():
            weights = [scorer.weights_by_modality(shown(s).rows)[hit, index].mean() for s in (test, after)]
            found[f"{name} corrupted, {which}: AUROC"] = auroc(scorer.logits(shown(after)))
            for when, value in zip(("before", "after", "fell"), [*weights, weights[1] < weights[0]], strict=True):
                found[f"{name} corrupted, {which}: attention {when}"] = float(value)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--patients", type=int)
    parser.add_argument("--cache", type=Path, help="Keep the features of notes and photographs here.")
    for flag in ("--real", "--corrupt"):
        parser.add_argument(flag, action="store_true")
    for repeated in ("--set", "--useless"):
        parser.add_argument(repeated, action="append", default=[])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        cohort = Cohort(load_study(options.study, options.set), options.data, Path(scratch), options)
        for split in range(options.splits):
            run = through_the_executables if options.real else in_this_process
            rows.append(measured(cohort, *run(cohort, options, split)))
            print(f"split {split}: {rows[-1]['clinic']:.3f}", file=sys.stderr)
    print(pd.DataFrame(rows).agg(["mean", "sem", "min", "max"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
