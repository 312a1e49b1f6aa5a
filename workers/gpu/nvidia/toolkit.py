"""NVIDIA's Container Toolkit, without which a container gets a GPU's name and nothing else."""

import os
from contextlib import suppress

from devwarden.proto.files.documents import BadFile, find_files
from devwarden.workers.host.sysfs import Tree

CDI_KIND = "nvidia.com/gpu"
GENERATE = "nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
_SPEC_FOLDERS = ("/etc/cdi", "/run/cdi", "/var/run/cdi")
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
