"""What is offered through DRA, to a stand-in API server."""

import json
import os
import signal

import pytest

from tests.kit.host import put
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.kit.nvml import NvidiaDriver
from tests.rigs.waiting import wait_for

A, B = "pci-0000-10-00-0", "pci-0000-11-00-0"


@pytest.fixture
def two_hcas(host):
    host.add_hca("mlx5_0", "0000:10:00.0", netdevs=["ib0"])
    host.add_hca("mlx5_1", "0000:11:00.0")


def findings(daemon):
    found = json.loads(daemon.cli("check", "--json").stdout)["findings"]
    return "\n".join(f"{each['level']} {each['message']} {each['fix']}" for each in found)


@pytest.mark.parametrize("hidden", [False, True], ids=["sysfs", "topology file"])
def test_attributes_say_what_a_device_is_and_where(daemon, cluster, folder, host, hidden):
    machine = Machine(folder, host, switches_xml(1), cpus=8, vfs=1, hidden=hidden)
    config = machine.config.partition("[node]")[0] + cluster.config("*")
    topology = f'[node]\ntopology_file = "{machine.file}"' if hidden else "[node]"
    daemon.start(config.replace("[node]", topology), env=machine.driver.env)
    wait_for(lambda: len(cluster.offered()) == 2 + 4 + 4, "every device")
    found = {a["name"]: a for a in map(cluster.attributes, cluster.offered())}
    gpu, hca, vf, cpu = (found[name] for name in ("gpu1", "mlx5_1", "vf0_mlx5_1", "cpu3"))
    assert gpu["pcieSwitch"] == hca["pcieSwitch"] == vf["pcieSwitch"] != found["gpu0"]["pcieSwitch"]
    assert gpu["numaNode"] == hca["numaNode"] == cpu["numaNode"] == 1
    assert gpu["pcieRoot"] == hca["pcieRoot"] == ("pci0000:00" if hidden else "pci0000:01")
    assert (gpu["model"], gpu["memoryMiB"], gpu["resource"]) == ("Test GPU", 16, GPU)
    assert (hca["linkLayer"], hca["rateGbps"], vf["rateGbps"]) == ("InfiniBand", 400, 400)
    assert (vf["parent"], hca["parent"], hca["resource"]) == (hca["pciBusID"], "", HCA)
    assert (cpu["role"], cpu["resource"], cpu["coreID"]) == ("cpu", CPU, 3)
    assert "pcieRoot" not in cpu and machine.gpus[1].lower() in cluster.offered()


def test_mig_instances_and_slots_are_devices(daemon, cluster, folder, host, two_hcas):
    driver = NvidiaDriver(folder / "nvml", host.root)
    card = driver.add()
    uuids = card.divide("1g.10gb", "2g.20gb")
    tables = '[nvidia]\nmig_strategy = "mixed"\n[[rdma]]\nslots = 2\nselect.names = "mlx5_0"\n'
    daemon.start(tables + cluster.config("*"), env=driver.env)
    wait_for(lambda: len(cluster.offered()) == 4, "every device")
    assert {f"{A}-slot-0", f"{A}-slot-1"} < cluster.offered().keys()
    migs = [a for a in map(cluster.attributes, cluster.offered()) if a["profile"]]
    assert [(a["key"], a["profile"], a["parent"]) for a in migs] == [
        (uuids[0], "1g.10gb", card.uuid),
        (uuids[1], "2g.20gb", card.uuid),
    ]


def test_every_cards_first_slot_comes_before_any_second(daemon, cluster, two_hcas):
    daemon.start(f"rdma.slots = 2\n{cluster.config(HCA)}")
    in_order = [f"{card}-slot-{slot}" for slot in (0, 1) for card in (A, B)]
    cluster.expect(*in_order)
    assert list(cluster.offered()) == in_order
    found = [(each["slot"], each["slots"]) for each in map(cluster.attributes, in_order)]
    assert found == [(0, 2), (0, 2), (1, 2), (1, 2)]


def test_retry_after_is_honoured(daemon, cluster, host, two_hcas):
    daemon.start(cluster.config(HCA) + "[cluster]")
    cluster.expect(A, B)
    api = cluster.api
    api.retry_after, api.failure = 2, 429
    host.set_state("mlx5_0", "DOWN")
    daemon.wait_problem("api_server", "has asked for a pause")
    # Only requests that were already under way can follow the first.
    wait_for(lambda: api.refused_at[-1] > api.refused_at[0] + 1, "a further try")
    assert not [at for at in api.refused_at if 1 < at - api.refused_at[0] < 2]
    api.failure = 0
    cluster.expect(B)


@pytest.mark.parametrize(
    ("server_keeps_taints", "setting", "tainted"),
    [(True, "", True), (False, "", False), (True, "taints = false", False)],
)
def test_a_failed_or_drained_device_is_tainted_or_left_out(
    daemon, cluster, host, two_hcas, server_keeps_taints, setting, tainted
):
    cluster.api.keeps_taints = server_keeps_taints
    daemon.start(cluster.config(HCA) + setting)
    cluster.expect(A, B)
    host.set_state("mlx5_0", "DOWN")
    cluster.expect(B, tainted={A: "unhealthy"} if tainted else {})
    assert daemon.cli("drain", HCA).returncode == 0
    cluster.expect(tainted={A: "drained", B: "drained"} if tainted else {})
    # So the failed one was at no moment on offer.
    assert cluster.api.writes() == [
        "POST resourceslices",
        *["PUT resourceslices/000-devwarden-node1-0"] * 2,
    ]


def test_slices_are_split_written_only_on_change_and_restored(daemon, cluster, folder, host):
    host.add_cpus(140, threads=1, nodes=1, caches=1)
    put(folder / "pools.yaml", "pools: {exclusive: {cpus: 1-130}}")
    daemon.start(f'[cpu]\npool_files = "{folder}/pools.yaml"\n' + cluster.config(CPU))
    api, every = cluster.api, [f"cpu{n}" for n in range(1, 131)]
    cluster.expect(*every)
    assert [len(each["spec"]["devices"]) for each in api.slices.values()] == [64, 64, 2]

    api.requests.clear()
    daemon.stop()
    daemon.start()
    assert daemon.cli("wait", CPU).returncode == 0
    os.kill(daemon.worker_pid("kube"), signal.SIGKILL)
    host.set_online(70, False)
    cluster.expect(*(name for name in every if name != "cpu70"))
    assert api.writes() == ["PUT resourceslices/001-devwarden-node1-1"]

    host.set_online(70, True)
    cluster.expect(*every)
    with api.lock:
        api.slices.clear()
    cluster.expect(*every)
    with api.lock:
        next(iter(api.slices.values()))["spec"]["devices"].pop()
    cluster.expect(*every)
    put(folder / "pools.yaml", "pools: {exclusive: {cpus: 100-130}}")
    cluster.expect(*every[99:])
    daemon.reload(f'[cpu]\npool_files = "{folder}/pools.yaml"\n' + cluster.config())
    wait_for(lambda: not (api.slices or cluster.socket.exists()), "the driver to leave")


@pytest.mark.parametrize(
    ("version", "config", "why"),
    [
        ("1.6.20", {}, "has no CDI"),
        ("v1.7.24", {"enableCDI": False}, "set enable_cdi = true"),
        ("v2.1.0", {"enableCDI": True, "cdiSpecDirs": ["/etc/cdi"]}, "set [cdi] dir to /etc/cdi"),
    ],
)
def test_nothing_is_offered_while_the_runtime_has_cdi_off(
    daemon, cluster, two_hcas, version, config, why
):
    def restart_runtime(version, config):
        runtime.stop_serving()
        runtime.version, runtime.config = version, config
        runtime.serve_cri()

    runtime = cluster.runtime
    daemon.start(cluster.config(HCA))
    cluster.expect(A, B)
    restart_runtime(version, config)
    daemon.wait_problem("dra", why)
    cluster.expect()
    cluster.allocate("job", hca=A)
    assert why in cluster.refusal("job") and why in findings(daemon)
    assert daemon.cli("status").returncode == 2
    restart_runtime("v1.7.24", {"enableCDI": True, "cdiSpecDirs": [str(cluster.cdi_dir)]})
    cluster.expect(A, B)


def test_what_dra_cannot_serve_is_refused_alone(daemon, cluster, folder, host, kubelet, two_hcas):
    host.add_cpus(4, threads=1)
    put(folder / "pools.yaml", "pools: {shared: {cpus: 1}, exclusive: {cpus: 2}}")
    shared = {"resourceName": "hca", "rdmaHcaMax": 2, "selectors": {"ifNames": ["ib0"]}}
    put(folder / "shared.json", json.dumps({"configList": [shared]}))
    sriov = {
        "resourceName": "pool",
        "selectors": {"isRdma": True, "pciAddresses": ["0000:10:00.0"]},
    }
    put(folder / "sriov.json", json.dumps({"resourceList": [sriov]}))
    tables = """
        compat = {rdma_shared_config = "../shared.json", sriov_config = "../sriov.json"}
        cpu = {pool_files = "../pools.yaml", units_per_cpu = 1}
        rdma = {slots = 5000, select.names = "mlx5_1"}
    """
    daemon.start(tables + cluster.config("*.com/*", "cmss.cn/shared", CPU, "cmss.cn/exclusiv"))
    daemon.wait_problem("resource", "cmss.cn/shared stays with the device plugin API")
    daemon.wait_problem("resource", "set slots to 4095 or less")
    daemon.wait_problem("resource", "what intel.com/pool shares with rdma/hca stays with the")
    cluster.expect("cpu2")
    kubelet.expect("cmss.cn/shared", [0])
    kubelet.expect("rdma/hca", [0, 1])
    kubelet.expect("intel.com/pool", ["0000:10:00.0"])
    found = findings(daemon)
    assert "error what intel.com/pool shares with rdma/hca" in found
    assert f"no resource is cmss.cn/exclusiv did you mean '{CPU}'" in found


def test_check_names_each_right_that_is_missing(daemon, cluster, two_hcas):
    daemon.configure(cluster.config(HCA) + "[cluster]")
    assert "allows all that this config needs" in findings(daemon)
    cluster.api.forbidden = "POST", "PUT", "DELETE", "GET namespaces/default/resourceclaims"
    errors = [line for line in findings(daemon).splitlines() if line.startswith("error")]
    of_slices = (f"{verb} ResourceSlices" for verb in ("create", "update", "delete"))
    assert [line.partition(":")[0] for line in errors] == [
        f"error cannot {what}" for what in ("post Events", *of_slices, "read claims")
    ]
    assert not cluster.api.writes()
    cluster.api.failure = 503
    assert daemon.cli("check").returncode == 0


def test_check_fails_a_kubeconfig_that_cannot_work_but_not_one_that_is_yet_to_come(
    daemon, api, two_hcas
):
    daemon.configure(f"{api.table}[cluster]")
    api.failure = 401
    assert "error the API server" in findings(daemon)
    api.write_kubeconfig({"server": api.url}, {"auth-provider": {"name": "oidc"}})
    assert f"error {api.kubeconfig} is not a usable kubeconfig" in findings(daemon)
    api.kubeconfig.unlink()
    assert daemon.cli("check").returncode == 0


@pytest.mark.parametrize("table", ["[dra]", "[cluster]"])
def test_it_all_needs_a_kubeconfig(daemon, table):
    daemon.configure(table)
    assert f"{table} needs the API server" in findings(daemon)


def test_a_node_without_a_kubeconfig_loads_none_of_it(daemon, kubelet, two_hcas):
    daemon.start(env={"PYTHONPROFILEIMPORTTIME": "1"})
    kubelet.expect(HCA, ["mlx5_0", "mlx5_1"])
    assert "kubelet.deviceplugin" in daemon.log and "workers.rdma" in daemon.log
    assert not any(name in daemon.log for name in ("kubelet.dra", "workers.kube", "lightkube"))
