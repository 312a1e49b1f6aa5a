"""Checks for `devwarden check` that pods will get their own GPUs, and no others."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from devwarden.proto.facts import Finding, RuntimeSetup
from devwarden.proto.files.documents import BadFile, read_text
from devwarden.proto.kinds.nvidia import NvidiaSpec
from devwarden.workers.gpu.nvidia import compat, offers, procfs, selection, toolkit
from devwarden.workers.gpu.nvidia.cdi_specs import KIND, REFRESH, SpecDevice, read_devices
from devwarden.workers.gpu.nvidia.toolkit import VARIABLE, Delivery
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.runtime.base import Worker

_SUBJECT = "Container Toolkit"


def findings(worker: Worker[Any], spec: NvidiaSpec) -> Iterator[Finding]:
    with suppress(BadFile):  # The scanner reports it.
        if path := spec.compat_file:
            spec = replace(spec, table=compat.read(path, read_text(path), spec.table).table)
    tree, setup = worker.tree, worker.fact(RuntimeSetup) or RuntimeSetup()
    devices = read_devices(tree, setup)
    delivery = toolkit.delivery(tree, spec, setup, devices)
    served, unserved = _coverage(tree, spec, devices)
    flaws = sorted(filter(None, (device.flaw for device in devices.values())))
    stale = flaws[0] if flaws else f"no CDI spec is right about {unserved or KIND}; {REFRESH}"
    no_cdi = setup.no_cdi if spec.table.cdi_names else toolkit.why_no_cdi(spec, setup)
    if not setup.runtime and toolkit.depends_on_runtime(spec) and spec.cdi is None:
        no_cdi = "no container runtime answers"
    obstacle = no_cdi or ("" if served and not unserved else stale)
    is_present = bool(devices) or toolkit.is_installed(tree)
    if served and unserved and not no_cdi:
        yield Finding("warning", _SUBJECT, "its CDI spec has only some of the GPUs", stale)
    else:
        yield _own_cards(setup, delivery, obstacle, is_present=is_present)
    if delivery.variable in ("all", "class"):
        yield _other_cards(tree, setup, delivery, obstacle)


def _coverage(tree: Tree, spec: NvidiaSpec, devices: dict[str, SpecDevice]) -> tuple[bool, str]:
    """Return whether the specs are right about any card, and the address of one that they miss.

    A MIG instance stands for its card here. One that the specs lack has a warning of its own.
    """
    good = {uuid: device.nodes for uuid, device in devices.items() if not device.flaw}
    cards = (procfs.identity(tree, address) for address in procfs.addresses(tree))
    found = {
        card.address: any(
            (uuid == card.uuid or uuid.startswith("MIG-"))
            and (not nodes or set(offers.own_nodes(card)) <= set(nodes))
            for uuid, nodes in good.items()
        )
        for card in cards
        if card.uuid and not selection.objection(spec.table, card)
    }
    missed = next((address for address, is_served in found.items() if not is_served), "")
    return any(found.values()) if found else bool(good), missed


def _configure(setup: RuntimeSetup) -> str:
    """Return how to make NVIDIA's runtime the default. Without --runtime, this sets up Docker."""
    name = "crio" if setup.runtime.startswith("cri-o") else "containerd"
    command = f"nvidia-ctk runtime configure --runtime={name} --set-as-default"
    return f"run `{command}` and restart {name}"


def _own_cards(
    setup: RuntimeSetup, delivery: Delivery, obstacle: str, *, is_present: bool
) -> Finding:
    """Say whether a pod gets the cards of its grant. `obstacle` is what keeps CDI from working."""
    if not obstacle:
        return Finding("ok", _SUBJECT, f"pods get their GPUs through its CDI spec for {KIND}")
    if delivery.names == "always" and not setup.no_cdi:
        return Finding("error", _SUBJECT, "no container with a GPU can start", obstacle)
    if delivery.variable == "all":
        how = f"pods get their GPUs through {VARIABLE}, so a container can have only one resource"
        return Finding("ok", _SUBJECT, f"{how} of them. CDI is not used: {obstacle}")
    either = f"make CDI work ({obstacle}), or {_configure(setup)}"
    if delivery.variable == "class":
        handlers = " or ".join(toolkit.handlers(setup))
        wrong = f"pods start with no GPU unless their RuntimeClass has the handler {handlers}"
        return Finding("warning", _SUBJECT, wrong, either)
    if delivery.variable == "refused":
        wrong = f"its config sets {toolkit.ACCEPTS_VARIABLE} = false, so pods start with no GPU"
        return Finding("error", _SUBJECT, wrong, f"make CDI work ({obstacle})")
    wrong = f"nothing here acts on {VARIABLE} or on CDI names, so pods would start with no GPU"
    if not is_present:
        fix = f"install nvidia-container-toolkit; then {_configure(setup)}, unless CDI works"
        return Finding("error", _SUBJECT, wrong, fix)
    if delivery.variable == "none":
        return Finding("error", _SUBJECT, wrong, either)
    unknown = "it is installed, but whether pods get their GPUs is not known"
    if setup.runtime:
        why = f"{setup.runtime} does not name NVIDIA's runtime"
        return Finding("warning", _SUBJECT, f"{unknown}: {why}", either)
    fix = "start it, or set [cdi] cri_socket, and check again"
    return Finding("warning", _SUBJECT, f"{unknown}: no container runtime answers", fix)


def _other_cards(tree: Tree, setup: RuntimeSetup, delivery: Delivery, obstacle: str) -> Finding:
    where = "" if delivery.variable == "all" else " under NVIDIA's RuntimeClass"
    wrong = (
        f"a container{where} that asks for no GPU sees every card if it sets {VARIABLE}=all, "
        "as CUDA images do"
    )
    fix = f"set {toolkit.ACCEPTS_VARIABLE} = false in {toolkit.config_file(tree, setup)}"
    if obstacle:
        fix = f"make CDI work ({obstacle}), re-create the pods that have GPUs, and then {fix}"
    return Finding("warning", "GPU isolation", wrong, fix)
