"""The condition of an HCA, and how a VF's follows from its own, its PF's and the clock."""

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Remedy
from devwarden.workers.rdma.hca import Hca
from devwarden.workers.runtime import health
from devwarden.workers.runtime.health import HealthFinding


class Condition(Struct, frozen=True):
    """Describes an HCA, or the uplink of a VF or SF: its PF's link, as that bears on it."""

    fault: str = ""
    warnings: tuple[str, ...] = ()
    details: dict[str, str] = {}
    # These are the ports that work.
    ports: tuple[int, ...] = ()
    has_node: bool = True
    # Its ports could not be read.
    unreachable: bool = False
    # No port is up, and none should be until a CNI has set it up for a pod.
    idle: bool = False
    # This is the Gb/s of its fastest port when one was last up, or 0 if none has been.
    rate: float = 0.0
    # The fault is only that no link is there, as on a port without a cable.
    unplugged: bool = False
    # An uplink's netdev is down on purpose, or gone, which says nothing of the cable.
    switched_off: bool = False
    # `Device` explains these two.
    remedy: Remedy = "inspect"
    useless: bool = False


class ReportedState(Struct, frozen=True):
    """Holds what is reported of an HCA: during setup or teardown, its last good condition."""

    hca: Hca
    condition: Condition
    # Until this time, a fault that has been seen counts as part of the setup or teardown.
    changing_until: float | None = None


def debounce(
    last: ReportedState | None, seen: ReportedState, now: float, grace: float
) -> ReportedState:
    """Return what to report, hiding faults that may only be a CNI at work.

    A CNI takes a VF through states that look like faults: no link yet, no node, no driver. So a VF
    that was good, or any HCA that was idle, has `grace` seconds to become good again.
    """
    if not seen.condition.fault or not last or last.condition.fault:
        return seen
    if not (last.hca.is_vf_or_sf or last.condition.idle):
        return seen
    until = now + grace if last.changing_until is None else last.changing_until
    if now >= until or not grace:
        return seen
    details = {"probe": last.condition.details["probe"], "link": "changing"}
    return ReportedState(last.hca, replace(last.condition, details=details), until)


def with_uplink(uplink: Condition, own: Condition) -> Condition:
    """Combine a VF's condition with its PF's link, without which it reaches no other node."""
    own = replace(own, rate=uplink.rate or own.rate)
    # With some drivers a VF works on while its PF's netdev is down, and then its port says so.
    if not uplink.fault or (uplink.switched_off and own.ports):
        return own
    details = {name: text for name, text in own.details.items() if name not in ("link", "idle")}
    own = replace(own, fault=uplink.fault, remedy=uplink.remedy, useless=uplink.useless)
    return replace(own, details=details, unplugged=uplink.unplugged)


def with_findings(own: Condition, found: list[HealthFinding]) -> Condition:
    """Add what the kernel has said. A fault that it names is the cause of any that a probe sees."""
    own = replace(own, warnings=(*own.warnings, *health.warnings(found)))
    _, fault, remedy, useless = health.summed(found)
    if not fault:
        return own
    return replace(own, fault=fault, unplugged=False, remedy=remedy, useless=useless or own.useless)
