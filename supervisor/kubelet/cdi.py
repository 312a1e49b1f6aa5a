"""CDI specs, one a resource. A name in one means the same card whatever its nodes are called."""

import asyncio
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable

from devwarden.proto.devices import Grant
from devwarden.proto.settings import Cdi
from devwarden.supervisor.inventory.allocations import Ledger
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.system import state_files
from devwarden.supervisor.system.log import Problems

VENDOR = "devwarden.local"
# A bundle is one CDI device, so that a replayed grant never names a member that has left.
_BUNDLE = "all"


def _class(resource: str) -> str:
    """The checksum keeps apart names that differ only in characters which CDI forbids."""
    return f"r-{re.sub(r'[^A-Za-z0-9_]', '-', resource)[-80:]}-{zlib.crc32(resource.encode()):08x}"


def _name(key: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", key)


def edits(snapshot: Snapshot) -> dict[str, Grant]:
    """By CDI device name. A device with neither nodes nor mounts has nothing that can go stale."""
    named = {_name(entry.device.key): entry.device.grant for entry in snapshot.entries}
    if snapshot.resource.bundle:
        members = [entry.device.grant for entry in snapshot.entries if not entry.withheld]
        nodes = tuple(dict.fromkeys(node for grant in members for node in grant.nodes))
        mounts = tuple(dict.fromkeys(mount for grant in members for mount in grant.mounts))
        named = {_BUNDLE: Grant(nodes, mounts)}
    return {name: Grant(g.nodes, g.mounts) for name, g in named.items() if g.nodes or g.mounts}


def _render(resource: str, named: dict[str, Grant]) -> bytes:
    def container_edits(grant: Grant) -> dict[str, object]:
        options = ["ro", "nosuid", "nodev", "bind"]
        return {
            "deviceNodes": [{"path": n.path, "permissions": n.permissions} for n in grant.nodes],
            "mounts": [
                {"hostPath": m, "containerPath": m, "options": options} for m in grant.mounts
            ],
        }

    devices = [{"name": name, "containerEdits": container_edits(g)} for name, g in named.items()]
    spec = {"cdiVersion": "0.5.0", "kind": f"{VENDOR}/{_class(resource)}", "devices": devices}
    return json.dumps(spec).encode() + b"\n"


class CdiSpecs:
    """Keeps the spec files in step with the snapshots, and says which names may be granted."""

    def __init__(
        self, allocations: Ledger, problems: Problems, changed: Callable[[], None]
    ) -> None:
        self._allocations = allocations
        self._problems = problems
        self._changed = changed
        self._settings = Cdi()
        self._snapshots: dict[str, Snapshot] = {}
        # By resource.
        self._listed: dict[str, dict[str, Grant]] = {}
        self._wanted: dict[str, dict[str, Grant]] = {}
        self._written: dict[str, dict[str, Grant]] = {}
        self._failed = False
        self._task: asyncio.Task[None] | None = None

    def configure(self, settings: Cdi) -> None:
        if settings != self._settings:
            # Files in an earlier folder stay: running pods may need them to restart.
            self._settings, self._snapshots, self._wanted, self._written = settings, {}, {}, {}

    def update(self, snapshots: Iterable[Snapshot]) -> None:
        if not self._settings.enabled:
            return
        last, self._snapshots = (
            self._snapshots,
            {snapshot.resource.name: snapshot for snapshot in snapshots},
        )
        self._listed = {
            name: self._listed[name] if last.get(name) is snapshot else edits(snapshot)
            for name, snapshot in self._snapshots.items()
        }
        self._wanted = self._with_held(self._allocations.holds)
        if self._wanted != self._written and (not self._task or self._task.done()):
            self._task = asyncio.create_task(self._write())

    def _with_held(self, held: Iterable[tuple[str, str]]) -> dict[str, dict[str, Grant]]:
        """A device that has left its resource keeps its name there: its container may restart."""
        wanted = dict(self._listed)
        for resource, key in held:
            snapshot = self._snapshots.get(resource)
            if not (snapshot and key in snapshot.by_key):
                name = _name(key)
                places = (*self._listed.values(), self._wanted.get(resource, {}))
                if grant := next((named[name] for named in places if name in named), None):
                    wanted[resource] = wanted.get(resource, {}) | {name: grant}
        return wanted

    def ready(self, resource: str) -> bool:
        """Its spec is on disk, or cannot be written, in which case grants carry plain nodes."""
        return self._failed or self._wanted.get(resource) == self._written.get(resource)

    def names(self, snapshot: Snapshot, keys: Iterable[str]) -> dict[str, Grant]:
        """The qualified names to grant, and what each stands for."""
        resource = snapshot.resource.name
        written, wanted = self._written.get(resource), self._wanted.get(resource, {})
        if not written:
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
            path = os.path.join(self._settings.dir, f"{VENDOR}-{_class(resource)}.json")
            try:
                await state_files.write(path, _render(resource, named) if named else None, 0o644)
            except OSError as error:
                wrong = f"CDI specs cannot be written to {self._settings.dir}: {error.strerror}"
                self._problems.set("cdi", [f"{wrong}; grants carry plain device nodes meanwhile"])
                self._failed = True
                self._changed()
                await asyncio.sleep(state_files.RETRY)
                continue
            if named is None:
                del written[resource]
            else:
                written[resource] = named
        self._failed = False
        self._problems.set("cdi")
        self._changed()
