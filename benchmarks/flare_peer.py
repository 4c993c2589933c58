"""NVIDIA FLARE's side of `table_run`. It runs in FLARE's own environment, which has no fedward.

    python flare_peer.py FOLDER

It provisions a project with mutual TLS on loopback, starts a server and a client for each FOLDER/SITE.npz, and submits
a FedAvg job, whose server writes FOLDER/model.npy. For speed, a site trains in NumPy
within an executor, with no script to poll, and the waits between tasks are cut from 0.5 or 2 seconds to POLL.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.workflows.fedavg import FedAvg

POLL = 0.02
ADMIN = "admin@example.org"


class LogisticStep(Executor):
    """One full-batch step of logistic regression, as our sites take in a round."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self._data = folder, None

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        self._data = self._data or dict(np.load(Path(self.folder, f"{fl_ctx.get_identity_name()}.npz")))
        x, y, weights = self._data["x"], self._data["y"], np.array(from_shareable(shareable).data["weights"])
        weights = weights + x.T @ (y - 1 / (1 + np.exp(-x @ weights))) / len(y)
        return DXO(DataKind.WEIGHTS, {"weights": weights}, {MetaKey.NUM_STEPS_CURRENT_ROUND: len(y)}).to_shareable()


class Averaging(FedAvg):
    """It saves only the last round's model."""

    def __init__(self, folder, inputs, sites, rounds):
        start = {"weights": np.zeros(inputs)}
        super().__init__(num_clients=sites, num_rounds=rounds, persistor_id="", model=start, task_check_period=POLL)
        self.folder = folder

    def save_model(self, model):
        if self.current_round == self.num_rounds - 1:
            np.save(draft := Path(self.folder, "draft.npy"), model.params["weights"])
            draft.rename(draft.with_name("model.npy"))


def provision(folder, sites, port):
    from nvflare.lighter.impl.cert import CertBuilder
    from nvflare.lighter.impl.signature import SignatureBuilder
    from nvflare.lighter.impl.static_file import StaticFileBuilder
    from nvflare.lighter.impl.workspace import WorkspaceBuilder
    from nvflare.lighter.provision import prepare_project
    from nvflare.lighter.provisioner import Provisioner

    members = [
        {"name": "localhost", "type": "server", "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": site, "type": "client"} for site in sites),
    ]
    project = {"api_version": 3, "name": "peer", "participants": [member | {"org": "peer"} for member in members]}
    builders = [WorkspaceBuilder(), StaticFileBuilder(config_folder="config"), CertBuilder(), SignatureBuilder()]
    Provisioner(str(folder), builders).provision(prepare_project(project))
    kits = folder / "peer" / "prod_00"
    resources = kits / "localhost" / "local" / "resources.json.default"
    resources.write_text(resources.read_text().replace("/tmp/nvflare", str(folder)))
    return kits


def write_job(job, folder, sites, rounds):
    (config := job / "app" / "config").mkdir(parents=True)
    (job / "app" / "custom").mkdir()
    (job / "app" / "custom" / "flare_peer.py").write_bytes(Path(__file__).read_bytes())
    inputs = np.load(folder / f"{sites[0]}.npz")["x"].shape[1]
    arguments = {"folder": str(folder), "inputs": inputs, "sites": len(sites), "rounds": rounds}
    workflow = {"id": "averaging", "path": "flare_peer.Averaging", "args": arguments}
    executor = {"tasks": ["train"], "executor": {"path": "flare_peer.LogisticStep", "args": {"folder": str(folder)}}}
    files = {
        job / "meta.json": {"name": "peer", "min_clients": len(sites), "deploy_map": {"app": ["@ALL"]}},
        config / "config_fed_server.json": {"server": {"task_request_interval": POLL}, "workflows": [workflow]},
        config / "config_fed_client.json": {"default_task_fetch_interval": POLL, "executors": [executor]},
    }
    for path, fields in files.items():
        path.write_text(json.dumps({"format_version": 2} | fields))


def start(kit, role, *settings):
    """As the kit's start script does, without its pauses."""
    command = [
        sys.executable,
        "-m",
        f"nvflare.private.fed.app.{role}.{role}_train",
        "-m",
        kit,
        "-s",
        f"fed_{role}.json",
    ]
    return subprocess.Popen([*command, "--set", "secure_train=true", "org=peer", "config_folder=config", *settings])


def main(folder):
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    task, sites = json.loads((folder / "task.json").read_text()), sorted(path.stem for path in folder.glob("*.npz"))
    os.chdir(folder)
    kits = provision(folder / "project", sites, task["port"])
    write_job(folder / "job", folder, sites, task["rounds"])
    running = [start(kits / "localhost", "server"), *(start(kits / site, "client", f"uid={site}") for site in sites)]
    try:
        with closing(new_secure_session(ADMIN, str(kits / ADMIN), timeout=600)) as session:
            while len(session.get_system_info().client_info) < len(sites):
                if any(process.poll() is not None for process in running):
                    raise RuntimeError("One of FLARE's processes has stopped.")
                time.sleep(0.1)
            session.monitor_job(session.submit_job(str(folder / "job")))
    finally:
        for process in running:
            process.kill()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
