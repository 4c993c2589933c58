"""The studies of real hospitals' data, through the real executables, with every site on its default policy.

    python benchmarks/hospitals.py heart heart.csv [--runs 10] [--set privacy.epsilon=null]
    python benchmarks/hospitals.py tcga_brca brca.csv
    python benchmarks/hospitals.py pbcseq-horizons pbcseq.csv --set privacy.epsilon=null
    python benchmarks/hospitals.py acrima-sites FOLDER --runs 5

The first argument names a study in examples/, and the second is what its script prepares. heart and tcga_brca train on
FLamby's training patients, one site a hospital or region, and `predict` scores FLamby's test patients. The others are
dealt to sites anew in each run, and scored on that run's test patients. The pooled model is a plain ridge fit.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

from fedward.inputs.visits.windows import read_windows
from fedward.outcomes.follow_up import incidence
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward_deploy import api
from fedward_deploy.partition import Layout
from simulations import Simulations, flat, pooled

EXAMPLES = Path(__file__).parents[1] / "examples"
SITE_COLUMNS = {"heart": "site", "tcga_brca": "region"}
SITES = {"pbcseq-horizons": 5, "acrima-sites": 3}


def ranking(samples, risk):
    """The AUROC, or Harrell's C over all follow-up."""
    if samples.follow_up is None:
        return roc_auc_score(samples.label, risk)
    (days, status), risk = samples.follow_up.T, np.asarray(risk)
    event = status == 1
    comparable = (days[event, None] < days) | ((days[event, None] == days) & ~event)
    return ((np.sign(risk[event, None] - risk) + 1) / 2)[comparable].mean()


def on_flambys_split(runs, study, data, scratch):
    table, files = pd.read_csv(data, dtype=str), {}
    for side, rows in table.groupby("split"):
        files[side] = scratch / f"{side}.csv"
        rows.to_csv(files[side], index=False)
    model, train, _ = runs.train(study, files["train"], Layout(site_column=SITE_COLUMNS[study.name]))
    test, risk = read_windows(study, files["test"], Mapping()).samples, api.predict(model, files["test"]).risks
    risk = risk.set_index("patient_id").loc[test.keys["patient_id"], "risk"].to_numpy()
    row = {"fedward": ranking(test, risk), "pooled": ranking(test, pooled(study, train).logits(flat(study, test)))}
    return row if study.horizons else row | {"accuracy": np.mean((risk >= 0.5) == test.label)}


def on_its_own_split(runs, study, data, seed):
    model, train, test = runs.train(study, data, Layout(sites=SITES[study.name], seed=seed))
    row = {"fedward": ranking(test, model.last.logits(test))}
    row["pooled"] = ranking(test, pooled(study, train).logits(flat(study, test)))
    for name, samples in {"training": train, "test": test}.items() if study.horizons else ():
        risks = model.hazard.risks(model.last.logits(samples) + model.intercept).mean(axis=0)
        for days, risk in zip(study.horizons, risks, strict=True):
            observed = incidence(samples.follow_up, days)
            row |= {f"{name}, day {days}: Kaplan-Meier": observed, f"{name}, day {days}: error": risk - observed}
    return row


def main(name: str, data: Path, runs: int = 10, settings: Annotated[list[str] | None, typer.Option("--set")] = None):
    study = load_study(EXAMPLES / f"{name}.yaml", ["split.test=0"] * (name in SITE_COLUMNS) + (settings or []))
    with Simulations(study) as simulations, tempfile.TemporaryDirectory() as scratch:
        if name in SITE_COLUMNS:
            rows = [on_flambys_split(simulations, study, data, Path(scratch)) for _ in range(runs)]
        else:
            rows = [on_its_own_split(simulations, study, data, seed) for seed in range(runs)]
    print(pd.DataFrame(rows).agg(["mean", "std", "min", "max"]).T.round(4).to_string())


if __name__ == "__main__":
    typer.run(main)
