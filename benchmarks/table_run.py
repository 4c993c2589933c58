"""A whole run of examples/heart.yaml at its four hospitals, from the first process to the model on the disk.

It needs two variables: HEART_CSV, the table of examples/prepare_heart.py, and FLARE_PYTHON, the interpreter of an
environment with `nvflare`. The large input has each patient ten times.

Ours is `fedward simulate`, with TLS, privacy and the encrypted sum. The peer (flare_peer.py) has TLS alone, and gets
each site's inputs already read and scaled. Both times hold the making of certificates. The CPU seconds are of all
processes: ours until they exit, after their reports, and the peer's until its model is written.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from fedward.inputs.visits.windows import read_windows
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from ms_run import BIN, low_ports, stop

STUDY = Path(__file__).parents[1] / "examples" / "heart.yaml"
COPIES = {"small": 1, "large": 10}
ROUNDS = 20
NEEDS = {"table_run": ("HEART_CSV", "FLARE_PYTHON")}


def write_table(path, copies):
    table = pd.read_csv(os.environ["HEART_CSV"], dtype=str)
    table = pd.concat(table.assign(patient_id=table["patient_id"] + f"-{copy}") for copy in range(copies))
    table.to_csv(path, index=False)
    return table.set_index("patient_id")["site"]


def cpu_seconds(process):
    """With its children, both those that have ended and those that still run."""
    total = 0.0
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


@contextmanager
def row(size):
    with tempfile.TemporaryDirectory() as scratch:
        sites = write_table(data := Path(scratch, "heart.csv"), COPIES[size])
        samples = read_windows(load_study(STUDY), data, Mapping()).samples
        x, site_of = samples.inputs()[:, 0], sites[samples.keys["patient_id"]].to_numpy()  # the last column is all 1
        fields = {"patients": len(samples), "rounds": ROUNDS, "turns": 3, "warm_up": False}

        def ours():
            out, start, before = Path(tempfile.mkdtemp(dir=scratch)), time.time(), cpu_seconds(psutil.Process())
            command = [BIN / "fedward", "simulate", STUDY, "--data", data, "--site-column", "site", "--out", out]
            subprocess.run([*command, "--rounds", str(ROUNDS)], check=True, stdout=subprocess.DEVNULL)
            fields["ours_cpu"] = cpu_seconds(psutil.Process()) - before
            (model,) = out.glob("server/runs/heart/*/model/model.json")
            return model.stat().st_mtime - start

        def peer():
            folder = Path(tempfile.mkdtemp(dir=scratch))
            for site in set(site_of):
                np.savez(folder / site, x=x[site_of == site], y=samples.label[site_of == site])
            (folder / "task.json").write_text(json.dumps({"port": low_ports(1)[0], "rounds": ROUNDS}))
            script, model = shutil.copy(Path(__file__).with_name("flare_peer.py"), folder), folder / "model.npy"
            with (folder / "peer.log").open("wb") as log:
                start = time.time()
                process = psutil.Popen([os.environ["FLARE_PYTHON"], script, folder], stdout=log, stderr=log)
            try:
                while not model.exists():
                    if process.poll() is not None:
                        raise RuntimeError(f"The peer made no model.\n{(folder / 'peer.log').read_text()}")
                    time.sleep(0.1)
                fields["peer_cpu"] = cpu_seconds(process)
            finally:
                stop(process)
            fields["peer_accuracy"] = f"{np.mean((x @ np.load(model) > 0) == samples.label):.3f}"
            return model.stat().st_mtime - start

        yield ours, peer, fields


ROWS = {"table_run": row}
