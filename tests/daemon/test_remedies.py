"""Each fault names its remedy, and says whether its device is of any use to the holder."""

import re
import shutil

import pytest

from devwarden.proto import control
from tests.daemon.test_cluster import told
from tests.daemon.test_hooks import Recorder, start
from tests.daemon.test_kernel_log import DEAD, TIMEOUT, aer, mlx5
from tests.daemon.test_metrics import ALERTS
from tests.daemon.test_nvidia_health import SOUND
from tests.daemon.test_nvidia_kernel_log import sxid, xid
from tests.kit import nvml
from tests.kit.daemon import samples
from tests.kit.gpu import DrmCard
from tests.kit.host import put
from tests.kit.kmsg import Kmsg
from tests.rigs.waiting import wait_for

GPU, RDMA = "nvidia.com/gpu", "tencent.com/rdma"
USELESS, USABLE = True, False


@pytest.fixture
def driver(folder, host):
    return nvml.NvidiaDriver(folder / "nvml", host.root)


def verdict(daemon, name, words):
    """Wait for a reason with these words, and return what is said of that fault."""
    row = daemon.wait_reason(name, words)
    return row["remedy"], row["useless"]


def healthy(daemon, name):
    row = daemon.wait_status("devices", name, lambda row: row["healthy"])
    assert (row["remedy"], row["useless"]) == ("", False)


def clear(daemon, name):
    control.ask(str(daemon.run_dir), control.Request("undrain", (name,), clear=True))
    healthy(daemon, name)


def test_what_a_probe_finds_of_an_nvidia_card(daemon, driver):
    sound = SOUND | {"remap_pending": 0, "remap_failed": 0, "error": 0, "ecc": 0}
    card = driver.add(**sound)
    daemon.start("[nvidia]", env=driver.env, interval=0.02)
    for files, words, *wanted in [
        ({"recovery": 1}, "asks for a reset", "reset", USELESS),
        # Under "drain and reset", the jobs that were not hit may finish.
        ({"recovery": 4}, "asks for a reset", "reset", USABLE),
        ({"recovery": 2}, "asks for a reboot", "reboot", USABLE),
        ({"recovery": "", "ecc": 2}, "uncorrectable ECC", "reset", USABLE),
        ({"remap_failed": 1}, "could not be remapped", "replace", USABLE),
        ({"sram_worn": 1}, "SRAM", "replace", USABLE),
        ({"fabric": "1 0 0 0"}, "not ready", "inspect", USABLE),
        ({"link2": "down"}, "NVLinks are down", "reset", USABLE),
        ({"error": nvml.UNKNOWN}, "NVML says", "inspect", USABLE),
        ({"error": nvml.DRIVER_NOT_LOADED}, "not loaded", "inspect", USABLE),
        ({"error": nvml.RESET_REQUIRED}, "asks for a reset", "reset", USELESS),
        ({"error": nvml.GPU_IS_LOST}, "off the bus", "reboot", USELESS),
    ]:
        healthy(daemon, "gpu0")
        card.set(**files)
        assert verdict(daemon, "gpu0", words) == tuple(wanted), files
        card.set(**sound)


def test_each_xid(daemon, driver, host):
    kmsg, card, _ = Kmsg(host.root), driver.add(**SOUND), driver.add(compute="7.0")
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    healthy(daemon, "gpu0")
    for code, *wanted in [
        (119, "reset", USELESS),
        (95, "reset", USELESS),
        (79, "reboot", USELESS),
        (48, "reset", USABLE),
        (74, "reset", USABLE),
        (61, "wait", USABLE),
    ]:
        kmsg.log(xid(card, code))
        assert verdict(daemon, "gpu0", f"XID {code}") == tuple(wanted), code
        clear(daemon, "gpu0")
    kmsg.log(sxid(23001, "Fatal"))
    assert verdict(daemon, "gpu0", "SXid") == ("reboot", USABLE)
    # Before Ampere, a card cannot confine a memory error to one job.
    driver.cards[1].raise_xid(48)
    assert verdict(daemon, "gpu1", "XID 48") == ("reset", USELESS)


def test_mig_instances_share_their_cards_fault_and_not_each_others(daemon, driver, host):
    kmsg, card = Kmsg(host.root), driver.add(mib=81920)
    card.divide("1g.10gb", "1g.10gb")
    daemon.start('[nvidia]\nmig_strategy = "single"', env=driver.env).wait_probed()
    healthy(daemon, "gpu0:0")
    kmsg.log(xid(card, 95, instance=" GPU-I:01"))
    assert verdict(daemon, "gpu0:0", "XID 95") == ("reset", USELESS)
    healthy(daemon, "gpu0:1")
    card.raise_xid(119)
    assert verdict(daemon, "gpu0:1", "119") == ("reset", USELESS)


def test_a_hung_worker_makes_no_card_useless_and_hides_no_fatal_xid(daemon, driver, host):
    kmsg, sound, failed = Kmsg(host.root), driver.add(), driver.add()
    daemon.start("[nvidia]", env=driver.env, deadline=1)
    healthy(daemon, "gpu0")
    healthy(daemon, "gpu1")
    failed.raise_xid(119)
    daemon.wait_reason("gpu1", "XID 119")
    for card in sound, failed:
        card.set(hang="nvml")
    assert verdict(daemon, "gpu0", "hung") == ("inspect", USABLE)
    assert verdict(daemon, "gpu1", "hung") == ("reset", USELESS)

    # When the card's firmware stops, the call hangs first, and only its timeout logs the XID.
    kmsg.log(xid(sound, 119))
    daemon.wait_status("devices", "gpu0", lambda row: row["useless"] and row["remedy"] == "reset")


def test_the_ports_of_an_hca(daemon, host):
    host.add_hca("one", "0000:10:00.0")
    host.add_hca("vf", "0000:10:00.2", pf="0000:10:00.0")
    host.add_hca("two", "0000:11:00.0", states=("ACTIVE", "ACTIVE"))
    rules = 'ports = "all"\nlink.flaps.count = 2\nlink.rate = {expected = 400, action = "fail"}'
    daemon.start(f"[[rdma]]\n{rules}", recover_after=600)
    healthy(daemon, "vf")
    healthy(daemon, "two")
    put(host.port("two") / "rate", "200 Gb/sec (4X HDR)")
    assert verdict(daemon, "two", "200 Gb/s") == ("inspect", USABLE)
    host.set_state("two", "DOWN", 2)
    assert verdict(daemon, "two", "port 2 DOWN") == ("inspect", USABLE)
    host.set_state("two", "DOWN", 1)
    assert verdict(daemon, "two", "port 1 DOWN") == ("inspect", USELESS)
    host.remove_hca("two")
    daemon.wait_status("devices", "two", lambda row: "gone" in row["reason"] and row["useless"])

    host.set_state("one", "DOWN")
    assert verdict(daemon, "vf", "its PF one: port 1 DOWN") == ("inspect", USELESS)
    host.set_state("one", "ACTIVE")
    assert verdict(daemon, "one", "recovering from") == ("wait", USABLE)
    host.set_state("one", "DOWN")
    assert verdict(daemon, "one", "flapping") == ("inspect", USELESS)
    host.set_state("one", "ACTIVE")
    for name in "one", "vf":
        held = daemon.wait_status("devices", name, lambda row: row["remedy"] == "wait")
        assert "flapping" in held["reason"] and not held["useless"]


def test_what_the_kernel_says_of_an_hca(daemon, host):
    kmsg, address, bridge = Kmsg(host.root), "0000:03:00.0", "0000:00:01.0"
    host.above[address] = ["pci0000:00", bridge]
    node = host.add_hca("mlx5_0", address)
    daemon.start("[[rdma]]").wait_probed()
    healthy(daemon, "mlx5_0")
    gave_up = f"pcieport {bridge}: AER: device recovery failed"
    for line, words, *wanted in [
        (mlx5(address, TIMEOUT), "does not answer", "reset", USABLE),
        (mlx5(address, DEAD), "has failed", "reset", USELESS),
        (gave_up, "could not recover", "reboot", USELESS),
        (aer(bridge, "Uncorrectable (Fatal)"), "a fatal PCIe error", "reset", USELESS),
    ]:
        kmsg.log(line)
        assert verdict(daemon, "mlx5_0", words) == tuple(wanted), line
        clear(daemon, "mlx5_0")
    (host.root / node.lstrip("/")).unlink()
    assert verdict(daemon, "mlx5_0", "does not exist") == ("inspect", USABLE)


def test_an_intel_card(daemon, host):
    card = DrmCard(host.root, 0)
    daemon.start("[[intel_gpu]]")
    healthy(daemon, "card0")
    (card.function / "config").write_bytes(b"\xff" * 64)
    assert verdict(daemon, "card0", "does not answer") == ("reboot", USELESS)
    (host.root / "dev/dri/renderD128").unlink()
    assert verdict(daemon, "card0", "is missing") == ("inspect", USABLE)
    card.unbind()
    assert verdict(daemon, "card0", "unbound") == ("inspect", USELESS)


def test_a_remedy_shows_everywhere_and_a_reboot_is_asked_for_once(
    daemon, driver, host, api, folder
):
    def reboot_condition():
        found = api.node["status"].get("conditions", ())
        return [(c["status"], c["message"]) for c in found if c["type"] == "DeviceNeedsReboot"]

    def expect(status):
        wait_for(lambda: [each for each, _ in reboot_condition()] == [status], f"it to be {status}")

    first, second, recorder, file = driver.add(), driver.add(), Recorder(folder), folder / "m.prom"
    metrics = f'[metrics]\ntextfile = "{file}"\ntextfile_interval = 0.1\n'
    config = f"{api.table}[cluster]\n[nvidia]\n{metrics}{recorder.table}"
    daemon.start(config, env=driver.env).wait_probed()
    first.raise_xid(119)
    assert recorder.expect("failed gpu0")["remedy"] == "reset"
    wait_for(lambda: told(api, "node1"), "its Event")
    assert told(api, "node1")[0].endswith("(remedy: reset)")
    expect("False")

    second.raise_xid(79)
    expect("True")
    assert re.fullmatch(r"gpu1: fatal XID 79.*\(remedy: reboot\)", reboot_condition()[0][1])
    wanted = {("device_remedy", "gpu0", GPU, "reset"), ("device_remedy", "gpu1", GPU, "reboot")}
    wait_for(lambda: file.exists() and wanted <= samples(file.read_text()).keys(), "the metrics")
    assert 'devwarden_device_remedy{remedy="reboot"}' in ALERTS.read_text()
    assert "(remedy: reboot)" in " ".join(daemon.cli("status").stdout.split())

    # The operator who drains a card decides what becomes of it.
    daemon.cli("drain", "gpu1")
    assert verdict(daemon, "gpu1", "drained") == ("reboot", USELESS)
    expect("False")
    daemon.cli("undrain", "gpu1")
    expect("True")

    # A card that the reboot has not brought back needs a person, and not another reboot.
    daemon.stop()
    host.reboot("second")
    shutil.rmtree(second.procfs / "gpus" / second.address)
    driver.show(first)
    start(daemon, config, env=driver.env, boot_hold=0)
    expect("False")
    daemon.reload(config.replace("[cluster]", "[cluster]\ncondition = false"))
    wait_for(lambda: not api.node["status"]["conditions"], "both conditions to go")
