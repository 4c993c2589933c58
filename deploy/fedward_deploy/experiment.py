"""`fedward experiment`: every arm on every seed, as real simulations. The same command carries on."""

import hashlib
import json
import logging
import math
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from fedward.data.source import digests
from fedward.data.table import write_csv
from fedward.errors import FedwardError
from fedward.files import dump_record, exclusive, read_record, write_atomic
from fedward.inputs.modalities import read_modality
from fedward.papers import baselines, comparisons
from fedward.papers.experiment import ALPHA, MAX_ARMS, Arm, Experiment
from fedward.reports.page import render
from fedward.study.mapping import Mapping
from fedward.study.schema import VerticalStudy
from fedward.training.trained import NOT_A_DEVICE
from fedward_client.storage.folder import SiteFolder
from fedward_deploy import processes
from fedward_deploy.fork_server import ForkServer
from fedward_deploy.partition import Layout
from fedward_deploy.simulate import simulate, synthetic_data

log = logging.getLogger("fedward")


def run_experiment(experiment: Experiment, data: Path | None, mapping: Mapping, out: Path) -> pd.DataFrame:
    """Write the tables and report.html in `out`, and return the table of arms."""
    arms = experiment.expanded()
    if len(arms) > MAX_ARMS:
        raise FedwardError(f"The experiment has more than {MAX_ARMS} arms.")
    for arm in arms.values():  # a bad setting stops the experiment now, not hours in
        if not (study := experiment.study_of(arm, 0)).modalities and arm.train_on == "each_modality":
            raise FedwardError("train_on: each_modality needs a study with modalities.")
        if experiment.site_column and isinstance(study, VerticalStudy):
            raise FedwardError("site_column is for a horizontal study. A vertical one lists its sites.")
    if not data and not experiment.synthetic:
        raise FedwardError("This experiment has no synthetic cohort, so it needs --data.")
    if not (record := out / "experiment.json").exists() and any(path.name != ".lock" for path in out.glob("*")):
        raise FedwardError(f"{out} holds other files. Choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    with exclusive(out), closing(processes.start(study)) as forks:  # one for hundreds of simulations
        if not record.exists():
            write_atomic(record, dump_record("experiment", {"key": secrets.token_hex(32)}), secret=True)
        source = data or synthetic_data(
            str(experiment.synthetic), out, patients=experiment.patients, seed=0, variant=experiment.variant
        )
        cells, frames = _Cells(experiment, source, mapping, out, forks), []
        for seed in experiment.seeds:
            for number, (name, arm) in enumerate(arms.items(), 1):
                log.info("Seed %d, arm %d of %d: %s", seed, number, len(arms), name)
                horizons = experiment.study_of(cells.reference if arm.baseline else arm, seed).horizons
                for suffix, frame in cells.baseline(arm, seed) if arm.baseline else [("", cells.federated(arm, seed))]:
                    tested = comparisons.weighted(frame[frame["test"]], horizons)
                    frames.append(tested.assign(arm=f"{name}{suffix}", seed=seed))
        scores = pd.concat(frames, ignore_index=True)
        runs = comparisons.by_run(scores)
        tables = {
            "arms": comparisons.by_arm(runs),
            "differences": comparisons.differences(scores, runs),
            "anova": comparisons.anova(runs),
            "runs": runs,
        }
        for name, table in tables.items():
            write_csv(table.round(5), out / f"{name}.csv")
        values = {"experiment": experiment, "tables": tables, "synthetic": not data, "disclaimer": NOT_A_DEVICE}
        write_atomic(out / "report.html", render("papers/experiment.html.j2", **values))
    return tables["arms"]


class _Cells:
    """Scores of one arm on one seed. A federated run's are stored under a digest of all that they depend on."""

    def __init__(self, experiment: Experiment, data: Path, mapping: Mapping, out: Path, forks: ForkServer) -> None:
        self.experiment, self.data, self.mapping, self.out, self.forks = experiment, data, mapping, out, forks
        self.reference = next(iter(experiment.expanded().values()))
        self.key = read_record("experiment", out / "experiment.json")["key"]
        self.inputs = [mapping.model_dump_json(), *digests(data, mapping)]

    def federated(self, arm: Arm, seed: int) -> pd.DataFrame:
        return pd.read_parquet(self._simulated(arm, seed) / "scores.parquet")

    def baseline(self, arm: Arm, seed: int) -> Iterator[tuple[str, pd.DataFrame]]:
        """Trained on the reference arm's training samples, or a part of them, and tested on its test samples."""
        assert arm.baseline
        (keys, parts), cell = self._features, self._simulated(self.reference, seed)
        rows = pd.read_parquet(cell / "scores.parquet").merge(keys.reset_index(names="row"), on=list(keys))
        study, everyone = self.experiment.study_of(self.reference, seed), np.ones(len(rows), bool)
        choices = {"": (np.hstack(list(parts.values())), everyone)}
        if arm.train_on == "each_modality":
            choices = {f": {name}": (x, everyone) for name, x in parts.items()}
        elif arm.train_on == "each_site" and (cell / "holdings.parquet").exists():
            held = pd.read_parquet(cell / "holdings.parquet").groupby(["site", "part"])["patient_id"]
            choices = {f": {s}, {p}": (parts[str(p)], rows["patient_id"].isin(ids).to_numpy()) for (s, p), ids in held}
        elif arm.train_on == "each_site" and self.experiment.site_column:
            choices = {f": {s}": (choices[""][0], (rows["site"] == s).to_numpy()) for s in sorted(set(rows["site"]))}
        elif arm.train_on == "each_site":  # by rank, since the sites' sizes change with the seed
            ranked = enumerate(rows["site"].value_counts().index, 1)
            choices = {f": size rank {n}": (choices[""][0], (rows["site"] == site).to_numpy()) for n, site in ranked}
        for suffix, (x, own) in choices.items():
            known = ~np.isnan(x[rows["row"]]).all(axis=1)
            train, test = rows[known & own & ~rows["test"]], rows[known & rows["test"]]
            logits = baselines.fit_and_score(study, arm.baseline, x, train, test, seed)
            yield suffix, test.assign(logit=logits, epsilon=math.inf, threshold=baselines.event_rate(study, train))

    @cached_property
    def _features(self) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
        study = self.experiment.study_of(self.reference, 0)
        return baselines.flat_features(study, self.data, self.mapping, self.out / "baselines")

    def _simulated(self, arm: Arm, seed: int) -> Path:
        study = self.experiment.study_of(arm, seed)
        alpha = (self.experiment.set | arm.set).get(ALPHA, Layout.alpha)
        # One split key a seed, at every site and in every arm, so that arms are compared on the same patients.
        key = hashlib.sha256(f"{self.key} {seed}".encode()).hexdigest()
        sites, column = self.experiment.sites, self.experiment.site_column
        layout = Layout(sites=sites, alpha=alpha, site_column=column, seed=seed, experiment_key=key)
        given = json.dumps([study.model_dump_json(), vars(layout), *self.inputs])
        cell = self.out / "cells" / hashlib.sha256(given.encode()).hexdigest()[:16]
        if not (cell / "scores.parquet").exists():
            summary = simulate(study, self.data, self.mapping, cell / "run", layout, synthetic=False, forks=self.forks)
            write_atomic(cell / "summary.json", json.dumps(summary))
            if isinstance(study, VerticalStudy):
                write_atomic(cell / "holdings.parquet", _holdings(study, cell / "run").to_parquet(), secret=True)
            files = (cell / "run").glob("sites/*/runs/*/*/scores.parquet")
            scores = pd.concat(pd.read_parquet(path).assign(site=path.parts[-5]) for path in files)
            scores = scores.assign(epsilon=summary["privacy"]["epsilon"] or math.inf)
            write_atomic(cell / "scores.parquet", scores.to_parquet(index=False), secret=True)
        shutil.rmtree(cell / "run", ignore_errors=True)
        return cell


def _holdings(study: VerticalStudy, run: Path) -> pd.DataFrame:
    rows = []
    for path in (run / "sites").iterdir():
        approval = SiteFolder(path).approval(study.name)
        for part in set(approval.holds) & set(study.modalities):
            patients = read_modality(study, part, approval.data, approval.mapping).patients
            rows += [(path.name, part, patient) for patient in patients]
    return pd.DataFrame(rows, columns=["site", "part", "patient_id"])
