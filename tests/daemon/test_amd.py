"""AMD GPUs: which cards and partitions are served, what they grant, and where they are placed."""

import json
import shutil

import pytest
import yaml

from devwarden.proto.stubs import deviceplugin_pb2
from tests.kit.amdgpu import AmdDriver
from tests.kit.host import link, put
from tests.kit.kubelet import nodes
from tests.rigs.waiting import wait_for

GPU, HCA, TABLE = "amd.com/gpu", "tencent.com/rdma", "[[amd_gpu]]\n"
A, B, C = "0000:05:00.0", "0000:27:00.0", "0000:47:00.0"


@pytest.fixture
def driver(host):
    return AmdDriver(host)


def discovered(daemon):
    return json.loads(daemon.cli("discover", "--json").stdout)


def findings(daemon):
    found = json.loads(daemon.cli("check", "--json").stdout)["findings"]
    return "\n".join(f"{each['level']} {each['message']}" for each in found)


def test_only_a_table_serves_cards_and_each_goes_to_the_first_that_selects_it(daemon, driver):
    driver.add(A, bare=True)
    driver.add(B, mode="SPX")
    driver.add(C)
    passed_on = driver.add("0000:65:00.0", bound=False)
    link(passed_on.function / "driver", driver.host.sys / "bus/pci/drivers/vfio-pci")
    driver.add("0000:85:00.0", bound=False, mode="SPX")
    daemon.configure("")
    assert not discovered(daemon)["devices"]

    daemon.configure(
        f'{TABLE}resource = "example.com/big"\nselect.device_ids = "0x74A1"\n'
        f'{TABLE}exclude.pci_addresses = ["47:*"]\nexpected = 2'
    )
    found = discovered(daemon)
    assert {d["id"]: (d["resource"], d["reason"], d["warnings"]) for d in found["devices"]} == {
        A: (GPU, "", []),
        B: ("example.com/big", "", []),
        "0000:85:00.0": ("example.com/big", "no driver is bound to it; see the kernel log", []),
    }
    assert {each["name"]: each["reason"] for each in found["skipped"]} == {
        C: "[[amd_gpu]] select does not match it; [[amd_gpu]] exclude matches it",
        passed_on.address: "it is bound to vfio-pci",
    }
    assert "amd.com/gpu has 1 cards, not the 2 expected" in str(found["problems"])
    daemon.configure(f'{TABLE}select.pci_addresses = "47:00"')
    assert "'47:00' is not a PCI address" in findings(daemon)


def test_the_pods_of_rocms_plugin_keep_their_cards(daemon, driver, kubelet):
    whole, divided = driver.add(A), driver.add(B, mode="DPX")
    for pod, card, index in (("ml/whole", whole, 0), ("ml/part", divided, 1)):
        grant = deviceplugin_pb2.AllocateResponse().containers.add()
        for path in card.nodes(index):
            grant.devices.add(host_path=path, container_path=path, permissions="rw")
        kubelet.admit(pod, GPU, card.ids[index], grant=grant)
    kubelet.serve_pod_resources()
    node = f'[node]\nkubelet_root = "{kubelet.root}"'
    daemon.start(TABLE + node)
    assert len(kubelet.expect(GPU, [A, B, "amdgpu_xcp_0"]).lists) == 1
    daemon.wait_status("devices", "card1", lambda row: row["pods"] == ["ml/whole"])
    daemon.wait_status("devices", "card2:1", lambda row: row["pods"] == ["ml/part"])
    assert not daemon.status()["problems"]

    daemon.reload(f"{TABLE}slots = 2\n{node}")
    held = [f"{stem}-slice-{n}" for stem in (A, "amdgpu_xcp_0") for n in range(2)]
    kubelet.expect(GPU, [f"{B}-slice-0", f"{B}-slice-1"], [*held, A, "amdgpu_xcp_0"])
    grant = kubelet.allocate(GPU, f"{B}-slice-0", f"{B}-slice-1")
    assert nodes(grant) == divided.nodes() and not grant.envs and not grant.mounts


@pytest.mark.parametrize("naming", ["single", "mixed"])
def test_a_change_of_mode_applies_live_and_to_what_is_free(daemon, driver, kubelet, naming):
    def name(mode):
        return f"amd.com/{mode}_nps1" if naming == "mixed" else GPU

    card, other = driver.add(A, mode="SPX"), driver.add(B)
    rest = [B] if naming == "single" else []
    kubelet.serve_pod_resources()
    daemon.start(
        f'{TABLE}naming = "{naming}"\n[node]\nkubelet_root = "{kubelet.root}"', interval=0.2
    )
    kubelet.expect(name("spx"), [A, *rest])
    kubelet.admit("ml/whole", name("spx"), A)

    card.divide("QPX")
    kubelet.expect(name("qpx"), rest, card.ids)
    daemon.wait_reason("card1:3", "the whole card is still held")
    kubelet.end("ml/whole")
    kubelet.expect(name("qpx"), [*card.ids, *rest])
    assert nodes(kubelet.admit("ml/part", name("qpx"), "amdgpu_xcp_0")) == card.nodes(1)

    # The pod's nodes now lead to half of the card.
    card.divide("DPX")
    kubelet.expect(name("dpx"), [A, *rest], ["amdgpu_xcp_0"])
    wait_for(lambda: "re-create it" in str(daemon.status()["problems"]), "the problem")
    card.divide("SPX")
    daemon.wait_reason("card1", "parts of it are still held")
    kubelet.end("ml/part")
    kubelet.expect(name("spx"), [A, *rest])
    assert nodes(kubelet.allocate(GPU, B)) == other.nodes()
    assert daemon.wait_status("devices", "card9")["transitions"] == 0


def test_no_second_pod_gets_nodes_that_a_reload_has_given_to_another_card(daemon, driver, kubelet):
    first, second = driver.add(A, mode="DPX"), driver.add(B, mode="DPX")
    kubelet.serve_pod_resources()
    daemon.start(f'{TABLE}[node]\nkubelet_root = "{kubelet.root}"')
    everything = [A, B, "amdgpu_xcp_0", "amdgpu_xcp_7"]
    kubelet.expect(GPU, everything)
    old = nodes(kubelet.admit("ml/a", GPU, A)), nodes(kubelet.admit("ml/b", GPU, "amdgpu_xcp_0"))
    first.unbind()
    second.unbind()
    kubelet.expect(GPU, [], everything)
    second.bind()
    first.bind()
    assert old == (second.nodes(0), second.nodes(1))
    daemon.wait_reason("card1:0", "is still held by")
    daemon.wait_reason("card1:1", "is still held by")
    daemon.wait_status("devices", "card9:1", lambda row: row["healthy"])
    assert not kubelet.free(GPU)
    kubelet.end("ml/a")
    kubelet.end("ml/b")
    kubelet.expect(GPU, everything)
    assert nodes(kubelet.allocate(GPU, "amdgpu_xcp_7")) == first.nodes(1)


@pytest.mark.parametrize(("drain", "undrain"), [(A, "card1"), (GPU, GPU), ("--all", "--all")])
def test_a_drain_of_a_card_covers_its_partitions(daemon, driver, kubelet, drain, undrain):
    card = driver.add(A, mode="DPX")
    daemon.start(TABLE)
    kubelet.expect(GPU, card.ids)
    assert daemon.cli("drain", drain).returncode == 0
    for mode in ("SPX", "QPX"):
        card.divide(mode)
        daemon.wait_reason("card1" if mode == "SPX" else "card1:3", "drained")
        kubelet.expect(GPU, [], card.ids)
    assert daemon.cli("undrain", undrain).returncode == 0
    kubelet.expect(GPU, card.ids)


def test_the_scanner_of_intels_cards_does_not_dispute_a_partitions_nodes(daemon, driver, kubelet):
    card = driver.add(A, mode="DPX")
    kubelet.serve_pod_resources()
    daemon.start(f'{TABLE}[[intel_gpu]]\n[node]\nkubelet_root = "{kubelet.root}"')
    wait_for(lambda: daemon.status()["ready"], "every worker")
    kubelet.expect(GPU, card.ids)
    kubelet.admit("ml/part", GPU, "amdgpu_xcp_0")
    daemon.wait_status("devices", "card1:1", lambda row: row["pods"] == ["ml/part"])
    assert not daemon.status()["problems"]


def test_a_mode_that_cannot_be_changed_names_a_resource_too(daemon, driver):
    """That is how a virtual machine's card looks."""
    (driver.add(A, mode="SPX").function / "available_compute_partition").unlink()
    daemon.configure(f'{TABLE}naming = "mixed"')
    assert [each["resource"] for each in discovered(daemon)["devices"]] == ["amd.com/spx_nps1"]


def test_lone_cards_on_equal_buses_of_two_domains_are_no_hive(daemon, driver):
    """For the partitions of a lone card, KFD makes up a hive from its bus, without its domain."""
    for domain in ("0000", "0001"):
        driver.add(f"{domain}:05:00.0", mode="DPX", hive=0x500)
    daemon.configure(TABLE)
    hives = [each["attributes"]["hive"] for each in discovered(daemon)["devices"]]
    assert sorted(map(hives.count, set(hives))) == [2, 2]


def test_a_real_mi300x_node_has_63_partitions(daemon, driver, kubelet):
    driver.adopt("amd/mi300x-*")
    daemon.start(TABLE, interval=0.5)
    ids = [each for card in driver.cards for each in card.ids]
    kubelet.expect(GPU, ids)
    for size in (8, 7):
        chosen = set(kubelet.prefer(GPU, size))
        assert chosen in [set(card.ids) for card in driver.cards]
    granted = [node for each in ids for node in nodes(kubelet.allocate(GPU, each))[:2]]
    assert len(ids) == 63 and len(set(granted)) == 2 * 63
    found = daemon.wait_status("devices", "card1:7")["attributes"]
    assert (found["family"], found["compute_units"], found["profile"]) == ("gfx942", 38, "cpx_nps1")
    assert "warning 0000:e5:00.0 shows 7 partitions, where others show 8" in findings(daemon)


def test_a_real_mi210_node_has_two_hives(daemon, driver, kubelet):
    driver.adopt("amd/mi210-*")
    daemon.start(TABLE, interval=0.5)
    ids = [card.address for card in driver.cards]
    kubelet.expect(GPU, ids)
    hives = {}
    for device in daemon.status()["devices"]:
        hives.setdefault(device["attributes"]["hive"], set()).add(device["id"])
    assert sorted(map(sorted, hives.values())) == [sorted(ids[:4]), sorted(ids[4:])]
    for taken in ids:
        chosen = set(kubelet.prefer(GPU, 4, set(ids) - {taken}))
        assert chosen in hives.values() and taken not in chosen


def test_a_card_comes_before_a_hive_and_a_hive_before_a_numa_node(daemon, driver, host, kubelet):
    """Each hive has a card on each NUMA node, and each card has an HCA under its switch."""
    cards = []
    for n in range(4):
        gpu, hca = f"0000:{n}5:00.0", f"0000:{n}6:00.0"
        switch = [f"pci0000:{n}0", f"0000:{n}0:01.0", f"0000:{n}1:00.0"]
        host.above |= {gpu: [*switch, f"0000:{n}2:00.0"], hca: [*switch, f"0000:{n}2:01.0"]}
        cards.append(driver.add(gpu, mode="DPX", hive=1 + n % 2, numa=n // 2))
        host.add_hca(f"mlx5_{n}", hca, numa=n // 2)
    daemon.start(f"{TABLE}[[rdma]]", interval=0.5)
    ids = [each for card in cards for each in card.ids]
    kubelet.expect(GPU, ids)
    kubelet.expect(HCA, [f"mlx5_{n}" for n in range(4)])
    # A single partition comes from the card that is already broken into.
    assert kubelet.prefer(GPU, 1, ids[:5] + ids[6:]) == [ids[4]]
    kubelet.admit("ml/small", GPU, ids[0])
    for wanted in ({HCA: 2, GPU: 4}, {GPU: 4, HCA: 2}):
        given = kubelet.start_container("ml/job", wanted)
        assert set(given[GPU]) == {*cards[1].ids, *cards[3].ids}
        assert sorted(given[HCA]) == ["mlx5_1", "mlx5_3"]
        kubelet.end("ml/job")
    assert "(hive 0000000000000002)" in daemon.cli("topology").stdout
    put(kubelet.root / "plugins/amd.com_nic.sock", "")
    assert "ROCm's" not in findings(daemon)
    put(kubelet.root / "plugins/amd.com_gpu", "")
    checked = findings(daemon)
    assert "ok KFD lists 8 GPUs" in checked and "warning ROCm's device plugin" in checked
    assert "ACS" in checked and "nvidia" not in checked.lower()


def test_claims_and_labels(daemon, driver, cluster):
    def labels():
        with cluster.api.lock:
            found = cluster.api.node["metadata"].get("labels", {})
            return {name.replace("amd.com/gpu.", ""): value for name, value in found.items()}

    def both(values):
        older = {f"beta.{key}": value for key, (value, _) in values.items()}
        counts = {f"beta.{key}.{value}": str(count) for key, (value, count) in values.items()}
        return {key: value for key, (value, _) in values.items()} | older | counts

    cards = driver.add(A, mode="DPX", hive=7), driver.add(B, mode="DPX", hive=7)
    daemon.start(f"{TABLE}{cluster.config(GPU)}[cluster]")
    of_node = {
        "driver-version": "6.10.5",
        "driver-src-version": "0123456789ABCDEF0123456",
        "compute-partitioning-supported": "true",
        "memory-partitioning-supported": "false",
        **both({"device-id": ("74a1", 2), "product-name": ("AMD_Instinct_MI300X_OAM", 2)}),
    }
    sizes = both({"vram": ("96G", 4), "simd-count": ("608", 4), "cu-count": ("152", 4)})
    wanted = of_node | sizes | {"compute-memory-partition": "dpx_nps1"}
    wait_for(lambda: labels() == wanted, "the labels")
    cards[1].divide("SPX")
    unlike = {"vram.96G": "2", "simd-count.608": "2", "cu-count.152": "2"}
    unlike |= {"vram.192G": "1", "simd-count.1216": "1", "cu-count.304": "1"}
    wanted = of_node | unlike | {f"beta.{key}": value for key, value in unlike.items()}
    wait_for(lambda: labels() == wanted, "the labels of unlike cards")

    wait_for(lambda: len(cluster.offered()) == 3, "the slices")
    names = {cluster.attributes(name)["name"]: name for name in cluster.offered()}
    part, whole = (cluster.attributes(names[name]) for name in ("card1:1", "card9"))
    assert (part["profile"], part["parent"], part["computeUnits"]) == ("dpx_nps1", A, 152)
    assert (whole["profile"], whole["family"], names["card9"]) == ("", "gfx942", "pci-0000-27-00-0")
    assert part["hive"] == whole["hive"] == "0000000000000007" and len(part) <= 32
    assert cluster.start("job", gpu=names["card1:1"])[1] == ["card2", "kfd", "renderD129"]


def test_a_ready_made_claim_keeps_to_a_hive_that_can_hold_it(daemon, driver, cluster):
    def constraints(gpus):
        template = yaml.safe_load(daemon.cli("claim", "--gpus", str(gpus)).stdout)
        found = template["spec"]["spec"]["devices"]["constraints"]
        return [each["matchAttribute"].partition("/")[2] for each in found]

    for n in range(4):
        driver.add(f"0000:{n}5:00.0", hive=1 + n % 2)
    daemon.start(TABLE + cluster.config(GPU))
    wait_for(lambda: len(cluster.offered()) == 4, "the slices")
    assert (constraints(2), constraints(3)) == (["numaNode", "hive"], ["numaNode"])


def test_a_report_replays_without_the_node(daemon, driver, folder, host):
    driver.add(A, mode="QPX", hive=7)
    driver.add(B, hive=7).set("ras/umc_err_count", "ue: 2\nce: 0")
    driver.add(C, bound=False).log("Fatal error during GPU init")
    failed, busy = driver.add("0000:65:00.0"), driver.add("0000:85:00.0")
    failed.log("GPU reset begin!", failed.reset_line("failed"))
    busy.log("GPU reset begin!")
    daemon.configure(f'{TABLE}naming = "mixed"\nexclude.device_ids = "164e"')

    def devices():
        keys = "resource", "id", "name", "reason", "attributes", "grant", "place"
        return [[device[key] for key in keys] for device in discovered(daemon)["devices"]]

    before = devices()
    daemon.report()
    shutil.rmtree(host.root)
    daemon.flags = ["--host-root", str(folder / "unpacked"), "--run-dir", str(folder / "other")]
    assert devices() == before and len(before) == 8
    assert all(each in str(before) for each in ("uncorrectable", "refused", "failed", "under way"))
    shown = json.loads((folder / "unpacked/discover.json").read_text())["devices"]
    assert [device["attributes"] for device in shown] == [device[4] for device in before]
    # How long a reset has lasted goes by the node's clock, and not by that of the replay.
    answers = json.loads((file := folder / "unpacked/answers.json").read_text())
    file.write_text(json.dumps(answers | {"clock": answers["clock"] + 3600}))
    assert "does not end" in str(devices())
