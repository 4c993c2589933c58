"""`describe`: one noised sum a block, from which come the flow of patients, Table 1 and the event curve."""

import json
import math
from functools import partial
from typing import Any

from fedward.errors import FedwardError
from fedward.privacy.description import Description, descriptions
from fedward.privacy.queries import Public
from fedward.reports.description import estimates
from fedward.study.task import DESCRIBE
from fedward_server.tasks.context import cohort_of
from fedward_server.tasks.untrained import Untrained


class Describing(Untrained):
    task = DESCRIBE

    def conduct(self, *, synthetic: bool = False) -> None:
        from fedward.reports.description_page import write_description

        self.once("admit", self.admit)
        self.once("sizes", lambda: self.ask_sizes(list(self.study.blocks())))
        for block, query in descriptions(self.study).items():
            self.once(query.name, partial(self.describe, block, query))
        self.once("evaluate", partial(self.summarise, synthetic=synthetic))
        self.once("report", lambda: write_description(self.folder, self.study, self.state.summary))
        self.deliver(self.request("finish", summary=json.dumps(self.state.summary)))

    def describe(self, block: str, query: Description) -> None:
        state, noise = self.state, self.plan[query.name].noise
        sizes = state.sizes[block]
        radius = query.radius(sum(sizes.values()), noise * math.sqrt(len(sizes) / self.plan.shares))
        request = self.request(query.name, block=block, given=[radius])
        if not (mean := self.means([request], [query.length(Public(self.study))])[0]):
            raise FedwardError("The sum was lost, and stays charged. `--new-run --abandon` describes the study again.")
        divisor = self.divisor(block, mean.sites)
        state.sites[block] = mean.sites
        for key, rows in estimates(query, mean.values * divisor, mean.noise * divisor * noise, radius).items():
            state.summary[key] = [*state.summary.get(key, []), *rows]

    def summarise(self, *, synthetic: bool) -> None:
        state = self.state
        sites = [site for site in self.charter.roster if any(site in own for own in state.sites.values())]
        found: dict[str, Any] = {"cohort": cohort_of(self.charter)}
        state.summary = self.heading(sites, synthetic=synthetic) | found | state.summary
