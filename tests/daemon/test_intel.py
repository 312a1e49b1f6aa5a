"""Intel GPUs: which cards are served, what they grant, and how they fail and recover."""

import json

import pytest

from devwarden.proto.stubs import deviceplugin_pb2 as api
from tests.kit.gpu import DrmCard
from tests.kit.host import block
from tests.kit.kubelet import nodes
from tests.rigs.waiting import wait_for

GPU = "intel.com/gpu"
TABLE = "[[intel_gpu]]\n"


def test_a_card_grants_its_own_nodes_and_links_and_nothing_else(daemon, host, kubelet):
    DrmCard(host.root, 0)
    card = DrmCard(host.root, 1, numa=1)
    stale = host.root / f"dev/dri/by-path/pci-{card.address}-old"
    stale.symlink_to("../card0")
    daemon.start()
    kubelet.expect(GPU, ["card0", "card1"])

    grant = kubelet.allocate(GPU, "card1")
    assert nodes(grant) == ["/dev/dri/card1", "/dev/dri/renderD129"]
    assert [(m.host_path, m.read_only) for m in grant.mounts] == [(p, True) for p in card.by_path]
    assert kubelet.numa(GPU) == {"card0": [], "card1": [1]}
    daemon.configure(f"{TABLE}by_path = false")
    daemon.cli("reload")
    bare = kubelet.allocate(GPU, "card1")
    assert nodes(bare) == nodes(grant) and not bare.mounts


def test_discover_says_why_each_card_is_left_out(daemon, host):
    DrmCard(host.root, 0, vendor="1a03", driver="ast")
    DrmCard(host.root, 1).set("sriov_numvfs", 2)
    DrmCard(host.root, 2).set("sriov_numvfs", 0)
    DrmCard(host.root, 3, device_id="56c1")
    DrmCard(host.root, 4, device_id="4680")
    bricked = DrmCard(host.root, 5)
    bricked.unbind()
    bricked.bind("xe", None)
    bricked.set("survivability_mode", "Boot")
    daemon.configure(f'{TABLE}allow_ids = ["0x56C0", "56c1"]\ndeny_ids = ["56c1"]')

    found = json.loads(daemon.cli("discover", "--json").stdout)
    assert [device["name"] for device in found["devices"]] == ["card2"]
    assert {each["name"]: each["reason"] for each in found["skipped"]} == {
        "card0": "its vendor is 1a03, not 8086",
        "card1": "it has VFs, which are offered in its place",
        "card3": "its device ID 56c1 is in deny_ids",
        "card4": "its device ID 4680 is not in allow_ids",
        bricked.address: "in survivability mode; flash its firmware",
    }


def test_each_driver_has_its_resource_and_a_card_goes_to_the_first_table(daemon, host, kubelet):
    DrmCard(host.root, 0)
    DrmCard(host.root, 1, driver="xe")
    DrmCard(host.root, 2, driver="xe", device_id="e20b")
    daemon.start(
        f'{TABLE}allow_ids = ["e20b"]\n{TABLE}resource = "gpu.intel.com/{{driver}}"\nslots = 2'
    )
    kubelet.expect(GPU, ["card2"])
    kubelet.expect("gpu.intel.com/i915", ["card0-0", "card0-1"])
    kubelet.expect("gpu.intel.com/xe", ["card1-0", "card1-1"])


@pytest.mark.parametrize(("placement", "card"), [("balanced", "card0"), ("packed", "card1")])
def test_placement(daemon, host, kubelet, placement, card):
    DrmCard(host.root, 0)
    DrmCard(host.root, 1)
    daemon.start(f'{TABLE}slots = 2\nplacement = "{placement}"')
    kubelet.expect(GPU, ["card0-0", "card0-1", "card1-0", "card1-1"])
    (advice,) = kubelet.prefer(GPU, 1, ["card0-0", "card0-1", "card1-1"])
    assert advice.startswith(card)


def test_each_fault_has_its_reason_and_passes(daemon, host, kubelet):
    DrmCard(host.root, 0)
    card = DrmCard(host.root, 1, driver="xe")
    render, config = host.root / "dev/dri/renderD129", card.function / "config"
    faults = {
        "unbound from its driver": (card.unbind, lambda: card.bind("xe", 1)),
        "/dev/dri/renderD129 is missing": (render.unlink, render.touch),
        "survivability mode": (
            lambda: card.set("survivability_mode", "Runtime"),
            (card.function / "survivability_mode").unlink,
        ),
        "does not answer on the PCI bus": (
            lambda: config.write_bytes(b"\xff" * 64),
            # As a sound VF reads.
            lambda: config.write_bytes(b"\xff" * 4 + bytes(60)),
        ),
        "gone": (card.remove, lambda: DrmCard(host.root, 1, driver="xe")),
    }
    daemon.start(TABLE)
    kubelet.expect(GPU, ["card0", "card1"])
    for reason, (cause, mend) in faults.items():
        cause()
        daemon.wait_reason("card1", reason)
        kubelet.expect(GPU, ["card0"], ["card1"])
        mend()
        kubelet.expect(GPU, ["card0", "card1"])


def test_cards_come_are_renumbered_and_leave_for_a_virtual_machine(daemon, host, kubelet):
    daemon.start(TABLE)
    kubelet.expect(GPU)
    card = DrmCard(host.root, 0)
    kubelet.expect(GPU, ["card0"])
    card.unbind()
    card.bind("i915", 3)
    kubelet.expect(GPU, ["card3"])
    assert nodes(kubelet.allocate(GPU, "card3")) == card.nodes
    card.unbind()
    card.bind("vfio-pci", None)
    kubelet.expect(GPU)


def test_a_sleeping_card_is_left_alone_and_a_hung_one_fails_alone(daemon, host, kubelet):
    DrmCard(host.root, 0)
    card = DrmCard(host.root, 1)
    card.set("power/runtime_status", "suspended")
    # So the card can be Healthy only if its config space is not read.
    block(card.function / "config")
    daemon.start(TABLE, deadline=1)
    kubelet.expect(GPU, ["card0", "card1"])
    card.set("power/runtime_status", "active")
    daemon.wait_reason("card1", "hung")
    kubelet.expect(GPU, ["card0"], ["card1"])


def test_a_firmware_framebuffer_is_not_a_gpu(daemon, host):
    card = DrmCard(host.root, 0)
    parent = card.function / "simple-framebuffer.0"
    parent.mkdir()
    link = card.function / "drm/card0/device"
    link.unlink()
    link.symlink_to(parent)
    daemon.configure(TABLE)
    found = json.loads(daemon.cli("discover", "--json").stdout)
    assert not found["devices"] and [row["name"] for row in found["skipped"]] == ["card0"]


def test_a_reload_from_no_placement_reaches_the_kubelet(daemon, host, kubelet):
    DrmCard(host.root, 0)
    DrmCard(host.root, 1)
    daemon.start(f'{TABLE}slots = 2\nplacement = "none"')
    free = ["card0-0", "card0-1", "card1-1"]
    assert kubelet.prefer(GPU, 1, free) == ["card0-0"]
    daemon.reload(f'{TABLE}slots = 2\nplacement = "packed"')
    wait_for(lambda: kubelet.prefer(GPU, 1, free) == ["card1-1"], "the new advice")
    # The kubelet asks for advice only if the plugin's options, which it read once, offer it.
    options = api.DevicePluginOptions.FromString(kubelet.plugin(GPU).call("GetDevicePluginOptions"))
    assert [each.options for each in kubelet.registrations] == [options]
    assert options.get_preferred_allocation_available
