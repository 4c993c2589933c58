"""CPU seconds of each step with each kind of horizontal study, as a command and in Python, at a size and ten times it.

    OMP_NUM_THREADS=1 python benchmarks/kinds.py [KIND...]

The data is made up. A time holds all processes of the step: a simulation has four sites on their default policy, and
5 rounds. A command's time holds its start, and Python's does not. Above 10, a `growth` is faster than the job's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import yaml

from fedward import diseases
from fedward_deploy import api
from harness import TABLES, command, table_data
from made_up import TIMED, YES_NO, registry

SEED, SITES, ROUNDS = 2027, 4, 5


def visits(folder, patients):
    diseases.synthesise("ms", folder / "visits.csv", patients=patients, seed=SEED)
    (folder / "study.yaml").write_text("extends: ms\nendpoint: {rule: edss, horizons: [365, 730], confirm_days: 180}")
    return folder / "study.yaml", folder / "visits.csv"


def modalities(folder, patients):
    study, data = table_data(folder, patients)
    kept = {key: value for key, value in yaml.safe_load(TABLES).items() if key not in ("sites", "alignment", "fusion")}
    study.write_text(yaml.safe_dump(kept | {"kind": "horizontal", "endpoint": {"label": "label"}}))
    return study, data


# How to make a study and its data, and the usual number of patients.
KINDS = {
    "table": (partial(registry, endpoint=YES_NO, seed=SEED), 2000),
    "survival": (partial(registry, endpoint=TIMED, seed=SEED), 2000),
    "visits": (visits, 517),
    "modalities": (modalities, 2000),
}


def cpu_seconds(action):
    before = time.process_time() + sum(os.times()[2:4])
    action()
    return time.process_time() + sum(os.times()[2:4]) - before


def as_commands(study, data, out):
    def run(*words):
        return partial(subprocess.run, command("fedward", *words), check=True, stdout=subprocess.DEVNULL)

    def simulate(task, *more):
        layout = "--sites", SITES, "--policy", "default"
        return run("simulate", study, "--data", data, "--out", out / task, "--task", task, *layout, *more)

    model = out / "train" / "model"
    return {
        "check": run("check", study, "--data", data),
        "describe": simulate("describe"),
        "train": simulate("train", "--rounds", ROUNDS),
        "validate": simulate("validate", "--model", model),
        "predict --explain": run("predict", model, "--data", data, "--out", out / "risks.csv", "--explain"),
        "evaluate": run("evaluate", model, "--data", data, "--out", out / "report"),
        "recalibrate": run("recalibrate", model, "--data", data, "--out", out / "copy"),
        "export": run("export", model, "--out", out / "model.onnx"),
    }


def in_python(study, data, out):
    def simulate(task, **more):
        return partial(
            api.simulate, api.load_study(study), data, out / task, sites=SITES, policy="default", task=task, **more
        )

    model = partial(api.load_model, out / "train" / "model")
    return {
        "describe": simulate("describe"),
        "train": simulate("train", rounds=ROUNDS),
        "validate": simulate("validate", model=out / "train" / "model"),
        "predict --explain": lambda: api.predict(model(), data, explain=True),
        "evaluate": lambda: api.evaluate(model(), data, out / "report"),
        "recalibrate": lambda: api.recalibrate(model(), data, out / "copy"),
        "export": lambda: api.export(model(), out / "model.onnx"),
    }


def times(make, patients):
    with tempfile.TemporaryDirectory() as scratch:
        study, data = make(Path(scratch), patients=patients)
        return {
            (step, way.__name__): cpu_seconds(action)
            for way in (as_commands, in_python)
            for step, action in way(study, data, Path(tempfile.mkdtemp(dir=scratch))).items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    chosen = parser.parse_args().kinds
    if unknown := set(chosen) - set(KINDS):
        parser.error(f"no such kind: {unknown.pop()}")
    os.environ["FEDWARD_LOG_LEVEL"] = "ERROR"
    import fedward.export.onnx_file  # Python's times leave out the loading of libraries
    import fedward.reports.report  # noqa: F401

    for name in chosen or KINDS:
        make, size = KINDS[name]
        usual, larger = times(make, size), times(make, 10 * size)
        print(f"\n{name}: {size:,} and {10 * size:,} patients")
        for (step, way), first in usual.items():
            second = larger[step, way]
            print(f"  {step:<19}{way:<13}{first:6.1f}{second:7.1f}   growth {second / first:4.1f}", flush=True)


if __name__ == "__main__":
    main()
