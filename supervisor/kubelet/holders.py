"""Keeps the record of allocations in step with our grants and with what the kubelet says."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence

from devwarden.supervisor.inventory import grants
from devwarden.supervisor.inventory.allocations import Hold, Holders, Ledger
from devwarden.supervisor.inventory.snapshot import Snapshot
from devwarden.supervisor.kubelet.pod_resources import PodResources
from devwarden.supervisor.system.state_files import StateFile


class HolderTracker:
    """Records each grant, learns its holder from PodResources, and stores the record."""

    def __init__(
        self,
        allocations: Ledger,
        file: StateFile[list[Hold]],
        kubelet_root: str,
        snapshots: Callable[[], Mapping[str, Snapshot]],
        in_use: Callable[[], Iterable[str]],
        changed: Callable[[], None],
    ) -> None:
        """`in_use` gives the hardware that containers run on, whatever the kubelet says."""
        self.pods = PodResources(kubelet_root, self._heard_of_pods)
        self._allocations = allocations
        self._file = file
        self._snapshots = snapshots
        self._in_use = in_use
        self._changed = changed
        self._loop = asyncio.get_running_loop()

    def granted(self, snapshot: Snapshot, picked: dict[str, int], ids: Sequence[str]) -> None:
        if snapshot.ids_name_devices:
            record, now = self._allocations, self._loop.time()
            name, joins = snapshot.resource.name, snapshot.resource.joins
            changed = sum(record.grant(name, snapshot.by_key[key].device, now) for key in picked)
            if "same" in joins.values():
                env = grants.combine(snapshot, picked).env
                env = {k: value for k, value in env.items() if joins.get(k) == "same"}
                for entry, device_id in zip(map(snapshot.find, ids), ids, strict=True):
                    if entry:
                        changed += record.note_variables(name, entry.device.key, device_id, env)
            if changed:
                self._store()
        self.pods.ask_soon()

    def kubelet_may_have_restarted(self) -> None:
        self._allocations.distrust_silence(self._loop.time())
        self.pods.ask_soon()

    def _heard_of_pods(self, holders: Holders | None, asked: float) -> None:
        snapshots = self._snapshots().values()
        if holders is None:
            self._allocations.distrust_silence(self._loop.time())
        elif self._allocations.confirm(holders, snapshots, set(self._in_use()), asked):
            self._store()

    def _store(self) -> None:
        self._file.save_soon(list(self._allocations.holds.values()))
        self._changed()
