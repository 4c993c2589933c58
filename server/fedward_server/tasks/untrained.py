"""What the runs that train nothing have in common."""

import json
from typing import Any

import numpy as np

from fedward.privacy.statement import statement
from fedward_proto.payloads_pb2 import Request
from fedward_server.tasks.train import Coordinator


class Untrained(Coordinator):
    def admit(self) -> None:
        """Each site checks the run against its approval and its cap. Nothing is spent yet."""
        state, federation = self.state, self.federation
        request = Request(task="open", summary=json.dumps(state.model) if state.model else "")
        need = len(self.charter.roster) if self.is_vertical else federation.quorum(self.last)
        asked = federation.ask(list(self.charter.roster), request)
        state.members = list(federation.replies(asked, need=need, patient=True, unanimous=True))
        state.sites = {b: [s for s in self.charter.sites_of(b) if s in state.members] for b in self.study.blocks()}

    def divisor(self, block: str, sites: list[str]) -> float:
        """What a mean over these sites divides their plain sum by."""
        return float(np.sum([self.plan.size(block, self.state.sizes[block][site]) for site in sites]))

    def heading(self, sites: list[str], *, synthetic: bool) -> dict[str, Any]:
        """The start of summary.json. `sites` are those in the results."""
        return {
            "task": self.task,
            "study": self.study.name,
            "run": self.state.id,
            "fingerprint": self.state.fingerprint,
            "synthetic": synthetic,
            "sites": len(sites),
            "site_names": sites,
            "absent_sites": [site for site in self.charter.roster if site not in sites],
            "privacy": statement(self.study, self.plan),
        }
