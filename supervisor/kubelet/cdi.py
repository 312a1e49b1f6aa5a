"""CDI specs, one a resource. A name in one means the same card whatever its nodes are called."""

import asyncio
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from glob import glob
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.atomic import replace_file
from devwarden.proto.devices import DeviceNode, Grant
from devwarden.proto.facts import KubeletCdi
from devwarden.proto.settings import Cdi
from devwarden.supervisor.allocations.allocation import VENDOR, Allocation, Share
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.system import tasks
from devwarden.supervisor.system.clock import until_next
from devwarden.supervisor.system.disk import RETRY, SerialThread, done_within
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule

T = TypeVar("T")
# A bundle is one CDI device, so that a replayed grant never names a member that has left.
_BUNDLE = "all"
# Registration waits this many seconds for a spec.
PATIENCE = 2.0
# Nothing tells us when a spec is removed, so we look again after this many seconds.
RECHECK = 5.0
# A kubelet tells no version but that of its gRPC library, and this one came with Kubernetes 1.29.
# An earlier kubelet drops CDI names in silence.
_FIRST_GRPC_WITH_CDI = 58


def _class(resource: str) -> str:
    """The checksum keeps apart names that differ only in characters which CDI forbids."""
    return f"r-{re.sub(r'[^A-Za-z0-9_]', '-', resource)[-80:]}-{zlib.crc32(resource.encode()):08x}"


def _file(resource: str) -> str:
    return f"{VENDOR}-{_class(resource)}.json"


def _name(key: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", key)


def edits(snapshot: Snapshot) -> dict[str, Grant]:
    """Return the grants by CDI name.

    A device with no nodes or mounts cannot go stale, and gets no name.
    """
    entries = [entry for entry in snapshot.entries if not entry.disputed]
    named = {_name(entry.device.key): entry.device.grant for entry in entries}
    if snapshot.resource.bundle:
        members = [entry.device.grant for entry in entries if not entry.withheld]
        # While no new pod can have any member, the name only lets its holders' containers restart.
        members = members or [entry.device.grant for entry in entries if entry.keeps_holders]
        nodes = tuple(dict.fromkeys(node for grant in members for node in grant.nodes))
        mounts = tuple(dict.fromkeys(mount for grant in members for mount in grant.mounts))
        named = {_BUNDLE: Grant(nodes, mounts)}
    return {name: Grant(g.nodes, g.mounts) for name, g in named.items() if g.nodes or g.mounts}


def _node_edit(node: DeviceNode) -> dict[str, str]:
    edit = {"path": node.container_path, "permissions": node.permissions}
    return edit if node.path == node.container_path else edit | {"hostPath": node.path}


def _edited_node(edit: dict[str, str]) -> DeviceNode:
    return DeviceNode(edit.get("hostPath", edit["path"]), edit["permissions"])


def container_edits(grant: Grant) -> dict[str, object]:
    """Return the grant's nodes and mounts as a CDI spec has them."""
    # A by-path link is mounted as the node that it leads to, which "nodev" would make useless.
    options = ["ro", "nosuid", "bind"]
    return {
        "deviceNodes": list(map(_node_edit, grant.nodes)),
        "mounts": [{"hostPath": m, "containerPath": m, "options": options} for m in grant.mounts],
    }


def _render(resource: str, named: dict[str, Grant]) -> bytes:
    devices = [{"name": name, "containerEdits": container_edits(g)} for name, g in named.items()]
    spec = {"cdiVersion": "0.5.0", "kind": f"{VENDOR}/{_class(resource)}", "devices": devices}
    return json.dumps(spec).encode() + b"\n"


def _read_specs(folder: str) -> dict[str, dict[str, Grant]]:
    """Read back what `_render` wrote, from each of our files that is whole."""
    found = {}
    for name in glob(f"{VENDOR}-*.json", root_dir=folder):
        errors = OSError, ValueError, KeyError, TypeError
        with suppress(*errors), open(os.path.join(folder, name), "rb") as file:
            found[name] = {
                device["name"]: Grant(
                    tuple(map(_edited_node, given["deviceNodes"])),
                    tuple(mount["hostPath"] for mount in given["mounts"]),
                )
                for device in json.load(file)["devices"]
                for given in [device["containerEdits"]]
            }
    return found


def _missing_specs(folder: str, resources: Iterable[str]) -> list[str]:
    return [name for name in resources if not os.path.exists(os.path.join(folder, _file(name)))]


def _our_names(allocation: Allocation) -> list[str]:
    prefix = f"{VENDOR}/{_class(allocation.resource)}="
    return [name.removeprefix(prefix) for name in allocation.cdi_names if name.startswith(prefix)]


def _has_lost_nodes(snapshot: Snapshot, name: str) -> bool:
    """Return whether its card has lost its nodes, which may be another card's by now."""
    lost = (e.device.key for e in snapshot.entries if e.faulty and not e.device.grant.nodes)
    return any(name in (_BUNDLE, _name(key)) for key in lost)


def _as_one(shares: list[Share]) -> Share:
    """Join the shares that one name stands for: a single device's, or all of a bundle's."""
    first = shares[0] if shares else Share()
    return replace(first, hardware=tuple(key for share in shares for key in share.hardware))


class CdiSpecs(Struct, dict=True):
    """Keeps the spec files in step with the snapshots, and says which names may be granted.

    A name that a pod holds is kept up to date even while no new ones are granted.
    """

    _allocations: Allocations
    _is_stale: Callable[[str, Share, Grant], bool]
    # It returns None while the runtime's answer is worth waiting for.
    _runtime_has_cdi: Callable[[], bool | None]
    _problems: Problems
    _schedule: Schedule

    def __post_init__(self) -> None:
        self._kubelet_has_cdi = True
        # It says whether new grants carry CDI names, and is None while that is about to be known.
        self._granting: bool | None = False
        self._settings = Cdi()
        # These are keyed by resource, and then by CDI name.
        self._wanted: dict[str, dict[str, Grant]] = {}
        self._written: dict[str, dict[str, Grant]] = {}
        # These specs, by file name, were there before us. It is None until they have been read.
        self._found: dict[str, dict[str, Grant]] | None = None
        self._failed = False
        self._thread = SerialThread("cdi")
        self._task: asyncio.Task[None] | None = None
        self._upkeep: asyncio.Task[None] | None = None

    def configure(self, settings: Cdi) -> None:
        last, self._settings = self._settings, settings
        if settings.dir != last.dir:
            # Files in an earlier folder stay: running pods may need them to restart.
            self._wanted, self._written, self._found = {}, {}, None
            if self._upkeep:
                self._upkeep.cancel()
            self._upkeep = None
            self._recover()

    def set_kubelet(self, user_agent: str) -> None:
        library = re.search(r"grpc-go/1\.([0-9]{1,9})", user_agent)
        has_cdi = not library or int(library[1]) >= _FIRST_GRPC_WITH_CDI
        if has_cdi != self._kubelet_has_cdi:
            self._kubelet_has_cdi = has_cdi
            self._schedule.soon()

    def facts(self, topics: set[str]) -> Iterable[KubeletCdi]:
        return [KubeletCdi(self._kubelet_has_cdi)]

    def update(self, snapshots: Iterable[Snapshot]) -> None:
        enabled = self._settings.enabled
        self._granting = self._runtime_has_cdi() if enabled is None else enabled
        held = {a.resource for a in self._allocations.grants().values() if a.cdi_names}
        if not self._upkeep and (self._granting or held):
            self._upkeep = tasks.start_essential(self._keep_in_place(self._settings.dir))
        if self._found is None:
            return
        named = (each for each in snapshots if self._granting or each.resource.name in held)
        self._wanted = self._with_held({each.resource.name: each for each in named})
        if self._wanted != self._written and (not self._task or self._task.done()):
            self._task = tasks.start_essential(self._write())

    def _with_held(self, snapshots: dict[str, Snapshot]) -> dict[str, dict[str, Grant]]:
        """A device that has left its resource keeps its name there: its container may restart."""
        listed = {resource: edits(snapshot) for resource, snapshot in snapshots.items()}
        wanted = dict(listed)
        for allocation in self._allocations.grants().values():
            resource, snapshot = allocation.resource, snapshots.get(allocation.resource)
            for name in set(_our_names(allocation)).difference(wanted.get(resource, ())):
                if not snapshot or _has_lost_nodes(snapshot, name):
                    continue
                # A bundle's name is the same in every resource. A device's says which it is.
                others = () if name == _BUNDLE else listed.values()
                places = (*others, self._wanted.get(resource, {}), self._earlier(resource))
                grant = next((named[name] for named in places if name in named), None)
                shares = [s for s in allocation.shares if s.hardware]
                own = [share for share in shares if name in (_BUNDLE, _name(share.key))]
                if grant and self._is_stale(allocation.kind, _as_one(own), grant):
                    self._earlier(resource).pop(name, None)
                elif grant:
                    wanted[resource] = wanted.get(resource, {}) | {name: grant}
        return wanted

    def _earlier(self, resource: str) -> dict[str, Grant]:
        return (self._found or {}).get(_file(resource), {})

    async def _keep_in_place(self, folder: str) -> None:
        """Read the specs that were there before us, and then look for ours being removed."""
        self._found = await self._on_disk(_read_specs, folder)
        self._recover()
        while True:
            await asyncio.sleep(until_next(RECHECK))
            filled = [resource for resource, named in self._written.items() if named]
            for resource in await self._thread.run(_missing_specs, folder, filled):
                self._written.pop(resource, None)
                self._schedule.soon()

    async def _on_disk(self, call: Callable[..., T], *arguments: object) -> T:
        job = self._thread.run(call, *arguments)
        if not await done_within(PATIENCE, job):
            self._fail("the disk does not answer")
        return await job

    def _fail(self, why: str) -> None:
        wrong = f"CDI specs cannot be written to {self._settings.dir}: {why}"
        self._problems.set("cdi", "cdi", [f"{wrong}; grants carry plain device nodes meanwhile"])
        self._failed = True
        self._schedule.soon()

    def _recover(self) -> None:
        self._problems.clear("cdi")
        self._failed = False
        self._schedule.soon()

    def ready(self, resource: str) -> bool:
        """Return whether its spec is on disk, or has failed so that grants carry plain nodes."""
        if self._granting is None:
            return False
        if self._upkeep and self._found is None:
            return self._failed
        return self._failed or self._wanted.get(resource) == self._written.get(resource)

    def names(self, snapshot: Snapshot, keys: Iterable[str]) -> dict[str, Grant]:
        """Return the qualified names to grant, and what each stands for."""
        resource = snapshot.resource.name
        written, wanted = self._written.get(resource), self._wanted.get(resource, {})
        if not (written and self._granting and (self._kubelet_has_cdi or self._settings.enabled)):
            return {}
        names = [_BUNDLE] if snapshot.resource.bundle else map(_name, keys)
        return {
            f"{VENDOR}/{_class(resource)}={name}": written[name]
            for name in names
            if name in written and written[name] == wanted.get(name)
        }

    async def _write(self) -> None:
        while self._wanted != self._written:
            wanted, written = self._wanted, self._written
            resource = next(r for r in wanted | written if wanted.get(r) != written.get(r))
            named = wanted.get(resource)
            path = os.path.join(self._settings.dir, _file(resource))
            try:
                spec = _render(resource, named) if named else None
                await self._on_disk(replace_file, path, spec, 0o644)
            except OSError as error:
                self._fail(str(error.strerror))
                await asyncio.sleep(RETRY)
                continue
            if named is None:
                written.pop(resource, None)
            else:
                written[resource] = named
        self._recover()
