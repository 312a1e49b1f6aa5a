"""A client of the container runtime's CRI socket. It loads gRPC, so import it only when needed."""

import grpc
import msgspec
from msgspec import Struct

from devwarden.proto.stubs import cri_pb2 as pb

_SERVICE = "/runtime.v1.RuntimeService/"
_OPTIONS = (
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 64 << 20),
)


class OciCpu(Struct, frozen=True):
    cpus: str = ""
    mems: str = ""
    quota: int = 0
    period: int = 0


class _Resources(Struct, frozen=True):
    cpu: OciCpu = OciCpu()


class _Device(Struct, frozen=True):
    path: str


class OciLinux(Struct, frozen=True):
    """Holds what we read of the Linux part of a container's OCI spec."""

    devices: list[_Device] = []
    resources: _Resources = _Resources()


class _Spec(Struct, frozen=True):
    linux: OciLinux


class _Info(Struct, frozen=True, rename="camel"):
    """containerd and CRI-O add this to a container's verbose status."""

    runtime_spec: _Spec


class Cri:
    def __init__(self, path: str) -> None:
        self.path = path
        self._channel = grpc.insecure_channel(f"unix:{path}", _OPTIONS)
        # This is the runtime's name and version, such as "containerd v2.1.4".
        self.version = ""
        self.connected = True
        # This says why the last call failed.
        self.trouble = ""

    def describe(self) -> str:
        return f"CRI ({self.version} at {self.path})"

    def ask_version(self, seconds: float) -> str:
        version = pb.VersionResponse.FromString(self.call("Version", b"", seconds))
        return f"{version.runtime_name} {version.runtime_version}"

    def fetch_version(self, seconds: float) -> bool:
        """Return whether the socket speaks CRI. containerd listens with CRI disabled too."""
        try:
            self.version = self.ask_version(seconds)
        except grpc.RpcError as error:
            self._failed(error)
            return False
        return True

    def container_status(
        self, id: str, seconds: float, *, verbose: bool = False
    ) -> pb.ContainerStatusResponse:
        request = pb.ContainerStatusRequest(container_id=id, verbose=verbose).SerializeToString()
        return pb.ContainerStatusResponse.FromString(self.call("ContainerStatus", request, seconds))

    def container_spec(self, id: str, seconds: float) -> OciLinux:
        """Raise msgspec's error if the runtime does not show it."""
        info = self.container_status(id, seconds, verbose=True).info.get("info", "")
        return msgspec.json.decode(info, type=_Info).runtime_spec.linux

    def close(self) -> None:
        self._channel.close()

    def _method(self, name: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]":
        return self._channel.unary_unary(_SERVICE + name)

    def call(self, name: str, request: bytes, seconds: float) -> bytes:
        return self._method(name)(request, max(seconds, 0))

    def _failed(self, error: grpc.RpcError) -> None:
        self.trouble = f"CRI at {self.path}: {error.code().name}"
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            self.connected = False
