"""A server that was restored from a backup is behind its sites, which have been charged for the steps since.

Asking for those again would spend the budget twice. Each site keeps the last weights that it was sent, so the server
carries on from the furthest of them. Only the momentum and the calibration's running estimate of its error are lost.
"""

import json
import logging
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from fedward.privacy.plan import RESIDUALS, training_of
from fedward.training.build import build
from fedward.training.deep_path import as_trained
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server import fedavg
from fedward_server.checkpoint import calibration_step

if TYPE_CHECKING:
    from fedward_server.tasks.train import Coordinator

_ORDER = ["", "train", "evidence", "residuals", "spread", "bins", "finish"]

log = logging.getLogger("fedward")


def catch_up(run: "Coordinator") -> None:
    state, federation = run.state, run.federation
    for block, sites in state.sites.items():
        asked = federation.ask(sites, Request(task="latest", block=block))
        replies = federation.replies(asked, need=0, check=partial(_weights, run, block))
        furthest = max(replies.values(), key=lambda reply: _place(reply.latest), default=Reply())
        latest, due = furthest.latest, _next(run, block)
        if len(sites) > 1 and latest.task != "finish" and any(reply.gave_exact for reply in replies.values()):
            _keep_exact_closed(run)
        if run.shared and latest.key.holder and _place(latest) >= _place(due):
            begun = f"{latest.task} {codec.ordinal(latest)}"
            if state.opening.get("step") != begun:  # under another key, the step would be charged and opened again
                state.opening = {"step": begun, "holder": latest.key.holder}
        if _place(latest) <= _place(due):
            continue
        state.abandoned += [step for step in latest.abandoned if step not in state.abandoned]
        step = f"{latest.task} {number}" if (number := codec.ordinal(latest)) else latest.task
        log.warning("The sites have got further than this folder, to the step '%s'. The run carries on there.", step)
        state.linear_only = latest.linear_only
        for name, weights in _weights(run, block, "", furthest).items():
            fedavg.start(state.arrays, name, weights)
            done = latest.round - 1 if latest.task == "train" else run.plan[training_of(name)].releases
            state.rounds_done[name] = done
        if latest.task in ("residuals", "spread", "bins", "finish"):
            state.intercept, run.baseline = latest.intercept, np.array(latest.baseline)
            steps = latest.step if latest.task == "residuals" else run.plan[RESIDUALS].releases
            state.steps_done += [calibration_step(step) for step in range(steps)]
            made = sum(f"{RESIDUALS} {step}" not in state.abandoned for step in range(steps))
            state.arrays[f"{run.last}/corrections"] = np.array([float(made * run.study.recalibrate)])
        if latest.task == "finish":
            state.summary = json.loads(latest.summary)
            state.abandoned = state.summary.get("abandoned", [])
            state.steps_done.append("evaluate")
        state.save(run.folder)
        federation.audit.write(state.id, {"caught_up": step, "block": block})


def _keep_exact_closed(run: "Coordinator") -> None:
    """If this folder never asked for the exact results, it cannot know which sites were in the sum that was opened."""
    if not any(event.get("sent") == "exact" for event in run.federation.audit.events(run.state.id)):
        log.warning("The report will have no exact test results. Their sum may have been opened before the restore.")
        run.state.allow_exact = []
        run.state.save(run.folder)


def _next(run: "Coordinator", block: str) -> Request:
    """The step that the checkpoint would ask for."""
    state, plan = run.state, run.plan
    if "evaluate" in state.steps_done:
        return Request(task="finish")
    if (done := state.rounds_done.get(block, 0)) < plan[training_of(block)].releases:
        return Request(task="train", round=done + 1)
    if block != run.last:
        return Request(task="evidence")
    left = [step for step in range(plan[RESIDUALS].releases) if calibration_step(step) not in state.steps_done]
    return Request(task="residuals", step=left[0]) if left and run.study.recalibrate else Request(task="bins")


def _place(request: Request) -> tuple[int, int]:
    return _ORDER.index(request.task) if request.task in _ORDER else 0, codec.ordinal(request)


def _weights(run: "Coordinator", block: str, _: str, reply: Reply) -> dict[str, np.ndarray]:
    """Of the block or, in a finished model, of every block. What has another shape is refused."""
    if not _place(latest := reply.latest)[0]:
        return {}
    codec.check_request(latest)
    study = as_trained(run.charter.study, linear_only=latest.linear_only)
    names = list(study.blocks()) if latest.task == "finish" else [block]
    ends = np.cumsum([build(study, name).size() for name in names])
    return dict(
        zip(names, np.split(codec.unpack(latest.weights, codec.WEIGHTS, ends[-1]).copy(), ends[:-1]), strict=True)
    )
