"""What link.py assumes of Flower, and what the server does with callers, over real TLS on loopback."""

import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import pytest
from flwr.app import Error, Message, RecordDict
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2, fleet_pb2_grpc, heartbeat_pb2
from flwr.serverapp import Grid

from executables import cli
from faults import books
from fedward.crypto import certificates
from fedward.enrolment.kit import SiteRequest, split_address
from fedward.errors import FedwardError, Refusal
from fedward.study.load import load_study
from fedward_client.service import Responder
from fedward_proto import link
from fedward_server.federation import nodes
from fedward_server.runs import run_study
from harness import ENVIRONMENT, Network

PROTOCOL = link.call_metadata()
COPY = [("fedward-protocol", link.PROTOCOL), ("fedward-process", "another")]
BEAT = heartbeat_pb2.SendNodeHeartbeatRequest(heartbeat_interval=2).SerializeToString()
echo = link.client_app(lambda payload: payload)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")


@pytest.fixture
def network(tmp_path):
    return Network.ms(tmp_path, sites=2, patients=40)


@contextmanager
def serving(network):
    keys, node_of, site_of = network.server.keys, nodes(network.charter), network.server.gatekeeper("ms")
    grid, own = (
        link.Mailboxes(node_of.values(), patience=60),
        link.Credentials(keys.authority, keys.certificate, keys.key),
    )
    with link.serve(grid, keys.address, own, lambda pem: node_of.get(site_of(pem)), sites=2):
        yield grid


def credentials(network, site="site-01", study="ms"):
    certificate = network.server.enrolment(study).certificates[site]
    return link.Credentials(network.server.keys.authority, certificate, network.sites[site].tls_key)


def connection(network, *who):
    return closing(link.Connection(network.server.keys.address, credentials(network, *who)))


def channel(network, given=None):
    """With none of the site's own limits."""
    given = given or credentials(network)
    pems = (text.encode() or None for text in (given.authority, given.key, given.certificate))
    return grpc.secure_channel(network.server.keys.address, grpc.ssl_channel_credentials(*pems))


def status(opened, call, content=b"", metadata=PROTOCOL):
    try:
        opened.unary_unary(f"/flwr.proto.Fleet/{call}")(content, timeout=60, metadata=metadata)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_flowers_own_stub_and_types_work_against_the_embedded_service(network):
    with serving(network) as grid, channel(network) as opened:
        assert isinstance(grid, Grid)
        stub, (sent,) = fleet_pb2_grpc.FleetStub(opened), grid.push_messages([link.request_message(b"ask", 1)])
        assert stub.SendNodeHeartbeat(heartbeat_pb2.SendNodeHeartbeatRequest(), metadata=PROTOCOL).success
        assert grid.get_node_ids() == []  # a heartbeat with no interval is a preflight
        pulled = stub.PullMessages(fleet_pb2.PullMessagesRequest(), metadata=PROTOCOL)
        (message,) = link.decode(fleet_pb2.PullMessagesResponse, pulled.SerializeToString())
        assert (message.metadata.message_id, grid.get_node_ids()) == (sent, [1])
        stub.PushMessages(
            fleet_pb2.PushMessagesRequest(messages_list=[message_to_proto(echo(message))]), metadata=PROTOCOL
        )
        assert [link.unwrap(reply) for reply in grid.pull_messages([sent])] == [b"ask"]
        served = {m.name for m in fleet_pb2.DESCRIPTOR.services_by_name["Fleet"].methods if m.name.startswith("Get")}
        assert {status(opened, call) for call in served} == {"UNIMPLEMENTED"}


@pytest.mark.parametrize("age", [-1e6, 1e6])
def test_flower_answers_a_message_of_any_age(age):
    """A site may be away for longer than Flower's time to live, and its clock may be wrong."""
    message = link.request_message(b"ask", 1)
    message.metadata.created_at -= age
    envelope = fleet_pb2.PushMessagesRequest(messages_list=[message_to_proto(echo(message))])
    assert [link.unwrap(m) for m in link.decode(fleet_pb2.PushMessagesRequest, envelope.SerializeToString())] == [
        b"ask"
    ]


def test_flower_messages_that_fedward_does_not_send_carry_no_payload():
    request = link.request_message(b"ask", 1)
    for reply in (Message(Error(1), reply_to=request), Message(RecordDict(), reply_to=request)):
        assert link.unwrap(reply) == b"\xff"
    with pytest.raises(Refusal):
        echo(Message(link.wrap(b"ask"), 1, "train"))


def test_only_the_link_imports_flower():
    root = Path(__file__).parents[1]
    sources = [
        path for part in ("common", "proto", "server", "client", "deploy") for path in (root / part).rglob("*.py")
    ]
    users = [path.name for path in sources if any(f"{word} flwr" in path.read_text() for word in ("import", "from"))]
    assert users == ["link.py"]


def test_telemetry_is_off_whatever_the_environment_says():
    # The environment's wish is in force only until fedward_proto is imported, which is before Flower is.
    code = (
        "import fedward_proto, os, sys; assert 'flwr' not in sys.modules;"
        "assert (os.environ['FLWR_TELEMETRY_ENABLED'], os.environ['FLWR_DISABLE_UPDATE_CHECK']) == ('0', '1');"
        "import fedward_proto.link; from flwr.supercore import telemetry; print(telemetry.FLWR_TELEMETRY_ENABLED)"
    )
    wishes = {"FLWR_TELEMETRY_ENABLED": "1", "FLWR_DISABLE_UPDATE_CHECK": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT | wishes, text=True).strip() == "0"


def test_only_a_certificate_of_the_running_study_gets_anything(network, caplog):
    own, other_authority = credentials(network), certificates.make_key()
    foreign = certificates.site_certificate(other_authority, certificates.public_key(own.key), "site-01")
    network.server.enrol(load_study("ms", ["name=other"]), [SiteRequest.read(network.sites["site-01"].request)])
    callers = [
        (channel(network, link.Credentials(own.authority, "", "")), "UNAVAILABLE"),
        (channel(network, link.Credentials(own.authority, foreign, own.key)), "UNAVAILABLE"),
        (grpc.insecure_channel(network.server.keys.address), "UNAVAILABLE"),
        (channel(network, credentials(network, "site-01", "other")), "PERMISSION_DENIED"),
    ]
    with serving(network) as grid:
        grid.push_messages([link.request_message(b"for site-01", 1)])
        for opened, expected in callers:
            with opened:
                assert {status(opened, c) for c in ("PullMessages", "PushMessages", "SendNodeHeartbeat")} == {expected}
        assert grid.get_node_ids() == []
        with connection(network) as site:
            assert link.unwrap(site.pull()) == b"for site-01"
    assert "not enrolled" in caplog.text


def test_a_site_does_not_talk_to_a_server_of_another_authority(network):
    own = credentials(network)
    trusting = link.Credentials(certificates.make_authority(certificates.make_key()), own.certificate, own.key)
    site = link.Connection(network.server.keys.address, trusting)
    with serving(network), closing(site), pytest.raises(link.LinkDown):
        site.heartbeat()


def test_a_revoked_site_and_another_protocol_are_turned_away(network):
    with serving(network), channel(network) as opened:
        assert status(opened, "SendNodeHeartbeat", metadata=[("fedward-protocol", "0")]) == "FAILED_PRECONDITION"
        assert status(opened, "SendNodeHeartbeat") == "OK"
        network.server.revoke(network.server.enrolment("ms"), "site-01")
        assert status(opened, "SendNodeHeartbeat") == "PERMISSION_DENIED"


def test_a_port_in_use_gives_one_clear_message(network):
    network.server.withdrawals.begin()
    with serving(network):
        output = cli("fedward-server", "run", "ms", "--dir", network.server.path, ok=False)
    (line,) = output.splitlines()
    assert f"Cannot listen on {network.server.keys.address}: the port is in use" in line


def test_a_message_is_redelivered_until_its_own_site_answers_it_once(network, caplog):
    with serving(network) as grid, connection(network, "site-02") as other:
        first, second = grid.push_messages([link.request_message(text, 1) for text in (b"first", b"second")])
        with connection(network) as site:
            message = site.pull()
        other.push(echo(message))
        assert not grid.pull_messages([first])
        with connection(network) as site:
            assert site.pull().metadata.message_id == first
            site.push(echo(message))
            assert len(grid.pull_messages([first])) == 1
            site.push(echo(message))  # replayed
            message = site.pull()
            grid.withdraw([second])
            site.push(echo(message))  # late
        assert not grid.pull_messages([first, second])
    assert [line[:26] for line in caplog.messages] == ["Refused a call from site 2", "Refused a call from site 1"]


def test_a_second_copy_of_a_site_neither_gets_nor_delivers_a_message(network, monkeypatch, caplog):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 600)
    with serving(network) as grid, connection(network) as site, channel(network) as copy:
        grid.names = {1: "site-01"}
        assert status(copy, "SendNodeHeartbeat", metadata=COPY) == "OK"  # a preflight takes nothing
        (sent,) = grid.push_messages([link.request_message(b"ask", 1)])
        reply = echo(site.pull())
        pushed = fleet_pb2.PushMessagesRequest(messages_list=[message_to_proto(reply)]).SerializeToString()
        for call, content in {"SendNodeHeartbeat": BEAT, "PullMessages": b"", "PushMessages": pushed}.items():
            assert status(copy, call, content, COPY) == "ALREADY_EXISTS"
        assert status(copy, "SendNodeHeartbeat", metadata=COPY) == "OK"
        assert not grid.pull_messages([sent])
        with channel(network, credentials(network, "site-02")) as other:
            assert status(other, "SendNodeHeartbeat", BEAT, COPY) == "OK"
        site.push(reply)
        assert len(grid.pull_messages([sent])) == 1
    assert "Refused a call from site-01: Another process speaks for this site" in caplog.text


def test_a_restart_replaces_a_silent_process_whose_poll_is_still_open(network, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(link, "POLL_SECONDS", 600)
    with ThreadPoolExecutor() as pool, serving(network) as grid, channel(network) as old, channel(network) as new:
        poll = pool.submit(status, old, "PullMessages")
        until(grid.get_node_ids)
        until(lambda: status(new, "SendNodeHeartbeat", BEAT, COPY) == "OK")
        grid.push_messages([link.request_message(b"ask", 1)])
        assert poll.result() == "ALREADY_EXISTS"
        time.sleep(0.4)  # the old one stays out even when the new one is silent
        assert status(old, "SendNodeHeartbeat", BEAT) == "ALREADY_EXISTS"
        assert status(new, "PullMessages", metadata=COPY) == "OK"


def test_a_restart_need_not_wait_for_a_process_that_hung_up(network, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 600)
    with ThreadPoolExecutor() as pool, serving(network) as grid, channel(network) as new:
        with connection(network) as old:
            pool.submit(old.pull)
            until(grid.get_node_ids)
            assert status(new, "SendNodeHeartbeat", BEAT, COPY) == "ALREADY_EXISTS"
        until(lambda: status(new, "SendNodeHeartbeat", BEAT, COPY) == "OK")


def test_a_forked_process_is_another_process():
    code = (
        "import os; from fedward_proto.link import call_metadata as mine; before = mine(); child = os.fork();"
        "child and os.wait(); print(mine() == before, mine() == mine())"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT, text=True)
    assert output.splitlines() == ["False True", "True True"]


def test_a_run_goes_on_through_malformed_oversized_and_replayed_messages(network, monkeypatch, caplog):
    monkeypatch.setattr(link, "MAX_MESSAGE_BYTES", 2**20)
    done, statuses = threading.Event(), []

    def site(name):
        app = link.client_app(Responder(network.sites[name], "ms"))
        while not done.wait(0.05):
            raw = channel(network, credentials(network, name))
            with connection(network, name) as own, raw, suppress(link.LinkDown):
                while message := own.pull():
                    statuses.append([status(raw, "PushMessages", junk) for junk in (b"\xff", b"", bytes(2**21))])
                    own.push(reply := app(message))
                    own.push(reply)

    with ThreadPoolExecutor() as pool:
        sites = [pool.submit(site, name) for name in network.sites]
        try:
            run_study(network.server, network.charter)
        finally:
            done.set()
    assert [site.result() for site in sites] == [None, None]
    books.check(network)
    assert all(found == ["INVALID_ARGUMENT", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"] for found in statuses)
    for reason in ("A message is malformed", "A message was cut off, or is over the limit", "The reply is late"):
        assert f"Refused a call from site-02: {reason}" in caplog.text


def test_neither_end_tries_to_send_what_is_over_the_limit(network, monkeypatch):
    monkeypatch.setattr(link, "MAX_MESSAGE_BYTES", 10_000)
    with pytest.raises(FedwardError, match=r"'key'\.\nsite-0\d: The answer is larger than a message may be"):
        network.train()
    monkeypatch.setattr(link, "MAX_MESSAGE_BYTES", 10)
    with pytest.raises(FedwardError, match="needs a message of"):
        network.train()


def test_a_site_that_calls_too_fast_slows_only_itself(network, monkeypatch, caplog):
    monkeypatch.setattr(link, "MAX_CALLS_A_SECOND", 3)
    with serving(network), channel(network) as opened, connection(network, "site-02") as other:
        until(lambda: status(opened, "SendNodeHeartbeat") == "RESOURCE_EXHAUSTED")
        assert other.heartbeat() > 0
        until(lambda: status(opened, "SendNodeHeartbeat") == "OK")
    assert "site 1: Too many calls" in caplog.text


def test_open_calls_are_limited_and_freed_when_the_site_hangs_up(network, monkeypatch):
    monkeypatch.setattr(link, "POLL_SECONDS", 600)
    with serving(network), connection(network, "site-02") as other, ExitStack() as stack:
        stubs = [
            fleet_pb2_grpc.FleetStub(stack.enter_context(channel(network))) for _ in range(link.MAX_OPEN_CALLS + 1)
        ]
        polls = [stub.PullMessages.future(fleet_pb2.PullMessagesRequest(), metadata=PROTOCOL) for stub in stubs]
        until(lambda: any(poll.done() for poll in polls))
        assert [poll.code().name for poll in polls if poll.done()] == ["RESOURCE_EXHAUSTED"]
        assert other.heartbeat() > 0
        stack.close()
        with channel(network) as opened:
            until(lambda: status(opened, "SendNodeHeartbeat") == "OK")


def test_connections_are_limited_and_a_connected_site_keeps_its_own(network, monkeypatch):
    monkeypatch.setattr(link, "SPARE_CONNECTIONS", 0)

    def newcomer():
        with channel(network, credentials(network, "site-02")) as opened:
            return status(opened, "SendNodeHeartbeat")

    with serving(network), connection(network) as site:
        site.heartbeat()
        with ExitStack() as stack:
            for _ in range(2 * link.MAX_OPEN_CALLS):
                stack.enter_context(socket.create_connection(split_address(network.server.keys.address)))
            assert newcomer() == "UNAVAILABLE"
            assert site.heartbeat() > 0
        until(lambda: newcomer() == "OK")
