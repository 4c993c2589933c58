"""A seeded fault campaign against real processes.

    python tests/faults/campaign.py                # every part; needs what machines.py lists
    python tests/faults/campaign.py ms slow-site   # some parts; several such commands can run side by side
    python tests/faults/campaign.py --short        # a few kills, on loopback

The parts ms, shared and tables put every random fault in every phase of that study. The seed fixes the faults and their
order; the scheduler decides the rest. The other parts are the restores and slow lines of scripts.py.
"""

# ruff: noqa: E402
import argparse
import itertools
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1])]
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "no_grpc_proxy": "127.0.0.1,10.213.0.1"}
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

from faults import forked
from faults.scripts import SCRIPTS
from faults.trial import SITES, Trial, one_run

COMMON = ["open", "size", "key", "train", "decrypt", "residuals", "profile", "ranks", "bins", "exact", "finish"]
PHASES = {
    "ms": COMMON,
    "shared": COMMON,
    "tables": [*COMMON, "offer", "answer", "assign", "accept", "review", "label", "evidence_key", "evidence", "fuse"],
}
SHORT = ["ms", "tables"]
ROLES = ["server", "holder", "site"]
SETTINGS = ["training.rounds=4", "federation.patience=3", "federation.deadline=60"]
MOST_RUNS = 60


@dataclass(frozen=True)
class Fault:
    kind: str
    role: str
    phase: str
    late: bool  # once the work is done and before its result is passed on or saved; otherwise just after the request
    seconds: float  # half of them outlast the server's patience


def schedule(study, seed, *, short):
    chance = random.Random(f"{study} {seed}")

    def fault(kind, role, phase, late=None):
        seconds = chance.choice([chance.uniform(0, 1), chance.uniform(4, 6)])
        return Fault(kind, role, phase, chance.random() < 0.5 if late is None else late, seconds + (kind != "kill"))

    if short:
        return [fault("kill", role, phase) for role in ROLES for phase in ["train", chance.choice(PHASES[study])]]
    faults = [fault("kill", *case) for case in itertools.product(ROLES, PHASES[study], [False, True])]
    for phase in PHASES[study]:
        faults += [fault("disk", role, phase, False) for role in ("server", chance.choice(ROLES[1:]))]
        faults += [fault(kind, chance.choice(ROLES), phase) for kind in ("partition", "loss", "delay")]
    faults.append(Fault("partition", "server", "train", False, 80))  # until both ends drop their connections
    return chance.sample(faults, len(faults))


class RandomTrial(Trial):
    """It takes from `pending` each fault whose phase comes up, and restarts whatever stops."""

    def __init__(self, network, hosts, *, pending, chance):
        super().__init__(network, hosts)
        self.pending, self.chance = pending, chance

    def react(self, report, speaker, resume):
        fault, host = self.choose(report.point, report.phase, speaker)
        if fault and (fault.late or fault.kind != "kill"):
            self.inject(fault, host)
        resume()
        if fault and not fault.late and fault.kind == "kill":
            time.sleep(self.chance.uniform(0, 0.03))
            self.inject(fault, host)

    def check(self, logs):
        super().check(logs)
        assert "Refused a request" not in logs

    def choose(self, point, phase, speaker):
        """A host has one fault at a time. Different hosts' faults overlap."""
        hosts = {"server": ["server"], "holder": [self.holder], "site": [s for s in SITES if s != self.holder]}
        for fault in self.pending:
            if fault.phase == phase and fault.late == (point != "sent"):
                free = [host for host in hosts[fault.role] if host not in self.timers]
                if free := [host for host in free if point != "answered" or host == speaker]:
                    return fault, self.chance.choice(free)
        return None, None

    def inject(self, fault, host):
        self.pending.remove(fault)
        self.injected[f"{fault.kind} {fault.role}"] += 1
        if fault.kind == "kill":
            forked.kill(self.running[host])
            undo = partial(self.start, host)
        else:
            getattr(self.hosts, fault.kind)(host)
            self.server_disk_was_full |= (fault.kind, host) == ("disk", "server")
            undo = partial(self.hosts.heal, fault.kind, host)
        self.timers[host] = time.monotonic() + fault.seconds, undo


def campaign(part, seed, *, short):
    if script := SCRIPTS.get(part):
        runs = [one_run(script.study, script.settings, partial(script.trial, cues=script.cues))]
        print(f"{part}: passed", file=sys.stderr)
    else:
        pending, runs = schedule(part, seed, short=short), []
        trial = partial(RandomTrial, pending=pending, chance=random.Random(seed))
        while pending:
            assert len(runs) < MOST_RUNS, f"These faults never came up: {pending}"
            runs.append(one_run(part, SETTINGS, trial, loopback=short))
            print(f"{part}: run {len(runs)} passed {runs[-1][0].total()} faults; {len(pending)} to go", file=sys.stderr)
    kinds, effects = (sum(counts, Counter()) for counts in zip(*runs, strict=True))
    return {"runs": len(runs), "faults": kinds.total(), "kinds": dict(sorted(kinds.items())), "effects": effects}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"Default: all of {', '.join([*PHASES, *SCRIPTS])}.")
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    known = [*PHASES] if given.short else [*PHASES, *SCRIPTS]
    if unknown := set(given.parts) - set(known):
        parser.error(f"No part {', '.join(sorted(unknown))}. Choose from {', '.join(known)}.")
    parts = given.parts or (SHORT if given.short else known)
    with tempfile.TemporaryDirectory(prefix="fedward-state-") as state:
        os.environ["XDG_STATE_HOME"] = state  # for the servers' records of withdrawn certificates
        print(json.dumps({part: campaign(part, given.seed, short=given.short) for part in parts}, indent=1))
