"""Finds the one PCIe switch by which a claim's constraint can pair a device with others."""

from collections.abc import Collection, Mapping

from devwarden.proto.devices import Place, Role


def shared_switches(places: Mapping[Role, Collection[Place]]) -> dict[Place, str]:
    """Return each place's nearest switch that another role shares, or else its outermost.

    A constraint can only ask for equal values, and a card can have a switch of its own inside it.
    """
    beneath: dict[str, set[Role]] = {}
    for role, own in places.items():
        for switch in {switch for place in own for switch in place.switches}:
            beneath.setdefault(switch, set()).add(role)
    return {
        place: next((s for s in reversed(above) if len(beneath[s]) > 1), above[0])
        for place in set[Place]().union(*places.values())
        if (above := place.switches)
    }
