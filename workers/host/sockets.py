"""Other programs' Unix sockets."""

import socket
import struct

K3S_SOCKET = "/run/k3s/containerd/containerd.sock"
# containerd's socket comes last: Docker runs one on nodes whose kubelet uses another runtime.
_CRI_SOCKETS = K3S_SOCKET, "/run/crio/crio.sock", "/run/containerd/containerd.sock"


def cri_sockets(configured: str, real_root: bool) -> tuple[str, ...]:
    return (configured,) if configured else _CRI_SOCKETS if real_root else ()


def dial(path: str) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(1.0)
    try:
        link.connect(path)
    except OSError:
        link.close()
        return None
    return link


def peer_pid(link: socket.socket) -> int:
    """Return the PID of the socket's peer, or 0 if it is in another PID namespace."""
    return int(struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def first_listening(paths: tuple[str, ...]) -> str:
    for path in paths:
        if link := dial(path):
            link.close()
            return path
    return ""
