"""A whole run of the `ms` study at ten sites, from the start of the first process to the model on the disk.

Ours is `fedward simulate`, with TLS and the encrypted sum. Its time also holds what the peers leave out: partitioning,
enrolment, the ledger, calibration and evaluation. `ours_to_exit` adds what follows the server's model: a copy for each
site, and twelve reports. The peers (flower_peer.py) get the same sites' data partitioned, and the study's model,
rounds, sampling, PGD, clipping and noise. Every process has one thread.

`ms_run` is against Flower's gRPC server and client. Like ours, they are forked from a process that did their imports.
`ms_run_superlink` is against a stock SuperLink and SuperNodes. They start a process for each message, so both sides
take one turn of SUPERLINK_ROUNDS rounds. A short run favours the peer, since most of our time is then start and finish.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from opacus.layers import DPLSTM
from torch.nn.utils import parameters_to_vector

from fedward import diseases
from fedward.inputs.visits.windows import read_windows
from fedward.privacy.plan import make_plan, training_of
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.schema import PREDICTOR
from fedward_deploy.fork_server import ForkServer, Job
from fedward_deploy.partition import Layout, partition
from fedward_deploy.simulate import free_port
from fedward_server.fedavg import damping
from flower_peer import wait_for
from padded_model import peer_model

PATIENTS = {"small": 517, "large": 2068}
TURNS = {"small": 2, "large": 1}
SUPERLINK_ROUNDS = 3
# The whole deep model is trained, however few the patients, and both sides keep one clip.
SETTINGS = ["model.deep_patients=0", "training.clip=0.5"]
BIN = Path(sys.executable).parent

APP = """
[project]
name = "peer"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedward"
[tool.flwr.app.components]
serverapp = "app:server_app"
clientapp = "app:client_app"
[tool.flwr.app.config]
folder = {folder}
"""


def write_task(folder, data, rounds):
    study = load_study("ms", SETTINGS)
    shards = partition(study, data, Mapping(), folder / "shards", Layout()).values()
    samples, plan = read_windows(study, data, Mapping()).samples, make_plan(study, rounds)
    noise = plan.run_noise(PREDICTOR) * len(shards) ** 0.5 / (samples.patients().max() * (1 - study.split.test))
    task = {
        "settings": SETTINGS,
        "rounds": rounds,
        "noise": plan[training_of(PREDICTOR)].noise,
        "learning_rate": study.training.learning_rate * damping(noise, study.training, rounds),  # as our server does
        "shards": [(str(path), mapping.model_dump(mode="json")) for path, mapping in shards],
    }
    (folder / "task.json").write_text(json.dumps(task))
    model = peer_model(study, samples.take(np.arange(1)), DPLSTM)
    np.save(folder / "start.npy", parameters_to_vector(model.parameters()).detach().numpy())
    return len(shards)


def grpc(folder, sites):
    address, log = f"127.0.0.1:{free_port()}", str(folder / "peer.log")
    clients = [Job("flower_peer", ["client", str(folder), address, str(site)], log) for site in range(sites)]
    with closing(ForkServer(["flower_peer", "torch._dynamo"])) as forks:
        forks.run([Job("flower_peer", ["server", str(folder), address], log), *clients])


def superlink(folder, sites):
    first, *ports = low_ports(1 + sites)
    address, app = f"127.0.0.1:{first}", folder / "app"
    app.mkdir(exist_ok=True)
    (app / "app.py").write_text("import flower_peer as p\nclient_app = p.client_app\nserver_app = p.server_app\n")
    (app / "pyproject.toml").write_text(APP.format(folder=json.dumps(str(folder))))
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "peer"\n[superlink.peer]\naddress = "{address}"\ninsecure = true\n'
    )
    with ExitStack() as stack, (folder / "peer.log").open("ab") as log:

        def start(program, *arguments):
            process = psutil.Popen([BIN / program, *map(str, arguments)], stdout=log, stderr=log)
            stack.callback(stop, process)
            return process

        local = ["--insecure", "--host", "127.0.0.1", "--port"]
        start("flower-superlink", *local, address.split(":")[1], "--disable-runtime-dependency-installation")
        wait_for(address)
        nodes = [
            start("flower-supernode", *local, port, "--superlink", address, "--node-config", f"site={site}")
            for site, port in enumerate(ports)
        ]
        run = start("flwr", "run", app, "peer", "--stream")
        while all(process.poll() is None for process in (run, *nodes)) and not (folder / "model.npy").exists():
            time.sleep(0.1)


def low_ports(count):
    """Free ports below those of outgoing connections, one of which could take a port before its SuperNode starts."""
    found = []
    for port in range(20_000, 32_768):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
        if len(found) == count:
            return found
    raise OSError("There are too few free ports.")


def stop(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextmanager
def row(size, *, run_peer, rounds=None, turns=None):
    rounds = rounds or load_study("ms", SETTINGS).training.rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), Path(scratch, "visits.csv")
        diseases.synthesise("ms", data, patients=PATIENTS[size], seed=0)
        sites = write_task(folder, data, rounds)

        fields = {"patients": PATIENTS[size], "rounds": rounds, "turns": turns or TURNS[size], "warm_up": False}

        def ours():
            out, start = Path(tempfile.mkdtemp(dir=folder)), time.time()
            command = [BIN / "fedward", "simulate", "ms", "--data", data, "--out", out, "--rounds", str(rounds)]
            subprocess.run([*command, *(f"--set={s}" for s in SETTINGS)], check=True, stdout=subprocess.DEVNULL)
            fields.setdefault("ours_to_exit", []).append(round(time.time() - start, 1))
            (model,) = out.glob("server/runs/ms/*/model/model.json")
            return model.stat().st_mtime - start

        def peer():
            (folder / "model.npy").unlink(missing_ok=True)
            environment = {"PYTHONPATH": str(Path(__file__).parent), "FLWR_HOME": scratch}
            with patch.dict(os.environ, environment, PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}"):
                start = time.time()
                run_peer(folder, sites)
            if not (folder / "model.npy").exists():
                raise RuntimeError(f"The peer made no model.\n{(folder / 'peer.log').read_text()}")
            return (folder / "model.npy").stat().st_mtime - start

        yield ours, peer, fields


ROWS = {
    "ms_run": partial(row, run_peer=grpc),
    "ms_run_superlink": partial(row, run_peer=superlink, rounds=SUPERLINK_ROUNDS, turns=1),
}
