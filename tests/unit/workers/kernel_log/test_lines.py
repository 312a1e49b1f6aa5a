"""The lines that drivers and the PCI core print, in the forms of older and newer kernels."""

import pytest

from devwarden.workers.kernel_log.kmsg import Record
from devwarden.workers.kernel_log.lines import recognise

AT = "0000:3b:00.0"
ERROR = "PCIe Bus Error: severity="


def event(line):
    return recognise(Record(1, 0.0, line.encode()))


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (f"nvidia {AT}: {ERROR}Corrected, type=Physical Layer, (Receiver ID)", "pcie_corrected"),
        (f"pcieport {AT}: AER: {ERROR}Correctable, type=Data Link Layer", "pcie_corrected"),
        (f"pcieport {AT}: {ERROR}Uncorrected (Non-Fatal), type=Transaction Layer", "pcie_nonfatal"),
        (f"i915 {AT}: AER: {ERROR}Uncorrectable (Fatal), type=Inaccessible", "pcie_fatal"),
        (f"pcieport {AT}: DPC: containment event, status:0x1f01 source:0x0000", "pcie_fatal"),
        (f"dpc {AT}:pcie010: DPC containment event, status:0x1f19", "pcie_fatal"),
        (f"pcieport {AT}: AER: Device recovery failed", "pcie_not_recovered"),
        (
            f"mlx5_core {AT}: synd 0x8: unrecoverable hardware error",
            "firmware_failed",
        ),
        (f"mlx5_core {AT} ens1np0: TX timeout detected", "transmit_timeout"),
        (f"NVRM: GPU {AT}: GPU has fallen off the bus.", "off_the_bus"),
        ("NVRM: GPU 3b:00.0: GPU has fallen off the bus.", "off_the_bus"),
        (
            rf"NVRM: The NVIDIA GPU {AT}\x0aNVRM: (PCI ID: 10de:2330) installed in "
            r"this system has\x0aNVRM: fallen off the bus",
            "off_the_bus",
        ),
        (f"nvidia-nvswitch3: SXid (PCI:{AT}): 12028, Non-fatal, Link 32", "sxid"),
        ("NVRM: Xid (0000:3b:00): 8, Channel 00000001", "xid"),
    ],
)
def test_a_line_gives_its_kind_and_address(line, kind):
    assert (event(line).kind, event(line).address) == (kind, AT)


@pytest.mark.parametrize(
    "line",
    [
        f"pcieport 0000:00:01.0: AER: Uncorrectable (Fatal) error message received from {AT}",
        f"mlx5_core {AT}: mlx5_cmd_out_err:808:(pid 5): ACCESS_REG(0x805) op_mod(0x1) failed",
        f"ice {AT} ens1: TX timeout",
        f"traps: NVRM: Xid (PCI:{AT}): 79, x[12] general protection fault",
    ],
)
def test_other_lines_are_ignored(line):
    assert event(line) is None


def test_an_xid_keeps_its_subcodes_and_instance_and_loses_the_process():
    text = "RLW_RXPIPE Nonfatal XC0 i0 Link 00 (0x04080006 0x00000008)"
    found = event(f"NVRM: Xid (PCI:0008:01:00 GPU-I:05 GPU-CI:00): 145, pid=7, name=my job, {text}")
    assert (found.address, found.code, found.instance, found.text) == ("0008:01:00.0", 145, 5, text)
