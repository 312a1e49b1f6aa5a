"""Which devices the kubelet could give a pod just now."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache

import msgspec
from msgspec import Struct

from devwarden.proto.devices import natural
from devwarden.proto.facts import AllocatedIds, Capacity, Served
from devwarden.proto.files import checkpoint
from devwarden.proto.files.documents import not_offered
from devwarden.workers.host.sockets import first_listening
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.records import Devices, Ending, Run

_SOCKET = "kubelet.sock"


class _Data(Struct, frozen=True):
    # The kubelet's checkpoint has each resource's Healthy IDs here.
    RegisteredDevices: dict[str, frozenset[str] | None] | None = None


class _Checkpoint(Struct, frozen=True):
    Data: _Data


def kubelet_runs(plugin_dir: str) -> bool:
    return bool(first_listening((os.path.join(plugin_dir, _SOCKET),)))


def listed(plugin_dir: str) -> Mapping[str, frozenset[str]]:
    """Return every plugin's Healthy IDs as they were last written, maybe by an earlier kubelet."""
    return _read_listed(checkpoint.path(plugin_dir), checkpoint.stamp(plugin_dir))


@lru_cache(maxsize=1)
def _read_listed(path: str, _stamp: tuple[int, ...]) -> Mapping[str, frozenset[str]]:
    """The file can be large, so it is read again only when its stamp has changed."""
    with suppress(OSError, msgspec.MsgspecError), open(path, "rb") as file:
        found = msgspec.json.decode(file.read(), type=_Checkpoint).Data.RegisteredDevices or {}
        return {name: ids or frozenset() for name, ids in found.items()}
    return {}


class Supply:
    """Holds the kubelet's devices, less what the record of allocations has, at one moment."""

    def __init__(
        self, capacity: Capacity, plugin_dir: str, node: str, ending: Iterable[Ending]
    ) -> None:
        # A pod has been found to wait for another's devices.
        self.contended = False
        self._capacity = capacity
        self._plugin_dir = plugin_dir
        self.node = node
        self._ending = [run for run in ending if not run.is_overdue]

    @cached_property
    def _healthy(self) -> Mapping[str, frozenset[str]] | None:
        """Return the Healthy IDs, or None unless the running kubelet has written them."""
        folder = self._plugin_dir
        with suppress(OSError):
            started = os.path.getmtime(os.path.join(folder, _SOCKET))
            if kubelet_runs(folder) and started < os.path.getmtime(checkpoint.path(folder)):
                return listed(folder)
        return None

    def _served(self, resource: str) -> Served:
        """Return what is known of a resource. Of another plugin's, no device is known."""
        # Until the daemon has found all its devices, any resource can turn out to be its own.
        foreign = Served(registered=self._capacity.complete, keys={}, names={}, role=None)
        return self._capacity.served.get(resource, foreign)

    def held_by(self, pod: str, uid: str = "") -> list[AllocatedIds]:
        """With no `uid`, include what earlier pods of this name are still thought to hold."""
        name = f"{pod}-{self.node}"
        return [h for h in self._capacity.held if (h.pod_uid == uid if uid else h.pod == name)]

    def awaits_release(self, pod: str) -> bool:
        """Return whether an earlier pod of this name holds devices, and hurry their release."""
        self.contended |= (holds := bool(self.held_by(pod)))
        return holds

    def count_by_key(self, resource: str, ids: Iterable[str]) -> dict[str, int]:
        """Count the IDs by their device, leaving out those that name none."""
        keys = self._served(resource).keys
        found = (keys.get(each) or keys.get(each.rstrip("0123456789")) for each in ids)
        return dict(Counter(filter(None, found)))

    def in_use_by_ending(self, other_than: str) -> Devices:
        """Return the devices of the runs that are still ending, except those of this pod."""
        ids: dict[str, set[str]] = {}
        for run in self._ending:
            for resource, its in run.ids.items() if run.pod != other_than else ():
                ids.setdefault(resource, set()).update(its)
        return {resource: self.count_by_key(resource, its) for resource, its in ids.items()}

    def names_devices(self, resource: str) -> bool:
        return bool(self._served(resource).keys)

    def is_pool(self, resource: str) -> bool:
        """Return whether each of the resource's IDs grants all its adapters."""
        return self._served(resource).role == "hca" and not self.names_devices(resource)

    def unhealthy(self, devices: Devices) -> Devices:
        """Return those of the devices that the kubelet would give to no pod."""
        found = {}
        for resource, keys in devices.items():
            good = self.count_by_key(resource, (self._healthy or {}).get(resource, ()))
            if bad := {key: count for key, count in keys.items() if key not in good}:
                found[resource] = bad
        return found

    def unknown(self, resource: str) -> str:
        """Return what to say if no plugin has ever offered the resource."""
        known = {*self._capacity.served, *listed(self._plugin_dir)}
        is_new = resource not in known and self._capacity.complete
        return not_offered(resource, known) if is_new else ""

    def lack(self, manifest: Manifest, last: Run | None) -> str:
        """Return why the kubelet would reject the pod, which may take its last run's devices."""
        for resource, count in manifest.needs.items():
            if unknown := self.unknown(resource):
                return unknown
            if self._healthy is None or not self._served(resource).registered:
                return f"{resource} is not registered with the kubelet"
            healthy = len(self._healthy.get(resource, ()))
            if (free := len(self.free(resource, last))) < count:
                self.contended |= count <= healthy
                return f"it needs {count} of {resource}, which has {healthy} Healthy, {free} free"
        return ""

    def adapters(self, devices: Devices) -> Devices:
        """Return those of the devices that are network adapters."""
        return {r: keys for r, keys in devices.items() if self._served(r).role == "hca"}

    def describe(self, resource: str, keys: Iterable[str]) -> str:
        """Return the names of these devices, each with its key where that says more."""
        names = self._served(resource).names
        pairs = ((names.get(key, key), key) for key in sorted(keys, key=natural))
        return ", ".join(name if name == key else f"{name} ({key})" for name, key in pairs)

    def missing(self, manifest: Manifest, last: Run | None, own: Devices) -> list[str]:
        """Return the names of the devices that the pod had and still needs, but cannot have now."""
        names: list[str] = []
        for resource, count in manifest.needs.items():
            free = Counter(self.count_by_key(resource, self.free(resource, last)))
            mine = Counter(own.get(resource))
            if (free & mine).total() < min(count, mine.total()):
                self.contended = True
                names.append(self.describe(resource, mine - free))
        return names

    def can_leave(
        self, manifest: Manifest, last: Run | None, own: Devices, others: Devices
    ) -> bool:
        """Return whether the pod can run without the devices that other pods wait for."""
        for resource, count in manifest.needs.items():
            ids = self.free(resource, last)
            not_mine = Counter(self.count_by_key(resource, ids)) - Counter(own.get(resource))
            if len(ids) - (Counter(others.get(resource)) & not_mine).total() < count:
                return False
        return True

    def free(self, resource: str, last: Run | None) -> frozenset[str]:
        """Return the Healthy IDs that are free, or that the pod's last run has."""
        # A pod that was rejected is known only by its UID, and an earlier one only by its name.
        own = self.held_by(last.pod) + self.held_by(last.pod, last.uid) if last else []
        taken = (h.ids for h in self._capacity.held if h.resource == resource and h not in own)
        # The kubelet frees a pod's devices as it begins to end it, while they are still in use.
        in_use = (
            run.ids.get(resource, ()) for run in self._ending if not last or run.pod != last.pod
        )
        return (self._healthy or {}).get(resource, frozenset()).difference(*taken, *in_use)
