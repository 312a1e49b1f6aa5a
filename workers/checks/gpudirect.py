"""Says whether an HCA can reach a GPU's memory directly, as far as the host shows that."""

import os
import re
from collections.abc import Iterator

from devwarden.proto.facts import GPUDIRECT, Finding
from devwarden.workers.host import pci, sysfs

# NCCL looks for these three.
_PEER_MEMORY = (
    "/sys/module/nvidia_peermem/version",
    "/sys/kernel/mm/memory_peers/nv_mem/version",
    "/sys/kernel/mm/memory_peers/nv_mem_nc/version",
)
_FIRST_WITH_DMA_BUF = (5, 12)
# The first is the root complex and the second the root port, so a switch starts here.
_SWITCH = 3


def findings(tree: sysfs.Tree) -> Iterator[Finding]:
    nvidia = sysfs.names(tree.path("/proc/driver/nvidia/gpus"))
    amd = filter(sysfs.PCI_ADDRESS.fullmatch, sysfs.names(tree.path("/sys/bus/pci/drivers/amdgpu")))
    addresses = [*nvidia, *amd]
    gpus = [sysfs.follow(tree.path(f"{pci.DEVICES}/{each}")) for each in addresses]
    folder = tree.path("/sys/class/infiniband")
    devices = (sysfs.follow(f"{folder}/{name}/device") for name in sysfs.names(folder))
    hcas = {function for function in map(sysfs.pci_function, devices) if function}
    if nvidia and hcas:
        yield _memory(tree)
    if gpus and hcas:
        yield _route(tree, gpus, hcas)


def _memory(tree: sysfs.Tree) -> Finding:
    """Say whether the memory of NVIDIA's GPUs can be registered with an HCA."""
    if any(map(tree.exists, _PEER_MEMORY)):
        return Finding("ok", GPUDIRECT, "a peer memory module lets HCAs register GPU memory")
    release = sysfs.read(tree.path("/proc/sys/kernel/osrelease"))
    numbers = tuple(map(int, re.findall(r"[0-9]{1,9}", release)[:2]))
    driver = sysfs.read(tree.path("/proc/driver/nvidia/version"))
    if driver and "Open Kernel Module" not in driver:
        why = "NVIDIA's proprietary kernel module has no dma-buf"
    elif numbers and numbers < _FIRST_WITH_DMA_BUF:
        why = "Linux has dma-buf for RDMA only from 5.12"
    elif driver and numbers:
        return Finding("ok", GPUDIRECT, "HCAs can register GPU memory through dma-buf")
    else:
        why = "the versions that dma-buf depends on cannot be read"
    return Finding(
        "warning",
        GPUDIRECT,
        f"traffic is copied through host memory: nvidia_peermem is not loaded, and {why}",
        "use NVIDIA's open kernel module on Linux 5.12 or later, "
        "or install DOCA-OFED and run `modprobe nvidia_peermem`",
    )


def _ports_between(gpu: str, hcas: set[str]) -> set[str]:
    """Return the downstream ports between a GPU and its nearest HCAs, if they share a switch."""

    def shared(hca: str) -> int:
        return len(set(sysfs.pcie_path(gpu)) & set(sysfs.pcie_path(hca)))

    depth, ports = max(map(shared, hcas)), set()
    for function in (gpu, *(hca for hca in hcas if shared(hca) == depth)):
        for _ in range(len(sysfs.pcie_path(function)) - depth - 1 if depth >= _SWITCH else 0):
            ports.add(function := os.path.dirname(function))
    return ports


def _route(tree: sysfs.Tree, gpus: list[str], hcas: set[str]) -> Finding:
    """Say whether the switches pass traffic straight from an HCA to its GPU."""
    if pci.dma_functions(tree):
        message = "ConnectX DMA functions need ACS settings of their own, which were not checked"
        return Finding("ok", GPUDIRECT, message, "run rdma-core's `rdma_topo check`")
    ports = sorted({port for gpu in gpus for port in _ports_between(gpu, hcas)})
    if not ports:
        return Finding("ok", GPUDIRECT, "no switch is seen between a GPU and an HCA, so no ACS")
    redirects = {os.path.basename(port): pci.acs_redirects(port) for port in ports}
    if found := [address for address, does in redirects.items() if does]:
        return Finding(
            "warning",
            GPUDIRECT,
            f"ACS on {len(found)} switch ports sends traffic between GPUs and HCAs through the "
            "CPU, which is slow and can hang",
            "unless devices are passed to virtual machines, turn ACS off in the firmware, "
            f'or boot with pci="disable_acs_redir={";".join(found)}"',
        )
    if None in redirects.values():
        unknown = "the ACS settings of the PCIe switches cannot be read"
        return Finding("warning", GPUDIRECT, unknown, "run `devwarden check` as root")
    return Finding("ok", GPUDIRECT, "ACS does not redirect traffic between GPUs and their HCAs")
