"""NVIDIA's Container Toolkit, and the two ways in which it gives a container its GPUs.

Either the container runtime applies the toolkit's CDI spec, or NVIDIA's own runtime acts on the
variable NVIDIA_VISIBLE_DEVICES. With neither, a container starts with no GPU and no error.
"""

import os
import tomllib
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from devwarden.proto.facts import RuntimeSetup
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.proto.kinds.nvidia import NvidiaSpec
from devwarden.workers.gpu.nvidia.cdi_specs import SpecDevice
from devwarden.workers.host.sysfs import Tree

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
ACCEPTS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
_CONFIG = "nvidia-container-runtime/config.toml"
_PROGRAMS = ("nvidia-ctk", "nvidia-container-runtime", "nvidia-container-runtime-hook")
# The GPU Operator puts the programs in the last of these.
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit")
_CRIO_HOOKS = ("/usr/share/containers/oci/hooks.d", "/run/containers/oci/hooks.d")

# This says for which pods the variable has an effect:
#   all      NVIDIA's runtime is the default one
#   class    only those that name a RuntimeClass with NVIDIA's runtime
#   refused  only privileged ones, by the toolkit's config
#   none     NVIDIA's runtime is not set up
#   unknown  no runtime has answered, or its default one is a program that we do not know
Reach = Literal["all", "class", "refused", "none", "unknown"]


class Delivery(Struct, frozen=True):
    """Says how containers on this node come by their GPUs."""

    # With "listed", a device's CDI name is granted only while the spec is right about it.
    names: Literal["never", "listed", "always"] = "never"
    variable: Reach = "unknown"
    # These are the devices in the toolkit's specs, by UUID.
    devices: dict[str, SpecDevice] = {}
    # This says why no grant can be made yet, or is "".
    withheld: str = ""

    @property
    def needs_cdi(self) -> bool:
        return self.variable in ("none", "refused")


def is_installed(tree: Tree) -> bool:
    return any(tree.exists(f"{folder}/{name}") for folder in _PROGRAM_FOLDERS for name in _PROGRAMS)


def handlers(setup: RuntimeSetup) -> list[str]:
    """Return the runtime's handlers that run NVIDIA's runtime."""
    return sorted(name for name, path in setup.programs.items() if "nvidia-container" in path)


def config_file(tree: Tree, setup: RuntimeSetup) -> str:
    """Return the path of the toolkit's config. The GPU Operator keeps one beside its programs."""
    folders = (os.path.dirname(setup.programs[name]) for name in handlers(setup))
    beside = (f"{folder}/.config/{_CONFIG}" for folder in folders)
    return next(filter(tree.exists, beside), f"/etc/{_CONFIG}")


def reach(tree: Tree, setup: RuntimeSetup) -> Reach:
    own = handlers(setup)
    hooks = (f"{folder}/oci-nvidia-hook.json" for folder in _CRIO_HOOKS)
    is_hooked = setup.runtime.startswith("cri-o") and any(map(tree.exists, hooks))
    if not (own or is_hooked):
        program = os.path.basename(setup.programs.get(setup.default_handler, ""))
        return "none" if program in ("runc", "crun") else "unknown"
    with suppress(BadFile, ValueError):
        config = tomllib.loads(read_text(tree.path(config_file(tree, setup))))
        if config.get(ACCEPTS_VARIABLE) is False:
            return "refused"
    return "all" if is_hooked or setup.default_handler in own else "class"


def depends_on_runtime(spec: NvidiaSpec) -> bool:
    """Return whether the settings leave it to the runtime's setup which names a grant has."""
    return spec.table.cdi_names is None and spec.cdi is not False


def why_no_cdi(spec: NvidiaSpec, setup: RuntimeSetup) -> str:
    """Return why the toolkit's names are not granted by default, or ""."""
    if spec.table.cdi_names is False:
        return "cdi_names is false, or NVIDIA's file has no CDI in deviceListStrategy"
    if spec.cdi is not None:
        return "" if spec.cdi else "[cdi] enabled is false"
    # Where no runtime is found, a name is still granted: one without CDI would pass over it.
    return setup.no_cdi


def delivery(
    tree: Tree,
    spec: NvidiaSpec,
    setup: RuntimeSetup,
    devices: dict[str, SpecDevice],
    *,
    kubelet_has_cdi: bool = True,
) -> Delivery:
    found = Delivery("listed", reach(tree, setup), devices)
    if spec.table.cdi_names:
        return Delivery("always", found.variable, devices)
    if why_no_cdi(spec, setup) or not (kubelet_has_cdi or spec.cdi):
        return Delivery("never", found.variable)
    # Where only CDI can work, a container had better wait for the spec than start with no GPU.
    if found.needs_cdi and not spec.table.device_nodes and (devices or is_installed(tree)):
        return Delivery("always", found.variable, devices)
    return found
