"""`devwarden report`. An unpacked report must show the node that it came from."""

import json
import os
import re
import shutil
import subprocess
import tarfile

import pytest

from tests.kit.captures import capture, unpack
from tests.kit.daemon import COMMAND, environment
from tests.kit.gpu import DrmCard
from tests.kit.host import HostTree, block, put
from tests.kit.kmsg import Kmsg
from tests.kit.nvml import GPU_IS_LOST, UNKNOWN, NvidiaDriver

PF, RDMA = "0000:10:00.0", "tencent.com/rdma"
# It starts as the fault of a worker does, which a report shortens.
REASON = "worker node gets a new cable"


def essentials(discovered):
    status = json.loads(discovered)
    devices = [device | {"since": 0, "history": ()} for device in status["devices"]]
    # A node with no pool file is replayed with CPU pools off, lest this machine's files be read.
    skipped = [each for each in status["skipped"] if "no pool file" not in each["reason"]]
    return devices, status["resources"], skipped


def replay(unpacked):
    """As on another machine, where nothing but the archive exists."""
    command = [COMMAND, "discover", "--json", "--host-root", unpacked]
    env = environment({"TMPDIR": str(unpacked.parent)})
    return essentials(subprocess.run(command, capture_output=True, env=env).stdout)


@pytest.mark.parametrize("kinds", ["configured", "by default"])
def test_discover_on_the_archive_shows_the_node(daemon, kubelet, host, folder, kinds):
    host.add_hca("mlx5_0", PF, numa=1, netdevs=["eth0"], link_layer="Ethernet")
    host.set_gids("mlx5_0", ("eth0", "10.0.0.1"))
    host.add_idle_vf("mlx5_1", "0000:10:00.2", PF, "eth0v0")
    host.add_hca("mlx5_2", "0000:11:00.0", states=["DOWN"])
    host.add_hca("mlx5_3", "0000:12:00.0")
    host.add_hca("rxe0")
    host.add_cpus()
    DrmCard(host.root, 0)
    put(folder / "etc/a.yaml", "nodeSelector: {rack: a}\npools: {exclusive: {cpus: 2-3}}")
    config = """
        node.labels.rack = "a"
        cpu.pool_files = "a.yaml"
        [[rdma]]
        exclude.names = "rxe0"
        [[intel_gpu]]
    """
    daemon.start(config if kinds == "configured" else "")
    daemon.wait_status("devices", "mlx5_3")
    assert daemon.cli("drain", "mlx5_3", "--reason", REASON).returncode == 0
    original = essentials(daemon.cli("discover", "--json").stdout)
    names = {device["name"] for device in original[0]}
    assert {"mlx5_0", "mlx5_2", "card0"} <= names and ("cpu2" in names) == (kinds == "configured")

    unpacked = daemon.report()
    daemon.stop()
    for gone in (host.root, folder / "etc", daemon.state_dir):
        shutil.rmtree(gone)
    assert replay(unpacked) == original
    assert REASON in (unpacked / "status.txt").read_text()
    assert json.loads((unpacked / "status.json").read_text())["drains"][0]["reason"] == REASON
    assert REASON in (unpacked / "history.json").read_text()
    assert "config" in (unpacked / "check.txt").read_text()
    assert (unpacked / "versions.txt").read_text().startswith("devwarden ")


def test_the_files_of_other_plugins_travel_with_it(daemon, host, folder):
    host.add_hca("mlx5_0", PF, netdevs=["ib0"])
    entry = {"resourceName": "hca", "rdmaHcaMax": 3, "selectors": {"ifNames": ["ib0"]}}
    put(folder / "etc/theirs.json", json.dumps({"configList": [entry]}))
    daemon.configure('compat.rdma_shared_config = "theirs.json"')
    original = essentials(daemon.cli("discover", "--json").stdout)
    unpacked = daemon.report()
    shutil.rmtree(folder / "etc")
    assert replay(unpacked) == original and original[0][0]["resource"] == "rdma/hca"
    assert "no daemon" in (unpacked / "status.txt").read_text()


def test_a_captured_machine_comes_through_whole(daemon, folder):
    host = HostTree(unpack("cpu/32em64t*", folder / "xeon"))
    put(host.sys / "class/infiniband_verbs/uverbs0/ibdev", "mlx4_0")
    (host.nodes / "uverbs0").touch()
    pools = capture("pools/cpusets-node1.yaml")
    daemon.configure(f'node.labels.nodeType = "node1"\ncpu.pool_files = "{pools}"\n[[rdma]]')
    original = essentials(daemon.cli("discover", "--json", "--host-root", host.root).stdout)
    unpacked = daemon.report("--host-root", host.root)
    shutil.rmtree(host.root)
    assert replay(unpacked) == original
    assert {"mlx4_0", "cpu4"} <= {device["name"] for device in original[0]}


def test_a_gpu_node_is_replayed_with_its_verdicts(daemon, host, folder):
    driver, kmsg = NvidiaDriver(folder / "nvml", host.root), Kmsg(host.root)
    linked = {"fabric": "3 0 0 1", "clique": "ab 7", "model": "B200", "link0": "untold"}
    cards = [
        driver.add(**linked, p2p=5, width=8, max_width=16),
        driver.add(**linked),
        driver.add(recovery=1, ecc=2),
        driver.add(error=GPU_IS_LOST),
        driver.add(error=UNKNOWN),
        driver.add(mib=80 << 10),
        *(driver.add() for _ in range(3)),
        driver.add(model="B200", link0="down"),
    ]
    driver.reload(*cards)
    cards[5].divide("1g.10gb+me", "3g.40gb")
    daemon.start('[nvidia]\nmig_strategy = "mixed"\nxid_hold = 600', env=driver.env)
    daemon.wait_probed()
    cards[6].raise_xid(61)
    kmsg.log(f"NVRM: Xid (PCI:{cards[7].address[:-2]}): 119, pid=7, name=SECRET_job, SECRET_rpc")
    kmsg.log(f"nvidia {cards[8].address}: PCIe Bus Error: severity=Uncorrected (Fatal), type=x")
    for name, words in ("gpu6", "XID 61"), ("gpu7", "XID 119"), ("gpu8", "PCIe"):
        daemon.wait_reason(name, words)
    daemon.wait_reason("gpu9", "NVLinks are down")
    daemon.stop()

    unpacked = daemon.report(env=driver.env)
    for gone in (host.root, driver.folder, daemon.state_dir):
        shutil.rmtree(gone)
    original = essentials((unpacked / "discover.json").read_text())
    assert replay(unpacked) == original
    said = {d["name"]: f"{d['healthy']} {d['reason']} {d['warnings']}" for d in original[0]}
    for name, words in {
        "gpu0": "True.*8 lanes.*peer-to-peer",
        "gpu2": "False the driver asks for a reset",
        cards[3].address: "False lost",
        cards[4].address: "False NVML says",
        "gpu5:0": "True",
        "gpu6": "False XID 61",
        "gpu7": "False fatal XID 119",
        "gpu8": "False a fatal PCIe error",
        "gpu9": "False 1 of its 1 NVLinks are down",
    }.items():
        assert re.match(words, said[name])
    files = (path for path in unpacked.rglob("*") if path.is_file())
    assert not [path for path in files if b"SECRET" in path.read_bytes()]


def test_a_call_that_hung_on_the_node_hangs_in_the_replay(daemon, host, folder):
    driver = NvidiaDriver(folder / "nvml", host.root)
    driver.add(), driver.add(hang="GetTotalEccErrors")
    daemon.configure("[nvidia]", deadline=1, interval=1)
    unpacked = daemon.report(env=driver.env)
    hung, sound = sorted(replay(unpacked)[0], key=lambda device: device["key"])
    assert sound["healthy"] and "hung" in hung["reason"]


def test_it_is_written_while_a_card_hangs(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    host.add_hca("mlx5_1", "0000:11:00.0")
    daemon.start(deadline=2)
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"])
    block(host.port("mlx5_0") / "state")
    daemon.wait_reason("mlx5_0", "hung")
    unpacked = daemon.report()
    for name in ("status.txt", "check.txt", "history.json"):
        # While the daemon replaces its hung worker, the card has no room for a third process.
        assert re.search("hung|stuck in the kernel", (unpacked / name).read_text())
    health = {device["name"]: device["healthy"] for device in replay(unpacked)[0]}
    assert health == {"mlx5_0": False, "mlx5_1": True}


def test_it_has_no_way_out_of_its_folder(daemon, host, folder):
    host.add_hca("mlx5_0", PF)
    daemon.configure()
    unpacked = daemon.report()
    links = [path for path in unpacked.rglob("*") if path.is_symlink()]
    assert links and all(path.resolve().is_relative_to(unpacked) for path in links)
    with tarfile.open(folder / "report.tar.gz") as archive:
        assert not [name for name in archive.getnames() if os.path.isabs(name) or ".." in name]


def test_a_refused_config_is_what_it_is_needed_for(daemon, kubelet, host):
    host.add_hca("mlx5_0", PF)
    daemon.start('[[rdma]]\nresource = "example.com/hca"')
    kubelet.expect("example.com/hca", ["mlx5_0"])
    daemon.stop()
    daemon.configure("[[rdma]]\nslot = 2")
    unpacked = daemon.report()
    assert "did you mean 'slots'" in (unpacked / "check.txt").read_text()
    assert replay(unpacked)[0][0]["resource"] == "example.com/hca"


@pytest.mark.parametrize("name", ["etc/devwarden.toml", "no/such/folder"])
def test_it_overwrites_nothing(daemon, folder, name):
    daemon.configure()
    before = daemon.config.read_text()
    result = daemon.cli("report", "--output", folder / name)
    assert result.returncode == 2 and f"cannot write {folder / name}" in result.stderr
    assert daemon.config.read_text() == before
