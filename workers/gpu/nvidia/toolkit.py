"""NVIDIA's Container Toolkit, without which a container gets a GPU's name and nothing else."""

import os
from contextlib import suppress

from devwarden.proto.documents import BadFile, find_files
from devwarden.proto.facts import Finding
from devwarden.proto.settings import Nvidia
from devwarden.workers.host.sysfs import Tree

CDI_KIND = "nvidia.com/gpu"
GENERATE = "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
_SPEC_FOLDERS = ("/etc/cdi", "/run/cdi", "/var/run/cdi")
_PROGRAMS = ("nvidia-container-runtime", "nvidia-container-runtime-hook")
# The GPU Operator puts the programs in the last of these.
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit")
_MAX_SPEC_BYTES = 16 << 20


def cdi_specs(tree: Tree) -> bytes:
    """Return the toolkit's CDI specs, joined. Callers need only know which UUIDs they name."""
    found = []
    for pattern in (f"{folder}/*.{kind}" for folder in _SPEC_FOLDERS for kind in ("json", "yaml")):
        with suppress(BadFile):
            for path in filter(os.path.isfile, find_files(tree.path(pattern))):
                with suppress(OSError), open(path, "rb") as file:
                    found.append(file.read(_MAX_SPEC_BYTES))
    return b"\n".join(text for text in found if CDI_KIND.encode() in text)


def finding(tree: Tree, table: Nvidia) -> Finding:
    subject, has_spec = "Container Toolkit", bool(cdi_specs(tree))
    paths = (f"{folder}/{name}" for folder in _PROGRAM_FOLDERS for name in _PROGRAMS)
    program = next(filter(tree.has_node, paths), "")
    if table.cdi_names and has_spec:
        return Finding("ok", subject, f"it has a CDI spec for {CDI_KIND}")
    if table.cdi_names:
        wrong = f"no CDI spec has {CDI_KIND}, so no container with a GPU can start"
        return Finding("error", subject, wrong, GENERATE)
    if program:
        return Finding("ok", subject, f"{program} is installed; it must be the pods' runtime")
    wrong = "nothing here acts on NVIDIA_VISIBLE_DEVICES, so pods would start with no GPU"
    install = "install nvidia-container-toolkit, and run `nvidia-ctk runtime configure`"
    return Finding(
        "error", subject, wrong, "set [nvidia] cdi_names = true" if has_spec else install
    )
