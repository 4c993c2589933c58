"""What must hold after any run, whatever went wrong in it. Read from the server's folder and from each ledger."""

import sqlite3
from collections import defaultdict
from contextlib import closing

from fedward.privacy.ledger import Ledger
from fedward.privacy.plan import RESIDUALS, make_plan, training_of
from fedward.study.schema import FUSION, LABELS
from fedward_server.audit import AuditLog
from fedward_server.checkpoint import FILE, Checkpoint

CHARGED_AS = {
    "size": "size/{block}",
    "train": "training/{block}",
    "residuals": "residuals",
    **{name: name for name in ("spread", "profile", "tested", "ranks", "bins")},
    "review": LABELS,
}
RESTORED = {"restored": True}  # stands among the events where the server's folder was put back
_DIGEST = 64


def state_of(network):
    (path,) = network.server.runs(network.study.name).glob(f"*/{FILE}")
    return Checkpoint.load(path.parent)


def releases(site):
    """The requests that a site was charged for, by mechanism."""
    found = defaultdict(list)
    with closing(sqlite3.connect(site.ledger.path)) as db:
        for name, request in db.execute("SELECT name, request FROM releases"):
            found[name].append(request)
    return found


def events_of(network):
    return list(AuditLog(network.server.path).events(state_of(network).id))


def applied_rounds(events, block):
    """The lines of a block's rounds. A restored server may make the last one again, from the same weights."""
    found, may_repeat = [], False
    for event in events:
        if event == RESTORED:
            may_repeat = True
        elif block in event.get("blocks", ()):
            if may_repeat and found and found[-1]["round"] == event["round"]:
                found.pop()
            found.append(event)
            may_repeat = False
    return found


def check(network, *, events=None, restored=None):
    """A restore erases records, so the caller gives them.

    `events` is all that the server ever logged. `restored` has the true `releases` of each site that was restored.
    """
    study, state, restored = network.study, state_of(network), restored or {}
    plan, events = make_plan(study, state.rounds), events or events_of(network)
    charged = {name: releases(site) for name, site in network.sites.items()} | restored
    abandoned = {int(step.split()[1]) for step in state.abandoned if step.startswith("train ")}

    # The run completed, and every site has the server's model and no per-patient file.
    # Only shared noise may abandon a step, and only a restored site goes without the model.
    assert study.privacy.noise == "shared" or not state.abandoned
    assert state.summary["rounds_completed"] == state.rounds - len(abandoned)
    if study.recalibrate and not any(step.startswith(RESIDUALS) for step in state.abandoned):
        assert state.summary["calibrated"], "Every step of the calibration was made, and the summary denies it."
    assert state.delivered == [site for site in state.members if site not in restored]
    weights = (network.server.runs(study.name) / state.id / "model" / "weights.safetensors").read_bytes()
    for site in map(network.sites.get, state.delivered):
        assert (site.results(study.name, state.id) / "model" / "weights.safetensors").read_bytes() == weights
    for site in map(network.sites.get, state.members):
        assert not [path for path in site.work(study.name).rglob("*") if path.is_file()]

    # Each round was applied once. The sites agree: a request's digest covers its round and its weights, so a round
    # that was lost or applied twice would change the number of different ones. An abandoned one may have reached none.
    for block in study.blocks():
        rounds = plan[training_of(block)].releases
        applied = applied_rounds(events, block)
        assert [line["round"] for line in applied] == list(range(1, rounds + 1))
        empty = {line["round"] for line in applied if not line["sites"]}
        assert empty == abandoned, f"Rounds {empty} were abandoned, and the summary has {state.abandoned}."
        requests = {request for found in charged.values() for request in found[training_of(block)]}
        assert rounds - len(abandoned) <= len(requests) <= rounds, f"{len(requests)} requests for {rounds} rounds."
    if FUSION in study.blocks():
        assert all(state.sites[block] == network.charter.sites_of(block) for block in study.blocks())

    # Whatever reached the server was charged, and nothing was charged twice.
    received = defaultdict(set)
    for event in (event for event in events if event.get("received") in CHARGED_AS):
        for site in event.get("bytes", ()):
            received[site, CHARGED_AS[event["received"]].format_map(event)].add((event.get("round"), event.get("step")))
    assert received
    for (site, name), rounds in received.items():
        # Under shared noise a second digest follows, of the key and the sizes. Another key is no other step.
        steps = {request[:_DIGEST] for request in charged[site][name]}
        assert len(rounds) <= len(charged[site][name]) == len(steps), (site, name, charged[site][name])

    # No ledger is damaged, or over the run's budget or its cap.
    for name, site in network.sites.items():
        ledger = Ledger(site.ledger.path)
        labels = plan.labels.pure_epsilon or 0 if LABELS in network.charter.roster[name].holds else 0
        for dataset, cap in ledger.caps().items():
            assert ledger.spent(dataset) <= min(cap, plan.epsilon() + labels + 1e-6)
        for mechanism in plan.mechanisms:
            assert len(charged[name][mechanism.name]) <= mechanism.releases
