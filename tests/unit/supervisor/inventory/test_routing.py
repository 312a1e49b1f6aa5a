import re

from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.devices import Offer, Resource, ResourceId
from devwarden.supervisor.inventory.routing import dra_name, routed
from devwarden.supervisor.inventory.sources import UnitDevices

UUID = "6f1c0ffe-0000-4000-8000-00000000000a"


def test_a_resource_keeps_its_name_under_dra_and_is_stored_with_a_prefix():
    unit = UnitDevices("root", (Offer(Resource("a.io/a", "test")),))
    (offer,) = routed(unit, ["a.io/*"]).offers
    assert offer.resource.id == ("a.io/a", "dra") == ResourceId.parse("dra:a.io/a")
    assert (str(offer.resource.id), str(ResourceId.parse("a.io/a"))) == ("dra:a.io/a", "a.io/a")


def test_the_names_that_claims_hold_never_change():
    keys = "0000:8a:00.0", f"GPU-{UUID}", f"MIG-{UUID}", "cpu4", "on-eth0", "on-eth0.5"
    names = (
        "pci-0000-8a-00-0",
        f"gpu-{UUID}",
        f"mig-{UUID}",
        "cpu4",
        "on-eth0",
        "on-eth0-5xddfe9f9b",
    )
    assert tuple(map(dra_name, keys)) == names


@given(st.lists(st.text("aA0-_.:é", min_size=1) | st.text(min_size=1), unique=True))
def test_any_key_gives_a_dns_label_of_its_own_with_room_for_a_slot(keys):
    names = {dra_name(key * repeats): key * repeats for key in keys for repeats in (1, 40)}
    assert len(names) == len({key * repeats for key in keys for repeats in (1, 40)})
    for name in names:
        assert re.fullmatch("[a-z0-9]([-a-z0-9]*[a-z0-9])?", name)
        assert len(f"{name}-slot-999999999") <= 63
