"""What follows training: calibration, the threshold, the test and the summary."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from fedward.enrolment.charter import REHEARSAL
from fedward.plugins import papers
from fedward.privacy.plan import BINS, PROFILE, RESIDUALS
from fedward.privacy.queries import Public
from fedward.privacy.queries.bins import band_edges
from fedward.privacy.queries.residuals import CALIBRATION_STEPS
from fedward.privacy.releases import Noised
from fedward.reports import base_rate, calibration, convergence, noised
from fedward.reports.exact import Results
from fedward.study.schema import HorizontalStudy, Study
from fedward.training.build import build
from fedward.training.trained import NOT_CALIBRATED, BaseRate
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


def calibrate(run: "Coordinator", step: int) -> None:
    state, mean = run.state, _mean(run, _scoring(run, RESIDUALS, step=step))
    if mean:
        covariance = state.arrays.get(f"{run.last}/doubt", calibration.PRIOR_COVARIANCE)
        found = calibration.correction(mean.values, mean.noise * run.plan[RESIDUALS].noise, covariance)
        model = build(run.study, run.last).load(state.arrays[run.last])
        state.arrays |= {run.last: model.scaled(found.factor).weights(), f"{run.last}/doubt": found.covariance}
        state.arrays[f"{run.last}/corrections"] = state.arrays.get(f"{run.last}/corrections", np.zeros(1)) + 1
        state.intercept += found.shift


def evaluate(run: "Coordinator", *, synthetic: bool) -> None:
    from fedward.reports.summary import summarise

    state, study = run.state, run.study.with_threshold(run.state.threshold)
    test, rate = _test(run, study)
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


def _test(run: "Coordinator", study: Study) -> tuple[dict[str, Any], BaseRate]:
    """The noised test metrics, and the model's base rate. `study` has the model's threshold."""
    state, threshold = run.state, study.flag_from()
    blocks = {block: build(study, block).load(state.arrays[block]) for block in study.blocks()}
    prior = base_rate.of_made_up_patients(study, blocks, state.intercept)
    centre = threshold if run.study.threshold == "youden" else prior.rate
    cuts = {"centre": centre, "threshold": threshold}
    if all(mechanism.name != PROFILE for mechanism in run.plan.mechanisms):  # an earlier version began the run
        cuts = dict.fromkeys(cuts, study.event_rate)
    edges = band_edges(**cuts)
    if not (mean := _mean(run, _scoring(run, BINS, **cuts))):
        return noised.without_figures(noised.ABANDONED), prior
    sizes = state.sizes[run.last]
    present = np.isin(list(sizes), mean.sites)
    bins, noise, patients, within = noised.unpack(study, run.plan, mean.values, list(sizes.values()), present)
    test = noised.from_bins(bins, noise, patients, edges, threshold, within)
    if len(mean.sites) == 1:
        test = {key: value for key, value in test.items() if not key.startswith("pooled_")}
    elif within is None and test.pop("auroc_interval", None):
        test |= noised.without_figures(noised.ONLY_POOLED)
    covariance = state.arrays.get(f"{run.last}/doubt", calibration.PRIOR_COVARIANCE)
    return test, base_rate.from_bins(prior.rate, bins, noise, patients, edges, intercept_variance=covariance[0, 0])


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
    """The plan's statistics that neither calibrate nor test the model."""
    found, threshold = {}, run.study.with_threshold(run.state.threshold).flag_from()
    for release in run.plan.releases:
        if isinstance(release, Noised) and release.query and release.task not in ("size", RESIDUALS, BINS):
            mean = _mean(run, _scoring(run, release.task, centre=run.study.event_rate, threshold=threshold))
            found[release.name] = mean and release.query.summarise(
                mean.values, mean.noise * run.plan.noise_of(release.name)
            )
    return found


def _mean(run: "Coordinator", request: Request) -> "Mean | None":
    (release,) = (r for r in run.plan.releases if isinstance(r, Noised) and r.task == request.task)
    assert release.query
    length = release.query.length(Public(run.study, request.intercept, request.centre, request.threshold))
    derived = len(release.query.from_profile(np.zeros(length), 1)) if release.profile else 0
    return run.means([request], [length + derived])[0]


def _scoring(run: "Coordinator", task: str, **fields: Any) -> Request:
    return run.request(task, block=run.last, weights=run.weights(run.last), intercept=run.state.intercept, **fields)
