"""Which of a container's nodes an allocation answers for."""

import pytest

from devwarden.supervisor.allocations.allocation import Allocation, Share, nodes_at_start


@pytest.mark.parametrize(
    ("own", "seen", "counted"),
    [("1", "0", "0"), ("1", "1", "1"), ("1", "012", "1"), ("3", "012", ""), ("", "0", "0")],
)
def test_a_privileged_container_holds_no_other_cards_nodes(own, seen, counted):
    def paths(numbers):
        return tuple(f"/dev/infiniband/uverbs{number}" for number in numbers)

    share = Share("card", "hca", hardware=("card",))
    held = Allocation("a.io/hca", ("hca",), (share,), started_with=paths(own), start_unseen=True)
    assert nodes_at_start(held, [held], {*paths(seen), "/dev/infiniband/rdma_cm"}) == paths(counted)
