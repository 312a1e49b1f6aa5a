"""The record of allocations, with events in a chosen order and on a made-up clock."""

from devwarden.supervisor.inventory.allocation import Allocation, Share
from devwarden.supervisor.inventory.allocations import Allocations, PodList

RESOURCE = "a.io/a"
GRANT = Allocation(RESOURCE, ("card",), (Share("card", "card", hardware=("card",)),), kind="test")


def held_after(record, pods, asked):
    record.take_pods(pods, asked)
    record.advance((), asked)
    return [(each.pod, each.hardware) for each in record.live()]


def listing(pod):
    return PodList(frozenset({pod}), {RESOURCE: {"card": pod}})


def test_an_answer_of_pod_resources_that_is_older_than_a_grant_says_nothing_of_it():
    """If the grant were taken for the former holder's, that pod's end would free the card."""
    record = Allocations((), "boot", 0)
    record.set_kubelet("kubelet", 0)
    record.grant(GRANT, 5)
    record.take_pods(listing("ml/former"), asked=4)
    assert held_after(record, PodList(), asked=6) == [("", {"card"})]
    assert held_after(record, listing("ml/new"), asked=7) == [("ml/new", {"card"})]
    assert held_after(record, PodList(), asked=8) == []
