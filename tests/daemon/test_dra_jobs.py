"""What helps users to write claims and to move to them: a command, warnings and Multus's files."""

import json

import pytest
import yaml

from tests.kit.host import put
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.rigs.waiting import wait_for


def start(daemon, cluster, machine, dra=""):
    daemon.start(config(cluster, machine, "*") + dra, env=machine.driver.env).wait_probed()
    assert daemon.cli("wait", GPU, CPU).returncode == 0


def config(cluster, machine, *resources):
    return machine.config.partition("[node]")[0] + cluster.config(*resources)


def claim(daemon, gpus, cpus, *flags):
    """Each request with its class and its number, and each constraint, in a few words."""
    result = daemon.cli("claim", "--gpus", str(gpus), "--cpus", str(cpus), *flags)
    if result.returncode:
        return result.stderr
    devices, words = yaml.safe_load(result.stdout)["spec"]["spec"]["devices"], []
    for request in devices["requests"]:
        exactly = request["exactly"]
        number = (
            exactly["capacity"]["requests"]["cpus"] if "capacity" in exactly else exactly["count"]
        )
        kind = exactly["deviceClassName"].removesuffix(".devwarden.local")
        words.append(f"{request['name']}={number}*{kind}")
    for constraint in devices["constraints"]:
        attribute = constraint["matchAttribute"].partition("/")[2]
        words.append(f"{attribute}({','.join(constraint['requests'])})")
    return " ".join(words)


@pytest.mark.parametrize(
    ("gpus", "hcas", "cards"),
    [
        (
            1,
            1,
            "gpu0=1*gpu hca0=1*hca gpu1=1*gpu hca1=1*hca {} pcieSwitch(gpu0,hca0) "
            "pcieSwitch(gpu1,hca1) numaNode(gpu0,hca0,gpu1,hca1,cpus0)",
        ),
        (2, 1, "gpu0=2*gpu hca0=1*hca {} pcieSwitch(gpu0,hca0) numaNode(gpu0,hca0,cpus0)"),
        (1, 0, "gpu0=2*gpu {} numaNode(gpu0,cpus0)"),
    ],
    ids=["an HCA to a GPU", "one to two", "none"],
)
def test_a_ready_made_claim_fits_the_layout(daemon, cluster, folder, host, gpus, hcas, cards):
    cluster.api.keeps_capacity = True
    machine = Machine(folder, host, switches_xml(2 // gpus, gpus, hcas), cpus=24)
    start(daemon, cluster, machine, 'cpus = "amount"')
    assert claim(daemon, 2, 7) == cards.format("cpus0=7*cpu-amount")
    assert claim(daemon, 4, 3, "--no-hcas") == (
        "gpu0=2*gpu gpu1=2*gpu cpus0=2*cpu-amount cpus1=1*cpu-amount "
        "numaNode(gpu0,cpus0) numaNode(gpu1,cpus1)"
    )


def test_a_ready_made_claim_fits_the_form_of_the_cpus(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(1), cpus=48)
    start(daemon, cluster, machine, 'cpus = "amount"\ncpu_block = 8')
    assert claim(daemon, 0, 9) == "cpus0=2*cpu-block numaNode(cpus0)"
    assert "at most 32 CPUs" in claim(daemon, 0, 33)
    assert "at most 2 whole GPUs" in claim(daemon, 3, 0)
    assert "say what the job needs" in claim(daemon, 0, 0)
    assert "--name: 'A b' is not" in daemon.cli("claim", "--cpus", "1", "--name", "A b").stderr
    assert "can stall the scheduler" not in daemon.cli("check", env=machine.driver.env).stdout

    daemon.configure(config(cluster, machine, CPU))
    assert daemon.cli("reload").returncode == 0
    assert claim(daemon, 0, 9) == "cpus0=9*cpu numaNode(cpus0)"
    assert "that takes 40 devices, and a claim has 32 at most; set [dra] cpus" in claim(
        daemon, 0, 40
    )
    assert "no whole GPU is served through DRA" in claim(daemon, 1, 0)
    checked = daemon.cli("check", env=machine.driver.env).stdout
    assert "a NUMA node has 22 single CPUs" in checked and 'set [dra] cpus = "amount"' in checked


def test_check_and_reload_say_whom_a_move_would_strand(daemon, cluster, host, kubelet):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(cluster.config())
    kubelet.expect(HCA, ["mlx5_0"])
    kubelet.admit("ml/old", HCA, "mlx5_0")
    daemon.wait_status("devices", "mlx5_0", lambda row: row["pods"])
    warning = f"{HCA} moves to DRA, but ml/old asked for it under limits"
    assert "Pending" not in daemon.cli("check").stdout + daemon.cli("reload").stdout
    daemon.configure(cluster.config(HCA))
    for command in ("check", "reload"):
        result = daemon.cli(command)
        assert result.returncode == 0
        assert warning in result.stdout and "extended-resources.yaml" in result.stdout
    kubelet.end("ml/old")
    cluster.expect("pci-0000-10-00-0")
    assert "Pending" not in daemon.cli("reload").stdout


@pytest.mark.parametrize("resource", ["intel.com/pool", HCA])
def test_multus_finds_a_vfs_attributes_and_its_file(daemon, cluster, folder, host, resource):
    address = "0000:10:00.2"
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", address, pf="0000:10:00.0")
    pool = {"resourceName": "pool", "selectors": {"isRdma": True, "pciAddresses": [address]}}
    put(folder / "sriov.json", json.dumps({"resourceList": [pool]}))
    tables = {HCA: 'rdma.select.names = "mlx5_1"\n'}.get(
        resource, 'compat.sriov_config = "../sriov.json"\n'
    )
    daemon.start(tables + cluster.config(resource))
    cluster.expect(name := "pci-0000-10-00-2")
    attributes = cluster.api.devices()[name]["attributes"]
    assert attributes["k8s.cni.cncf.io/deviceID"] == {"string": address}
    assert attributes["k8s.cni.cncf.io/resourceName"] == {"string": resource}
    files = host.root / "var/run/k8s.cni.cncf.io/devinfo/dp"
    file = files / f"{resource.replace('/', '-')}-{address}-device.json"
    wait_for(file.exists, "the device-info file")
    assert json.loads(file.read_text())["pci"] == {"pci-address": address, "rdma-device": "mlx5_1"}


def test_cpus_on_one_of_the_gpus_two_numa_nodes_are_not_aligned(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(1), cpus=16)
    start(daemon, cluster, machine)
    gpus = " ".join(machine.gpus).lower()
    for name, cpus, aligned in ("lopsided", "cpu1 cpu2", False), ("even", "cpu1 cpu5", True):
        cluster.start(name, gpus=gpus, cpus=cpus)
        (layout,) = daemon.status()["containers"]
        assert (layout["aligned"], layout["miss"]) == (aligned, "" if aligned else "claim")
        cluster.unprepare(name)
        wait_for(lambda: not daemon.status()["claims"], "the claim to end")


def printed(daemon, *flags):
    """The template's requests by name, and what the command said beside it."""
    result = daemon.cli("claim", *flags)
    requests = yaml.safe_load(result.stdout)["spec"]["spec"]["devices"]["requests"]
    return {each["name"]: each["exactly"] for each in requests}, result.stderr


def write_pools(folder, pools):
    put(folder / "pools.yaml", f"pools: {{default: {{cpus: 0}}, {pools}}}")


@pytest.mark.parametrize(
    ("pool", "shares"), [("2-3,6-11", [2, 6]), ("6-11,18-19", [0, 8])], ids=["fewer", "none"]
)
def test_a_ready_made_claim_asks_each_numa_node_only_for_the_cpus_that_it_has(
    daemon, cluster, folder, host, pool, shares
):
    cluster.api.keeps_capacity = True
    machine = Machine(folder, host, switches_xml(1), cpus=24)
    write_pools(folder, f"exclusive: {{cpus: '{pool}'}}")
    start(daemon, cluster, machine, 'cpus = "amount"')
    requests, _ = printed(daemon, "--gpus", "2", "--cpus", "8")
    for number in 0, 1:
        numa = int(machine.driver.cards[1].address in json.dumps(requests[f"gpu{number}"]))
        amount = requests.get(f"cpus{number}", {"capacity": {"requests": {"cpus": 0}}})
        assert int(amount["capacity"]["requests"]["cpus"]) == shares[numa]


def test_a_ready_made_claim_matches_no_numa_node_that_the_cards_lack(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(2), cpus=24, hidden=True)
    start(daemon, cluster, machine)
    assert "numaNode" not in cluster.attributes(machine.gpus[0].lower())
    assert claim(daemon, 2, 4) == "gpu0=2*gpu hca0=2*hca cpus1=4*cpu numaNode(cpus1)"


def test_a_ready_made_claim_names_the_pool_whose_devices_it_has_counted(
    daemon, cluster, folder, host
):
    """Two devices of the other pool would be two CPUs, and not four."""
    machine = Machine(folder, host, switches_xml(1), cpus=24)
    cores = "{cpus: '1-3', hyperThreadingPolicy: multiThreaded}"
    write_pools(folder, f"exclusive: {cores}, exclusive_b: {{cpus: '4-5'}}")
    start(daemon, cluster, machine)
    (request,) = printed(daemon, "--cpus", "4")[0].values()
    expression = f'device.attributes["devwarden.local"].resource == "{CPU}"'
    assert (request["count"], request["selectors"]) == (2, [{"cel": {"expression": expression}}])


def test_a_ready_made_claim_says_that_it_has_no_hcas(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(1), cpus=8)
    machine.config = machine.config.replace("[[rdma]]", "[[rdma]]\nslots = 2")
    start(daemon, cluster, machine)
    requests, said = printed(daemon, "--gpus", "1")
    assert list(requests) == ["gpu0"] and "the template has no HCA" in said
    assert printed(daemon, "--gpus", "1", "--no-hcas") == (requests, "")


def test_check_counts_the_blocks_of_a_multithreaded_pool_by_threads(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(1), cpus=48)
    write_pools(folder, "exclusive: {cpus: '1-11', hyperThreadingPolicy: multiThreaded}")
    daemon.configure(config(cluster, machine, CPU) + 'cpus = "blocks"\ncpu_block = 2')
    assert "a NUMA node has 11 blocks" in daemon.cli("check", env=machine.driver.env).stdout


def test_check_counts_the_blocks_that_stand_in_for_amounts(daemon, cluster, folder, host):
    machine = Machine(folder, host, switches_xml(1), cpus=48)
    daemon.configure(config(cluster, machine, CPU) + 'cpus = "amount"\ncpu_block = 2')
    for cluster.api.keeps_capacity in False, True:
        checked = daemon.cli("check", env=machine.driver.env).stdout
        assert ("a NUMA node has 11 blocks" in checked) != cluster.api.keeps_capacity


def test_multus_has_its_files_under_a_config_that_names_no_device(daemon, cluster, host):
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_hca("mlx5_1", "0000:11:00.0")
    files = host.root / "var/run/k8s.cni.cncf.io/devinfo/dp"
    both = [files / f"tencent.com-rdma-0000:{bus}:00.0-device.json" for bus in (10, 11)]
    daemon.start(cluster.config(HCA))
    wait_for(lambda: sorted(files.glob("*")) == both, "the device-info files")
    daemon.reload('rdma.select.names = "mlx5_1"\n' + cluster.config(HCA))
    wait_for(lambda: list(files.glob("*")) == both[1:], "the first file to go")
