"""The hand-encoded list, against protobuf's own encoding."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from devwarden.proto.devices import Scale
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.inventory.ids import IdRun
from devwarden.supervisor.kubelet.deviceplugin.encoding import (
    LIMIT,
    encode,
    value_that_fits,
    worst_size,
)

edges = st.sampled_from([0, 5, 95, 990, 1995, 9990, 99_990])
numbers = st.builds(lambda a, n: range(a, a + n), edges, st.integers(0, 1100))
stems = st.text(min_size=1, max_size=8) | st.just("x" * 120)
numa = st.none() | st.integers(0, 300)
runs = st.lists(
    st.builds(
        IdRun, stems, st.none() | numbers, numa, st.sampled_from(["", "down"]), st.booleans()
    ),
    max_size=3,
)


@given(runs)
def test_the_bytes_are_protobufs(runs):
    message = api.ListAndWatchResponse()
    for run in runs:
        for number in [""] if run.numbers is None else run.numbers:
            health = "Unhealthy" if run.reason and not run.masked else "Healthy"
            device = message.devices.add(id=f"{run.stem}{number}", health=health)
            if run.numa is not None:
                device.topology.nodes.add(id=run.numa)
    assert encode(runs) == message.SerializeToString()
    assert worst_size(runs) == len(
        encode(replace(run, reason="down", masked=False) for run in runs)
    )


def test_the_advised_divisor_is_the_smallest_that_fits():
    def cards(factor):
        return [IdRun(f"{n}-", range(81920 // factor), 1) for n in range(8)]

    factor = value_that_fits(cards(1), Scale("factor", 1, divides=True))
    assert worst_size(cards(factor)) <= LIMIT < worst_size(cards(factor - 1))
