"""Degraded NVIDIA cards, slow and missing ones, and resetting one while the others run on."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.daemon.test_metrics import ALERTS, samples
from tests.kit import nvml
from tests.kit.daemon import COMMAND, environment
from tests.kit.host import put
from tests.rigs.waiting import wait_for

GPU = "nvidia.com/gpu"
NVSWITCH = {f"link{n}": "0000:f0:00.0" for n in range(4)}
SOUND = NVSWITCH | {
    **{"fabric": "3 0 0 1", "sram_worn": 0, "link_errors": 7, "slowed_by": 4},
    **{"width": 16, "max_width": 16, "ecc_mode": 1, "recovery": 0},
}
QUICK = "[nvidia.rules]\nslowdown.lasting = 0.2\n"
# Each rule, what sets it off, whether it fails by default, and its words.
DEGRADED = [
    ("fabric", {"fabric": "1 0 0 0"}, True, "start nvidia-fabricmanager"),
    ("fabric", {"fabric": "3 999 0 0"}, True, "could not join"),
    ("fabric", {"fabric": "3 0 0 2"}, True, "fabric is unhealthy"),
    ("fabric", {"fabric": "3 0 16"}, True, "fabric is unhealthy"),
    ("nvlink_down", {"link2": "down"}, True, "1 of its 4 NVLinks are down"),
    ("sram_ecc", {"sram_worn": 1}, True, "SRAM ECC"),
    ("slowdown", {"slowed_by": 64}, False, "by heat"),
    ("slowdown", {"slowed_by": 128}, False, "power brake"),
    ("pcie_width", {"width": 8}, False, "8 lanes, not 16"),
    ("ecc_off", {"ecc_mode": 0}, False, "ECC is off"),
    ("drain_p2p", {"recovery": 3}, False, "peer-to-peer"),
    ("nvlink_errors", {"link_errors": 9}, False, "NVLink errors rose"),
]


@pytest.fixture
def driver(folder, host):
    return nvml.NvidiaDriver(folder / "nvml", host.root)


def said(daemon, name, words):
    return daemon.wait_status("devices", name, lambda d: words in f"{d['reason']} {d['warnings']}")


def holders(daemon, host, card):
    """The workers that have the card's node open."""
    node = str(host.root / f"dev/nvidia{card.minor}")
    pids = {w["name"]: w["pid"] for w in daemon.status()["workers"] if w["pid"]}
    return [
        n for n, p in pids.items() if node in map(os.path.realpath, Path(f"/proc/{p}/fd").iterdir())
    ]


@pytest.mark.parametrize("turned", [False, True], ids=["as shipped", "the other action"])
def test_each_rule_marks_its_own_card_and_passes(daemon, driver, kubelet, turned):
    card, other = driver.add(**SOUND), driver.add(**SOUND)
    actions = {rule: "warn" if fails else "fail" for rule, _, fails, _ in DEGRADED if turned}
    rules = "".join(f'{rule}.action = "{action}"\n' for rule, action in actions.items())
    daemon.start(f"{QUICK}{rules}nvlink_errors.window = 2", env=driver.env, interval=0.02)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    for _, files, fails, words in DEGRADED:
        card.set(**files)
        assert said(daemon, "gpu0", words)["healthy"] == (fails == turned), words
        card.set(**SOUND)
        daemon.wait_status("devices", "gpu0", lambda d: d["healthy"] and not d["warnings"])
    assert "gpu1" not in daemon.log


def test_rules_that_are_off_say_nothing(daemon, driver, kubelet):
    broken = {name: value for _, files, _, _ in DEGRADED for name, value in files.items()}
    card = driver.add(**SOUND)
    rules = "".join(f'{rule}.action = "off"\n' for rule in {rule for rule, *_ in DEGRADED})
    daemon.start(QUICK + rules, env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    for last in (1, 0, 1):
        card.set(**broken, remap_pending=last, remap_failed=0)
        found = daemon.wait_status("devices", "gpu0", lambda d, n=last: len(d["warnings"]) == n)
        assert found["healthy"]
    assert "remapped" in found["warnings"][0]


def test_links_are_judged_by_the_peers_but_a_card_with_no_bridge_is_sound(daemon, driver, kubelet):
    switched = [driver.add(model="SXM", **NVSWITCH) for _ in range(2)]
    short = driver.add(model="SXM", **NVSWITCH | {"link3": "down"})
    dark = driver.add(model="SXM", **dict.fromkeys(NVSWITCH, "down"))
    bridged = [driver.add(model="PCIe") for _ in range(3)]
    bridged[0].bridge(bridged[1])
    bridged[2].set(link0="down")
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid for card in switched + bridged], [short.uuid, dark.uuid])
    daemon.wait_reason("gpu3", "4 of its 4 NVLinks are down")


def judged_thrice(daemon, *cards):
    """Wait for three readings of the slow values of each card, and return the devices."""
    for pending in (1, 0, 1, 0):
        for card in cards:
            card.set(remap_pending=pending, remap_failed=0)

        def devices(pending=pending):
            found = [d for d in daemon.status()["devices"] if d["key"] in {c.uuid for c in cards}]
            seen = [d for d in found if ("remapped" in str(d["warnings"])) == pending]
            return len(seen) == len(cards) and found

        found = wait_for(devices, "another reading")
    return found


def test_cards_that_are_wired_to_each_other_may_have_unequal_links(daemon, driver):
    cards = [driver.add(model="Tesla V100-SXM2-16GB") for _ in range(4)]
    for one, other, links in (0, 1, 1), (0, 2, 1), (0, 3, 2), (1, 2, 2), (1, 3, 1), (2, 3, 2):
        cards[one].bridge(cards[other], links)
    # The far ends of these are the CPU's, which only their type tells from an NVSwitch's.
    cards += [
        driver.add(model="POWER", far_end_type=1, **{f"link{n}": "untold" for n in range(count)})
        for count in (2, 3)
    ]
    daemon.start("[nvidia]", env=driver.env, interval=0.02)
    assert all(d["healthy"] and not d["warnings"] for d in judged_thrice(daemon, *cards))
    assert "NVLink" not in daemon.log


def test_a_card_without_links_fails_beside_peers_whose_far_ends_are_untold(daemon, driver, kubelet):
    sound = [driver.add(model="B200", **dict.fromkeys(NVSWITCH, "untold")) for _ in range(2)]
    dark = driver.add(model="B200", **dict.fromkeys(NVSWITCH, "down"))
    daemon.start("[nvidia]", env=driver.env)
    daemon.wait_reason("gpu2", "4 of its 4 NVLinks are down")
    kubelet.expect(GPU, [card.uuid for card in sound], [dark.uuid])
    # After a restart it stays out, although its peers have yet to say what they have.
    daemon.cli("drain", "gpu0", "gpu1")
    daemon.stop()
    daemon.start(env=driver.env)
    assert "NVLinks are down" in judged_thrice(daemon, dark)[0]["reason"]


def test_a_board_with_nvswitches_needs_fabric_manager(daemon, driver, kubelet):
    cards = [driver.add(model="A100", **dict.fromkeys(NVSWITCH, "down")) for _ in range(2)]
    display, ids = driver.add(model="T400"), [card.uuid for card in cards]
    driver.add_nvswitch(driver="vfio-pci")
    daemon.configure("[nvidia]")
    assert "3 of 3 Healthy" in daemon.cli("discover", env=driver.env).stdout

    driver.add_nvswitch()
    put(cards[0].procfs / "params", "ModifyDeviceFiles: 1\nNvLinkDisable: 1")
    assert "3 of 3 Healthy" in daemon.cli("discover", env=driver.env).stdout

    put(cards[0].procfs / "params", "ModifyDeviceFiles: 1\nNvLinkDisable: 0")
    daemon.start(env=driver.env)
    daemon.wait_reason("gpu0", "Fabric Manager")
    plugin = kubelet.expect(GPU, [display.uuid], ids)
    listed = (device for _, message in plugin.lists for device in message.devices)
    assert {device.health for device in listed if device.id in ids} == {"Unhealthy"}
    for card in cards:
        card.set(**NVSWITCH)
    kubelet.expect(GPU, [*ids, display.uuid])


def test_links_without_peer_to_peer_are_a_warning(daemon, driver, host):
    card, peer, unbridged = driver.add(p2p=5), driver.add(), driver.add(p2p=5)
    card.bridge(peer)
    daemon.start("[nvidia]", env=driver.env)
    assert said(daemon, "gpu0", "peer-to-peer does not work with gpu1;")["healthy"]
    assert said(daemon, "gpu1", "peer-to-peer does not work with gpu0;")["healthy"]
    assert not judged_thrice(daemon, unbridged)[0]["warnings"]
    card.set(p2p=0)
    daemon.wait_status("devices", "gpu1", lambda d: not d["warnings"])
    # The question has left no card open in another's worker, so each can be reset alone.
    daemon.cli("drain", "gpu1")
    wait_for(lambda: not holders(daemon, host, peer), "NVML to let go")
    assert not judged_thrice(daemon, card)[0]["warnings"]


def test_a_card_that_is_lost_again_and_again_stays_out_until_cleared(daemon, driver, kubelet):
    card = driver.add()
    daemon.start("[nvidia]\nxid_hold = 0.25", env=driver.env)
    for _ in range(5):
        kubelet.expect(GPU, [card.uuid])
        card.set(error=nvml.GPU_IS_LOST)
        daemon.wait_reason("gpu0", "fallen off the bus")
        kubelet.expect(GPU, [], [card.uuid])
        card.set(error=0)
    daemon.wait_status("devices", "gpu0", lambda d: d["reason"].startswith("lost 5 times"))
    daemon.stop()
    driver.reload(card)
    daemon.start("[nvidia]\nxid_hold = 0", env=driver.env)
    assert "undrain --clear" in judged_thrice(daemon, card)[0]["reason"]
    assert daemon.cli("undrain", "--clear", "gpu0").returncode == 0
    kubelet.expect(GPU, [card.uuid])


@pytest.mark.parametrize("recovery", [0, ""], ids=["the driver decides", "an older driver"])
def test_a_contained_ecc_error_leaves_the_card_in_service(daemon, driver, kubelet, recovery):
    card = driver.add(recovery=recovery)
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    card.set(ecc=1)
    card.raise_xid(94)
    said(daemon, "gpu0", "cost only the applications")
    kubelet.expect(GPU, [card.uuid])
    daemon.stop()
    daemon.start(env=driver.env)
    assert said(daemon, "gpu0", "cost only the applications")["healthy"]
    card.set(ecc=2, recovery=1 if recovery == 0 else "")
    kubelet.expect(GPU, [], [card.uuid])


def test_a_card_that_nvml_does_not_find_or_the_driver_lacks_is_a_problem(daemon, driver, kubelet):
    good, failed = driver.add(), driver.add()
    driver.show(good)
    daemon.start("[nvidia]\nexpected = 3", env=driver.env)
    kubelet.expect(GPU, [good.uuid])
    daemon.wait_problem("device", f"{failed.address}: the driver lists it, but NVML does not find")
    daemon.wait_problem("device", "has 2 NVIDIA GPUs, not the 3 expected")
    assert daemon.cli("status").returncode == 1
    daemon.configure(f'[nvidia]\nexclude.pci_addresses = "{failed.address[5:].upper()}"')
    daemon.cli("reload")
    wait_for(lambda: not daemon.status()["problems"], "the exclusion")


def test_a_card_that_is_slow_to_open_is_waited_for(daemon, driver, kubelet):
    card = driver.add()
    put(driver.folder / "slow", 5.2)  # As 26 s are to the default deadline.
    daemon.start("[nvidia]", env=driver.env, deadline=1)
    kubelet.expect(GPU, [], [card.uuid])
    status = wait_for(lambda: (found := daemon.status())["ready"] and found, "readiness")
    assert status["devices"][0]["healthy"]
    daemon.configure("[nvidia]\nxid_hold = 1", deadline=1)
    daemon.cli("reload")
    assert {(w["restarts"], w["hangs"]) for w in daemon.status()["workers"]} == {(0, 0)}


def test_one_card_is_reset_and_cleared_while_its_peer_runs_on(daemon, driver, kubelet, host):
    card, peer = driver.add(), driver.add()
    card.bridge(peer)
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid, peer.uuid])
    card.raise_xid(79)
    daemon.wait_reason("gpu0", "undrain --clear")
    assert holders(daemon, host, card)
    daemon.cli("drain", card.address)
    wait_for(lambda: not holders(daemon, host, card), "NVML to let go")

    # The reset takes the bridge down for a while.
    down = {f"link{n}": "down" for n in range(4)}
    card.set(error=nvml.GPU_IS_LOST)
    for pending in (1, 0, 1):
        peer.set(**down, remap_pending=pending, remap_failed=0)
        shown = daemon.wait_status("devices", "gpu1", lambda d, n=pending: len(d["warnings"]) == n)
        assert shown["healthy"]
    refused = daemon.cli("undrain", "--clear", "gpu0")
    assert refused.returncode == 2 and "fallen off the bus" in refused.stderr
    assert daemon.status()["drains"]

    card.set(error=0)
    peer.set(**dict.fromkeys(down, card.address))
    assert daemon.cli("undrain", "--clear", "gpu0").returncode == 0
    kubelet.expect(GPU, [card.uuid, peer.uuid])
    assert "gpu1 is Unhealthy" not in daemon.log


def test_all_workers_let_go_where_the_driver_attaches_every_card(daemon, driver, kubelet, host):
    card, other = driver.add(), driver.add()
    put(driver.folder / "attach_all", 1)
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    assert len(holders(daemon, host, card)) == 2
    daemon.cli("drain", "gpu0")
    assert said(daemon, "gpu1", "not watched for up to 15 minutes")["healthy"]
    daemon.stop()
    daemon.start(env=driver.env)
    said(daemon, "gpu1", "not watched")
    wait_for(lambda: not holders(daemon, host, card), "NVML to let go")
    other.set(ecc=1)
    daemon.cli("undrain", "gpu0")
    kubelet.expect(GPU, [card.uuid], [other.uuid])


def test_an_undrain_says_what_it_waits_for_while_the_driver_hangs(daemon, driver, kubelet, host):
    card = driver.add()
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    daemon.cli("drain", "gpu0")
    wait_for(lambda: not holders(daemon, host, card), "NVML to let go")
    card.set(hang="nvml")
    command = COMMAND, "undrain", *daemon.flags[:4], "gpu0"
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as undraining:
        notice = undraining.stderr.readline()
        undraining.kill()
    assert b"waiting: the devices are probed first" in notice


def test_a_contained_error_does_not_excuse_an_earlier_one(daemon, driver, kubelet):
    card = driver.add(remap_failed=0)
    daemon.start("[nvidia]", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    card.set(ecc=1)
    card.raise_xid(95)
    daemon.wait_reason("gpu0", "ECC errors; reset it; fatal XID 95")
    card.set(ecc=2)
    card.raise_xid(94)
    for pending in (1, 0):
        card.set(remap_pending=pending)
        shown = daemon.wait_status("devices", "gpu0", lambda d, n=pending: len(d["warnings"]) == n)
    assert "ECC errors; reset it; fatal XID 95" in shown["reason"]


def test_faults_are_in_the_first_list_after_a_restart_or_an_undrain(daemon, driver, kubelet):
    linked, worn, drained = driver.add(model="SXM", **NVSWITCH), driver.add(), driver.add()
    daemon.start("[nvidia]", env=driver.env)
    first = kubelet.expect(GPU, [linked.uuid, worn.uuid, drained.uuid])
    daemon.cli("drain", "gpu2")
    linked.set(link0="down")
    worn.set(remap_pending=0, remap_failed=1)
    kubelet.expect(GPU, [], [linked.uuid, worn.uuid, drained.uuid])
    daemon.stop()
    kubelet.wait(lambda: first.ended, "the stream to end")
    worn.set(remap_pending="")  # As when it has MIG instances.
    drained.set(ecc=1)
    daemon.start(env=driver.env)
    daemon.cli("wait")
    assert "ECC" in daemon.cli("undrain", "gpu2").stdout
    lists = kubelet.plugin(GPU).lists
    assert {device.health for _, message in lists for device in message.devices} == {"Unhealthy"}


@pytest.mark.parametrize("how", ["excluded", "in MIG mode"])
def test_a_peer_that_is_not_served_fails_no_other_card(daemon, driver, kubelet, how):
    card, peer, unbridged = (driver.add(remap_failed=0) for _ in range(3))
    card.bridge(peer)
    exclusion = f'exclude.uuids = "{peer.uuid}"' if how == "excluded" else ""
    daemon.start(f"[nvidia]\n{exclusion}", env=driver.env)
    daemon.cli("wait")
    if not exclusion:
        peer.set(mig=1)
        daemon.wait_status("skipped", "gpu1")
        card.set(**dict.fromkeys(NVSWITCH, "down"))
    for pending in (1, 0, 1):
        for name, each in ("gpu0", card), ("gpu2", unbridged):
            each.set(remap_pending=pending)
            found = daemon.wait_status(
                "devices", name, lambda d, n=pending: len(d["warnings"]) == n
            )
            assert found["healthy"]


def test_metrics_go_by_uuid_and_pod(daemon, driver, kubelet, folder):
    card = driver.add(**SOUND, celsius=61, milliwatts=250_500, busy=40, ecc_corrected=3)
    kubelet.serve_pod_resources()
    metrics = f'[metrics]\ntextfile = "{folder}/m.prom"\ntextfile_interval = 0.1'
    daemon.start(f'[nvidia]\n[node]\nkubelet_root = "{kubelet.root}"\n{metrics}', env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    kubelet.admit("ml/train", GPU, card.uuid)
    card.raise_xid(13, 13)
    wanted = {
        ("gpu_temperature_celsius",): 61,
        ("gpu_power_watts",): 250.5,
        ("gpu_utilization_ratio",): 0.4,
        ("gpu_memory_total_bytes",): 16 << 20,
        ("gpu_ecc_errors_total", "corrected"): 3,
        ("gpu_xids_total", "13"): 2,
        ("gpu_nvlinks_up",): 4,
        ("gpu_nvlink_errors_total",): 7,
    }
    labels = [card.uuid, "gpu0", "ml", "train"]
    expected = {(name, *sorted(labels + more)): value for (name, *more), value in wanted.items()}

    def written():
        file = folder / "m.prom"
        return file.exists() and expected.items() <= samples(file.read_text()).items()

    wait_for(written, "the card's metrics")
    alerted = re.findall(r"devwarden_gpu_(?!resets|bad_pages)\w+", ALERTS.read_text())
    assert alerted and all(name in (folder / "m.prom").read_text() for name in alerted)
