"""Keeps a container from starting with a CDI name that a stale spec leads to another card.

The kubelet replays a grant at each start of a container, and asks no plugin. But the runtime looks
the name up anew. So a spec of ours gives that name a node which does not exist. It either wins over
the toolkit's spec or clashes with it, and in both cases the runtime refuses the container.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct

from devwarden.proto.atomic import replace_file
from devwarden.proto.facts import GpuNodes
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.workers.gpu.nvidia.cdi_specs import KIND, REFRESH
from devwarden.workers.runtime.base import Worker

FILE = "devwarden.local-nvidia-guard.json"
# The runtime's error quotes this path, so that the pod's events say what is wrong.
_NO_NODE = "/dev/devwarden-found-the-nvidia-cdi-spec-stale"

# This has the numbered nodes of some devices, by UUID.
Nodes = Mapping[str, tuple[str, ...]]


class GuardSpec(Struct, frozen=True):
    # Our spec has this path, in the folder that the runtime prefers.
    path: str
    # The toolkit's specs give these nodes for the UUIDs that pods hold by name.
    held: dict[str, tuple[str, ...]]


def misleading(held: Nodes, actual: Nodes, blocked: Collection[str]) -> list[str]:
    """Return the held UUIDs whose names must be blocked. `actual` has what the cards say."""
    taken = {node for nodes in actual.values() for node in nodes}

    def misleads(uuid: str) -> bool:
        if uuid in actual:
            return not set(held[uuid]) <= set(actual[uuid])
        # Its card has gone, or that card's worker has yet to report.
        return uuid in blocked or not taken.isdisjoint(held[uuid])

    return sorted(filter(misleads, held))


def _read(path: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            return [device["name"] for device in json.load(file)["devices"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _render(uuids: list[str]) -> bytes:
    edits = {"deviceNodes": [{"path": _NO_NODE}]}
    devices = [{"name": uuid, "containerEdits": edits} for uuid in uuids]
    return json.dumps({"cdiVersion": "0.5.0", "kind": KIND, "devices": devices}).encode()


class GuardWorker(Worker[GuardSpec]):
    def __init__(self, host: Host, spec: GuardSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # Our spec may lie at these paths too, since the runtime can come to prefer another folder.
        self._former: set[str] = set()

    def reconfigure(self, spec: GuardSpec) -> None:
        self._former = {*self._former, self.spec.path} - {spec.path}
        super().reconfigure(spec)

    def probe(self) -> Report:
        cards = (fact for fact in self.facts if isinstance(fact, GpuNodes))
        actual = {uuid: nodes for card in cards for uuid, nodes in card.nodes.items()}
        path, blocked = self.spec.path, _read(self.spec.path)
        elsewhere = [uuid for former in self._former for uuid in _read(former)]
        wanted = misleading(self.spec.held, actual, blocked + elsewhere)
        try:
            if wanted != blocked:
                replace_file(path, _render(wanted) if wanted else None, 0o644, sync=False)
            for path in self._former:
                replace_file(path, None, 0o644)
            self._former.clear()
        except OSError as error:
            wrong = f"{path} cannot be written ({error.strerror}), so a container that restarts"
            risk = f"may get another device; {REFRESH}" if wanted else "may be refused; remove it"
            return Report(problems=of_kind("cdi", [f"{wrong} {risk}"]))
        why = f"as its CDI spec gives another device's node; {REFRESH}"
        problems = [f"no container can start with {uuid}, {why}" for uuid in wanted]
        return Report(problems=of_kind("cdi", problems))
