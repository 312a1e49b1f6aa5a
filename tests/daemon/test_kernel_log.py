"""The kernel's log and PCIe's error counters, as they bear on HCAs and Intel GPUs."""

import json
import signal
from pathlib import Path

import pytest

from tests.kit.gpu import DrmCard
from tests.kit.host import put
from tests.kit.kmsg import PROGRAMS_ERROR, Kmsg
from tests.rigs.waiting import wait_for

RDMA, TABLE = "tencent.com/rdma", "[[rdma]]\n"
ROOT_PORT, SWITCH_PORT = "0000:00:01.0", "0000:02:01.0"
FIRST, SECOND, VF, OTHER = "0000:03:00.0", "0000:03:00.1", "0000:03:00.2", "0000:40:00.0"
CARD, ALL = ["mlx5_0", "mlx5_1", "mlx5_2"], ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]
DEAD = "poll_health:1083:(pid 0): device's health compromised - reached miss count"
TIMEOUT = (
    "wait_func:1189:(pid 7): CREATE_QP(0x500) timeout. Will cause a leak of a command resource"
)
HOT = "temp_warn:173:(pid 0): High temperature on sensors with bit set 0 1"


def mlx5(address, text):
    return f"mlx5_core {address}: {text}"


def aer(address, severity):
    return f"pcieport {address}: PCIe Bus Error: severity={severity}, type=Transaction Layer"


def recovery(outcome):
    return f"pcieport {SWITCH_PORT}: AER: device recovery {outcome}"


@pytest.fixture
def kmsg(host):
    for address in (FIRST, SECOND, VF):
        host.above[address] = ["pci0000:00", ROOT_PORT, "0000:01:00.0", SWITCH_PORT]
    host.add_hca("mlx5_0", FIRST)
    host.add_hca("mlx5_1", SECOND)
    host.add_hca("mlx5_2", VF, pf=FIRST)
    host.add_hca("mlx5_3", OTHER)
    return Kmsg(host.root)


def wait_warning(daemon, name, text):
    return daemon.wait_status("devices", name, lambda row: text in " ".join(row["warnings"]))


def caught_up(daemon, kmsg):
    """Return the devices, once the first card's worker has heard all that has been logged."""
    kmsg.log(mlx5(SECOND, HOT))
    wait_warning(daemon, "mlx5_1", "too hot")
    daemon.wait_probed()  # After a restart, the other card's worker may have yet to report.
    return {row["name"]: row for row in daemon.status()["devices"]}


def test_a_firmware_fault_fails_a_function_and_its_vfs_until_it_recovers(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    kmsg.log(mlx5(FIRST, DEAD))
    kubelet.expect(RDMA, ["mlx5_1", "mlx5_3"], ["mlx5_0", "mlx5_2"])
    daemon.wait_reason("mlx5_2", f"the firmware of {FIRST} has failed")
    kmsg.log(mlx5(FIRST, "mlx5_health_try_recover:375:(pid 9): health recovery succeeded"))
    kubelet.expect(RDMA, ALL)
    wait_warning(daemon, "mlx5_0", "has had a fault")

    kmsg.log(mlx5(VF, TIMEOUT))
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1", "mlx5_3"], ["mlx5_2"])
    kmsg.log(mlx5(VF, "firmware version: 28.39.1002"))
    kubelet.expect(RDMA, ALL)


def test_a_fatal_error_on_a_bridge_fails_what_is_below_it_until_it_recovers(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    kmsg.log(aer(SWITCH_PORT, "Uncorrectable (Fatal)"))
    kubelet.expect(RDMA, ["mlx5_3"], CARD)
    kmsg.log(recovery("successful"))
    kubelet.expect(RDMA, ALL)
    wait_warning(daemon, "mlx5_1", f"a fatal PCIe error at {SWITCH_PORT}")
    kmsg.log(aer(FIRST, "Uncorrected (Fatal)"), recovery("failed"))
    kubelet.expect(RDMA, ["mlx5_3"], CARD)


def test_a_non_fatal_error_that_no_driver_handles_only_warns(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    plugin = kubelet.expect(RDMA, ALL)
    kmsg.log(aer(FIRST, "Uncorrectable (Non-Fatal)"), recovery("failed"))
    kmsg.log(aer(FIRST, "Uncorrectable (Non-Fatal)"), recovery("failed"))
    assert "non-fatal PCIe error" in caught_up(daemon, kmsg)["mlx5_0"]["warnings"][0]
    kmsg.log(aer(FIRST, "Uncorrectable (Non-Fatal)"), recovery("failed"), mlx5(FIRST, HOT))
    wait_warning(daemon, "mlx5_0", "too hot")
    assert len(plugin.lists) == 1


def test_an_error_that_is_counted_and_logged_gives_one_warning(daemon, host, kubelet, kmsg):
    counter = host.sys / "devices/pci0000:00" / ROOT_PORT / "aer_dev_correctable"
    put(counter, "RxErr 70\nTOTAL_ERR_COR 70")
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    assert not caught_up(daemon, kmsg)["mlx5_0"]["warnings"]
    put(counter, "RxErr 71\nTOTAL_ERR_COR 71")
    wait_warning(daemon, "mlx5_0", f"corrected PCIe errors at {ROOT_PORT}")
    kmsg.log(aer(ROOT_PORT, "Correctable"), mlx5(FIRST, HOT))
    assert len(wait_warning(daemon, "mlx5_0", "too hot")["warnings"]) == 2
    assert not daemon.wait_status("devices", "mlx5_3")["warnings"]


def test_only_the_kernels_own_lines_count(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    plugin = kubelet.expect(RDMA, ALL)
    kmsg.log(mlx5(FIRST, DEAD), priority=PROGRAMS_ERROR)
    kmsg.log(f'audit: type=1400 comm="x" name="{mlx5(FIRST, DEAD)}"', f"usb 1-1: {DEAD}")
    with open(kmsg.path, "ab") as file:
        file.write(b"\xff\0garbage\n3,x,y,-;" + b"z" * 200_000 + b"\n")
    assert not caught_up(daemon, kmsg)["mlx5_0"]["warnings"]
    assert len(plugin.lists) == 1


def test_a_line_from_before_the_first_start_only_warns(daemon, kubelet, kmsg):
    kmsg.log(mlx5(FIRST, DEAD), mlx5(OTHER, "Detected insufficient power on the PCIe slot (27W)."))
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    wait_warning(daemon, "mlx5_0", "has had a fault")
    daemon.stop()
    daemon.start()
    devices = caught_up(daemon, kmsg)
    assert devices["mlx5_0"]["healthy"] and not devices["mlx5_3"]["warnings"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_fault_during_a_restart_counts_until_it_is_cleared(daemon, kubelet, kmsg, how):
    memos = daemon.state_dir / "memos.json"
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    wait_for(lambda: memos.exists() and "kernel-log" in memos.read_text(), "the stored position")
    daemon.stop(how)
    kmsg.log(mlx5(OTHER, DEAD))
    found = json.loads(daemon.cli("discover", "--json").stdout)["devices"]
    assert [row["name"] for row in found if not row["healthy"]] == ["mlx5_3"]
    daemon.start()
    daemon.wait_reason("mlx5_3", "has failed")

    # The ring buffer loses the line, and the fault stays.
    daemon.stop()
    logged = kmsg.path.read_text()
    kmsg.path.write_text("")
    daemon.start()
    daemon.wait_reason("mlx5_3", "has failed")
    kmsg.path.write_text(logged)
    assert daemon.cli("undrain", "--clear", "mlx5_3").returncode == 0
    kubelet.expect(RDMA, ALL)
    daemon.stop()
    daemon.start()
    kmsg.log(mlx5(OTHER, HOT))
    assert wait_warning(daemon, "mlx5_3", "too hot")["healthy"]


def test_a_fault_under_a_drain_is_there_after_the_undrain(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    daemon.cli("drain", "mlx5_3")
    kmsg.log(mlx5(OTHER, TIMEOUT))
    caught_up(daemon, kmsg)
    daemon.cli("undrain", "mlx5_3")
    daemon.wait_reason("mlx5_3", "does not answer commands")
    kubelet.expect(RDMA, CARD, ["mlx5_3"])


def test_a_flood_hides_no_fault_and_takes_bounded_memory(daemon, kubelet, kmsg):
    def peak_kib():
        return int(status.read_text().partition("VmHWM:")[2].split()[0])

    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    status = Path(f"/proc/{daemon.worker_pid('kernel-log')}/status")
    before = peak_kib()
    noise = [aer(f"0000:{n % 200 + 32:02x}:1f.{n % 7}", "Correctable") for n in range(5_000)]
    noise += (f"NVRM: Xid (PCI:0000:99:00): 13, Graphics Exception {n}" for n in range(20_000))
    kmsg.log(*noise, mlx5(OTHER, DEAD), *noise)
    caught_up(daemon, kmsg)
    kubelet.expect(RDMA, CARD, ["mlx5_3"])
    assert peak_kib() < before + 4096
    assert (daemon.state_dir / "memos.json").stat().st_size < 100_000


def test_a_log_that_cannot_be_read_is_a_problem_that_changes_no_device(daemon, kubelet, kmsg):
    daemon.start(TABLE)
    kubelet.expect(RDMA, ALL)
    kmsg.log(mlx5(OTHER, DEAD))
    plugin = kubelet.expect(RDMA, CARD, ["mlx5_3"])
    kmsg.path.unlink()
    kmsg.path.mkdir()
    daemon.wait_problem("kernel_log", "dev/kmsg (Is a directory)")
    kmsg.path.rmdir()
    caught_up(daemon, kmsg)
    assert not daemon.problems("kernel_log") and len(plugin.lists) == 2


def test_an_intel_gpu_is_failed_until_its_driver_is_bound_anew(daemon, host, kubelet):
    card, kmsg = DrmCard(host.root, 0), Kmsg(host.root)
    daemon.start("[[intel_gpu]]")
    kubelet.expect("intel.com/gpu", ["card0"])
    kmsg.log(aer(card.address, "Uncorrectable (Fatal)"))
    daemon.wait_reason("card0", "a fatal PCIe error")
    # The old link is kept, so that the new one cannot get its inode.
    (card.function / "driver").rename(card.function / "old-driver")
    card.unbind()
    card.bind("i915", 0)
    kubelet.expect("intel.com/gpu", ["card0"])
