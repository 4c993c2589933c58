"""Seconds that each command takes, start-up included, on a synthetic MS cohort of the usual size and ten times it."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("fedward"), *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main():
    for arguments in (["--help"], ["privacy", "ms"]):
        print(f"{' '.join(arguments):<24}{seconds(*arguments):6.1f}")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "run", "model")
        for patients in (517, 5170):
            data = Path(scratch, f"{patients}.csv")
            times = {"synth": seconds("synth", "ms", "--out", data, "--patients", patients, "--seed", 11)}
            if not model.exists():
                seconds("simulate", "ms", "--data", data, "--out", model.parent, "--sites", 1, "--rounds", 1)
            times["check"] = seconds("check", "ms", "--data", data)
            for name in ("predict", "evaluate"):
                times[name] = seconds(name, model, "--data", data, "--out", Path(scratch, f"{name}-{patients}"))
            for name, taken in times.items():
                print(f"{name:<10}{patients:>5} patients{taken:6.1f}")


if __name__ == "__main__":
    main()
