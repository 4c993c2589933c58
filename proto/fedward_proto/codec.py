"""Between the library's values and the payloads. What is malformed is refused."""

import json
import math

import numpy as np
from google.protobuf.message import DecodeError

from fedward.crypto.sums import Encrypted, Packing
from fedward.errors import Refusal, printable
from fedward.privacy.queries import Public
from fedward.study.schema import Study
from fedward_proto import payloads_pb2 as pb

WEIGHTS = "<f4"
SUM = "<f8"


def parse(payload: pb.Request | pb.Reply, content: bytes) -> None:
    try:
        payload.ParseFromString(content)
    except DecodeError:
        raise Refusal("A message is malformed.") from None


def check_request(request: pb.Request) -> None:
    """What protobuf's types leave open, and no handler looks at before it uses it."""
    try:
        sound = not request.summary or isinstance(json.loads(request.summary, parse_constant=int)["privacy"], dict)
    except (ValueError, LookupError, TypeError, RecursionError):
        sound = False
    finite = all(map(math.isfinite, [request.intercept, *request.baseline, *request.given]))
    if not sound or not (finite and 0 <= request.centre < 1 and 0 <= request.threshold < 1):
        raise Refusal("A message is malformed.")


def ordinal(request: pb.Request) -> int:
    """Which of its task's requests this is."""
    return request.round or request.step


def public(study: Study, request: pb.Request) -> Public:
    """What a request tells a query."""
    cuts = request.centre or study.event_rate, request.threshold or study.event_rate
    return Public(study, request.intercept, *cuts, tuple(request.baseline), tuple(request.given), request.step)


def read_reply(content: bytes) -> pb.Reply:
    """A refusal is cut down to what is safe to print."""
    parse(reply := pb.Reply(), content)
    reply.refusal = printable(reply.refusal[:500])
    return reply


def pack(values: np.ndarray, dtype: str) -> bytes:
    return values.astype(dtype).tobytes()


def unpack(content: bytes, dtype: str, length: int) -> np.ndarray:
    if len(content) != length * np.dtype(dtype).itemsize:
        raise Refusal("A vector does not have the shape that the study gives it.")
    values = np.frombuffer(content, dtype)
    if not np.isfinite(values).all():
        raise Refusal("A vector holds a value that is not a finite number.")
    return values


def to_wire(vector: Encrypted) -> pb.Encrypted:
    fields = vars(vector) | vars(vector.packing)
    del fields["packing"]
    return pb.Encrypted(**fields)


def from_wire(vector: pb.Encrypted) -> Encrypted:
    packing = Packing(vector.sites, vector.digits)
    return Encrypted(tuple(vector.parts), vector.length, vector.exponent, packing, vector.terms or 1)
