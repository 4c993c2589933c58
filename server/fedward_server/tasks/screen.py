"""`screen --stay`: the server screens whenever the label site has queued patients, with nobody at the coordinator's."""

import logging
import math
import time
from typing import NoReturn

from fedward_proto.payloads_pb2 import Request
from fedward_server.checkpoint import Checkpoint, new_id
from fedward_server.federation import Federation, Refused
from fedward_server.tasks import vertical

_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 900.0

log = logging.getLogger("fedward")


def stay(federation: Federation, state: Checkpoint, prevalence: float | None) -> NoReturn:
    label_site, pause = federation.charter.label_site.name, _FIRST_PAUSE
    while True:
        try:
            log.info("Ready to screen whomever %s queues.", label_site)
            asked = federation.ask([label_site], Request(task="queued", screening=new_id()))
            federation.replies(asked, need=1, deadline=math.inf)
            vertical.screen(federation, state.sites, state.members, screening := new_id(), prevalence)
            log.info("Screening %s is done. Its risks are at %s.", screening, label_site)
            pause = _FIRST_PAUSE
        except Refused as refusal:
            log.error("%s\nThe next try is in %d seconds.", refusal, pause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
