"""What the kernel's log says of NVIDIA cards: also during a restart, and while NVML is closed."""

import pytest

from tests.kit import nvml
from tests.kit.daemon import samples
from tests.kit.host import put
from tests.kit.kmsg import Kmsg
from tests.rigs.waiting import wait_for

GPU = "nvidia.com/gpu"
NVSWITCH = {f"link{n}": "0000:f0:00.0" for n in range(4)}
LINK_DOWN = "NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x004505c6 0x00000000)"
RETRY = "RLW_RXPIPE Nonfatal XC0 i0 Link 00 (0x04080006 0x00000008)"


@pytest.fixture
def driver(folder, host):
    return nvml.NvidiaDriver(folder / "nvml", host.root)


@pytest.fixture
def kmsg(host):
    return Kmsg(host.root)


def xid(card, code, text="", instance=""):
    return f"NVRM: Xid (PCI:{card.address[:-2]}{instance}): {code}, pid=7, name=job, {text}"


def sxid(code, severity):
    return f"nvidia-nvswitch0: SXid (PCI:0000:f0:00.0): {code}, {severity}, Link 30"


def warned(daemon, name, words):
    return daemon.wait_status("devices", name, lambda d: words in str(d["warnings"]))


def after_all_lines(daemon, kmsg, card, name, code=163):
    """Return the device once its worker has heard all that was logged so far."""
    kmsg.log(xid(card, code))
    return warned(daemon, name, f"XID {code}")


def test_an_xid_during_a_restart_or_a_drain_counts_until_it_is_cleared(
    daemon, driver, kubelet, kmsg
):
    first, second = driver.add(), driver.add()
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [first.uuid, second.uuid])
    daemon.cli("drain", "gpu1")
    kmsg.log(xid(second, 119))
    after_all_lines(daemon, kmsg, second, "gpu1")
    assert "fatal XID 119" in daemon.cli("undrain", "gpu1").stdout
    daemon.stop()
    kmsg.log(xid(first, 11), xid(first, 48))
    daemon.start(env=driver.env)
    assert daemon.wait_reason("gpu0", "XID")["reason"].startswith("fatal XID 48;")
    kubelet.expect(GPU, [], [first.uuid, second.uuid])

    assert daemon.cli("undrain", "--clear", "gpu0").returncode == 0
    kubelet.expect(GPU, [first.uuid], [second.uuid])
    daemon.stop()
    # A reload of the driver deals with all that came before it, whether or not it was heard.
    kmsg.log(xid(second, 120))
    driver.plug(second.address, "nvidia")
    daemon.start(env=driver.env)
    kubelet.expect(GPU, [first.uuid, second.uuid])
    assert after_all_lines(daemon, kmsg, first, "gpu0", 164)["healthy"]
    assert after_all_lines(daemon, kmsg, second, "gpu1", 164)["healthy"]


def test_an_old_line_counts_only_while_the_driver_agrees(daemon, driver, kubelet, kmsg):
    mended, broken = driver.add(recovery=0, model="PCIe"), driver.add(recovery=1, **NVSWITCH)
    kmsg.log(xid(mended, 79), xid(mended, 61), xid(broken, 119), sxid(23001, "Fatal"))
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    daemon.wait_reason("gpu1", "asks for a reset; fatal XID 119")
    assert after_all_lines(daemon, kmsg, mended, "gpu0")["healthy"]
    broken.set(recovery=0)
    kubelet.expect(GPU, [mended.uuid, broken.uuid])
    assert "gpu0 is Unhealthy" not in daemon.log


def test_a_line_is_old_for_a_card_that_was_not_served_when_it_came(daemon, driver, kubelet, kmsg):
    served, excluded = driver.add(), driver.add()
    daemon.start(f'[nvidia]\nexclude.uuids = "{excluded.uuid}"', env=driver.env).wait_probed()
    kubelet.expect(GPU, [served.uuid])
    kmsg.log(xid(excluded, 119))
    after_all_lines(daemon, kmsg, served, "gpu0")
    daemon.reload("[nvidia]")
    kubelet.expect(GPU, [served.uuid, excluded.uuid])
    assert after_all_lines(daemon, kmsg, excluded, "gpu1")["healthy"]


def test_subcodes_instances_and_sxids_decide(daemon, driver, kubelet, kmsg):
    card, peer, unlinked, divided = (driver.add(model=f"m{n}") for n in range(4))
    card.set(**NVSWITCH), peer.set(**NVSWITCH)
    one, two = divided.divide("1g.10gb", "1g.10gb")
    daemon.start('[nvidia]\nmig_strategy = "mixed"', env=driver.env).wait_probed()
    kubelet.expect(GPU, [card.uuid, peer.uuid, unlinked.uuid])
    kubelet.expect("nvidia.com/mig-1g.10gb", [one, two])
    card.raise_xid(149)
    assert warned(daemon, "gpu0", "XID 149")["healthy"]
    kmsg.log(xid(peer, 145, RETRY), sxid(12028, "Non-fatal"), xid(card, 149, LINK_DOWN))
    daemon.wait_reason("gpu0", "fatal XID 149")
    assert warned(daemon, "gpu1", "XID 145")["healthy"]
    assert warned(daemon, "gpu1", "SXid 12028")["healthy"]

    kmsg.log(sxid(23001, "Fatal"), xid(divided, 48, instance=" GPU-I:02 GPU-CI:00"))
    daemon.wait_reason("gpu1", "fatal SXid 23001")
    kubelet.expect("nvidia.com/mig-1g.10gb", [one], [two])
    assert after_all_lines(daemon, kmsg, unlinked, "gpu2")["healthy"]
    kmsg.log(f"nvidia {unlinked.address}: PCIe Bus Error: severity=Uncorrected (Fatal), type=x")
    daemon.wait_reason("gpu2", "a fatal PCIe error")
    assert daemon.cli("undrain", "--clear", "gpu0", "gpu1", "gpu2").returncode == 0
    kubelet.expect(GPU, [card.uuid, peer.uuid, unlinked.uuid])


def test_an_xid_that_is_heard_twice_counts_once(daemon, driver, kubelet, kmsg, folder):
    card, file = driver.add(), folder / "m.prom"
    metrics = f'[metrics]\ntextfile = "{file}"\ntextfile_interval = 0.1'
    daemon.start(f"[nvidia]\n{metrics}", env=driver.env).wait_probed()
    kubelet.expect(GPU, [card.uuid])
    card.raise_xid(61)
    daemon.wait_reason("gpu0", "XID 61")
    kmsg.log(xid(card, 61))
    assert "quiet for 60 s" in after_all_lines(daemon, kmsg, card, "gpu0")["reason"]

    def counts():
        found = samples(file.read_text()) if file.exists() else {}
        return {
            label: count
            for (name, *labels), count in found.items()
            for label in labels
            if name == "gpu_xids_total" and label.isdigit()
        }

    wait_for(lambda: "163" in counts(), "the metrics")
    assert counts() == {"61": 1, "163": 1}


def test_cards_that_are_closed_for_anothers_reset_still_fail(daemon, driver, kubelet, kmsg):
    drained, silent, logged, announced = cards = [driver.add() for _ in range(4)]
    put(driver.folder / "attach_all", 1)
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [card.uuid for card in cards])
    daemon.cli("drain", "gpu0")
    for name in "gpu1", "gpu2", "gpu3":
        assert warned(daemon, name, "not watched")["healthy"]
    (driver.plug(silent.address) / "config").write_bytes(b"\xff" * 64)
    kmsg.log(f"NVRM: GPU {logged.address}: GPU has fallen off the bus.")
    change = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
    kmsg.log(xid(announced, 154, change))
    daemon.wait_reason("gpu1", "no longer answers on the PCI bus")
    daemon.wait_reason("gpu2", "fatal XID 79")
    daemon.wait_reason("gpu3", "the driver asks for a reset")
    kubelet.expect(GPU, [], [drained.uuid, silent.uuid, logged.uuid, announced.uuid])


def pcie_fatal(card):
    return f"nvidia {card.address}: PCIe Bus Error: severity=Uncorrected (Fatal), type=x"


def test_a_fault_after_a_reload_of_the_driver_counts_under_the_same_drain(
    daemon, driver, kubelet, kmsg
):
    mended, tested, unplugged = cards = [driver.add() for _ in range(3)]
    driver.reload(*cards)
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [card.uuid for card in cards])
    kmsg.log(*(xid(card, 119) for card in cards))
    kubelet.expect(GPU, [], [card.uuid for card in cards])
    daemon.cli("drain", "--all")
    for number, card in enumerate(cards):
        after_all_lines(daemon, kmsg, card, f"gpu{number}")
    driver.reload(*cards)
    for name in "gpu0", "gpu1", "gpu2":
        daemon.wait_status("devices", name, lambda d: not d["warnings"])
    # As in a burn-in test before the cards go back into service.
    kmsg.log(xid(tested, 48), pcie_fatal(unplugged))
    after_all_lines(daemon, kmsg, tested, "gpu1")
    daemon.stop()
    daemon.start(env=driver.env)
    daemon.cli("wait")
    said = daemon.cli("undrain", "--all").stdout
    assert "fatal XID 48;" in said and "a fatal PCIe error" in said
    kubelet.expect(GPU, [mended.uuid], [tested.uuid, unplugged.uuid])


def test_a_closed_card_fails_when_the_kernel_takes_its_driver_away(daemon, driver, kubelet, kmsg):
    drained, lost = driver.add(), driver.add()
    driver.reload(drained, lost)
    put(driver.folder / "attach_all", 1)
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [drained.uuid, lost.uuid])
    daemon.cli("drain", "gpu0")
    warned(daemon, "gpu1", "not watched")
    # A hot-plug slot does so when the link goes down. The driver lists a card that is still in use.
    (driver.plug(lost.address) / "driver").unlink()
    daemon.wait_reason("gpu1", "its driver has been unbound")
    kmsg.log(xid(lost, 79))
    daemon.wait_reason("gpu1", "fatal XID 79")


def test_a_closed_card_fails_when_it_has_left_the_bus_and_come_back_blank(daemon, driver, kubelet):
    drained, sound, lost = cards = [driver.add() for _ in range(3)]
    driver.reload(*cards)
    put(driver.folder / "attach_all", 1)
    for card in cards:
        (driver.plug(card.address) / "config").write_bytes(b"\xde\x10\x30\x23\x06" + bytes(59))
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    daemon.cli("drain", "gpu0")
    for name in "gpu1", "gpu2":
        assert warned(daemon, name, "not watched")["healthy"]
    (driver.plug(lost.address) / "config").write_bytes(b"\xde\x10\x30\x23" + bytes(60))
    daemon.wait_reason("gpu2", "its PCI settings have been wiped")
    kubelet.expect(GPU, [sound.uuid], [drained.uuid, lost.uuid])


def test_links_that_go_down_with_a_broken_one_do_not_hide_it(daemon, driver, kubelet, kmsg):
    broken, peer = driver.add(), driver.add()
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [broken.uuid, peer.uuid])
    harmless = LINK_DOWN.replace("0x004505c6", "0x026001c6")
    kmsg.log(
        xid(broken, 149, LINK_DOWN), *[xid(card, 149, harmless) for card in (broken, peer)] * 17
    )
    assert "fatal XID 149" in after_all_lines(daemon, kmsg, broken, "gpu0")["reason"]
    assert after_all_lines(daemon, kmsg, peer, "gpu1")["healthy"]


def test_a_pcie_error_from_before_a_card_was_served_only_warns(daemon, driver, kubelet, kmsg):
    served = driver.add()
    daemon.start("[nvidia]", env=driver.env).wait_probed()
    kubelet.expect(GPU, [served.uuid])
    # The second card comes back from a virtual machine, under which it had the error.
    lines = "PCIe Bus Error: severity=Uncorrected (Fatal), type=x", "AER: device recovery failed"
    kmsg.log(*(f"vfio-pci 0000:3c:00.0: {line}" for line in lines))
    after_all_lines(daemon, kmsg, served, "gpu0")
    returned = driver.add(address="0000:3c:00.0")
    assert warned(daemon, "gpu1", "has had a fatal PCIe error")["healthy"]
    daemon.stop()
    daemon.start(env=driver.env)
    assert after_all_lines(daemon, kmsg, returned, "gpu1")["healthy"]
    kmsg.log(pcie_fatal(returned))
    daemon.wait_reason("gpu1", "a fatal PCIe error")
