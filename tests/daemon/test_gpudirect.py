"""What `check` says of GPUDirect RDMA, and GPUs whose HCA reaches them through a DMA function."""

import json
import struct

import pytest

from tests.kit.host import link, put
from tests.kit.machines import GPU, HCA, Machine, switches_xml
from tests.kit.nvml import NvidiaDriver

OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release Build"
CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01"
# Linux sets the first with an IOMMU. The second is what `disable_acs_redir` leaves of it.
ISOLATING, DIRECT = 0x1D, 0x11


def config_space(acs_control):
    """Advanced Error Reporting comes first, and leads to Access Control Services."""
    space = bytearray(4096)
    struct.pack_into("<I", space, 0x100, 0x148 << 20 | 1 << 16 | 0x01)
    struct.pack_into("<IHH", space, 0x148, 1 << 16 | 0x0D, 0x7F, acs_control)
    return bytes(space)


def findings(daemon, env):
    found = json.loads(daemon.cli("check", "--json", env=env).stdout)["findings"]
    own = (f for f in found if f["subject"] == "GPUDirect RDMA")
    return [f"{f['level']} {f['message']} {f['fix']}" for f in own]


@pytest.mark.parametrize(
    ("module", "kernel", "peermem", "port", "memory", "route"),
    [
        (OPEN, "6.1.0", False, config_space(DIRECT), "ok HCAs can", "ok ACS does not"),
        (CLOSED, "6.1.0", False, config_space(ISOLATING), "warning", "warning ACS on 1 switch"),
        (OPEN, "5.4.0", False, config_space(DIRECT)[:64], "warning", "warning the ACS settings"),
        (CLOSED, "5.4.0", True, bytes(4096), "ok a peer memory", "ok ACS does not"),
    ],
    ids=["dma-buf", "proprietary, with ACS", "old kernel, and not root", "peermem"],
)
def test_check_says_whether_gpudirect_can_work(
    daemon, folder, host, module, kernel, peermem, port, memory, route
):
    machine = Machine(folder, host, switches_xml(per_node=1), cpus=8)
    put(host.root / "proc/driver/nvidia/version", module)
    put(host.root / "proc/sys/kernel/osrelease", kernel)
    if peermem:
        put(host.sys / "module/nvidia_peermem/version", "535.183.01")
    for function in map(host.function, host.above):
        (function.parent / "config").write_bytes(config_space(DIRECT))
        # Traffic between a GPU and its HCA turns round beneath the root port.
        (function.parents[2] / "config").write_bytes(config_space(ISOLATING))
    ((above := host.function("0000:11:00.0").parent) / "config").write_bytes(port)
    daemon.configure(machine.config)
    first, second = findings(daemon, machine.driver.env)
    assert first.startswith(memory) and second.startswith(route)
    assert (f'disable_acs_redir={above.name}"' in second) == ("ACS on" in route)


def vpd(card):
    name, fields = b"ConnectX-8", b"PN\x03900V3" + bytes([len(card)]) + card + b"RV\x01\x00"
    parts = (0x82, name), (0x90, fields)
    return b"".join(struct.pack("<BH", tag, len(data)) + data for tag, data in parts) + b"\x78"


def test_on_grace_each_gpu_gets_the_hca_whose_dma_function_is_beside_it(
    daemon, folder, host, kubelet
):
    driver, own = NvidiaDriver(folder / "nvml", host.root), {}
    for n in range(4):
        # The order of the HCAs is not that of their GPUs.
        hca, near, card = f"000{n ^ 1}:03:00.0", f"001{n}", b"card-%d" % n
        switch = f"pci{near}:00", f"{near}:00:00.0", f"{near}:01:00.0"
        dma, gpu = f"{near}:03:00.0", f"{near}:06:00.0"
        host.above[hca] = f"pci{hca[:4]}:00", f"{hca[:4]}:00:00.0"
        host.above[dma] = *switch, f"{near}:02:00.0"
        host.above[gpu] = *switch, f"{near}:02:01.0", f"{near}:04:00.0", f"{near}:05:00.0"
        host.add_hca(f"mlx5_{n ^ 1}", hca, numa=n // 2)
        for address, device in (hca, "1023"), (dma, "2100"):
            (host.add_function(address, n // 2, device=device) / "vpd").write_bytes(vpd(card))
        host.function(gpu).mkdir(parents=True)
        for address in hca, dma, gpu:
            link(host.sys / "bus/pci/devices" / address, host.function(address))
        own[driver.add(address=gpu, numa=n // 2).uuid] = f"mlx5_{n ^ 1}"
    daemon.start("[[rdma]]\n[nvidia]", env=driver.env)
    kubelet.expect(GPU, own)
    kubelet.expect(HCA, own.values())
    for n in range(4):
        given = kubelet.start_container(f"ml/job{n}", {GPU: 1, HCA: 1})
        assert given[HCA] == [own[given[GPU][0]]]
    assert daemon.wait_status("devices", "mlx5_0")["pcie_path"][0] == "pci0000:00"
    assert "rdma_topo check" in findings(daemon, driver.env)[1]
