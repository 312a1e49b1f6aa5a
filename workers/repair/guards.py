"""Checks that an order names a served device which nothing holds, nor anything that it hits."""

import os
import time
from collections.abc import Iterator
from glob import glob

from devwarden.proto import control
from devwarden.proto.kinds import scanned_as
from devwarden.proto.repair_orders import Order
from devwarden.proto.settings import Settings
from devwarden.proto.status import Status
from devwarden.workers.host import interfaces, sysfs
from devwarden.workers.host.repairer import Refused, Repairer
from devwarden.workers.repair import kubelet_records, open_files

# A function's nodes are named in these folders of its own, and lie in these folders under /dev.
_NODES = {
    "infiniband_verbs": "infiniband",
    "infiniband_mad": "infiniband",
    "drm": "dri",
    "uio": ".",
    "vfio-dev": "vfio/devices",
}


class Guards:
    def __init__(self, order: Order, repairer: Repairer, settings: Settings) -> None:
        self._order, self._repairer, self._settings = order, repairer, settings
        self._tree, self._device = repairer.tree, repairer.device

    def wait_until_free(self, seconds: float) -> None:
        """Raise Refused unless the order is safe within this time. A holder may be just leaving."""
        until = time.monotonic() + seconds
        while objection := next(self._objections(), ""):
            if time.monotonic() > until:
                raise Refused(objection)
            time.sleep(0.25)

    def _objections(self) -> Iterator[str]:
        """A test harms only a pod that has the device. A reset harms any user of all it hits."""
        is_reset = self._order.action == "reset"
        addresses = self._functions() if is_reset else []
        targets = (self._device, *self._order.also_hit) if is_reset else (self._device,)
        names = {name for target in targets for name in (target.key, *target.nodes)}
        for address in addresses:
            names.update((address, *self._repairer.aliases(address), *self._nodes(address)))
        nodes = {name for name in names if name.startswith("/")}
        keys = names - nodes - {""}
        # Only the daemon can keep new pods off, so its word comes before the search for old ones.
        try:
            status = control.ask(self._settings.paths.run_dir, control.Request("status"))
        except control.ControlError as error:
            yield str(error)
            return
        yield from self._offered(status, keys)
        for uid in kubelet_records.holders(self._tree, self._settings, keys):
            yield f"the pod with the UID {uid} holds it, or a device that goes with it"
        if is_reset:
            yield from self._network_users(addresses)
            yield from open_files.users(self._tree, nodes, self._repairer.bystanders)

    def _offered(self, status: Status, keys: set[str]) -> Iterator[str]:
        key, kind = self._device.key, self._device.kind
        # A pool that has both HCAs and network functions has the kind of the former.
        resources = {
            each.name for each in status.resources if each.kind in (kind, scanned_as(kind))
        }
        own = [each for each in status.devices if each.key == key and each.resource in resources]
        places = {place for each in own for place in (each.attributes.pci_address, each.parent)}
        places |= {address for each in own for address in each.pcie_path[-1:]}
        # A card that is too broken to be offered would be served if it worked.
        places |= {each.pci_address for each in status.skipped if each.key == key and each.failed}
        if not places:
            yield f"the daemon serves no {kind} device with the key {key}"
        elif self._repairer.address not in {*places, ""}:
            yield f"the daemon does not have it at {self._repairer.address}"
        for each in status.devices:
            if each.healthy and keys & {each.key, each.attributes.pci_address}:
                yield f"{each.name} is still offered to pods as {each.resource}"

    def _functions(self) -> list[str]:
        """Return the addresses of all the functions that the reset hits."""
        whole = self._repairer.addresses()
        return [*whole, *(vf for address in whole for vf in self._repairer.vfs(address))]

    def _nodes(self, address: str) -> Iterator[str]:
        function = self._repairer.function(address)
        if group := sysfs.link_name(f"{function}/iommu_group"):
            yield from (f"/dev/vfio/{group}", f"/dev/vfio/noiommu-{group}")
        for device in (function, *map(os.path.dirname, glob(f"{function}/*/sfnum"))):
            for folder, place in _NODES.items():
                for name in sysfs.names(f"{device}/{folder}"):
                    yield os.path.normpath(f"/dev/{place}/{name}")

    def _network_users(self, addresses: list[str]) -> Iterator[str]:
        uplinks = interfaces.host_use(self._tree).uplinks
        for address in addresses:
            function = self._repairer.function(address)
            # The kernel removes such a folder with its last entry, but only hides a moved entry.
            for folder in (*interfaces.net_folders(function), *glob(f"{function}/infiniband")):
                if not sysfs.names(folder):
                    yield f"an interface of {address} is in another network namespace"
            if address in uplinks:
                yield f"{address} carries the host's default route"
