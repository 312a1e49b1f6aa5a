"""`devwarden claim` prints the ResourceClaimTemplate for a job, to fit this node's layout."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import yaml

from devwarden.proto import control
from devwarden.proto.claims import CAPACITY, DRIVER, MAX_CLAIMED, CpuOffer
from devwarden.proto.devices import DNS_NAME, ROLES, ResourceId, Role
from devwarden.proto.grouping import grouped
from devwarden.proto.kinds import dra_role
from devwarden.proto.status import DeviceStatus, Status
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.parser import OK, CommandError
from devwarden.supervisor.placement.switches import shared_switches

_NUMA, _SWITCH, _HIVE = "resource.kubernetes.io/numaNode", f"{DRIVER}/pcieSwitch", f"{DRIVER}/hive"
_CPU_CLASSES = {"single": "cpu", "amount": "cpu-amount", "blocks": "cpu-block"}
_FEWER_DEVICES = {
    "single": 'set [dra] cpus = "amount"',
    "blocks": "raise [dra] cpu_block",
    "amount": "ask for fewer GPUs, or use --no-hcas",
}
_NOT_SERVED = "is served through DRA; see [dra] resources and `devwarden status`"

Object = dict[str, Any]


class Island(NamedTuple):
    """GPUs and HCAs that belong together, mostly by lying under one PCIe switch."""

    gpus: list[DeviceStatus]
    hcas: int
    # They have the same value of this attribute. It is empty if they share only their NUMA node.
    attribute: str


class NumaNode(NamedTuple):
    """What one NUMA node can give. Devices for which none is known make one with no number."""

    number: int | None
    islands: list[Island]
    # The CPUs are counted in the pool's steps.
    steps: int

    @property
    def gpus(self) -> int:
        return sum(len(island.gpus) for island in self.islands)


def _whole(status: Status, role: Role) -> list[DeviceStatus]:
    """Return the devices that the class for whole GPUs, or for whole HCAs, selects."""
    names = {
        r.name for r in status.resources if r.api == "dra" and dra_role(r.kind, r.role) == role
    }
    return [d for d in status.devices if d.resource in names and not (d.units or d.parent)]


def _islands(status: Status, *, with_hcas: bool) -> dict[int | None, list[Island]]:
    """Return the islands of each NUMA node, from the one with the most GPUs."""
    roles = {r.name: r.role for r in status.resources if not r.bundled}
    places = {r: [d.place for d in status.devices if roles.get(d.resource) == r] for r in ROLES}
    switches, nodes = shared_switches(places), {}
    hcas = _whole(status, "hca") if with_hcas else []
    for numa, gpus in grouped(_whole(status, "gpu"), lambda d: d.place.numa).items():
        near = [hca for hca in hcas if hca.place.numa == numa]
        by_switch, hcas_at = (grouped(x, lambda d: switches.get(d.place)) for x in (gpus, near))
        if all(switch and switch in hcas_at for switch in by_switch):
            islands = [Island(own, len(hcas_at[s]), _SWITCH) for s, own in by_switch.items()]
        else:
            islands = [Island(gpus, len(near), "")]
        nodes[numa] = sorted(islands, key=lambda island: -len(island.gpus))
    return nodes


def _layout(status: Status, offer: CpuOffer, *, with_hcas: bool) -> list[NumaNode]:
    """Return the NUMA nodes, from the one with the most GPUs, and then the most CPUs."""
    islands = _islands(status, with_hcas=with_hcas)
    steps = {numa: size // offer.step for numa, size in enumerate(offer.per_node) if size}
    if all(device.place.numa is None for device in status.devices):
        return [NumaNode(None, islands.get(None, []), sum(steps.values()))]
    numbers = dict.fromkeys((*islands, *steps))
    nodes = (NumaNode(n, islands.get(n, []), 0 if n is None else steps.get(n, 0)) for n in numbers)
    return sorted(nodes, key=lambda node: (-node.gpus, -node.steps))


def _fewest(layout: Sequence[NumaNode], gpus: int, steps: int) -> Sequence[NumaNode]:
    """Return the fewest nodes that hold the job. All of them together must hold it."""
    sets = (each for size in range(len(layout)) for each in combinations(layout, size + 1))
    return next(
        nodes
        for nodes in sets
        if sum(node.gpus for node in nodes) >= gpus and sum(node.steps for node in nodes) >= steps
    )


def _check_room(wanted: int, room: int, what: str) -> None:
    if wanted > room:
        raise CommandError(f"a claim can have at most {room} {what} of this node")


def _shares(wanted: int, sizes: Sequence[int]) -> list[int]:
    """Divide a number among NUMA nodes, as evenly as their sizes allow."""
    shares = [0] * len(sizes)
    for _ in range(wanted):
        with_room = (n for n, size in enumerate(sizes) if shares[n] < size)
        shares[min(with_room, key=shares.__getitem__)] += 1
    return shares


def _request(name: str, kind: str, count: int, **more: object) -> Object:
    exactly = {"deviceClassName": f"{kind}.{DRIVER}", "count": count, **more}
    return {"name": name, "exactly": exactly}


def _selecting(expression: str) -> Object:
    return {"selectors": [{"cel": {"expression": expression}}]}


def _cpu_request(name: str, offer: CpuOffer, steps: int, pool: str) -> Object:
    only = _selecting(f'device.attributes["{DRIVER}"].resource == "{pool}"') if pool else {}
    if offer.form != "amount":
        return _request(name, _CPU_CLASSES[offer.form], steps, **only)
    capacity = {"requests": {CAPACITY: str(steps * offer.step)}}
    return _request(name, _CPU_CLASSES[offer.form], 1, capacity=capacity, **only)


def _island_requests(number: int, island: Island, gpus: int, *, by_address: bool) -> list[Object]:
    addresses = [gpu.attributes.pci_address for gpu in island.gpus]
    expression = f'device.attributes["resource.kubernetes.io"].?pciBusID.orValue("") in {addresses}'
    only = _selecting(expression.replace("'", '"')) if by_address else {}
    requests = [_request(f"gpu{number}", "gpu", gpus, **only)]
    if hcas := math.ceil(gpus * island.hcas / len(island.gpus)):
        requests.append(_request(f"hca{number}", "hca", hcas))
    return requests


def _constraint(requests: Sequence[Object], attribute: str) -> Iterator[Object]:
    if attribute and sum(each["exactly"]["count"] for each in requests) > 1:
        yield {"requests": [each["name"] for each in requests], "matchAttribute": attribute}


def _hives(island: Island, gpus: int) -> set[str]:
    """Return the hives that have so many of the island's GPUs."""
    sizes = Counter(gpu.attributes.hive for gpu in island.gpus)
    return {hive for hive, size in sizes.items() if size >= gpus}


def _cpu_offer(status: Status, cpus: int) -> tuple[CpuOffer, str]:
    """Return that of the largest pool, and the pool's name if a class selects others too."""
    offers = {ResourceId.parse(r.name).name: r.cpus for r in status.resources if r.cpus}
    if not offers:
        if cpus:
            raise CommandError(f"no pool of CPUs {_NOT_SERVED}")
        return CpuOffer("single", 1, ()), ""
    largest = max(offers, key=lambda name: sum(offers[name].per_node))
    return offers[largest], largest if len(offers) > 1 else ""


def devices(status: Status, gpus: int, cpus: int, *, with_hcas: bool = True) -> Object:
    """Return the requests and constraints of a job that lies on the fewest NUMA nodes."""
    offer, pool = _cpu_offer(status, cpus)
    layout = _layout(status, offer, with_hcas=with_hcas)
    all_gpus = sum(node.gpus for node in layout)
    if gpus and not all_gpus:
        raise CommandError(f"no whole GPU {_NOT_SERVED}")
    _check_room(gpus, all_gpus, "whole GPUs")
    _check_room(cpus, sum(node.steps for node in layout) * offer.step, "CPUs")
    all_steps = math.ceil(cpus / offer.step)
    nodes = _fewest(layout, gpus, all_steps)
    # Before it gives up, the scheduler tries equal devices in every order. A job for all GPUs has
    # the most orders and no choice, so it names its cards.
    has_all = gpus == all_gpus > 1
    by_address = has_all and all(gpu.attributes.pci_address for gpu in _whole(status, "gpu"))
    shares = _shares(gpus, [n.gpus for n in nodes]), _shares(all_steps, [n.steps for n in nodes])
    of_cards: list[list[Object]] = []
    of_cpus: list[Object] = []
    constraints: list[Object] = []
    # These hives could each give all of the job's GPUs.
    hives = {gpu.attributes.hive for gpu in _whole(status, "gpu")} - {""}
    for node, left, steps in zip(nodes, *shares, strict=True):
        on_node: list[Object] = []
        for island in node.islands:
            if count := min(left, len(island.gpus)):
                of_cards.append(
                    _island_requests(len(of_cards), island, count, by_address=by_address)
                )
                constraints += _constraint(of_cards[-1], island.attribute)
                on_node += of_cards[-1]
                left -= count
                hives &= _hives(island, count)
        if steps:
            of_cpus.append(_cpu_request(f"cpus{nodes.index(node)}", offer, steps, pool))
            on_node.append(of_cpus[-1])
        constraints += _constraint(on_node, "" if node.number is None else _NUMA)
    constraints += _constraint([each[0] for each in of_cards], _HIVE if hives else "")
    # The CPUs come last for the same reason: their orders would be tried for each lack of a card.
    requests = [*(request for each in of_cards for request in each), *of_cpus]
    if (count := sum(request["exactly"]["count"] for request in requests)) > MAX_CLAIMED:
        fix = _FEWER_DEVICES[offer.form if cpus else "amount"]
        raise CommandError(
            f"that takes {count} devices, and a claim has {MAX_CLAIMED} at most; {fix}"
        )
    return {"requests": requests, "constraints": constraints}


def main(flags: dict[str, Any]) -> int:
    gpus, cpus = flags["gpus"], flags["cpus"]
    if not (gpus or cpus):
        raise CommandError("say what the job needs, with --gpus and --cpus")
    name = flags["name"] or f"gpus-{gpus}-cpus-{cpus}"
    if len(name) > 253 or not DNS_NAME.fullmatch(name):
        raise CommandError(f"--name: {name[:60]!r} is not a lower-case DNS name, such as my-job")
    # Only the daemon knows whether the API server takes amounts.
    status = control.ask(run_dir(flags), control.Request("status"))
    wanted = devices(status, gpus, cpus, with_hcas=not flags["no_hcas"])
    if gpus and not flags["no_hcas"] and not any("hca" in r["name"] for r in wanted["requests"]):
        note = f"the template has no HCA, since no whole one near its GPUs {_NOT_SERVED}"
        print(f"devwarden: {note}", file=sys.stderr)
    template = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": name},
        "spec": {"spec": {"devices": wanted}},
    }
    print(yaml.safe_dump(template, sort_keys=False, default_flow_style=None, width=120), end="")
    return OK
