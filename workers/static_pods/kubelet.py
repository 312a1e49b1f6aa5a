"""Asks the kubelet how its static pods are doing. Nothing else tells why not."""

import http.client
import os
import ssl
from typing import NamedTuple

import msgspec
from msgspec import Struct

from devwarden.proto.settings import StaticPodSettings
from devwarden.proto.status import PodState
from devwarden.workers.host.sysfs import Tree

# One self-signed certificate with its key, by which the kubelet and devwarden know each other.
CERTIFICATE = "/etc/devwarden/kubelet.pem"
# Seconds that an answer may take.
LIMIT = 2.0
_REJECTED = "Pod was rejected: "


class Port(NamedTuple):
    """Where the kubelet is asked. With no certificate, this is its read-only port."""

    address: str
    certificate: str = ""

    @property
    def fix(self) -> str:
        """What to do if the kubelet does not answer."""
        if self.certificate:
            return (
                f"give it {CERTIFICATE} as docs/standalone-kubelet.md says, "
                "or set [static_pods] kubelet_address to its authenticated port"
            )
        return f"set up {CERTIFICATE} as docs/standalone-kubelet.md says"


READ_ONLY_PORT = Port("127.0.0.1:10255")
_AUTHENTICATED_ADDRESS = "127.0.0.1:10250"


class KubeletPod(NamedTuple):
    """One static pod, as the kubelet has it."""

    uid: str
    node: str
    state: PodState
    reason: str = ""


class _Cause(Struct, frozen=True):
    """Why a container waits, or has ended."""

    reason: str = ""


class _Container(Struct, frozen=True):
    """A container's status. Its state is one of "waiting", "running" and "terminated"."""

    name: str
    state: dict[str, _Cause] = {}


class _Status(Struct, frozen=True, rename="camel"):
    """A pod's status."""

    phase: str = ""
    reason: str = ""
    message: str = ""
    init_container_statuses: tuple[_Container, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Metadata(Struct, frozen=True):
    """A pod's name, and where it came from."""

    name: str
    namespace: str
    uid: str
    annotations: dict[str, str] = {}


class _Spec(Struct, frozen=True, rename="camel"):
    """The node that a pod is on."""

    node_name: str = ""


class _Pod(Struct, frozen=True):
    """An item of /pods."""

    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()


class _PodList(Struct, frozen=True):
    """The answer of /pods."""

    items: list[_Pod] | None


def port(tree: Tree, settings: StaticPodSettings) -> Port | None:
    """Return the port to ask, or None if the kubelet is not to be asked.

    With a certificate the read-only port is never asked, since any user could then listen on it.
    """
    if settings.kubelet_address == "":
        return None
    if os.path.lexists(certificate := tree.path(CERTIFICATE)):
        return Port(settings.kubelet_address or _AUTHENTICATED_ADDRESS, certificate)
    return Port(settings.kubelet_address or READ_ONLY_PORT.address)


def _connect(port: Port) -> http.client.HTTPConnection:
    if not port.certificate:
        return http.client.HTTPConnection(port.address, timeout=LIMIT)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False  # Only this one certificate is trusted.
    tls.load_verify_locations(port.certificate)
    tls.load_cert_chain(port.certificate, password="")
    return http.client.HTTPSConnection(port.address, timeout=LIMIT, context=tls)


def ask(port: Port) -> dict[str, KubeletPod] | None:
    """By the "namespace/name" in their manifests. None when there is no answer."""
    try:
        connection = _connect(port)
        try:
            connection.request("GET", "/pods")
            pods = msgspec.json.decode(connection.getresponse().read(), type=_PodList).items
        finally:
            connection.close()
    except (OSError, ValueError, TypeError, http.client.HTTPException, msgspec.MsgspecError):
        return None
    found = {}
    for pod in pods or ():
        about, node = pod.metadata, pod.spec.node_name.lower()
        if about.annotations.get("kubernetes.io/config.source") == "file":
            name = f"{about.namespace}/{about.name.removesuffix(f'-{node}')}"
            found[name] = KubeletPod(about.uid, node, *_state(pod.status))
    return found


def _state(status: _Status) -> tuple[PodState, str]:
    if status.message.startswith(_REJECTED):
        return "rejected", f"{status.reason}: {status.message.removeprefix(_REJECTED)}"[:500]
    if status.phase in ("Succeeded", "Failed"):
        return ("finished", "") if status.phase == "Succeeded" else ("failed", status.reason)
    for each in (*status.init_container_statuses, *status.container_statuses):
        waiting, ended = each.state.get("waiting"), each.state.get("terminated")
        if cause := waiting or (ended if ended and ended.reason != "Completed" else None):
            return "waiting", f"container {each.name}: {cause.reason}"
    return ("running", "") if status.phase == "Running" else ("waiting", "the kubelet starts it")
