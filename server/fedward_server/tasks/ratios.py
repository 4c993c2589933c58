"""The odds or hazard ratios that a study asks for: a fit of their own, beside the model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fedward.privacy.queries import Public
from fedward.privacy.queries.ratios import QUERY
from fedward.reports import ratios

if TYPE_CHECKING:
    from fedward_server.tasks.train import Coordinator


def fit(run: "Coordinator") -> None:
    def ask(step: int, coefficients: np.ndarray) -> ratios.Sums | None:
        request = run.request(QUERY.name, block=run.last, weights=run.weights(run.last), step=step, given=coefficients)
        if not (mean := run.means([request], [QUERY.length(Public(run.study))])[0]):
            return None
        sizes = [run.state.sizes[run.last][site] for site in mean.sites]
        return ratios.Sums(mean.values, mean.noise * run.plan[QUERY.name].noise, run.plan.unweighted(run.last, sizes))

    if QUERY.applies(run.study):
        run.state.arrays[f"{run.last}/ratios"] = ratios.fit(run.study, ask)


def summary(run: "Coordinator") -> dict[str, Any]:
    found = run.state.arrays.get(f"{run.last}/ratios")
    return {} if found is None else {"ratios": ratios.summarise(run.study, found)}
