"""What `check` and `reload` say of a config under which pods would stay Pending."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from devwarden.proto import control, cpulist
from devwarden.proto.claims import dropped_amounts
from devwarden.proto.devices import ResourceId
from devwarden.proto.facts import Finding
from devwarden.proto.settings import Dra, Settings
from devwarden.proto.status import AllocationStatus, DeviceStatus, Status
from devwarden.proto.text import first_few

# The scheduler tries a NUMA node's free devices in every order before it gives up on a request that
# is one too large. With more than this many, that takes it seconds.
SAFE_PER_NODE = 9


def stranded(status: Status, allocations: Iterable[AllocationStatus]) -> Iterator[Finding]:
    """Name the pods that have a resource through `limits` which `status` serves through DRA."""
    moved = {ResourceId.parse(r.name).name: r for r in status.resources if r.api == "dra"}
    offered = {(ResourceId.parse(d.resource), d.key) for d in status.devices}
    pods: dict[str, set[str]] = {}
    for each in allocations:
        stays = any((ResourceId(each.resource), key) in offered for key in each.hardware)
        if each.resource in moved and not stays:
            pods.setdefault(each.resource, set()).add(each.pod or each.pod_uid or "a new pod")
    for name, found in sorted(pods.items()):
        who = first_few(sorted(found), 3)
        fix = "apply examples/extended-resources.yaml with the gate DRAExtendedResource on"
        fix += ' and [dra] cpus = "single"' * (moved[name].role == "cpu")
        yield Finding(
            "warning",
            "DRA",
            f"{name} moves to DRA, but {who} asked for it under limits; "
            "pods like them will stay Pending unless a DeviceClass serves that name",
            f"{fix}, or give them claims; see docs/dra.md",
        )


def of_move(surveyed: Status, settings: Settings) -> Iterator[Finding]:
    """Say whom a reload would strand. Only the daemon knows what the pods hold."""
    if settings.dra:
        with suppress(control.ControlError):
            now = control.ask(settings.paths.run_dir, control.Request("status"))
            yield from stranded(surveyed, now.allocations)


def _threads(cpu: DeviceStatus) -> Collection[int]:
    """A device of a multiThreaded pool has several. Each variable of its grant lists them."""
    return cpulist.parse(next(iter(cpu.grant.env.values()), "")) if cpu.grant else ()


def stalls(status: Status, table: Dra, found: Iterable[Finding] = ()) -> Iterator[Finding]:
    """Warn of a NUMA node with so many CPUs or blocks that one claim can hold up the scheduler.

    Only the other findings of `check` tell whether blocks stand in for amounts.
    """
    drops = any(each.message == dropped_amounts(table.cpu_block) for each in found)
    if table.cpus == "amount" and not drops:
        return
    pools = {r.name for r in status.resources if r.api == "dra" and r.role == "cpu"}
    cpus = [device for device in status.devices if device.resource in pools]
    if table.cpus == "single":
        on_node, size = Counter(device.place.numa for device in cpus), 1
        what, fix = "single CPUs", 'set [dra] cpus = "amount"'
    else:
        on_node, size = Counter(d.place.numa for d in cpus for _ in _threads(d)), table.cpu_block
        what, fix = "blocks of CPUs", "raise [dra] cpu_block"
    most = max(on_node.values(), default=0) // size
    if most > SAFE_PER_NODE:
        yield Finding(
            "warning",
            "DRA",
            f"a NUMA node has {most} {what}; a claim for more than {SAFE_PER_NODE} on one node "
            "can stall the scheduler, and with it the cluster's other pods",
            fix,
        )
