from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.devices import Device, Offer, Resource
from devwarden.proto.framing import MAX_FRAME, Decoder, FrameError, encode
from devwarden.proto.messages import Beat, Crash, Hello, Report

devices = st.builds(Device, st.text(), st.text(), st.text(), st.integers(0, 2**32))
offers = st.builds(Offer, st.builds(Resource, st.text(), st.text()), st.tuples(devices, devices))
messages = (
    st.just(Hello())
    | st.builds(Beat, st.floats(0, 100))
    | st.builds(Crash, st.text())
    | st.builds(Report, st.tuples(offers))
)


@given(st.lists(messages, max_size=5), st.data())
def test_messages_survive_being_cut_anywhere(sent, data):
    stream = b"".join(map(encode, sent))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    decoder = Decoder()
    pieces = (stream[a:b] for a, b in pairwise([0, *cuts, len(stream)]))
    assert [message for piece in pieces for message in decoder.feed(piece)] == sent


@given(messages, st.data())
def test_damage_gives_a_frame_error_or_well_typed_messages(message, data):
    stream = bytearray(encode(message))
    stream[data.draw(st.integers(0, len(stream) - 1))] = data.draw(st.integers(0, 255))
    try:
        received = list(Decoder().feed(bytes(stream)))
    except FrameError:
        return
    assert [list(Decoder().feed(encode(m))) for m in received] == [[m] for m in received]


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(FrameError, match="over the limit"):
        list(Decoder().feed((MAX_FRAME + 1).to_bytes(4, "big")))
    with pytest.raises(FrameError, match="over the limit"):
        encode(Crash("x" * MAX_FRAME))


def test_a_heartbeat_is_tiny():
    assert len(encode(Beat(0.001))) <= 32
