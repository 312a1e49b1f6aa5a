"""Reads how the container runtime is set up: whether it takes CDI, and what runs its containers.

A runtime without CDI starts a container without those devices, and gives no error.
"""

import os
import re
import tomllib
from contextlib import closing, suppress
from typing import Any

import msgspec
from msgspec import Struct

from devwarden.proto.facts import RuntimeSetup
from devwarden.proto.files.documents import BadFile, find_files, read_text
from devwarden.proto.stubs import cri_pb2 as pb
from devwarden.workers.host.cri import Cri
from devwarden.workers.host.sysfs import Tree

# These are the first versions that take CDI names from the kubelet's request.
_FIRST_WITH_CDI = {"containerd": (1, 7, 2), "cri-o": (1, 28, 0)}
# These are the first that read version 0.7 of the format, which NVIDIA's toolkit has come to write.
_FIRST_WITH_CDI_0_7 = {"containerd": (1, 7, 16), "cri-o": (1, 30, 0)}


class _Handler(Struct, frozen=True, rename="camel"):
    runtime_type: str = ""
    # A container's spec starts from this file, which may add hooks.
    base_runtime_spec: str = ""
    options: dict[str, Any] | None = None

    @property
    def program(self) -> str:
        given = (str(v) for k, v in (self.options or {}).items() if k.lower() == "binaryname")
        is_plain = ".runc." in self.runtime_type and not self.base_runtime_spec
        return next(given, "") or ("runc" if is_plain else "")


class _Handlers(Struct, frozen=True, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] | None = None


class _Containerd(Struct, frozen=True):
    enableCDI: bool | None = None
    cdiSpecDirs: list[str] | None = None
    containerd: _Handlers = _Handlers()


class _CrioHandler(Struct, frozen=True):
    runtime_path: str = ""


class _Crio(Struct, frozen=True):
    """Holds the table `crio.runtime` of one file."""

    default_runtime: str = ""
    cdi_spec_dirs: list[str] | None = None
    runtimes: dict[str, _CrioHandler] = {}


def _parse(runtime: str) -> tuple[str, tuple[int, ...]]:
    name, _, version = runtime.partition(" ")
    return name, tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:3]))


def _why_no_cdi(runtime: str, enabled: bool | None) -> str:
    """`RuntimeCdi.ignores_cdi` matches on these words, which are also a stored format."""
    name, numbers = _parse(runtime)
    if name not in _FIRST_WITH_CDI or not numbers:
        return f"{runtime} is not known to have CDI; use containerd 1.7.2 or later, or CRI-O"
    if numbers < (first := _FIRST_WITH_CDI[name]):
        return f"{runtime} has no CDI; upgrade it to {'.'.join(map(str, first))} or later"
    # CRI-O cannot turn CDI off, and containerd has it on by default from version 2.
    if name == "containerd" and not (numbers[0] > 1 if enabled is None else enabled):
        return f"{runtime} has CDI off; set enable_cdi = true in its config, and restart it"
    return ""


def _crio_files(tree: Tree) -> _Crio:
    """CRI-O tells neither its default handler nor its CDI folders, so read its usual files."""
    paths, whole = [tree.path("/etc/crio/crio.conf")], _Crio()
    with suppress(BadFile):
        paths += find_files(tree.path("/etc/crio/crio.conf.d/*"))
    for path in paths:
        with suppress(BadFile, ValueError, AttributeError, msgspec.ValidationError):
            table = tomllib.loads(read_text(path)).get("crio", {}).get("runtime", {})
            own = msgspec.convert(table, _Crio)
            whole = _Crio(
                own.default_runtime or whole.default_runtime,
                own.cdi_spec_dirs or whole.cdi_spec_dirs,
                whole.runtimes | own.runtimes,
            )
    return whole


def ask(path: str, tree: Tree, cdi_dir: str, seconds: float) -> tuple[str, RuntimeSetup]:
    """Return why it ignores our specs in `cdi_dir` or "", and its setup.

    This raises gRPC's or msgspec's error if the runtime does not tell.
    """
    with closing(Cri(path)) as cri:
        runtime = cri.ask_version(seconds)
        answer = cri.call("Status", pb.StatusRequest(verbose=True).SerializeToString(), seconds)
    name, numbers = _parse(runtime)
    config = pb.StatusResponse.FromString(answer).info.get("config") if name == "containerd" else ""
    loaded = msgspec.json.decode(config or "{}", type=_Containerd)
    objection = no_cdi = _why_no_cdi(runtime, loaded.enableCDI)
    folders, default = loaded.cdiSpecDirs, loaded.containerd.default_runtime_name
    programs = {key: each.program for key, each in (loaded.containerd.runtimes or {}).items()}
    if not no_cdi and folders and os.path.realpath(cdi_dir) not in map(os.path.realpath, folders):
        fix = f"set [cdi] dir to {' or '.join(folders)}"
        objection = f"{runtime} reads no CDI specs in {cdi_dir}; {fix}"
    if name == "cri-o":
        crio = _crio_files(tree)
        # Its own default is crun or runc, depending on its version.
        folders, default = crio.cdi_spec_dirs, crio.default_runtime or "crun"
        programs = {key: each.runtime_path or key for key, each in crio.runtimes.items()}
        programs.setdefault(default, default)
    is_old = numbers < _FIRST_WITH_CDI_0_7.get(name, ())
    return objection, RuntimeSetup(runtime, no_cdi, tuple(folders or ()), is_old, default, programs)
