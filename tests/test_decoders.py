"""Every decoder of bytes from the network gives a sound value or a Refusal, whatever it is fed."""

import json
import shutil
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from faults import books
from fedward.crypto import sums
from fedward.crypto.alignment import BlindList
from fedward.crypto.identity import Identity
from fedward.errors import FedwardError, Refusal
from fedward.files import dump_record, parse_record
from fedward_client.service import Responder
from fedward_client.storage.folder import SiteFolder
from fedward_proto import codec, link
from fedward_proto.payloads_pb2 import Reply, Request
from fedward_server.federation import Federation
from harness import DirectGrid, Network


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def damaged(draw, content):
    """Noise, or `content` with a stretch replaced. Headers are at the start, so that is hit most."""
    if draw(st.integers(0, 9)) == 0:
        return draw(st.binary(max_size=200))
    start = draw(st.integers(0, min(len(content), 150)) | st.integers(0, len(content)))
    new = draw(st.binary(max_size=8))
    return content[:start] + new + content[start + draw(st.sampled_from([len(new), len(new), 0, 1, len(content)])) :]


@st.composite
def altered(draw, message):
    """A copy of a protobuf message with one field, at any depth, given another value."""
    copy = part = type(message).FromString(message.SerializeToString())
    while True:
        fields = [field for field, _ in part.ListFields()] if draw(st.integers(0, 3)) else []
        field = draw(st.sampled_from(fields or list(part.DESCRIPTOR.fields)))
        value = getattr(part, field.name)
        if hasattr(value, "keys") and value:
            key = draw(st.sampled_from(sorted(value)))
            if isinstance(value[key], float):
                value[key] = draw(st.floats())
                return copy
            part = value[key]
        elif field.is_repeated and value and draw(st.booleans()):
            index = draw(st.integers(0, len(value) - 1))
            if isinstance(value[index], bytes):
                value[index] = draw(damaged(value[index]))
                return copy
            if isinstance(value[index], float):
                value[index] = draw(st.floats())
                return copy
            part = value[index]
        elif field.is_repeated:
            part.ClearField(field.name)
            return copy
        elif field.message_type:
            part = value
        else:
            numbers = st.integers(0, 2**32 - 1) if field.type == field.TYPE_UINT32 else st.integers(-(2**31), 2**31 - 1)
            kinds = {str: st.text(max_size=20), float: st.floats(), bool: st.booleans(), int: numbers}
            setattr(part, field.name, draw(damaged(value) if isinstance(value, bytes) else kinds[type(value)]))
            return copy


@cache
def keys():
    return sums.make_keys()


@cache
def vector():
    return sums.encrypt(np.arange(5.0), 0, keys()[0])


@seeded(400)
@given(st.data(), st.sampled_from([fleet_pb2.PushMessagesRequest, fleet_pb2.PullMessagesResponse]))
def test_a_flower_envelope_gives_a_payload_that_can_be_answered(data, envelope):
    message = message_to_proto(link.request_message(b"payload", 1))
    message.metadata.created_at = 1e9
    content = data.draw(damaged(envelope(messages_list=[message]).SerializeToString()))
    with suppress(Refusal):
        for found in link.decode(envelope, content):
            assert isinstance(link.unwrap(found), bytes)
            assert message_to_proto(link.client_app(lambda _: b"answer")(found)).content.items


@seeded(300)
@given(st.data(), st.text())
def test_a_refusal_reaches_the_log_short_and_printable(data, text):
    content = Reply(refusal=text * 50).SerializeToString()
    with suppress(Refusal):
        refusal = codec.read_reply(data.draw(st.just(content) | damaged(content))).refusal
        assert len(refusal) <= 500
        assert refusal.isprintable()


@seeded(300)
@given(damaged(b'{"privacy": {"epsilon": 3.0}}'), st.floats())
def test_a_sites_copy_of_the_results_can_be_saved(summary, intercept):
    request = Request(summary=summary.decode(errors="replace") or " ", intercept=intercept)
    with suppress(Refusal):
        codec.check_request(request)
        assert dump_record("model", {**json.loads(request.summary)["privacy"], "intercept": request.intercept})


@seeded(300)
@given(st.data(), st.lists(st.floats(width=32), max_size=4), st.sampled_from([codec.WEIGHTS, codec.SUM]))
def test_a_vector_has_its_length_and_is_finite(data, values, dtype):
    content = codec.pack(np.array(values), dtype)
    with suppress(Refusal):
        found = codec.unpack(data.draw(st.just(content) | damaged(content)), dtype, len(values))
        assert found.shape == (len(values),)
        assert np.isfinite(found).all()


@seeded(150)
@given(st.data())
def test_a_refused_ciphertext_leaves_the_servers_sum_as_it_was(data):
    running = sums.RunningSum()
    running.add(vector())
    try:
        running.add(codec.from_wire(data.draw(altered(codec.to_wire(vector())))))
    except Refusal:
        assert sums.decrypt(running.total(), keys()[1]).tolist() == [0, 1, 2, 3, 4]


@seeded(150)
@given(st.data())
def test_the_key_holder_returns_whole_steps_of_the_grid_or_nothing(data):
    received = data.draw(altered(codec.to_wire(vector())))
    with suppress(Refusal):
        total = codec.from_wire(received)
        steps = np.ldexp(sums.decrypt(total, keys()[1]), -total.exponent)
        assert steps.shape == (total.length,)
        assert (steps == np.rint(steps)).all()


@seeded(100)
@given(st.data())
def test_a_public_key_encrypts_or_is_refused(data):
    with suppress(Refusal):
        assert sums.encrypt(np.ones(3), 0, data.draw(damaged(keys()[0]))).length == 3


SENDER, RECEIVER = Identity.generate("sender"), Identity.generate("receiver")
BOX = SENDER.seal(b"content", RECEIVER.member(), ("step",))


@seeded(200)
@given(damaged(BOX))
def test_a_sealed_message_opens_only_as_it_was_sent(box):
    if box == BOX:
        assert RECEIVER.unseal(box, SENDER.member(), ("step",)) == b"content"
    else:
        with pytest.raises(Refusal):
            RECEIVER.unseal(box, SENDER.member(), ("step",))


MINE, THEIRS = BlindList.of(["a", "b"], 3), BlindList.of(["b", "c"], 3)


@seeded(200)
@given(damaged(MINE.offer()), damaged(THEIRS.answer(MINE.offer())))
def test_a_damaged_alignment_message_invents_no_shared_patient(offer, answer):
    with suppress(Refusal):
        assert set(MINE.shared(THEIRS.answer(offer))) <= {"b"}
    with suppress(Refusal):
        assert set(MINE.shared(answer)) <= {"b"}


@seeded(200)
@given(damaged(dump_record("kit", {"site": "a", "list": [1, {"b": None}]})))
def test_a_record_is_a_mapping_or_a_clear_error(content):
    with suppress(FedwardError):
        assert isinstance(parse_record("kit", content, "the file"), dict)


@pytest.mark.parametrize("kind", ["ms", "tables"])
def test_a_site_answers_or_refuses_any_request_at_any_step(kind, tmp_path):
    """Each of a real run's requests is damaged in many ways, and given to a copy of the site as it is at that step."""
    network, seen = getattr(Network, kind)(tmp_path / "real", allow_exact=True), set()

    class Probing(DirectGrid):
        def answer(self, site, content):
            request = Request.FromString(content)
            if request.task not in seen:
                seen.add(request.task)
                folder = SiteFolder(shutil.copytree(network.sites[site].path, tmp_path / request.task))
                probe(Responder(folder, network.study.name), request)
            return super().answer(site, content)

    def probe(responder, request):
        @seeded(25)
        @given(damaged(request.SerializeToString()) | altered(request).map(Request.SerializeToString))
        def answers(content):
            reply = Reply.FromString(responder(content))
            assert not reply.refusal or reply == Reply(refusal=reply.refusal, no_budget=reply.no_budget)
            assert "patient-0" not in reply.refusal

        answers()

    network.train(Probing(network))
    books.check(network)


@pytest.mark.parametrize("kind", ["ms", "tables"])
def test_the_server_takes_or_refuses_any_reply_at_any_step(kind, tmp_path, monkeypatch):
    """Each of a real run's replies is damaged in many ways, and given to the check that the server has for it."""
    network, seen, collect = getattr(Network, kind)(tmp_path, allow_exact=True), set(), Federation.collect

    def probing(federation, asked, take, **manner):
        def taking(site, reply):
            if asked.task not in seen and not reply.HasField("encrypted"):  # a sum has its own test above
                seen.add(asked.task)

                @seeded(40)
                @given(damaged(reply.SerializeToString()) | altered(reply).map(Reply.SerializeToString))
                def takes(content):
                    with suppress(Refusal):
                        take(site, codec.read_reply(content))

                takes()
            take(site, reply)

        return collect(federation, asked, taking, **manner)

    monkeypatch.setattr(Federation, "collect", probing)
    network.train()
    assert {"open", "size", "key", "decrypt", "finish"} <= seen
    books.check(network)
