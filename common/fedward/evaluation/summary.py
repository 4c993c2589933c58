"""From exact results to the figures of summary.json."""

from typing import Any

from fedward.evaluation import bootstrap
from fedward.evaluation.exact import COHORT, Results
from fedward.evaluation.metrics import curves, measure
from fedward.study.schema import Study, VerticalStudy


def summarise(study: Study, results: Results, threshold: float) -> dict[str, Any]:
    """`test`, `cohort`, and for a vertical study `views`."""
    test = {"exact": True, **measure(results.whole, threshold), **curves(results.whole)}
    if test["auroc"] is not None and results.replicates.any() and results.cohort[1, 0] >= bootstrap.FEWEST_PATIENTS:
        test |= bootstrap.pooled_intervals(results.whole, results.replicates, study.event_rate, threshold)
    summary: dict[str, Any] = {
        "test": test,
        "cohort": {
            part: dict(zip(COHORT, map(int, counts), strict=True))
            for part, counts in zip(("training", "test"), results.cohort, strict=True)
        },
    }
    if isinstance(study, VerticalStudy):
        summary["views"] = [
            view._asdict()
            | measure(scores, threshold)
            | {"samples": int(scores.count.sum())}
            | {"attention": dict(zip(study.modalities, (total / max(scores.count.sum(), 1)).tolist(), strict=True))}
            for (view, scores), total in zip(results.scores.items(), results.attention, strict=True)
        ]
    return summary
