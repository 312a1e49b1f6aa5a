"""What a card's worker leaves for the next one."""

from msgspec import Struct, field

from devwarden.workers.gpu.nvidia.features import Features
from devwarden.workers.gpu.nvidia.losses import Losses
from devwarden.workers.gpu.nvidia.mig import Instance
from devwarden.workers.gpu.nvidia.nvml import Identity
from devwarden.workers.gpu.nvidia.xids import XidRecord
from devwarden.workers.host.kernel_faults import KernelMemo


class Memo(Struct, frozen=True):
    """This is a stored format. Its times are on the monotonic clock, and it lasts for one boot."""

    card: Identity | None = None
    xid_records: tuple[XidRecord, ...] = field(name="strikes", default=())
    # NVML last described the card under this binding of the driver: see `pci.binding`.
    binding: int = 0
    # The card took its index at this time.
    indexed_at: float = 0.0
    # This is None if the card is not in MIG mode.
    instances: tuple[Instance, ...] | None = None
    # This lists each NVLink that has been up, and what was at its far end.
    links: tuple[tuple[int, str], ...] = ()
    # An XID has shown this many ECC errors to be contained.
    contained: int = 0
    short_of_links: bool = False
    # The driver does not show this while the card has MIG instances.
    remap_failed: bool = False
    links_of_peers: int = 0
    features: Features = Features()
    losses: Losses = Losses()
    # This lists each SXid that still counts, with the time at which it last came.
    sxids: tuple[tuple[int, float], ...] = ()
    # The kernel's lines up to this serial number have been heard.
    heard: int = -1
    # The card was last reset or cleared at this time, which dealt with all earlier lines.
    reset_at: float = 0.0
    pcie: KernelMemo = KernelMemo()
    # The XIDs came under this binding, which may be newer after a drain. 0 stands for `binding`.
    latest_binding: int = 0
