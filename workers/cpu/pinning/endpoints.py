"""Where the container runtime listens."""

from msgspec import Struct

from devwarden.proto.settings import Cpu
from devwarden.workers.host.sockets import cri_sockets

NRI_SOCKET = "/var/run/nri/nri.sock"
ENABLE_NRI = (
    'containerd 1.7 needs `disable = false` under [plugins."io.containerd.nri.v1.nri"]; '
    "containerd 2 and CRI-O 1.30 have NRI on"
)


class Endpoints(Struct, frozen=True):
    """Lists the sockets that the settings allow, in the order to try them."""

    nri: str
    cri: tuple[str, ...]
    # If this is set, CRI may help NRI but not take its place.
    nri_only: bool
    # This is containerd's log file, or "" for the journal.
    log_file: str

    def advice(self) -> str:
        """Return what the operator should do when none of the sockets answers."""
        cri = () if self.nri_only else self.cri
        paths = " or ".join(filter(None, (self.nri, *cri)))
        keys = " or ".join(["nri_socket"] * bool(self.nri) + ["cri_socket"] * bool(cri))
        hint = "" if cri else f" ({ENABLE_NRI})"
        return f'start the runtime at {paths}{hint}, or set [cpu] {keys}, or pinning = "off"'


def endpoints(table: Cpu, real_root: bool) -> Endpoints:
    nri = table.nri_socket or (NRI_SOCKET if real_root else "")
    cri = cri_sockets(table.cri_socket, real_root)
    nri = nri if table.pinning in ("auto", "nri") else ""
    cri = cri if nri or table.pinning in ("auto", "cri") else ()
    return Endpoints(nri, cri, table.pinning == "nri", table.runtime_log)
