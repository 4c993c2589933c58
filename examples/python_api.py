"""Train on a synthetic cohort at three simulated sites, then score and explain one patient's visits.

Usage: python examples/python_api.py OUT_DIR [ROUNDS]
"""

import sys
from pathlib import Path

import pandas as pd

from fedward import diseases
from fedward_deploy import api


def main(out: Path, rounds: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    diseases.synthesise("ms", out / "visits.csv", patients=300, seed=0)
    visits = pd.read_csv(out / "visits.csv", dtype={"patient_id": str})

    study = api.load_study("ms", {"model.width": 16, "training.pgd.steps": 1})
    summary = api.simulate(study, visits, out, sites=3, rounds=rounds, synthetic=True)
    print(f"Epsilon {summary['privacy']['epsilon']:.2f}. Test AUROC on synthetic data: {summary['test']['auroc']:.3f}")

    patient = visits[visits["patient_id"] == visits["patient_id"].iloc[0]]
    found = api.predict(api.load_model(out), patient, explain=True)
    print(found.risks)
    print(found.explanation)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 10)
