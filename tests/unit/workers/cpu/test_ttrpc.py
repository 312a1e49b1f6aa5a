import struct

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from devwarden.workers.cpu.pinning.ttrpc import MAX_BODY, Decoder, Message, WireError, encode

repeatable = settings(deadline=None, database=None, max_examples=200)
# Around the sizes at which a message needs a second and a third frame.
sizes = st.integers(0, 40) | st.integers(4080, 4100) | st.integers(8170, 8200)
bodies = st.builds(lambda size, word: (word * size)[:size], sizes, st.binary(min_size=1))
messages = st.builds(
    Message, st.sampled_from([1, 2]), st.integers(0, 2**32 - 1), st.integers(0, 255), bodies
)


def frame(connection: int, payload: bytes) -> bytes:
    return struct.pack(">II", connection, len(payload)) + payload


def cut(data: bytes, draw) -> list[bytes]:
    places = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[a:b] for a, b in zip([0, *places], [*places, len(data)], strict=True)]


def decode(pieces: list[bytes]) -> list[Message]:
    decoder = Decoder()
    return [message for piece in pieces for message in decoder.feed(piece)]


def test_the_bytes_on_the_wire():
    wire = bytes.fromhex("00000002 0000000c  00000002 00000005 01 00  6869")
    assert encode(Message(2, 5, 1, b"hi")) == wire
    assert decode([wire]) == [Message(2, 5, 1, b"hi")]


@seed(1)
@repeatable
@given(st.lists(messages, max_size=5), st.data())
def test_messages_survive_being_cut_anywhere(sent, data):
    assert decode(cut(b"".join(map(encode, sent)), data.draw)) == sent


@seed(2)
@repeatable
@given(st.lists(messages, max_size=5), st.data())
def test_each_connection_keeps_its_order_however_its_frames_are_cut_and_mixed(sent, data):
    frames = {}
    for connection in (1, 2):
        stream = b"".join(
            struct.pack(">IIBB", len(each.body), each.call, each.type, 0) + each.body
            for each in sent
            if each.connection == connection
        )
        frames[connection] = [frame(connection, part) for part in cut(stream, data.draw)]
    turns = data.draw(st.permutations([1] * len(frames[1]) + [2] * len(frames[2])))
    received = decode(cut(b"".join(frames[turn].pop(0) for turn in turns), data.draw))
    assert sorted(received, key=lambda m: m.connection) == sorted(sent, key=lambda m: m.connection)


@seed(3)
@repeatable
@given(messages)
def test_no_frame_is_larger_than_the_runtime_can_read(message):
    wire = encode(message)
    while wire:
        size = int.from_bytes(wire[4:8], "big")
        assert 0 < size <= 4096
        wire = wire[8 + size :]


@seed(4)
@repeatable
@given(st.lists(st.binary(max_size=30) | st.builds(frame, st.integers(0, 3), st.binary())))
def test_garbage_gives_a_wire_error_or_no_more_than_it_carried(pieces):
    try:
        received = decode(pieces)
    except WireError:
        return
    assert sum(10 + len(each.body) for each in received) <= sum(map(len, pieces))


@seed(5)
@repeatable
@given(st.integers(MAX_BODY + 1, 2**32 - 11))
def test_an_oversized_frame_or_message_is_refused_from_its_header_alone(size):
    with pytest.raises(WireError, match="over the limit"):
        decode([struct.pack(">II", 1, size + 10)])
    with pytest.raises(WireError, match="over the limit"):
        decode([frame(1, struct.pack(">IIBB", size, 1, 1, 0))])


def test_the_largest_message_passes_and_one_byte_more_is_not_sent():
    largest = Message(1, 1, 2, bytes(MAX_BODY))
    assert decode([encode(largest)]) == [largest]
    assert decode([frame(1, struct.pack(">IIBB", MAX_BODY, 1, 2, 0) + largest.body)]) == [largest]
    with pytest.raises(WireError, match="over the limit"):
        encode(Message(1, 1, 2, bytes(MAX_BODY + 1)))


def test_an_unknown_connection_is_refused():
    with pytest.raises(WireError, match="connection 3"):
        decode([frame(3, b"")])
