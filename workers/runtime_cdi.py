"""Asks the container runtime whether it acts on CDI specs.

One that does not starts a claim's pod with no devices, and with no error.
"""

import os
import time
from typing import Any

import grpc
import msgspec
from msgspec import Struct

from devwarden.proto.checkpoint import file_stamp
from devwarden.proto.facts import Finding, RuntimeCdi
from devwarden.proto.kinds import RuntimeCdiSpec
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.proto.stubs import cri_pb2 as pb
from devwarden.workers.cpu.pinning.cri import Cri
from devwarden.workers.cpu.pinning.endpoints import cri_sockets
from devwarden.workers.host.sockets import first_listening
from devwarden.workers.runtime.base import Worker, recall

# In deadlines. devwarden starts before the runtime, so a short absence is no news.
_GRACE = 6
_FIX = "start it, or set [dra] cri_socket"


class _Config(Struct, frozen=True):
    """The part of containerd's config that matters here."""

    enableCDI: bool | None = None
    cdiSpecDirs: list[str] | None = None


def objection(runtime: str, config: str, cdi_dir: str) -> str:
    """Why the runtime of this name and version, with this config, would ignore our specs."""
    name, _, version = runtime.partition(" ")
    if name == "cri-o":
        return ""  # It cannot be turned off.
    if name != "containerd":
        return f"{runtime} is not known to have CDI; use containerd 1.7 or later, or CRI-O"
    loaded = msgspec.json.decode(config or "{}", type=_Config)
    if loaded.enableCDI is None and version.lstrip("v").startswith("1."):
        return f"{runtime} has no CDI; upgrade it to 2.0, or to 1.7 with enable_cdi = true"
    if loaded.enableCDI is False:
        return f"{runtime} has CDI off; set enable_cdi = true in its config, and restart it"
    folders = loaded.cdiSpecDirs
    if folders and os.path.realpath(cdi_dir) not in map(os.path.realpath, folders):
        return f"{runtime} reads no CDI specs in {cdi_dir}; set [cdi] dir to {' or '.join(folders)}"
    return ""


def ask(spec: RuntimeCdiSpec, real_root: bool) -> RuntimeCdi | None:
    """None when no runtime answers."""
    if not (path := first_listening(cri_sockets(spec.cri_socket, real_root))):
        return None
    cri = Cri(path, reread_every=0)
    try:
        if not cri.greet(seconds=3):
            return None
        answer = cri.call("Status", pb.StatusRequest(verbose=True).SerializeToString(), 3)
        config = pb.StatusResponse.FromString(answer).info.get("config", "")
        return RuntimeCdi(objection(cri.version, config, spec.cdi_dir))
    except (grpc.RpcError, msgspec.MsgspecError):
        return None
    finally:
        cri.close()


def finding(spec: RuntimeCdiSpec, real_root: bool) -> Finding:
    if not (verdict := ask(spec, real_root)):
        return Finding(
            "warning", "CDI", "no container runtime answers, so DRA offers nothing", _FIX
        )
    if verdict.objection:
        return Finding("error", "CDI", f"DRA offers nothing: {verdict.objection}")
    return Finding("ok", "CDI", f"the container runtime acts on specs in {spec.cdi_dir}")


class RuntimeCdiWorker(Worker[RuntimeCdiSpec]):
    """Asks again whenever the runtime has restarted. While it is away, its last answer holds."""

    spec_type = RuntimeCdiSpec

    def __init__(self, host: Host, spec: RuntimeCdiSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # The memo is the objection, as text.
        last = recall(memo, str)
        self._verdict = None if last is None else RuntimeCdi(last)
        self._asked: object = None
        self._started = time.monotonic()

    def period(self) -> float:
        return self.slow_period()

    def probe(self) -> Report:
        sockets = cri_sockets(self.spec.cri_socket, self.tree.real)
        now = self.spec, [file_stamp(path) for path in sockets]
        if now != self._asked and (verdict := ask(self.spec, self.tree.real)):
            self._asked, self._verdict = now, verdict
        if self._verdict:
            why = self._verdict.objection
        else:
            overdue = time.monotonic() - self._started > _GRACE * self.host.deadline
            why = f"no container runtime answers; {_FIX}" if overdue else ""
        return Report(
            problems=of_kind("dra", [why and f"nothing is offered through DRA: {why}"]),
            facts=(self._verdict,) if self._verdict else (),
            memo=self._verdict and self._verdict.objection,
        )
