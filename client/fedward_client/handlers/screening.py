"""Screening every day: the answer to a server that waits for the queue, and sites that gave no evidence."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError

from fedward.data.codes import is_in
from fedward.study.schema import LABELS
from fedward_client.gate import Gate
from fedward_client.run import SiteRun
from fedward_client.storage import queue
from fedward_client.storage.folder import SiteFolder
from fedward_proto.payloads_pb2 import Request, Sealed


class NobodyQueued(Exception):
    """The request stays unanswered, and the server offers it again."""


def hold_until_queued(folder: SiteFolder, study: str, content: bytes) -> None:
    with suppress(DecodeError):  # the gate refuses it
        if Request.FromString(content).task == "queued" and not queue.has_waiting(folder, study):
            raise NobodyQueued


def queued(run: SiteRun, request: Request, _: Gate) -> None:
    """The reply is empty: the server learns only when patients are queued."""
    run.vertical(holding=LABELS)
    run.stage(request.screening)


def unanswered(
    modalities: Sequence[str], wanted: pd.DataFrame, shared: pd.DataFrame, absent: Sequence[Sealed]
) -> np.ndarray:
    """[samples, modalities]: whether the site that has it, or may have it, is among the `absent`."""
    found = np.zeros((len(wanted), len(modalities)), bool)
    for column, name in enumerate(modalities):
        if sites := [end.site for end in absent if end.block == name]:
            answered = shared[(shared["block"] == name) & ~shared["site"].isin(sites)]
            found[:, column] = ~is_in(wanted["patient_id"], answered["patient_id"])
    return found
