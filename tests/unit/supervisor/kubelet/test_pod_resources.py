"""Decoding the answers of PodResources."""

import pytest

from devwarden.proto.stubs.podresources_pb2 import ListPodResourcesResponse
from devwarden.supervisor.kubelet.pod_resources import Decoder


def answer(*pairs):
    devices = [{"resource_name": resource, "ids": [device_id]} for resource, device_id in pairs]
    pod = {"namespace": "ml", "name": "job", "containers": [{"devices": devices}]}
    return ListPodResourcesResponse(pods=[pod]).SerializeToString()


FIRST = answer(("a", "1"), ("b", "2"), ("a", "3"))
SWAPPED = answer(("a", "2"), ("b", "1"), ("a", "3"))


def test_a_pod_is_not_decoded_again_while_its_entries_stay():
    decoder = Decoder()
    first = decoder.decode(FIRST, {"ml/job": "uid"}).ids
    assert first == {"a": {"ml/job": {"1", "3"}}, "b": {"ml/job": {"2"}}}
    shuffled = decoder.decode(answer(("a", "3"), ("a", "1"), ("b", "2")), {"ml/job": "uid"}).ids
    assert shuffled["a"]["ml/job"] is first["a"]["ml/job"]
    assert decoder.decode(answer(("a", "1")), {"ml/job": "uid"}).ids == {"a": {"ml/job": {"1"}}}


@pytest.mark.parametrize("entries", [({"ml/job": "uid"}, {"ml/job": "new"}), ({}, {})])
def test_a_pod_with_other_entries_or_with_none_is_decoded_again(entries):
    decoder = Decoder()
    decoder.decode(FIRST, entries[0])
    swapped = decoder.decode(SWAPPED, entries[1]).ids
    assert swapped == {"a": {"ml/job": {"2", "3"}}, "b": {"ml/job": {"1"}}}


def test_a_pod_that_has_shared_its_name_is_decoded_again():
    decoder, entries = Decoder(), {"ml/job": "uid"}
    decoder.decode(FIRST + SWAPPED, entries)
    assert decoder.decode(FIRST, entries).ids["b"] == {"ml/job": {"2"}}
