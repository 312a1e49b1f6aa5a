"""The scheduler sees the pool between any two writes, and must never see a wrong one."""

import copy
from collections import Counter
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.claims import SliceDevice
from devwarden.workers.kube.slices import plan

NODE = {"metadata": {"name": "n" * 250, "uid": "u"}}
POOLS = st.lists(st.sampled_from("abcdefg"), unique=True).map(
    lambda names: [names[start : start + 2] for start in range(0, len(names), 2)]
)


def steps(server, pool, serials):
    """Carry out the plan, with a pause after each request."""
    wanted = [[SliceDevice(n, {"a": 1}) for n in each] for each in pool]
    writes, deletions = plan(NODE, wanted, copy.deepcopy(list(server.values())), taints=True)
    for content in writes:
        meta = content["metadata"]
        server[meta.setdefault("name", f"{meta['generateName']}{next(serials)}")] = content
        yield
    for name in deletions:
        del server[name]
        yield


def seen(server):
    """The devices of the latest generation, and whether it has all its slices."""
    specs = [each["spec"] for each in server.values()]
    generation = max((spec["pool"]["generation"] for spec in specs), default=0)
    latest = [spec for spec in specs if spec["pool"]["generation"] == generation]
    whole = all(spec["pool"]["resourceSliceCount"] == len(latest) for spec in latest)
    return Counter(device["name"] for spec in latest for device in spec["devices"]), whole


@given(st.lists(st.tuples(POOLS, st.integers(0, 5)), max_size=5), POOLS)
def test_no_device_is_there_twice_wherever_earlier_changes_broke_off(changes, last):
    server, serials = {}, count()
    for pool, requests in [*changes, (last, 100)]:
        for _ in zip(range(requests), steps(server, pool, serials), strict=False):
            assert max(seen(server)[0].values(), default=1) == 1
    assert seen(server) == (Counter(name for each in last for name in each), True)
    assert len(server) == len(last) and not list(steps(server, last, serials))
    assert all(len(name) <= 63 for name in server)
