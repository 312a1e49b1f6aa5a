"""Checks for `devwarden check` that the Container Toolkit will give pods their GPUs."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from devwarden.proto.facts import Finding
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.proto.kinds.nvidia import NvidiaSpec
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import compat
from devwarden.workers.gpu.nvidia.toolkit import CDI_KIND, GENERATE, cdi_specs
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.runtime.base import Worker

_PROGRAMS = ("nvidia-container-runtime", "nvidia-container-runtime-hook")
# The GPU Operator puts the programs in the last of these.
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit")


def findings(worker: Worker[Any], spec: NvidiaSpec) -> Iterator[Finding]:
    table = spec.table
    with suppress(BadFile):  # The scanner reports it.
        if path := spec.compat_file:
            table = compat.read(path, read_text(path), table).table
    yield _toolkit(worker.tree, table)


def _toolkit(tree: Tree, table: Nvidia) -> Finding:
    subject, has_spec = "Container Toolkit", bool(cdi_specs(tree))
    paths = (f"{folder}/{name}" for folder in _PROGRAM_FOLDERS for name in _PROGRAMS)
    program = next(filter(tree.exists, paths), "")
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
