"""A round with no training: ten client processes on loopback, with TLS, get the weights and send as many back.

The peer is Flower's own gRPC server and client (`start_server`, `start_client`) with FedAvg, its fastest set-up. It
never encrypts. `round_overhead` compares like with like; `round_overhead_encrypted` adds our CKKS sum.
"""

import multiprocessing
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import numpy as np

from fedward.crypto import certificates, sums
from fedward_deploy.simulate import free_port
from fedward_proto import codec, link  # first, so that Flower's telemetry is off
from fedward_proto.payloads_pb2 import Reply, Request

SITES = 10
VALUES = {"small": 256, "large": 360_000}
ROUNDS_A_TURN = 3
SPAWN = multiprocessing.get_context("spawn")


def our_client(address, credentials, keys):
    def answer(content):
        request = Request.FromString(content)
        if request.task == "decrypt":
            total = sums.decrypt(codec.from_wire(request.sums[""]), keys[1])
            return Reply(sum=codec.pack(total, codec.SUM)).SerializeToString()
        if request.HasField("key"):
            vector = sums.encrypt(np.frombuffer(request.weights, codec.WEIGHTS), sums.grid_for(1), request.key.key)
            return Reply(encrypted=codec.to_wire(vector)).SerializeToString()
        return Reply(sum=request.weights).SerializeToString()

    connection, app = link.Connection(address, credentials), link.client_app(answer)
    while True:
        if message := connection.pull():
            connection.push(app(message))


def quiet_flower():
    import logging

    import flwr

    logging.getLogger("flwr").setLevel(logging.ERROR)
    return flwr


def flower_client(address, authority):
    flwr = quiet_flower()

    class Echo(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    while True:
        with suppress(Exception):  # until the server is up
            flwr.client.start_client(server_address=address, client=Echo().to_client(), root_certificates=authority)
        time.sleep(0.2)


def flower_server(address, pems, weights, go, took):
    flwr, started = quiet_flower(), [0.0]

    def pause(round_, *_):
        if round_ % ROUNDS_A_TURN == 0:
            if round_:
                took.put((time.perf_counter() - started[0]) / ROUNDS_A_TURN)
            go.get()
            started[0] = time.perf_counter()

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=SITES,
        min_available_clients=SITES,
        initial_parameters=flwr.common.ndarrays_to_parameters([weights]),
        evaluate_fn=pause,
    )
    config = flwr.server.ServerConfig(num_rounds=10**6)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy, certificates=pems)


@contextmanager
def row(size, *, encrypted):
    weights = np.random.default_rng(0).uniform(-1, 1, VALUES[size]).astype(np.float32)
    root, key, keys = certificates.make_key(), certificates.make_key(), sums.make_keys()
    authority, public = certificates.make_authority(root), certificates.public_key(key)
    server = link.Credentials(authority, certificates.server_certificate(root, public, "127.0.0.1"), key)
    issued = [certificates.site_certificate(root, public, f"site-{node}") for node in range(SITES)]
    node_of = {certificates.digest(pem): node for node, pem in enumerate(issued)}
    grid, (address, peer_address) = (
        link.Mailboxes(range(SITES), patience=30),
        (f"127.0.0.1:{free_port()}" for _ in "ab"),
    )
    go, took = SPAWN.Queue(), SPAWN.Queue()

    def ask(request, nodes):
        payload = request.SerializeToString()
        waiting = set(grid.push_messages([link.request_message(payload, node) for node in nodes]))
        while waiting:
            for message in grid.pull_messages(waiting):
                waiting.remove(message.metadata.reply_to_message_id)
                yield Reply.FromString(link.unwrap(message))

    def ours():
        start = time.perf_counter()
        for _ in range(ROUNDS_A_TURN):
            request = Request(weights=codec.pack(weights, codec.WEIGHTS), key={"key": keys[0]} if encrypted else None)
            if encrypted:
                total = sums.add(codec.from_wire(reply.encrypted) for reply in ask(request, range(SITES)))
                list(ask(Request(task="decrypt", sums={"": codec.to_wire(total)}), [0]))
            else:
                sum(codec.unpack(reply.sum, codec.WEIGHTS, len(weights)) for reply in ask(request, range(SITES)))
        return (time.perf_counter() - start) / ROUNDS_A_TURN

    def peer():
        go.put(True)
        return took.get(timeout=300)

    with ExitStack() as stack:

        def start(target, *arguments):
            process = SPAWN.Process(target=target, args=arguments, daemon=True)
            process.start()
            stack.callback(process.kill)

        stack.enter_context(
            link.serve(grid, address, server, lambda pem: node_of[certificates.digest(pem)], sites=SITES)
        )
        pems = tuple(text.encode() for text in (authority, server.certificate, key))
        start(flower_server, peer_address, pems, weights, go, took)
        for certificate in issued:
            start(our_client, address, link.Credentials(authority, certificate, key), keys)
            start(flower_client, peer_address, authority.encode())
        yield ours, peer


ROWS = {"round_overhead": partial(row, encrypted=False), "round_overhead_encrypted": partial(row, encrypted=True)}
