"""Which pod an Allocate is for, which cards it gets, and what the Node is told."""

import pytest

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import Listed
from devwarden.workers.gpu.volcano import handshake
from devwarden.workers.gpu.volcano.handshake import Refusal

MEMORY, NUMBER = "volcano.sh/gpu-memory", "volcano.sh/gpu-number"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"


def card(index, healthy=True, mib=4096):
    return Listed(f"gpu{index}", f"GPU-{index}", healthy, Attributes(index=index, memory_mib=mib))


CARDS = [card(index) for index in range(4)]


def pod(*limits, name="p", index="0", since=1, init=(), sidecars=(), resource=MEMORY):
    def containers(counts, **more):
        return [{"resources": {"limits": {resource: str(n)} if n else {}}, **more} for n in counts]

    notes = {"volcano.sh/gpu-index": index, "volcano.sh/predicate-time": str(since)}
    return {
        "metadata": {"namespace": "ns", "name": name, "uid": name, "annotations": notes},
        "spec": {
            "initContainers": containers(sidecars, restartPolicy="Always") + containers(init),
            "containers": containers(limits),
        },
        "status": {"phase": "Pending"},
    }


def serve(manifest, resource, cards=CARDS, factor=1):
    """The cards of each container in turn, with the annotations patched in between."""
    served = []
    while waiting := handshake.waiting(manifest, resource):
        served.append([each.name for each in handshake.cards_for(waiting, resource, cards, factor)])
        notes = manifest["metadata"]["annotations"] | handshake.progress(waiting)
        manifest["metadata"]["annotations"] = {k: v for k, v in notes.items() if v is not None}
    return served


def chosen(count, *manifests):
    pods = filter(None, (handshake.waiting(manifest, MEMORY) for manifest in manifests))
    found = handshake.choose(pods, count)
    return found and found.name


def test_the_oldest_pod_whose_limit_matches_is_chosen():
    pods = [
        pod(5, name="late", since=100),
        pod(5, name="unscheduled", since=""),
        pod(5, name="early", since=20),
        pod(6, name="larger", since=1),
    ]
    assert chosen(5, *pods) == "early"
    assert chosen(7, *pods) is None


def test_a_limit_counts_in_the_form_that_the_api_server_gives_it():
    assert chosen(2000, pod("2k")) == "p"
    assert chosen(1024, pod("1Ki")) == "p"


def test_a_half_served_pod_comes_before_an_older_one():
    half = pod(3, 5, name="half", since=9)
    half["metadata"]["annotations"] |= handshake.progress(handshake.waiting(half, MEMORY))
    assert chosen(5, pod(5, name="older", since=1), half) == "half"


def test_deleted_rejected_and_assigned_pods_are_passed_over():
    deleted, rejected, assigned, fresh = (pod(5, name=str(n), since=n) for n in range(4))
    deleted["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    rejected["status"]["reason"] = "UnexpectedAdmissionError"
    assigned["metadata"]["annotations"]["volcano.sh/gpu-assigned"] = "true"
    fresh["metadata"]["annotations"]["volcano.sh/gpu-assigned"] = "false"
    assert chosen(5, deleted, rejected, assigned, fresh) == "3"


def test_every_container_of_a_sharing_pod_gets_the_pods_card():
    manifest = pod(3, 0, 3, init=[9], index="2")
    assert serve(manifest, MEMORY) == [["gpu2"]] * 3
    assert manifest["metadata"]["annotations"] == {
        "volcano.sh/gpu-index": "2",
        "volcano.sh/predicate-time": "1",
        "volcano.sh/gpu-assigned": "true",
    }


def test_whole_cards_are_dealt_out_and_an_init_container_passes_its_own_on():
    manifest = pod(1, 2, sidecars=[1], init=[2], index="3,0,2,1", resource=NUMBER)
    assert serve(manifest, NUMBER) == [["gpu3"], ["gpu0", "gpu2"], ["gpu0"], ["gpu2", "gpu1"]]


@pytest.mark.parametrize(
    ("resource", "limits", "index", "why"),
    [
        (MEMORY, [1], "", "has no volcano.sh/gpu-index"),
        (MEMORY, [1], "7", r"GPUs are \[0, 1, 2\]"),
        (MEMORY, [1], "-1", "GPUs are"),
        (MEMORY, [1], "0,1", "comes from one GPU"),
        (MEMORY, [60, 60], "1", "needs 1200 MiB, but that GPU has 1024 MiB"),
        (MEMORY, [1], "2", "gpu2 is Unhealthy"),
        (NUMBER, [1, 1], "0,0", "names a GPU twice"),
        (NUMBER, [1, 1], "0", "need 2 GPUs at once"),
    ],
)
def test_a_refusal_names_the_pod_and_the_reason(resource, limits, index, why):
    cards = [card(0), card(1, mib=1024), card(2, healthy=False)]
    with pytest.raises(Refusal, match=f"pod ns/p .*{why}"):
        serve(pod(*limits, index=index, resource=resource), resource, cards, factor=10)


def node(annotations, resources):
    return {
        "metadata": {"annotations": annotations},
        "status": {"capacity": resources, "allocatable": resources},
    }


def test_a_gap_in_the_indices_is_published_as_a_bad_card():
    cards = [card(0), card(2, healthy=False), card(3)]
    patch = handshake.node_patch(node({}, {}), MEMORY, cards, unlock=False)
    assert patch == node({UNHEALTHY: "1,2"}, {NUMBER: "4"})


def test_number_publishes_the_memory_key_that_the_scheduler_insists_on():
    patch = handshake.node_patch(node({}, {NUMBER: "4"}), NUMBER, CARDS, unlock=False)
    assert patch == {"status": {"capacity": {MEMORY: "0"}, "allocatable": {MEMORY: "0"}}}


def test_only_what_differs_is_patched_and_the_lock_only_when_asked():
    locked = node({"gpu": "now"}, {NUMBER: "4"})
    assert handshake.node_patch(locked, MEMORY, CARDS, unlock=False) == {}
    locked["metadata"]["annotations"][UNHEALTHY] = "1"
    assert handshake.node_patch(locked, MEMORY, CARDS, unlock=True) == {
        "metadata": {"annotations": {UNHEALTHY: None, "gpu": None}}
    }
