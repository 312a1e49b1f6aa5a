"""Decoding the answers of PodResources."""

from devwarden.proto.stubs.podresources_pb2 import ListPodResourcesResponse
from devwarden.supervisor.kubelet.pod_resources import Decoder


def answer(*pairs):
    devices = [{"resource_name": resource, "ids": [device_id]} for resource, device_id in pairs]
    pod = {"namespace": "ml", "name": "job", "containers": [{"devices": devices}]}
    return ListPodResourcesResponse(pods=[pod]).SerializeToString()


def test_a_pod_is_decoded_again_only_when_its_ids_change():
    decoder = Decoder()
    first = decoder.decode(answer(("a", "1"), ("b", "2"), ("a", "3"))).ids
    assert first == {"a": {"ml/job": {"1", "3"}}, "b": {"ml/job": {"2"}}}
    shuffled = decoder.decode(answer(("a", "3"), ("a", "1"), ("b", "2"))).ids
    assert shuffled["a"]["ml/job"] is first["a"]["ml/job"]
    swapped = decoder.decode(answer(("a", "2"), ("b", "1"), ("a", "3"))).ids
    assert swapped == {"a": {"ml/job": {"2", "3"}}, "b": {"ml/job": {"1"}}}
