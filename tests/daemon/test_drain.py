"""Drains, who may make them, and the state folder."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from devwarden.proto import control
from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from devwarden.supervisor.kubelet.checkpoint import ANNOTATION
from tests.kit.daemon import COMMAND
from tests.kit.gpu import DrmCard
from tests.kit.host import link, put
from tests.rigs.waiting import wait_for

RDMA = "tencent.com/rdma"
BOTH = ["mlx5_0", "mlx5_1"]


@pytest.fixture(autouse=True)
def two_hcas(host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")


def test_a_drain_names_its_pods_and_follows_the_card_through_a_reboot(daemon, kubelet, host):
    kubelet.serve_pod_resources()
    kubelet.pods = {"ml/train": {RDMA: ["mlx5_0"]}}
    daemon.start(f'[node]\nkubelet_root = "{kubelet.root}"', recover_after=600)
    kubelet.expect(RDMA, BOTH)
    assert "Still held by: ml/train" in daemon.cli("drain", "mlx5_0", "--reason", "cable").stdout
    old = kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0"])
    assert "drained: cable" in kubelet.refusal(RDMA, "mlx5_0")
    assert daemon.cli("status").returncode == 0
    daemon.stop(signal.SIGKILL)
    kubelet.wait(lambda: old.ended, "the stream to end")
    kubelet.pods = {}
    (daemon.state_dir / "holds.json").unlink(missing_ok=True)
    host.rename_hca("mlx5_0", "ibp16s0")
    host.reboot("second")
    daemon.start()
    assert len(kubelet.expect(RDMA, ["mlx5_1"], ["ibp16s0"]).lists) == 1
    assert "it is Healthy" in daemon.cli("undrain", "ibp16s0").stdout
    kubelet.expect(RDMA, ["mlx5_1", "ibp16s0"])


def test_a_script_is_told_whether_anything_changed(daemon, kubelet):
    def run(*words):
        return json.loads(daemon.cli(*words, "--json").stdout)

    kubelet.serve_pod_resources()
    kubelet.pods = {"ml/train": {RDMA: ["mlx5_0"]}}
    daemon.start(f'[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.expect(RDMA, BOTH)
    first = run("drain", "mlx5_0", "--reason", "cable", "--wait", "--timeout", "0")
    assert first["changed"] and [holder["pod"] for holder in first["holders"]] == ["ml/train"]
    assert [(d["name"], d["drained"]) for d in first["devices"]] == [("mlx5_0", True)]
    assert not run("drain", "mlx5_0", "--reason", "cable")["changed"]
    assert "mlx5_0 is already drained" in daemon.cli("drain", "mlx5_0", "--reason", "cable").stdout
    assert run("drain", "mlx5_0", "--reason", "firmware")["changed"]
    assert [run("drain", "--all")["changed"] for _ in range(2)] == [True, False]
    assert [run("undrain", "mlx5_1")["changed"] for _ in range(2)] == [True, False]
    assert "Nothing has changed" in daemon.cli("undrain", "mlx5_1").stdout
    assert [run("undrain", "--all")["changed"] for _ in range(2)] == [True, False]


def test_a_second_drain_renews_the_time_for_a_reset_and_keeps_the_reason(daemon, kubelet):
    def drain(*words):
        changed = json.loads(daemon.cli("drain", "mlx5_0", *words, "--json").stdout)["changed"]
        (row,) = daemon.status()["drains"]
        return changed, row["reason"], row["time"]

    daemon.start()
    kubelet.expect(RDMA, BOTH)
    first, same, bare = drain("--reason", "cable"), drain("--reason", "cable"), drain()
    assert same[:2] == bare[:2] == (False, "cable")
    assert first[2] < same[2] < bare[2]


def test_cpus_of_either_kind_of_pool_can_be_drained(daemon, kubelet, host, folder):
    host.add_cpus()
    multi = "hyperThreadingPolicy: multiThreaded"
    put(folder / "p.yaml", f"pools: {{shared: {{cpus: 0-1}}, exclusive: {{cpus: 4-5, {multi}}}}}")
    daemon.start(f'[cpu]\npool_files = "{folder}/p.yaml"\nunits_per_cpu = 1')
    assert daemon.cli("wait").returncode == 0
    for word in ("0", "cpu12"):
        assert daemon.cli("drain", word).returncode == 0
    kubelet.expect("cmss.cn/exclusive", [5], [4])
    kubelet.expect("cmss.cn/shared", [0], [1])
    assert kubelet.allocate("cmss.cn/shared", 0).envs == {"SHARED_CPUS": "1"}


def drained(daemon):
    return {drain["name"]: drain["reason"] for drain in daemon.status()["drains"]}


def test_several_devices_are_drained_together_or_not_at_all(daemon, kubelet, host, folder):
    host.add_cpus()
    put(folder / "p.yaml", "pools: {exclusive: {cpus: 2-7}}")
    daemon.start(f'[[rdma]]\n[cpu]\npool_files = "{folder}/p.yaml"')
    assert daemon.cli("wait").returncode == 0
    for words, error in {
        "mlx5_0 cpu6-8": "no device is called 'cpu8'",
        "mlx5_0 tencent.com/rmda": f"did you mean '{RDMA}'",
        "": "or else give --all",
        "mlx5_0 --all": "or else give --all",
        "mlx5_0 --timeout 1": "needs --wait",
    }.items():
        result = daemon.cli("drain", *words.split())
        assert result.returncode == 2 and error in result.stderr and not drained(daemon)
    shown = daemon.cli("drain", "cpu2-3,7", "0000:11:00.0", "--reason", "bad").stdout
    assert f"cpu2-3,7 mlx5_1 are drained from cmss.cn/exclusive, {RDMA}." in shown
    assert daemon.cli("drain", RDMA, "--reason", "upgrade").returncode == 0
    bad = dict.fromkeys(("cpu2", "cpu3", "cpu7", "mlx5_1"), "bad")
    assert drained(daemon) == bad | {"mlx5_0": "upgrade"}
    assert "cpu2-7 is not drained" in daemon.cli("undrain", "cmss.cn/exclusive").stdout
    assert drained(daemon).keys() == set(BOTH)
    assert daemon.cli("drain", "--all").returncode == 0 and len(drained(daemon)) == 8
    kubelet.expect("cmss.cn/exclusive", [], range(2, 8))

    # Also those that are no longer listed.
    put(folder / "p.yaml", "pools: {exclusive: {cpus: 2-4}}")
    kubelet.expect("cmss.cn/exclusive", [], range(2, 5))
    assert daemon.cli("undrain", "cpu4-6").returncode == 0
    assert drained(daemon).keys() == {"cpu2", "cpu3", "cpu7", *BOTH}
    assert daemon.cli("undrain", "--all").returncode == 0 and not drained(daemon)


@pytest.mark.parametrize("shared", [False, True])
def test_a_drain_can_wait_for_the_last_holder(daemon, kubelet, folder, shared):
    kubelet.serve_pod_resources()
    entry = {"resourceName": "hca", "rdmaHcaMax": 2, "selectors": {"vendors": ["15b3"]}}
    put(folder / "shared.json", json.dumps({"configList": [entry]}))
    compat = f'[compat]\nrdma_shared_config = "{folder}/shared.json"\n' * shared
    daemon.start(f'{compat}[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.admit("ml/train", *(("rdma/hca", 0) if shared else (RDMA, "mlx5_0")))
    if not shared:
        assert daemon.cli("drain", "mlx5_1", "--wait").returncode == 0
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    result = daemon.cli("drain", "mlx5_0", "--wait", "--timeout", "0")
    assert result.returncode == 1 and "held by ml/train" in result.stderr

    command = [COMMAND, "drain", *daemon.flags[:4], "--all", "--wait"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as waiting:
        try:
            assert "held by ml/train" in waiting.stderr.readline()
            daemon.stop()
            assert "daemon" in waiting.stderr.readline()
            daemon.start()
            assert any("held by ml/train" in line for line in waiting.stderr)
            kubelet.end("ml/train")
            assert waiting.wait(60) == 0
        finally:
            waiting.kill()


@pytest.mark.parametrize("served", ["with its PF", "alone", "as a shared resource"])
def test_a_cards_drain_covers_its_vfs_and_sfs_and_waits_for_their_pods(
    daemon, kubelet, host, folder, served
):
    pf, resource, held = "0000:10:00.0", RDMA, "vf0"
    host.add_hca("vf0", "0000:10:00.2", pf=pf)
    host.add_hca("sf0", pf, sf=1)
    config = '[[rdma]]\nexclude.names = "mlx5_0"' if served == "alone" else "[[rdma]]"
    if served == "as a shared resource":
        entry = {"resourceName": "a", "rdmaHcaMax": 1, "selectors": {"deviceIDs": ["101e"]}}
        put(host.function("0000:10:00.2") / "device", "0x101e")
        put(folder / "shared.json", json.dumps({"configList": [entry]}))
        config = f'[compat]\nrdma_shared_config = "{folder}/shared.json"'
        resource, held = "rdma/a", "0"
    kubelet.serve_pod_resources()
    daemon.start(f'{config}\n[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.admit("ml/train", resource, held)
    daemon.wait_status("devices", "vf0", lambda row: row["pods"])

    result = daemon.cli("drain", "mlx5_0", "--reason", "firmware", "--wait", "--timeout", "0.5")
    assert result.returncode == 1 and "Still held by: ml/train" in result.stdout
    host.add_hca("vf1", "0000:10:00.3", pf=pf, device="101e")
    daemon.wait_reason("vf1", "drained: firmware")
    healthy = [device["name"] for device in daemon.status()["devices"] if device["healthy"]]
    assert healthy == (["mlx5_1"] if resource == RDMA else [])
    assert "all of mlx5_0 is drained" in daemon.cli("undrain", "vf1").stderr

    kubelet.end("ml/train")
    assert daemon.cli("drain", "mlx5_0", "--wait").returncode == 0
    assert daemon.cli("undrain", "mlx5_0").returncode == 0
    assert all(device["healthy"] for device in daemon.status()["devices"])


@pytest.mark.parametrize("rules", ["[[rdma]]", '[[rdma]]\nexclude.names = "vf0"'])
def test_a_cards_drain_waits_for_a_vf_that_the_previous_release_granted(
    daemon, kubelet, host, rules
):
    host.add_hca("vf0", vf := "0000:10:00.2", pf="0000:10:00.0")
    share = {"key": vf, "id": "vf0", "size": 1.0, "hardware": [vf]}
    note = {"version": 1, "kind": "rdma", "boot_id": "first", "shares": [share]}
    grant = ContainerGrant(
        annotations={ANNOTATION: json.dumps(note | {"run_dir": str(daemon.run_dir)})}
    )
    host.reboot("first")
    kubelet.serve_pod_resources()
    kubelet.admit("ml/train", RDMA, "vf0", grant=grant)
    daemon.start(f'{rules}\n[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.plugin(RDMA)
    result = daemon.cli("drain", "mlx5_0", "--wait", "--timeout", "0.5")
    assert result.returncode == 1 and "Still held by: ml/train" in result.stdout


def test_the_drain_of_an_intel_card_covers_its_vfs(daemon, kubelet, host):
    pf, vf = DrmCard(host.root, 0), DrmCard(host.root, 1)
    pf.set("sriov_numvfs", 1)
    link(vf.function / "physfn", pf.function)
    daemon.start("[[intel_gpu]]")
    kubelet.expect("intel.com/gpu", ["card1"])
    assert daemon.cli("drain", "card0").returncode == 0
    kubelet.expect("intel.com/gpu", [], ["card1"])


def test_drains_outlive_damage_to_their_file(daemon, kubelet, host):
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    assert daemon.cli("drain", "mlx5_0", "--reason", "bad cable").returncode == 0
    daemon.stop()
    put(daemon.state_dir / "drains.json", "{")
    host.reboot("second")
    for _ in range(2):
        kubelet.restart()
        daemon.start()
        assert len(kubelet.expect(RDMA, ["mlx5_1"], ["mlx5_0"]).lists) == 1
        daemon.wait_reason("mlx5_0", "drained: bad cable")
        daemon.stop()


def test_unknown_and_absent_devices(daemon, kubelet, host):
    daemon.start(forget_after=0)
    kubelet.expect(RDMA, BOTH)
    for command in ("drain", "undrain"):
        result = daemon.cli(command, "card9")
        assert result.returncode == 2 and "no device is called 'card9'" in result.stderr
    daemon.cli("drain", "mlx5_0")
    host.remove_hca("mlx5_0")
    kubelet.expect(RDMA, ["mlx5_1"])
    assert "mlx5_0 (0000:10:00.0) is drained" in daemon.cli("status").stdout
    assert daemon.cli("undrain", "mlx5_0").returncode == 0 and not daemon.status()["drains"]


def test_a_reason_stays_text(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    reason = "[red]x[/]\x1b[2J\n<3>forged :smile:"
    daemon.cli("drain", "mlx5_0", "--reason", reason)
    shown = "[red]x[/]\\x1b[2J\\n<3>forged :smile:"
    daemon.wait_log(shown)
    assert shown in daemon.cli("status").stdout and shown in daemon.cli("status", "mlx5_0").stdout
    assert daemon.status()["drains"][0]["reason"] == reason


def test_kill_9_amid_writes_loses_no_drain(daemon, kubelet):
    def churn(done):
        with suppress(control.ControlError):
            while True:
                for command in ("drain", "undrain"):
                    control.ask(str(daemon.run_dir), control.Request(command, ("mlx5_1",)))
                    done.set()

    daemon.start()
    kubelet.expect(RDMA, BOTH)
    daemon.cli("drain", "mlx5_0")
    for _ in range(3):
        done = threading.Event()
        threads = [threading.Thread(target=churn, args=(done,)) for _ in range(16)]
        for thread in threads:
            thread.start()
        assert done.wait(30)
        daemon.stop(signal.SIGKILL)
        for thread in threads:
            thread.join()
        daemon.start()
        assert daemon.wait_status("devices", "mlx5_0")["drained"]
        daemon.wait_status("devices", "mlx5_1")
        assert not daemon.status()["problems"]


@pytest.mark.parametrize("content", ['{"version": 1, "da', '{"version": 2, "data": []}', "[]"])
def test_a_damaged_file_is_set_aside(daemon, kubelet, content):
    put(daemon.state_dir / "drains.json", content)
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    assert daemon.cli("drain", "mlx5_0").returncode == 0
    (aside,) = daemon.state_dir.glob("drains.json.damaged-*")
    assert aside.read_text().strip() == content
    assert (
        aside.name in daemon.wait_log("is damaged") and aside.name in daemon.status()["problems"][0]
    )


def test_a_drain_that_cannot_be_stored_is_refused(daemon, kubelet):
    daemon.state_dir.touch()
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    result = daemon.cli("drain", "mlx5_0")
    assert result.returncode == 2 and "nothing was changed" in result.stderr
    assert daemon.wait_status("devices", "mlx5_0")["healthy"]


def test_version_1_state_opens_whole(daemon, kubelet, host, folder):
    shutil.copytree(Path(__file__).with_name("state-v1"), daemon.state_dir)
    host.reboot("first")
    host.add_cpus()
    host.set_online(11, False)
    host.add_hca("vf", "0000:10:00.2", pf="0000:10:00.0")
    host.remove_hca("vf", into_pod=True)
    put(folder / "pools.yaml", "pools: [")
    put(folder / "shared.json", "{")
    daemon.start(f"""
        [[rdma]]
        exclude.names = "mlx5_1"
        [compat]
        rdma_shared_config = "{folder}/shared.json"
        [cpu]
        pool_files = "{folder}/pools.yaml"
        [node]
        kubelet_root = "{kubelet.root}"
    """)
    kubelet.expect(RDMA, [], ["mlx5_0", "vf"])
    assert all("drained: new cable" in kubelet.refusal(RDMA, name) for name in ("mlx5_0", "vf"))
    kubelet.expect("rdma/hca", [], [0, 1])
    assert "flapping" in kubelet.refusal("rdma/hca", 0)
    kubelet.expect("cmss.cn/exclusive", [4], [2, 3])
    assert "held by pod telco/du" in kubelet.refusal("cmss.cn/exclusive", 2)
    assert "sibling, CPU 11" in kubelet.refusal("cmss.cn/exclusive", 3)
    assert ["rdma/hca", "0000:11:00.0"] in json.loads(
        (daemon.state_dir / "healthy.json").read_text()
    )["data"]["healthy"]
    assert not list(daemon.state_dir.glob("*.damaged-*"))


def test_nonsense_on_the_control_socket_harms_nobody(daemon, kubelet):
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    path = str(daemon.run_dir / "control.sock")
    with socket.socket(socket.AF_UNIX) as idle, socket.socket(socket.AF_UNIX) as wrong:
        idle.connect(path)
        wrong.connect(path)
        wrong.sendall(b'{"command": "explode"}\n')
        assert b"not understood" in wrong.recv(1000)
        assert daemon.cli("status").returncode == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
def test_the_group_may_only_read(daemon, kubelet, folder):
    def ask_as(gid, command):
        script = f"""
import os
from devwarden.proto import control
os.setgroups([]); os.setgid({gid}); os.setuid(65534)
try:
    request = control.Request({command!r}, ("mlx5_0",))
    print(len(control.ask({str(daemon.run_dir)!r}, request).devices))
except control.ControlError as error:
    print(error)
"""
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout

    folder.chmod(0o755)
    daemon.start()
    kubelet.expect(RDMA, BOTH)
    assert "is for root" in ask_as(4, "status")
    daemon.reload('[control]\ngroup = "adm"')
    wait_for(lambda: ask_as(4, "status") == "1\n", "the group to be let in")
    assert "only root may drain" in ask_as(4, "drain")
    assert "is for root" in ask_as(65534, "status")


def test_undraining_a_resource_lifts_the_drains_of_its_vfs(daemon, kubelet, host):
    host.add_hca("vf", "0000:10:00.2", pf="0000:10:00.0")
    daemon.start("[[rdma]]")
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1", "vf"])
    assert daemon.cli("drain", "vf").returncode == 0
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1"], ["vf"])
    assert daemon.cli("undrain", RDMA).returncode == 0
    kubelet.expect(RDMA, ["mlx5_0", "mlx5_1", "vf"])
