"""Flower's Fleet gRPC service, embedded: one port, mutual TLS, long polling, whole messages.

This is the only module that imports Flower's internals. tests/test_link.py holds what it assumes of them.
"""

import logging
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, fleet_pb2_grpc, heartbeat_pb2
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

from fedward.errors import FedwardError

PROTOCOL = "1"
MAX_MESSAGE_BYTES = 256 * 2**20
MAX_CALLS_A_SECOND = 500  # from one site
MAX_OPEN_CALLS = 8  # from one site
POLL_SECONDS = 20  # well below the 4 minutes after which some firewalls cut an idle connection
HEARTBEAT_SECONDS = 2

_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]

log = logging.getLogger("fedward")
TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 0


def wrap(payload: bytes) -> RecordDict:
    return RecordDict({"fedward": ConfigRecord({"payload": payload})})


def unwrap(message: Message) -> bytes:
    """The payload, or bytes that no decoder accepts."""
    record = message.content.config_records.get("fedward") if message.has_content() else None
    payload = record.get("payload") if record else None
    return payload if isinstance(payload, bytes) else b"\xff"


def request_message(payload: bytes, node: int) -> Message:
    return Message(wrap(payload), node, "query")


def client_app(answer: Callable[[bytes], bytes]) -> Callable[[Message], Message]:
    app = ClientApp()
    app.query()(lambda message, _: Message(wrap(answer(unwrap(message))), reply_to=message))
    return lambda message: app(message, Context(0, 0, {}, RecordDict(), {}))


class Mailboxes(Grid):
    """A message waits for its site until it is answered or withdrawn, so a site that restarts gets it again."""

    def __init__(self, nodes: Iterable[int], *, patience: float) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[int, dict[str, Message]] = {node: {} for node in nodes}
        self._replies: dict[str, Message] = {}
        self._heard: dict[int, float] = {}
        self._patience = patience
        self._opened = time.monotonic()
        self._closed = False

    def get_node_ids(self) -> list[int]:
        """The sites that were heard from lately."""
        return [node for node, heard in self._heard.copy().items() if time.monotonic() - heard < self._patience]

    def lost(self, node: int) -> bool:
        return time.monotonic() - self._heard.get(node, self._opened) > self._patience

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        ids = []
        with self._changed:
            for message in messages:
                ids.append(secrets.token_hex(16))
                vars(message.metadata)["_message_id"] = ids[-1]
                self._waiting[message.metadata.dst_node_id][ids[-1]] = message
            self._changed.notify_all()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that have come. If there is none, waits a moment for one."""
        wanted = set(message_ids)
        with self._changed:
            self._changed.wait_for(lambda: wanted & self._replies.keys(), timeout=0.25)
            return [self._replies.pop(id_) for id_ in wanted & self._replies.keys()]

    def withdraw(self, message_ids: Iterable[str]) -> None:
        """A reply to any of these is dropped from now on."""
        with self._changed:
            for id_ in message_ids:
                for held in (self._replies, *self._waiting.values()):
                    held.pop(id_, None)

    def hear(self, node: int) -> None:
        self._heard[node] = time.monotonic()

    def next_for(self, node: int, timeout: float) -> Message | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting[node] or self._closed, timeout)
            return next(iter(self._waiting[node].values()), None)

    def deliver(self, node: int, reply: Message) -> bool:
        """Accept a reply only from the site that was asked, once, and while it is awaited."""
        with self._changed:
            awaited = self._waiting[node].pop(reply.metadata.reply_to_message_id, None) is not None
            if awaited:
                self._replies[reply.metadata.reply_to_message_id] = reply
                self._changed.notify_all()
            return awaited

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _unused(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("fedward keeps its own runs, and waits with a quorum.")

    set_run = create_message = send_and_receive = _unused
    run = property(_unused)


class _Fleet(fleet_pb2_grpc.FleetServicer):
    def __init__(self, mailboxes: Mailboxes, identify: Callable[[bytes], int | None]) -> None:
        self._mailboxes, self._identify = mailboxes, identify
        self._lock = threading.Lock()
        self._open: dict[int, int] = defaultdict(int)
        self._recent: dict[int, tuple[int, int]] = {}

    @contextmanager
    def _caller(self, context: grpc.ServicerContext) -> Iterator[int]:
        """A site is who its certificate says, whatever its message says."""
        node = self._identify(context.auth_context()["x509_pem_cert"][0])
        if node is None:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "This certificate is not enrolled in the running study.")
        assert node is not None
        if dict(context.invocation_metadata()).get("fedward-protocol") != PROTOCOL:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"The server speaks fedward protocol {PROTOCOL}.")
        with self._lock:
            now = int(time.monotonic())
            second, calls = self._recent.get(node, (now, 0))
            calls = calls + 1 if second == now else 1
            self._recent[node] = now, calls
            if calls > MAX_CALLS_A_SECOND or self._open[node] >= MAX_OPEN_CALLS:
                if calls in (1, MAX_CALLS_A_SECOND + 1):
                    log.warning("Refused calls from site %d of the roster: too many.", node)
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many calls.")
            self._open[node] += 1
        try:
            yield node
        finally:
            with self._lock:
                self._open[node] -= 1

    def SendNodeHeartbeat(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._caller(context) as node:
            if request.heartbeat_interval:  # a preflight gives none, and does not count as being connected
                self._mailboxes.hear(node)
            context.set_trailing_metadata([("fedward-time", str(time.time()))])
            return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    def PullMessages(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._caller(context) as node:
            self._mailboxes.hear(node)
            message = self._mailboxes.next_for(node, POLL_SECONDS)
            still_enrolled = self._identify(context.auth_context()["x509_pem_cert"][0]) == node
            messages = [message_to_proto(message)] if message and still_enrolled else []
            return fleet_pb2.PullMessagesResponse(messages_list=messages)

    def PushMessages(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._caller(context) as node:
            try:
                (reply,) = map(message_from_proto, request.messages_list)
            except Exception:  # Flower's decoder documents no error types
                log.warning("Refused a malformed message from site %d of the roster.", node)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Malformed message.")
            if not self._mailboxes.deliver(node, reply):
                log.warning("Dropped a late or repeated reply from site %d of the roster.", node)
            return fleet_pb2.PushMessagesResponse()


@dataclass(frozen=True, repr=False)
class Credentials:
    """PEM text."""

    authority: str
    certificate: str
    key: str


@contextmanager
def serve(
    mailboxes: Mailboxes, listen: str, credentials: Credentials, identify: Callable[[bytes], int | None], *, sites: int
) -> Iterator[None]:
    """Answer sites on `listen`. `identify` gives the node of a certificate, or None to turn it away."""
    calls = MAX_OPEN_CALLS * sites + 8
    options = [
        *_OPTIONS,
        ("grpc.so_reuseport", 0),  # or a second server would silently share the port
        ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ("grpc.max_concurrent_streams", MAX_OPEN_CALLS),
        ("grpc.max_allowed_incoming_connections", 64 + 8 * sites),
        ("grpc.server_handshake_timeout_ms", 20_000),
    ]
    server = grpc.server(ThreadPoolExecutor(calls), options=options, maximum_concurrent_rpcs=calls)
    fleet = _Fleet(mailboxes, identify)  # type: ignore[abstract]  # every other call answers UNIMPLEMENTED
    fleet_pb2_grpc.add_FleetServicer_to_server(fleet, server)
    pair = credentials.key.encode(), credentials.certificate.encode()
    try:
        server.add_secure_port(listen, grpc.ssl_server_credentials([pair], credentials.authority.encode(), True))
    except RuntimeError:
        raise FedwardError(
            f"Cannot listen on {listen}: the port is in use, or the address is not this machine's. "
            "Stop what is using the port, or pass --listen."
        ) from None
    server.start()
    try:
        yield
    finally:
        mailboxes.close()
        server.stop(grace=2).wait()


class LinkDown(Exception):
    """The server did not take a call. `status` is gRPC's name for why."""

    def __init__(self, error: Any) -> None:
        super().__init__(error.details())
        self.status: str = error.code().name


class Connection:
    """A site's end. It only dials out, through the proxy in `https_proxy` if there is one."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        pems = (text.encode() for text in (credentials.authority, credentials.key, credentials.certificate))
        options = [*_OPTIONS, ("grpc.initial_reconnect_backoff_ms", 200), ("grpc.max_reconnect_backoff_ms", 5000)]
        self._channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)
        self._stub = fleet_pb2_grpc.FleetStub(self._channel)

    def pull(self) -> Message | None:
        response, _ = self._call(self._stub.PullMessages, fleet_pb2.PullMessagesRequest(), None)
        return next(map(message_from_proto, response.messages_list), None)

    def push(self, reply: Message) -> None:
        self._call(
            self._stub.PushMessages, fleet_pb2.PushMessagesRequest(messages_list=[message_to_proto(reply)]), None
        )

    def heartbeat(self, interval: float = HEARTBEAT_SECONDS) -> float:
        """Tell the server that this site is alive, and return the server's clock."""
        request = heartbeat_pb2.SendNodeHeartbeatRequest(heartbeat_interval=interval)
        _, call = self._call(self._stub.SendNodeHeartbeat, request, 15)
        return float(dict(call.trailing_metadata())["fedward-time"])

    def close(self) -> None:
        self._channel.close()

    @staticmethod
    def _call(method: Any, request: Any, timeout: float | None) -> Any:
        """With no timeout, a large message may take its time on a slow line: keepalive pings find a dead one."""
        try:
            return method.with_call(request, timeout=timeout, metadata=[("fedward-protocol", PROTOCOL)])
        except grpc.RpcError as error:
            raise LinkDown(error) from None
