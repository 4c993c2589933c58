"""What the runs that train nothing have in common."""

import json
from typing import Any

from fedward.privacy.statement import statement
from fedward_proto.payloads_pb2 import Request
from fedward_server.tasks.train import Coordinator


class Untrained(Coordinator):
    def admit(self) -> None:
        self.open(Request(task="open", summary=json.dumps(self.state.model) if self.state.model else ""))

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
