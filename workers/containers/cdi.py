"""Decides whether the container runtime acts on CDI names.

One that does not starts a container without those devices, and gives no error.
"""

import os
import re

import msgspec
from msgspec import Struct

from devwarden.proto.stubs import cri_pb2 as pb
from devwarden.workers.host.cri import Cri

# These are the first versions that take CDI names from the kubelet's request.
_FIRST_WITH_CDI = {"containerd": (1, 7, 2), "cri-o": (1, 28, 0)}


class _Config(Struct, frozen=True):
    enableCDI: bool | None = None
    cdiSpecDirs: list[str] | None = None


def objection(runtime: str, config: str, cdi_dir: str) -> str:
    """Say why the runtime of this name and version, with this config, would ignore our specs.

    `RuntimeCdi.ignores_cdi` matches on these words, which are also a stored format.
    """
    name, _, version = runtime.partition(" ")
    numbers = tuple(map(int, re.findall(r"[0-9]{1,9}", version)[:3]))
    if name not in _FIRST_WITH_CDI or not numbers:
        return f"{runtime} is not known to have CDI; use containerd 1.7.2 or later, or CRI-O"
    if numbers < (first := _FIRST_WITH_CDI[name]):
        return f"{runtime} has no CDI; upgrade it to {'.'.join(map(str, first))} or later"
    if name == "cri-o":
        return ""  # CRI-O cannot turn CDI off.
    loaded = msgspec.json.decode(config or "{}", type=_Config)
    on_by_default = not version.lstrip("v").startswith("1.")
    if not (on_by_default if loaded.enableCDI is None else loaded.enableCDI):
        return f"{runtime} has CDI off; set enable_cdi = true in its config, and restart it"
    folders = loaded.cdiSpecDirs
    if folders and os.path.realpath(cdi_dir) not in map(os.path.realpath, folders):
        return f"{runtime} reads no CDI specs in {cdi_dir}; set [cdi] dir to {' or '.join(folders)}"
    return ""


def ask(cri: Cri, cdi_dir: str, seconds: float) -> str:
    """Return why the runtime would ignore our specs, or "". `cri.version` must be known."""
    answer = cri.call("Status", pb.StatusRequest(verbose=True).SerializeToString(), seconds)
    config = pb.StatusResponse.FromString(answer).info.get("config", "")
    return objection(cri.version, config, cdi_dir)
