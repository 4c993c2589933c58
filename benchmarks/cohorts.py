"""The MS study over many synthetic cohorts, through the real executables: one cohort favours some models by chance.

    python benchmarks/cohorts.py [--cohorts 20] [--patients 517] [--set privacy.epsilon=1] [--no-baselines]

Each cohort is dealt to 10 sites. Every model is fitted to the same training patients, and scored on 20,000 others.
A cohort's sites and split are the same under any settings, and so are its baselines.
"""

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedward import diseases
from fedward.inputs.visits.windows import read_windows
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.training.build import build
from fedward_deploy.partition import Layout
from simulations import Simulations, flat, pooled

FRESH = 20_000


def calibration_error(risk, label):
    """The mean absolute error over tenths of the samples."""
    groups = pd.DataFrame({"error": risk - label}).groupby(pd.qcut(risk, 10, duplicates="drop"), observed=True)
    return groups["error"].mean().abs().mean()


def main(
    cohorts: int = 20,
    patients: int = 517,
    fresh: int = FRESH,
    baselines: bool = True,
    settings: Annotated[list[str] | None, typer.Option("--set")] = None,
) -> None:
    study, rows = load_study("ms", settings or []), []
    start = build(study.without_deep_path(), "predictor").weights()[:-1]
    with Simulations(study) as simulations, tempfile.TemporaryDirectory() as folder:
        diseases.synthesise("ms", data := Path(folder, "fresh.csv"), patients=fresh, seed=10_000)
        test = read_windows(study, data, Mapping()).samples
        x, wide = flat(study, test), flat(study, test, every_mean=True)
        for seed in range(1, cohorts + 1):
            diseases.synthesise("ms", data := Path(folder, f"{seed}.csv"), patients=patients, seed=seed)
            layout = Layout(sites=10, seed=seed, experiment_key=f"{seed:064}")
            model, train, _ = simulations.train(study, data, layout)
            largest = train.keys.groupby("site")["patient_id"].nunique().idxmax()
            alone = train.take((train.keys["site"] == largest).to_numpy())
            scores = {"fedward": model.last.logits(test) + model.intercept, "the directions alone": x @ start}
            for name, samples in {"pooled": train, "largest site": alone}.items() if baselines else ():
                scores[f"{name}, every input"] = pooled(study, samples, every_mean=True).logits(wide)
                scores[f"{name}, same inputs and start"] = pooled(study, samples, toward=start).logits(x)
            rows.append({name: roc_auc_score(test.label, logits) for name, logits in scores.items()})
            rows[-1]["calibration error"] = calibration_error(expit(scores["fedward"]), test.label)
    errors = (table := pd.DataFrame(rows)).pop("calibration error")
    lead = table.rsub(table["fedward"], axis=0)
    summary = {"auroc": table.mean(), "fedward's lead": lead.mean(), "its standard error": lead.sem()}
    print(pd.DataFrame(summary | {"cohorts ahead": np.sum(lead > 0, axis=0)}).round(4).to_string())
    print(f"Calibration error: mean {errors.mean():.3f}, largest {errors.max():.3f}")


if __name__ == "__main__":
    typer.run(main)
