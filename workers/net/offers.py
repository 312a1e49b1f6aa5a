"""The ID, nodes, variables and verdict of a network function in its pool."""

from collections.abc import Collection, Iterable, Iterator

from devwarden.proto.devices import (
    Device,
    DeviceNode,
    Grant,
    Marker,
    Naming,
    Remedy,
    ResetScope,
    Skipped,
)
from devwarden.proto.kinds.net import KIND
from devwarden.workers.adapter import pools
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import pci
from devwarden.workers.net.link import Link
from devwarden.workers.net.selection import Choice
from devwarden.workers.net.survey import UIO_DRIVERS, VFIO, VFIO_DRIVER, NetFunction
from devwarden.workers.runtime import health
from devwarden.workers.runtime.health import HealthFinding

# A grant has these nodes beside the function's own. Each comes with its module.
COMMON_NODES = {VFIO: "vfio", **pools.VHOST_MODULES}


def _common_nodes(rule: Rule, function: NetFunction) -> tuple[str, ...]:
    return ((VFIO,) if function.driver == VFIO_DRIVER else ()) + pools.vhost_nodes(rule)


def _has_granted_node(function: NetFunction) -> bool:
    return function.driver in (VFIO_DRIVER, *UIO_DRIVERS)


def may_be_in_setup(function: NetFunction) -> bool:
    """Return whether its fault may only be a CNI at work, which rebinds a kernel driver's VF."""
    return (function.unbound or function.lost_netdev) and not function.node


def own_findings(function: NetFunction) -> Iterator[HealthFinding]:
    """Judge the function's driver and its own node."""
    if function.unbound:
        text = f"it has no driver: bind it to {function.driver} again"
        yield HealthFinding("fail", text, "inspect", True)
    elif function.lost_netdev:
        # A card that has SFs is never reset, since that would remove them.
        remedy: Remedy = "inspect" if function.role == "sf" else "reset"
        yield HealthFinding("fail", "its driver has removed its netdev; see `dmesg`", remedy, True)
    elif function.driver == VFIO_DRIVER and not function.group:
        text = "it has no IOMMU group: turn the IOMMU on in the firmware and the kernel"
        yield HealthFinding("fail", text, "inspect", True)
    elif _has_granted_node(function) and not function.has_node:
        # A pod that has the node open does not miss it.
        node = f"its device node {function.node}" if function.node else "its uio device"
        yield HealthFinding("fail", f"{node} does not exist", "inspect", False)
    elif blocker := next((each for each in function.members if each.blocks_group), None):
        text = (
            f"its IOMMU group cannot be opened while {blocker.pci} is bound to {blocker.driver}: "
            "unbind that, or use a slot with ACS"
        )
        yield HealthFinding("fail", text, "inspect", True)


def _sections(function: NetFunction) -> dict[str, dict[str, str]]:
    path = DeviceNode(function.node).container_path
    if function.driver == VFIO_DRIVER:
        return {"vfio": {"mount": VFIO} | ({"dev-mount": path} if path else {})}
    return {"uio": {"mount": path} if path else {}} if function.driver in UIO_DRIVERS else {}


def _hardware(function: NetFunction) -> tuple[str, ...]:
    """Return its own key, and those of the functions that its group's node opens too."""
    others = (member.pci for member in function.members if member.is_vfio)
    return tuple(dict.fromkeys((function.key, *others)))


def _markers(function: NetFunction) -> tuple[Marker, ...]:
    """Return the texts by which the SR-IOV plugin's grant shows that it includes this hardware."""
    texts = {f"={key}": key for key in _hardware(function)[1:]}
    texts[f"={function.bus_id}"] = function.key
    if function.node:
        texts[f"{function.node} rw"] = function.key
    return tuple(Marker(text, key) for text, key in texts.items())


def _own_nodes(function: NetFunction) -> tuple[str, ...]:
    # The number of a uio node is free for another device once the driver has let go.
    return (function.node,) if function.node and not function.unbound else ()


def _details(function: NetFunction, link: Link, *, is_changing: bool) -> dict[str, str]:
    netdev = "in a pod" if function.netdev_in_pod else " ".join(function.netdevs)
    state = f"{link.rate:g} Gb/s" if link.rate else "up"
    details = {
        "probe": "sysfs",
        "link": "changing" if is_changing else state if link.is_up else "",
        "driver": function.driver,
        "netdev": netdev,
        "iommu_group": function.group,
        "group_also_has": " ".join(_hardware(function)[1:]),
    }
    return {name: text for name, text in details.items() if text}


def device(
    rule: Rule,
    function: NetFunction,
    link: Link,
    of_kernel: Iterable[HealthFinding],
    missing: Collection[str],
    *,
    is_changing: bool,
    may_reset: bool,
) -> Device:
    """`missing` has the common nodes that do not exist. `is_changing` hides its own faults."""
    common = _common_nodes(rule, function)
    own = [function.node] if _has_granted_node(function) and function.has_node else []
    is_pf = not function.is_vf_or_sf
    no_link = list(link.lack(is_own=is_pf))
    others = [*of_kernel, *(() if is_changing else own_findings(function))]
    others += link.findings(rule.table.link, is_own=is_pf)
    others += (
        HealthFinding("fail", f"{node} does not exist: modprobe {COMMON_NODES[node]}")
        for node in common
        if node in missing
    )
    unjudged = Device(
        name=function.name,
        key=function.key,
        id=function.bus_id,
        # Only a person takes a function from such a driver, as on the way to destroying it.
        set_aside=function.unbound and bool(function.node),
        unplugged=bool(no_link) and not health.failures(others),
        location=function.location(with_numa=rule.topology),
        attributes=function.attributes(link.rate),
        hardware=_hardware(function),
        markers=_markers(function),
        grant=Grant(
            nodes=tuple(DeviceNode(path) for path in (*common, *own) if path not in missing),
            env=pools.env(rule, function, _sections(function)),
        ),
        own_nodes=_own_nodes(function),
        naming=Naming(
            cni_id=function.cni_id, has_all_nodes=not function.unbound, needs_nodes=bool(own)
        ),
        reset=ResetScope(function.pf_pci, serial=function.pf_serial) if may_reset else ResetScope(),
        details=_details(function, link, is_changing=is_changing),
        kind=KIND.name,
    )
    return health.judged(unjudged, [*others, *no_link])


def skipped(function: NetFunction, choice: Choice) -> Skipped:
    nodes = _own_nodes(function) if choice.leads else ()
    found = function.name, function.key, choice.reason, False, function.pci, nodes
    # A driver for user space is someone's choice. Under any other, an HCA that it had has failed.
    is_reserved = pci.is_stub(function.driver) or function.driver in UIO_DRIVERS
    only_as = "" if function.has_hca or is_reserved else KIND.name
    naming = Naming(
        has_all_nodes=choice.leads and not (function.unbound or function.has_hca),
        needs_nodes=bool(nodes) and _has_granted_node(function),
    )
    return Skipped(*found, parent=function.parent, naming=naming, only_as=only_as)
