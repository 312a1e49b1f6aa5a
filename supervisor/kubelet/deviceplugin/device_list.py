"""The device plugin API lists a resource as IDs with their health, within 4 MiB."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from devwarden.proto.devices import ResourceId
from devwarden.supervisor.inventory.ids import IdRun, Ids
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.deviceplugin import encoding
from devwarden.supervisor.kubelet.refusal import Refusal
from devwarden.supervisor.system.problems import Problems


class DeviceList:
    """This class lists the IDs of one snapshot. It never changes, and answers every RPC."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.resource = snapshot.resource
        self.ids = Ids(snapshot)

    @cached_property
    def total(self) -> int:
        return sum(run.size for run in self.ids.runs)

    @cached_property
    def healthy(self) -> int:
        return sum(run.size for run in self.ids.runs if not run.reason)

    @cached_property
    def masks_any(self) -> bool:
        return any(run.masked and run.reason for run in self.ids.runs)

    @cached_property
    def worst_size(self) -> int:
        return encoding.worst_size(self.ids.runs)

    @cached_property
    def encoded(self) -> bytes:
        return encoding.encode(self.ids.runs)

    @cached_property
    def oversize(self) -> str:
        """Return why the kubelet could not take this list, or ""."""
        if self.worst_size <= encoding.LIMIT:
            return ""
        scale, fix = self.resource.scale, "serve fewer devices"
        runs = [IdRun("", range(self.total), None)] if self.resource.bundle else self.ids.runs
        if scale and (value := encoding.value_that_fits(runs, scale)):
            fix = f"set {scale.setting} to {value} or {'more' if scale.divides else 'less'}"
        size = f"{self.total} IDs need {self.worst_size} bytes"
        return f"{size}, over the kubelet's limit of 4 MiB: {fix}"

    def shaped_like(self, last: "DeviceList") -> "DeviceList":
        """Return today's health on the IDs of an earlier list, for when today's are too many."""
        earlier = {key: entry.device for key, entry in last.snapshot.by_key.items()}
        entries = tuple(
            replace(
                entry, device=replace(entry.device, id=d.id, units=d.units, unit_size=d.unit_size)
            )
            for entry in self.snapshot.entries
            if (d := earlier.get(entry.device.key))
        )
        return DeviceList(Snapshot(last.resource, entries, self.snapshot.held))

    def pick(self, ids: Iterable[str]) -> dict[str, int]:
        """Return how many of the IDs fall on each device, by key, or raise Refusal."""
        # A delegate chooses the devices itself, so the health and place of the IDs do not matter.
        as_named = not self.resource.delegate
        picked: dict[str, int] = {}
        for device_id in dict.fromkeys(ids):
            run = self.ids.find(device_id)
            if not run:
                raise Refusal(f"{self.resource.name}: unknown device {device_id[:100]!r}")
            if run.reason and (as_named or run.retired):
                raise self.unhealthy(device_id, run.reason)
            if not self.resource.bundle:
                key = self.snapshot.by_id[run.stem].device.key
                picked[key] = picked.get(key, 0) + 1
        if self.resource.bundle:
            return self.snapshot.members()
        if self.resource.placement == "single" and len(picked) > 1 and as_named:
            raise self._spanning(picked)
        count = sum(picked.values()) if self.resource.one_unit_only else 1
        if count > 1 and any(self.snapshot.by_key[key].device.units for key in picked):
            why = "extra slots give no larger share of the device"
            raise Refusal(f"{self.resource.name}: ask for 1, not {count}: {why}")
        return picked

    def unhealthy(self, device_id: str, reason: str) -> Refusal:
        return Refusal(f"{self.resource.name}: device {device_id} is Unhealthy: {reason}")

    def _spanning(self, picked: Mapping[str, int]) -> Refusal:
        devices = (e.device for e in self.snapshot.entries if e.device.key in picked)
        spans = ", ".join(f"{picked[device.key]} on {device.name}" for device in devices)
        return Refusal(
            f"{self.resource.name}: the request for {sum(picked.values())} would span devices"
            f" ({spans}), and must fit on one: ask for less, or wait for one to have room"
        )


class DeviceLists:
    """This class keeps each published resource's list. One that is too large is refused alone."""

    def __init__(self, problems: Problems) -> None:
        # The kubelet may be sent these lists, by resource name.
        self.servable: dict[str, DeviceList] = {}
        self._problems = problems
        self._latest: dict[str, DeviceList] = {}

    def update(self, published: Mapping[ResourceId, Snapshot]) -> None:
        snapshots = {r.name: each for r, each in published.items() if r.api == "deviceplugin"}
        for name in self._latest.keys() - snapshots.keys():
            del self._latest[name]
            self.servable.pop(name, None)
        for name, snapshot in snapshots.items():
            if not (last := self._latest.get(name)) or last.snapshot is not snapshot:
                self._take(name, DeviceList(snapshot))
        refusals = (f"{name}: {why}" for name in self._latest if (why := self._refusal(name)))
        self._problems.set("lists", "resource", refusals)

    def describe(self, snapshot: Snapshot) -> tuple[DeviceList, str]:
        """Return the list that stands for a resource, and why it is not served whole."""
        name, api = snapshot.resource.id
        if api != "deviceplugin" or name not in self._latest:
            return DeviceList(snapshot), ""
        return self.servable.get(name, self._latest[name]), self._refusal(name)

    def _refusal(self, name: str) -> str:
        why, served = self._latest[name].oversize, self.servable.get(name)
        has_earlier = why and served and served.snapshot.entries
        return f"{why}; the earlier IDs are still served" if has_earlier else why

    def _take(self, name: str, new: DeviceList) -> None:
        self._latest[name], last = new, self.servable.pop(name, None)
        if not new.oversize:
            self.servable[name] = new
        elif last and last.snapshot.entries:
            self.servable[name] = new.shaped_like(last)
        elif new.snapshot.held:
            self.servable[name] = DeviceList(replace(new.snapshot, entries=()))
