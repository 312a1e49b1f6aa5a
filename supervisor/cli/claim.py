"""`devwarden claim` prints the ResourceClaimTemplate for a job, to fit this node's layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from devwarden.proto import control
from devwarden.proto.claims import CAPACITY, DRIVER, MAX_CLAIMED, CpuOffer
from devwarden.proto.devices import ROLES, Role
from devwarden.proto.status import DeviceStatus, Status
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.parser import OK, CommandError
from devwarden.supervisor.placement.switches import shared_switches

_NUMA, _SWITCH = "resource.kubernetes.io/numaNode", f"{DRIVER}/pcieSwitch"
_CPU_CLASSES = {"single": "cpu", "amount": "cpu-amount", "blocks": "cpu-block"}
_NOT_SERVED = "is served through DRA; see [dra] resources and `devwarden status`"

Object = dict[str, Any]


class Island(NamedTuple):
    """GPUs and HCAs that belong together, mostly by lying under one PCIe switch."""

    gpus: list[DeviceStatus]
    hcas: int
    # They have the same value of this attribute. It is empty if they share only their NUMA node.
    attribute: str


def _whole(status: Status, role: Role) -> list[DeviceStatus]:
    """Return the devices that the class for whole GPUs, or for whole HCAs, selects."""
    names = {r.name for r in status.resources if r.api == "dra" and r.role == role}
    return [d for d in status.devices if d.resource in names and not (d.units or d.parent)]


def _grouped(
    devices: Iterable[DeviceStatus], by: Callable[[DeviceStatus], object]
) -> dict[object, list[DeviceStatus]]:
    found: dict[object, list[DeviceStatus]] = {}
    for device in devices:
        found.setdefault(by(device), []).append(device)
    return found


def _layout(status: Status, *, with_hcas: bool) -> list[list[Island]]:
    """Return the islands of each NUMA node, from the node and the island with the most GPUs."""
    roles = {r.name: r.role for r in status.resources if not r.bundled}
    places = {r: [d.place for d in status.devices if roles.get(d.resource) == r] for r in ROLES}
    switches, nodes = shared_switches(places), []
    hcas = _whole(status, "hca") if with_hcas else []
    for numa, gpus in _grouped(_whole(status, "gpu"), lambda d: d.place.numa).items():
        near = [hca for hca in hcas if hca.place.numa == numa]
        by_switch, hcas_at = (_grouped(x, lambda d: switches.get(d.place)) for x in (gpus, near))
        if all(switch and switch in hcas_at for switch in by_switch):
            islands = [Island(own, len(hcas_at[s]), _SWITCH) for s, own in by_switch.items()]
        else:
            islands = [Island(gpus, len(near), "")]
        nodes.append(sorted(islands, key=lambda island: -len(island.gpus)))
    return sorted(nodes, key=lambda islands: -_gpus_of(islands))


def _gpus_of(islands: Iterable[Island]) -> int:
    return sum(len(island.gpus) for island in islands)


def _nodes_needed(wanted: int, sizes: Sequence[int], what: str) -> int:
    """`sizes` has what each NUMA node can give, from the largest."""
    if wanted > sum(sizes):
        raise CommandError(f"a claim can have at most {sum(sizes)} {what} of this node")
    return next(n for n in range(len(sizes) + 1) if sum(sizes[:n]) >= wanted)


def _shares(wanted: int, sizes: Sequence[int], nodes: int) -> list[int]:
    """Divide a number among so many NUMA nodes, as evenly as their sizes allow."""
    shares = [0] * nodes
    for _ in range(wanted):
        with_room = (n for n, size in enumerate(sizes[:nodes]) if shares[n] < size)
        shares[min(with_room, key=shares.__getitem__)] += 1
    return shares


def _request(name: str, kind: str, count: int, **more: object) -> Object:
    exactly = {"deviceClassName": f"{kind}.{DRIVER}", "count": count, **more}
    return {"name": name, "exactly": exactly}


def _cpu_request(name: str, offer: CpuOffer, steps: int) -> Object:
    if offer.form != "amount":
        return _request(name, _CPU_CLASSES[offer.form], steps)
    capacity = {"requests": {CAPACITY: str(steps * offer.step)}}
    return _request(name, _CPU_CLASSES[offer.form], 1, capacity=capacity)


def _island_requests(number: int, island: Island, gpus: int, *, by_address: bool) -> list[Object]:
    addresses = [gpu.attributes.pci_address for gpu in island.gpus]
    expression = f'device.attributes["resource.kubernetes.io"].?pciBusID.orValue("") in {addresses}'
    only = {"selectors": [{"cel": {"expression": expression.replace("'", '"')}}]}
    requests = [_request(f"gpu{number}", "gpu", gpus, **only if by_address else {})]
    if hcas := math.ceil(gpus * island.hcas / len(island.gpus)):
        requests.append(_request(f"hca{number}", "hca", hcas))
    return requests


def _constraint(requests: Sequence[Object], attribute: str) -> Iterator[Object]:
    if attribute and sum(each["exactly"]["count"] for each in requests) > 1:
        yield {"requests": [each["name"] for each in requests], "matchAttribute": attribute}


def _cpu_offer(status: Status, cpus: int) -> CpuOffer:
    """Return that of the largest pool."""
    offers = [resource.cpus for resource in status.resources if resource.cpus]
    if cpus and not offers:
        raise CommandError(f"no pool of CPUs {_NOT_SERVED}")
    return max(offers, key=lambda offer: sum(offer.per_node), default=CpuOffer("single", 1, ()))


def devices(status: Status, gpus: int, cpus: int, *, with_hcas: bool = True) -> Object:
    """Return the requests and constraints of a job that lies on the fewest NUMA nodes."""
    layout, offer = _layout(status, with_hcas=with_hcas), _cpu_offer(status, cpus)
    if gpus and not layout:
        raise CommandError(f"no whole GPU {_NOT_SERVED}")
    gpu_room = list(map(_gpus_of, layout))
    cpu_room = sorted((size // offer.step for size in offer.per_node), reverse=True)
    nodes = max(
        _nodes_needed(gpus, gpu_room, "GPUs"),
        _nodes_needed(cpus, [steps * offer.step for steps in cpu_room], "CPUs"),
    )
    # Before it gives up, the scheduler tries equal devices in every order. A job for all GPUs has
    # the most orders and no choice, so it names its cards.
    has_all = gpus == sum(gpu_room) > 1
    by_address = has_all and all(gpu.attributes.pci_address for gpu in _whole(status, "gpu"))
    has_numa = any(device.place.numa is not None for device in status.devices)
    shares = _shares(gpus, gpu_room, nodes), _shares(math.ceil(cpus / offer.step), cpu_room, nodes)
    of_cards: list[list[Object]] = []
    of_cpus: list[Object] = []
    constraints: list[Object] = []
    for node, (left, steps) in enumerate(zip(*shares, strict=True)):
        on_node: list[Object] = []
        for island in layout[node] if left else ():
            if count := min(left, len(island.gpus)):
                of_cards.append(
                    _island_requests(len(of_cards), island, count, by_address=by_address)
                )
                constraints += _constraint(of_cards[-1], island.attribute)
                on_node += of_cards[-1]
                left -= count
        if steps:
            of_cpus.append(_cpu_request(f"cpus{node}", offer, steps))
            on_node.append(of_cpus[-1])
        constraints += _constraint(on_node, _NUMA if has_numa else "")
    # The CPUs come last for the same reason: their orders would be tried for each lack of a card.
    requests = [*(request for each in of_cards for request in each), *of_cpus]
    if (count := sum(request["exactly"]["count"] for request in requests)) > MAX_CLAIMED:
        fix = "; offer CPUs as amounts or larger blocks, with [dra] cpus" * (offer.form != "amount")
        raise CommandError(
            f"that takes {count} devices, and a claim has {MAX_CLAIMED} at most{fix}"
        )
    return {"requests": requests, "constraints": constraints}


def main(flags: dict[str, Any]) -> int:
    gpus, cpus = flags["gpus"], flags["cpus"]
    if not (gpus or cpus):
        raise CommandError("say what the job needs, with --gpus and --cpus")
    # Only the daemon knows whether the API server takes amounts.
    status = control.ask(run_dir(flags), control.Request("status"))
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": flags["name"] or f"gpus-{gpus}-cpus-{cpus}"},
        "spec": {"spec": {"devices": devices(status, gpus, cpus, with_hcas=not flags["no_hcas"])}},
    }
    print(yaml.safe_dump(template, sort_keys=False, default_flow_style=None, width=120), end="")
    return OK
