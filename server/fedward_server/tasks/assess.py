"""What follows training: the threshold, the test and the summary."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from fedward.enrolment.charter import REHEARSAL
from fedward.plugins import papers
from fedward.privacy.queries import Query, TestQuery, queries
from fedward.privacy.queries.residuals import CALIBRATION_STEPS
from fedward.reports import base_rate, convergence, noised
from fedward.reports.answers import Answer, Answers
from fedward.reports.exact import Results
from fedward.reports.outline import guess_from
from fedward.study.schema import HorizontalStudy
from fedward.training.trained import NOT_CALIBRATED
from fedward_proto import codec
from fedward_proto.payloads_pb2 import Request
from fedward_server.federation import Refused

if TYPE_CHECKING:
    from fedward_server.tasks.train import Coordinator, Mean

log = logging.getLogger("fedward")


def choose_threshold(run: "Coordinator") -> None:
    youden = papers("youden")
    job = run.state.sites[run.last], _scoring(run, "validation"), youden.LENGTH
    found = youden.threshold(run.federation.secure_sums({run.last: job}, run.holders())[run.last][0])
    if found is None:
        log.warning("The validation set does not have both outcomes, so the threshold is the event rate.")
    run.state.threshold = found


def evaluate(run: "Coordinator", *, synthetic: bool) -> None:
    from fedward.reports.summary import summarise

    state, study = run.state, run.study.with_threshold(run.state.threshold)
    answers = ask_test(run)
    test = noised.figures(study, run.plan, answers)
    rate = base_rate.from_test(study, run.plan, answers) or base_rate.of_made_up_patients(
        study, run.blocks(), state.intercept
    )
    rounds = _rounds_by_site(run)
    trained = [site for site, own in rounds.items() if own["trained"]]
    calibrated = bool(state.arrays.get(f"{run.last}/corrections", [0])[0] >= CALIBRATION_STEPS)
    if study.recalibrate and not calibrated:
        log.warning("Too few steps of the calibration succeeded. %s", NOT_CALIBRATED)
    state.summary = {
        "study": study.name,
        "run": state.id,
        "fingerprint": state.fingerprint,
        "synthetic": synthetic or state.id.startswith(REHEARSAL),
        "rounds_completed": state.rounds - sum(step.startswith("train ") for step in state.abandoned),
        "abandoned": state.abandoned,
        "deep_path": isinstance(study, HorizontalStudy) and bool(study.model.deep_weight),
        "sites": len(trained),
        "site_names": trained,
        "absent_sites": [site for site in rounds if site not in trained],
        "rounds_by_site": {site: rounds[site] for site in trained},
        "calibrated": calibrated,
        "base_rate": rate._asdict(),
        "privacy": run.privacy(),
        "epsilon_by_round": run.epsilon_by_round(),
        "convergence": convergence.distances(state.arrays, study),
        "test": test,
        "statistics": _statistics(run),
    }
    threshold = state.summary["threshold"] = study.flag_from()
    if set(state.sites[run.last]) <= set(state.allow_exact) and (exact := _exact(run)):
        vector, sites = exact
        state.summary |= summarise(study, Results.unpack(study, vector), threshold, run.baseline)
        state.summary["noised_test"] = test
        state.summary["privacy"]["outside_epsilon"].append(
            f"The exact test results and the cohort table, pooled over the {len(sites)} site(s) that were tested. "
            "Each allowed them. They did not steer the model."
        )


def ask_test(run: "Coordinator") -> Answers:
    """The sums of the private test. Each is kept as it comes, so after a restart the later ones are asked as before."""
    state, block, study = run.state, run.last, run.study.with_threshold(run.state.threshold)
    logits = base_rate.made_up_logits(study, run.blocks(), state.intercept)
    cuts = {"centre": float(expit(logits.mean()).clip(1e-6, 1 - 1e-6)), "threshold": study.flag_from()}

    def ask(query: Query, step: int, given: tuple[float, ...]) -> Answer | None:
        request, kept = _scoring(run, query.name, step=step, given=given, **cuts), f"test/{query.name} {step}"
        public, sizes = codec.public(study, request), state.sizes[block]
        if kept not in state.arrays:
            if not (mean := _mean(run, query, request)):
                return None
            state.arrays[kept] = mean.values * run.divisor(block, mean.sites)
            state.arrays[f"{kept}/sizes"] = np.array([sizes[site] for site in mean.sites])
            state.save(run.folder)
        present = tuple(state.arrays[f"{kept}/sizes"].tolist())
        return Answer(query.name, public, state.arrays[kept], run.plan.noise_in_sum(query.name, len(present)), present)

    return noised.conduct(study, run.plan, ask, list(state.sizes[block].values()), guess_from(logits))


def _rounds_by_site(run: "Coordinator") -> dict[str, dict[str, int]]:
    """For each site of the roster, the rounds that it `trained` in, `of` those that its blocks had.

    A restored server logs a round again, and the later line is the one that is in the model.
    """
    events = [event for event in run.federation.audit.events(run.state.id) if {"blocks", "sites"} <= event.keys()]
    lines = {(*event["blocks"], event["round"]): event for event in [*events, run.state.last_round] if event}
    found = {site: {"trained": 0, "of": 0} for site in run.charter.roster}
    for line in lines.values():
        if line["sites"]:  # or the round was abandoned
            for site in {*line["sites"], *(site for block in line["blocks"] for site in run.charter.sites_of(block))}:
                found[site]["of"] += 1
            for site in line["sites"]:
                found[site]["trained"] += 1
    return found


def _exact(run: "Coordinator") -> tuple[np.ndarray, list[str]] | None:
    """The pooled exact results. They have no noise, so two sums over different sites would give one site's away."""
    state = run.state

    def fix(sites: list[str]) -> None:
        if state.exact_sites not in ([], sites):
            raise Refused("A site of their sum was lost, and a second sum without it would show its own results.")
        state.exact_sites = sites
        state.save(run.folder)

    job = (
        state.exact_sites or state.sites[run.last],
        _scoring(run, "exact", threshold=state.threshold),
        Results.packed_length(run.study),
    )
    try:
        return run.federation.secure_sums({run.last: job}, run.holders(), fix)[run.last]
    except Refused as error:
        log.warning("The report will have no exact test results. %s", error)
        return None


def _statistics(run: "Coordinator") -> dict[str, Any]:
    """The plan's statistics of one step that are no part of the test."""
    found, threshold = {}, run.study.with_threshold(run.state.threshold).flag_from()
    for query in queries(run.study):
        if run.plan.has(query.name) and query.releases(run.study) == 1 and not isinstance(query, TestQuery):
            mean = _mean(run, query, _scoring(run, query.name, centre=run.study.event_rate, threshold=threshold))
            found[query.name] = mean and query.summarise(mean.values, mean.noise * run.plan[query.name].noise)
    return found


def _mean(run: "Coordinator", query: Query, request: Request) -> "Mean | None":
    length = query.length(codec.public(run.study, request))
    return run.means([request], [length + len(query.derived(np.zeros(length), 1))])[0]


def _scoring(run: "Coordinator", task: str, **fields: Any) -> Request:
    return run.request(task, block=run.last, weights=run.weights(run.last), intercept=run.state.intercept, **fields)
