"""Which held CDI names lead to another device."""

import pytest

from devwarden.workers.gpu.nvidia.guard import misleading

CAP = "/dev/nvidia-caps/nvidia-cap"
ACTUAL = {"GPU-a": ("/dev/nvidia0",), "MIG-a": ("/dev/nvidia0", f"{CAP}10")}


@pytest.mark.parametrize(
    ("uuid", "nodes", "was_blocked", "is_blocked"),
    [
        ("GPU-a", ("/dev/nvidia0",), True, False),
        ("GPU-a", ("/dev/nvidia1",), False, True),
        ("MIG-a", ("/dev/nvidia0", f"{CAP}10"), False, False),
        ("MIG-a", ("/dev/nvidia0", f"{CAP}20"), False, True),
        ("GPU-gone", ("/dev/nvidia0",), False, True),
        ("GPU-unreported", ("/dev/nvidia1",), False, False),
        ("GPU-unreported", ("/dev/nvidia1",), True, True),
    ],
)
def test_a_name_is_blocked_and_freed_only_on_a_cards_word(uuid, nodes, was_blocked, is_blocked):
    assert misleading({uuid: nodes}, ACTUAL, [uuid] * was_blocked) == [uuid] * is_blocked
