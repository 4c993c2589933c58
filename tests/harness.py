"""Small federations for tests: the real folders and handlers, through a direct grid or through real processes."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from fedward import diseases
from fedward.enrolment.kit import SiteRequest
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward_client.policy import Proposal
from fedward_client.service import Responder
from fedward_client.storage.folder import SiteFolder
from fedward_deploy.partition import Layout, partition
from fedward_deploy.simulate import free_port
from fedward_proto import link
from fedward_server.audit import AuditLog
from fedward_server.federation import Federation, nodes
from fedward_server.folder import ServerFolder
from fedward_server.runs import choose_run
from fedward_server.tasks.train import Coordinator

SMALL_MS = ["model.width=8", "model.heads=2", "model.feed_forward=8", "model.deep_patients=0"]
SMALL_MS += ["training.pgd.steps=1", "training.rounds=2"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}

TABLES = """
name: tables
event_rate: 0.4
sample_key: eye
modalities:
  left: {kind: table, numeric: {a: {centre: 0, scale: 1}, b: {centre: 0, scale: 1}}}
  right: {kind: table, numeric: {c: {centre: 0, scale: 1}}}
sites: [{holds: [left]}, {holds: [left]}, {holds: [right, labels]}]
alignment: {max_patients: 400, max_samples: 800}
privacy: {epsilon: 3, samples_per_patient: 2}
training: {rounds: 4}
fusion: {training: {rounds: 2}}
"""


def command(program, *arguments):
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def ms_data(folder, patients=90):
    diseases.synthesise("ms", folder / "visits.csv", patients=patients, seed=1)
    return folder / "visits.csv"


def table_data(folder, patients=300):
    """The study file and data of a vertical study that needs no backbone. The tables overlap in part."""
    random, data = np.random.default_rng(0), folder / "data"
    data.mkdir(parents=True)
    rows = pd.DataFrame({"patient_id": np.repeat([f"patient-{n:05}" for n in range(patients)], 2)})
    rows["eye"] = ["OD", "OS"] * patients
    rows["label"] = (random.random(len(rows)) < 0.4).astype(int)
    for column in "abc":
        rows[column] = (random.normal(size=len(rows)) + 1.2 * (rows["label"] - 0.4)).round(3)
    for name, columns in {"labels": ["label"], "left": ["a", "b"], "right": ["c"]}.items():
        known = rows["patient_id"].drop_duplicates().sample(frac=0.9, random_state=random)
        table = rows.loc[rows["patient_id"].isin(known), ["patient_id", "eye", *columns]]
        table.sample(frac=1, random_state=random).to_csv(data / f"{name}.csv", index=False)
    (folder / "tables.yaml").write_text(TABLES)
    return folder / "tables.yaml", data


class DirectGrid(link.Mailboxes):
    """Calls each site's handlers in this process, and records all that passes. Sites in `down` are lost."""

    def __init__(self, network):
        super().__init__(nodes(network.charter).values(), patience=0)
        self.names = {node: site for site, node in nodes(network.charter).items()}
        self.responders = {site: Responder(network.sites[site], network.study.name) for site in self.names.values()}
        self.down, self.traffic = set(), []

    def lost(self, node):
        return self.names[node] in self.down

    def get_node_ids(self):
        return [node for node in self.names if not self.lost(node)]

    def answer(self, site, request):
        """Override this to interfere. None is no answer."""
        return self.responders[site](request)

    def pull_messages(self, message_ids):
        for node, site in self.names.items():
            while site not in self.down and (message := self.next_for(node, 0)):
                if (reply := self.answer(site, link.unwrap(message))) is None:
                    break
                self.traffic.append((site, link.unwrap(message), reply))
                self.deliver(node, link.client_app(lambda _, reply=reply: reply)(message))
        return super().pull_messages(message_ids)


class Network:
    """An enrolled server and sites under one folder."""

    def __init__(self, root, study, data, *, sites=None, overrides=(), address=None, **approval):
        self.root, self.study = root, load_study(study, overrides)
        self.shards = partition(self.study, data, Mapping(), root / "shards", Layout(sites=sites))
        self.server = ServerFolder.create(root / "server", address or f"127.0.0.1:{free_port()}")
        self.sites = {name: SiteFolder.create(root / name, name) for name in self.shards}
        self.enrol(self.study, **approval)

    def enrol(self, study, **approval):
        self.study = study
        self.server.enrol(study, [SiteRequest.read(site.request) for site in self.sites.values()])
        for name in self.sites:
            self.join(name, **approval)

    @classmethod
    def ms(cls, root, *, sites=3, overrides=(), patients=90, **approval):
        return cls(root, "ms", ms_data(root, patients), sites=sites, overrides=[*SMALL_MS, *overrides], **approval)

    @classmethod
    def tables(cls, root, **options):
        return cls(root, *table_data(root), **options)

    @property
    def charter(self):
        return self.server.enrolment(self.study.name).charter

    def join(self, name, *, allow_exact=False, allow_shared_noise=False, **approval):
        kit = self.server.kit(self.study.name, name)
        proposal = Proposal.of(self.sites[name], kit, *self.shards[name], **approval)
        proposal.accept(
            allow_exact=allow_exact, allow_shared_noise=allow_shared_noise, confirm=[q.name for q in proposal.questions]
        )

    def coordinator(self, grid=None, *, rounds=None, new_run=False, start_from=None, **more):
        state = choose_run(self.server, self.charter, rounds=rounds, new_run=new_run, start_from=start_from, **more)
        federation = Federation(grid or DirectGrid(self), self.charter, state.id, AuditLog(self.server.path))
        name = self.study.name
        return Coordinator(federation, state, self.server.runs(name) / state.id, self.server.assets(name))

    def train(self, grid=None, **options):
        """A whole run through the direct grid. Returns the folder of its results."""
        coordinator = self.coordinator(grid, **options)
        coordinator.conduct()
        return coordinator.folder


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
