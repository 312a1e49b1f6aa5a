"""What NVIDIA's driver shows of its cards without NVML."""

import re

from devwarden.workers.gpu.nvidia.mig import Instance
from devwarden.workers.gpu.nvidia.nvml import Identity
from devwarden.workers.host import pci, sysfs

_DRIVER = "/proc/driver/nvidia"
# NVSwitches have this PCI class.
_OTHER_BRIDGE = "0680"


def addresses(tree: sysfs.Tree) -> list[str]:
    return list(filter(sysfs.PCI_ADDRESS.fullmatch, sysfs.names(tree.path(f"{_DRIVER}/gpus"))))


def needs_fabric_manager(tree: sysfs.Tree) -> bool:
    """Return whether NVLink is on, with NVSwitches other than those kept for a virtual machine."""
    if re.search(r"^NvLinkDisable: [1-9]", sysfs.read(tree.path(f"{_DRIVER}/params")), re.M):
        return False
    if sysfs.names(tree.path(f"{_DRIVER}-nvswitch/devices")):
        return True
    bus = pci.Bus(tree, 0, (_OTHER_BRIDGE,))
    switches = (address for address, (_, vendor) in bus.scan().items() if vendor == "10de")
    return any(not pci.reserved(f"{bus.folder}/{address}") for address in switches)


def identity(tree: sysfs.Tree, address: str) -> Identity:
    """Read the card's identity, which enters the driver. The UUID is "" while it is unknown."""
    text = sysfs.read(tree.path(f"{_DRIVER}/gpus/{address}/information"))
    fields = dict(re.findall(r"^([^:\n]+):[ \t]*(.*)$", text, re.MULTILINE))
    uuid, minor = fields.get("GPU UUID", ""), fields.get("Device Minor", "")
    # The UUID is all question marks until the driver has initialised the card.
    uuid = uuid if re.fullmatch(r"GPU-[-0-9a-f]+", uuid) else ""
    return Identity(uuid, address, fields.get("Model", ""), int(minor) if minor.isdigit() else None)


def contradicts(tree: sysfs.Tree, card: Identity, instances: tuple[Instance, ...] | None) -> bool:
    """Return whether the driver shows another MIG layout. None stands for a whole card."""
    folder = tree.path(f"{_DRIVER}/capabilities/gpu{card.minor}/mig")
    parts = [name for name in sysfs.names(folder) if name.startswith("gi")]
    if instances is None:
        return bool(parts)
    shown = {(gi, ci) for gi in parts for ci in sysfs.names(f"{folder}/{gi}") if ci != "access"}
    known = {(f"gi{each.gpu_instance}", f"ci{each.compute_instance}") for each in instances}
    return sysfs.is_folder(folder) and shown != known
