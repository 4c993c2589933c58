"""Time-to-event metrics under censoring and competing events. `follow_up` is as in `Samples`."""

import numpy as np
from scipy.special import expit, logit, stdtrit

from fedward.outcomes.follow_up import censoring_weights, event_by
from fedward.reports.metrics import at_least_exact, enough
from fedward.study.endpoint import COMPETING, EVENT

# What `concordance_sums` returns: the lead, the pairs, three sums of products over patients, events, their patients.
CONCORDANCE_SUMS = 7


def at_horizon(follow_up: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's yes/no label by `horizon`, and its inverse probability of censoring weight (Graf and others 1999).

    A sample that was censored earlier weighs 0, and a competing event counts as no event (Blanche and others 2013). The
    weights add up to the number of samples, and the weighted share of events is the Aalen-Johansen estimate. If
    follow-up ends before the horizon for everyone who is still at risk, there is no estimate, and every weight is 0.
    """
    label, weight = event_by(follow_up, horizon).astype(np.int8), censoring_weights(follow_up, horizon).astype(float)
    return label, weight if weight.sum() > len(weight) - 0.5 else 0 * weight


def pairs_by_patient(follow_up: np.ndarray, score: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """[2, patients]: the lead, which is the concordant less the discordant pairs, and all pairs that a patient is in.

    A pair is a sample with the event, and one that is known to have gone longer without it. After a competing event the
    event never comes (Wolbers and others 2009). A pair weighs one over the samples, so that sites' sums can be added.
    """
    days, why = follow_up.T
    event = why == EVENT
    time = 2 * _ranks(np.where(why == COMPETING, np.inf, days)) + ~event
    rank = _ranks(score)
    as_first = event * _against_later(time, rank, np.ones(len(time)))
    as_second = _against_later(time.max() - time, rank.max() - rank, event)
    return np.array([np.bincount(patient, own) for own in as_first + as_second]) / len(time)


def concordance_sums(follow_up: np.ndarray, score: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """One site's part of Harrell's C."""
    if not len(score):
        return np.zeros(CONCORDANCE_SUMS)
    lead, pairs = pairs_by_patient(follow_up, score, patient)
    events = patient[follow_up[:, 1] == EVENT]
    products = lead @ lead, lead @ pairs, pairs @ pairs
    return np.array([lead.sum() / 2, pairs.sum() / 2, *products, len(events), len(np.unique(events))])


def concordance(sums: np.ndarray) -> tuple[float, list[float]] | None:
    """The C-index and its 95% interval, by the infinitesimal jackknife over patients. None with too few events."""
    lead, pairs, *products, events, patients = sums
    if not pairs or not enough(events, patients):
        return None
    ratio = float(np.clip(lead / pairs, -1, 1))
    error = np.sqrt(max(np.dot(products, [1, -2 * ratio, ratio**2]), 0)) / pairs / 2
    value = 0.5 + ratio / 2
    ends = [value, value]
    if 0 < value < 1:
        ends = expit(logit(value) + stdtrit(patients - 1, [0.025, 0.975]) * error / (value * (1 - value))).tolist()
    return value, at_least_exact(ends, value, float(patients))


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _against_later(time: np.ndarray, rank: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[2, samples]: among samples of a later time, the weight of lower ranks less that of higher ones, and all weight.

    Two ranks are compared at the highest bit in which they differ, so it takes one sort for each bit.
    """
    span = int(time.max()) + 1

    def later_in(group: np.ndarray, asked: np.ndarray) -> np.ndarray:
        order = np.argsort(keys := group * span + time)
        total = np.append(0, weight[order].cumsum())
        first, end = np.searchsorted(keys[order], [asked * span + time + 1, (asked + 1) * span])
        return total[end] - total[first]

    lead = np.zeros(len(time))
    for bit in range(int(rank.max()).bit_length()):
        prefix = rank >> bit
        lead += np.where(prefix & 1, 1, -1) * later_in(prefix, prefix ^ 1)
    return np.array([lead, later_in(0 * rank, 0 * rank)])
