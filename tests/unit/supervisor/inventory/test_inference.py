"""Working out what another plugin's grant stands for."""

from msgspec.structs import replace

from devwarden.proto.devices import Bundle, Resource
from devwarden.supervisor.allocations.allocation import Allocation
from devwarden.supervisor.inventory.inference import infer


def test_a_second_look_adds_no_share_for_an_id_that_a_bundle_cannot_explain():
    resource = Resource("a.io/a", "test", bundle=Bundle(2))
    held = Allocation("a.io/a", ("foreign",), inferred=True)
    first = infer(held.key, held, resource, {}, {})
    assert infer(held.key, replace(held, shares=first.shares), resource, {}, {}) == first
