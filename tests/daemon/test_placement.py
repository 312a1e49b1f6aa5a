"""Joint placement, the topology file, and how both are shown."""

import json
from itertools import permutations

import pytest

from tests.daemon.test_metrics import samples
from tests.kit.captures import capture
from tests.kit.gpu import DrmCard
from tests.kit.host import put
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.kit.troubles import site
from tests.kit.turnover import turnover
from tests.rigs.waiting import wait_for

JOB = {GPU: 2, HCA: 2, CPU: 8}
PAIRS = switches_xml()


@pytest.fixture
def build(folder, host):
    return lambda xml=PAIRS, **how: Machine(folder, host, xml, **how)


@pytest.fixture
def start(daemon, kubelet):
    def start(machine, more="", env=None):
        kubelet.serve_pod_resources()
        config = f'{machine.config}kubelet_root = "{kubelet.root}"\n{more}'
        daemon.start(config, env=machine.driver.env | (env or {}), interval=0.5)
        for resource, spots in machine.spots.items():
            kubelet.expect(resource, spots)
        daemon.cli("wait")
        return machine

    return start


def layout(daemon, pod):
    def found():
        return next((c for c in daemon.status()["containers"] if c["pod"] == pod), None)

    return wait_for(found, f"the layout of {pod}")


@pytest.mark.parametrize("hidden", [False, True], ids=["sysfs", "topology file"])
def test_a_job_is_aligned_in_any_order_around_what_is_taken(build, start, daemon, kubelet, hidden):
    machine = start(build(hidden=hidden))
    # That leaves one whole pair on node 0, and the last two on node 1.
    for resource, ids in (GPU, machine.gpus[0:5:2]), (HCA, ["mlx5_1", "mlx5_5"]):
        kubelet.admit("ml/other", resource, *ids)
    for number, order in enumerate(permutations(JOB.items())):
        given = kubelet.start_container(f"ml/job{number}", dict(order))
        assert (sorted(given[GPU]), given[HCA]) == (sorted(machine.gpus[6:]), ["mlx5_6", "mlx5_7"])
        assert machine.nodes(given) == {1}
        shown = layout(daemon, f"ml/job{number}")
        assert (shown["spread"], shown["aligned"], len(shown["devices"])) == ("numa", True, 12)
        kubelet.end(f"ml/job{number}")
        wait_for(lambda: len(daemon.status()["allocations"]) == 2, "the job's end to be known")


@pytest.mark.parametrize("name", ["aws", "azure", "rccl"])
def test_turnover_on_a_captured_machine(build, start, kubelet, name):
    machine = start(build(capture(f"topology/{name}*").read_text(), hidden=name != "rccl"))
    assert turnover(kubelet, machine, 150).percent >= 90


def test_a_whole_node_job_has_cpus_on_both_nodes(build, start, daemon, kubelet):
    machine = start(build())
    for cpus, order in (16, (GPU, CPU, HCA)), (16, (HCA, CPU, GPU)), (64, (CPU, GPU, HCA)):
        wanted = {GPU: 8, HCA: 8, CPU: cpus}
        given = kubelet.start_container(
            f"ml/{order[0][:3]}", {name: wanted[name] for name in order}
        )
        assert [machine.spots[CPU][cpu].numa for cpu in given[CPU]].count(0) == cpus // 2
        shown = layout(daemon, f"ml/{order[0][:3]}")
        assert (shown["spread"], shown["aligned"]) == ("split", True)
        kubelet.end(shown["pod"])


@pytest.mark.parametrize("order", [(GPU, HCA), (HCA, GPU)])
def test_each_gpu_gets_a_vf_of_its_own_hca(build, start, kubelet, order):
    machine = start(build(vfs=3))
    for number in range(4):
        assert machine.is_aligned(kubelet.start_container(f"ml/{number}", dict.fromkeys(order, 2)))


def test_a_busy_hca_beside_the_gpu_beats_an_idle_one_far_away(build, daemon, kubelet):
    machine = build(switches_xml(per_node=2, gpus=2))
    daemon.start(machine.config.replace("[[rdma]]", "[[rdma]]\nslots = 4"), env=machine.driver.env)
    daemon.cli("wait")
    for number in range(8):
        given = kubelet.start_container(f"ml/{number}", {GPU: 1, HCA: 1})
        assert machine.is_aligned(given | {HCA: [given[HCA][0].partition("::")[0]]})


@pytest.mark.parametrize("joint", ["true", "false"])
def test_nvlink_peers_come_before_neighbours(build, start, kubelet, joint):
    machine = build(switches_xml(per_node=2, gpus=2))
    bridges = [(0, 2), (1, 3), (4, 5), (6, 7)]
    for one, other in bridges:
        machine.driver.cards[one].bridge(machine.driver.cards[other])
    machine.driver.cards[0].set(link4="down", link5="0000:ff:00.0")
    start(machine, f"[placement]\njoint = {joint}")
    given = (kubelet.start_container(f"ml/{n}", {GPU: 2})[GPU] for n in range(4))
    assert sorted(tuple(sorted(map(machine.gpus.index, ids))) for ids in given) == bridges


def test_pods_of_one_kind_fill_what_is_broken_and_leave_whole_sets(build, start, kubelet):
    machine = start(build(switches_xml(per_node=2, gpus=2)))
    first, second, third = (kubelet.start_container(f"ml/{n}", {GPU: 1}) for n in range(3))
    spots = [machine.spots[GPU][each[GPU][0]] for each in (first, second, third)]
    assert spots[0] == spots[1] and spots[0].numa == spots[2].numa

    # Once eight in a row have wanted nothing else, the next takes a GPU that has no HCA left.
    for number in range(3, 9):
        kubelet.start_container(f"ml/{number}", {GPU: 1})
        kubelet.end(f"ml/{number}")
    hca, spot = next(item for item in machine.spots[HCA].items() if item[1].numa != spots[0].numa)
    kubelet.admit("ml/storage", HCA, hca)
    assert machine.spots[GPU][kubelet.start_container("ml/last", {GPU: 1})[GPU][0]] == spot


def test_packed_keeps_its_meaning_and_the_hca_follows(daemon, kubelet, host):
    for number in range(2):
        DrmCard(host.root, number, numa=number)
        host.add_hca(f"mlx5_{number}", f"0000:1{number}:00.0", numa=number)
    daemon.start('[[rdma]]\nslots = 4\n[[intel_gpu]]\nslots = 4\nplacement = "packed"')
    daemon.cli("wait")
    kubelet.admit("ml/first", "intel.com/gpu", "card1-0")
    given = kubelet.start_container("ml/a", {"intel.com/gpu": 1, HCA: 1})
    assert given == {"intel.com/gpu": ["card1-1"], HCA: ["mlx5_1::0"]}
    kubelet.admit("ml/b", HCA, "mlx5_1::1", "mlx5_1::2", "mlx5_1::3")
    given = kubelet.start_container("ml/c", {HCA: 1, "intel.com/gpu": 1})
    assert given == {HCA: ["mlx5_0::0"], "intel.com/gpu": ["card1-2"]}


def test_status_the_log_and_the_metrics_say_why_a_set_is_not_aligned(
    build, start, daemon, kubelet, folder
):
    metrics = f'[metrics]\ntextfile = "{folder}/m.prom"\ntextfile_interval = 0.1'
    machine = start(build(), metrics)
    kubelet.start_container("ml/good", {HCA: 1, GPU: 1, CPU: 2})
    kubelet.start_container("ml/short", {GPU: 2, HCA: 1})
    kubelet.admit("ml/forced", GPU, machine.gpus[7])
    kubelet.admit("ml/forced", HCA, kubelet.free(HCA)[0])
    free = {name: kubelet.free(name) for name in (GPU, HCA)}
    apart = next(h for h in free[HCA] if machine.spots[HCA][h] != machine.spots[GPU][free[GPU][0]])
    kubelet.admit("ml/rest", GPU, *free[GPU][1:])
    kubelet.admit("ml/rest-too", HCA, *set(free[HCA]) - {apart})
    kubelet.start_container("ml/late", {GPU: 1, HCA: 1})
    misses = {"good": "", "short": "request", "forced": "kubelet", "late": "none_free"}
    assert {pod: layout(daemon, f"ml/{pod}")["miss"] for pod in misses} == misses

    daemon.wait_log("pod ml/late, container main is not aligned: no aligned set was free")
    shown = " ".join(daemon.cli("status").stdout.split())
    assert "under one switch yes" in shown and "ml/late/main: no aligned set was free" in shown

    def counted():
        found = samples((folder / "m.prom").read_text())
        return all(
            found.get((name, "none", "switch")) for name in ("containers", "placements_total")
        )

    wait_for(counted, "both metrics")
    daemon.stop()
    daemon.start(env=machine.driver.env)
    daemon.cli("wait")
    assert [layout(daemon, f"ml/{pod}")["miss"] for pod in ("good", "late")] == ["", "unknown"]


def test_it_is_switched_off_and_on_by_a_reload(build, start, daemon, kubelet):
    machine = start(build(), "[placement]\njoint = false")
    kubelet.admit("ml/other", HCA, "mlx5_0", "mlx5_4")
    assert not machine.is_aligned(kubelet.start_container("ml/a", {GPU: 1, HCA: 1}))
    assert layout(daemon, "ml/a")["miss"] == "policy"
    put(daemon.config, daemon.config.read_text().replace("joint = false", ""))
    daemon.cli("reload")
    assert machine.is_aligned(kubelet.start_container("ml/b", {GPU: 1, HCA: 1}))


SLOW_KUBELET = """
from devwarden.supervisor.kubelet.deviceplugin import service
from devwarden.supervisor.placement import groups, placer
placer.NEXT_CALL = groups.GROUP_LIMIT = 600
service.HOLD_BACK = {}
"""


@pytest.mark.parametrize("hold_back", [600, 0.25])
def test_a_list_waits_for_a_containers_calls_but_not_for_ever(
    build, start, daemon, kubelet, folder, hold_back
):
    machine = start(build(), env=site(folder, SLOW_KUBELET.format(hold_back)))
    kubelet.admit("ml/other", CPU, "1")
    kubelet.allocate(GPU, machine.gpus[6])
    daemon.cli("drain", "mlx5_0")
    assert "drained" in kubelet.refusal(HCA, "mlx5_0")
    if hold_back > 1:
        assert kubelet.prefer(HCA, 1) == ["mlx5_6"] and len(kubelet.plugin(HCA).lists) == 1
        kubelet.write_checkpoint()
    kubelet.expect(HCA, list(machine.spots[HCA])[1:], ["mlx5_0"])


def test_a_fault_in_placement_fails_no_pod(build, start, daemon, kubelet, folder):
    daemon.expected_crashes.append("is placed without advice")
    broken = "from devwarden.supervisor.placement import gpus; gpus.choose = None"
    start(build(), env=site(folder, broken))
    assert len(kubelet.start_container("ml/a", JOB)[GPU]) == 2
    daemon.wait_log(f"{GPU} is placed without advice")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PAIRS[:300], "is not valid XML"),
        (PAIRS.replace("0000:12:", "0000:12;"), ":3: busid: expected one like"),
        (PAIRS + " " * (1 << 20), "over the limit of 1 MiB"),
    ],
    ids=["cut", "address", "large"],
)
def test_placement_goes_on_without_a_bad_topology_file(build, start, daemon, kubelet, text, words):
    def switches():
        return daemon.wait_status("devices", "gpu0")["place"]["switches"]

    machine = start(build(hidden=True))
    assert switches() == ["0000:12:00.0"]
    put(machine.file, text)
    assert str(machine.file) in daemon.wait_problem("topology_file", words)
    wait_for(lambda: not switches(), "the file's places to be dropped")
    assert len(kubelet.start_container("ml/a", JOB)[HCA]) == 2
    checked = daemon.cli("check", env=machine.driver.env)
    assert checked.returncode == 2 and words in checked.stdout
    put(machine.file, PAIRS)
    wait_for(switches, "the mended file")
    assert all(len(plugin.lists) == 1 for plugin in kubelet.plugins.values())


NODE_1 = """
NUMA node 1
├─ switch 0000:17:00.0
│  ├─ gpu2 (NVLink: gpu3)    nvidia.com/gpu     Healthy  -
│  ├─ gpu3 (NVLink: gpu2)    nvidia.com/gpu     Drained  -
│  ├─ mlx5_1                 tencent.com/rdma   Healthy  ml/train
│  └─ 2 VFs of 0000:16:00.0  tencent.com/rdma   Healthy  -
└─ cpu5-7,13-15              cmss.cn/exclusive  Healthy  -
"""


def test_the_tree_is_drawn_with_and_without_a_daemon(build, start, daemon, kubelet):
    machine = build(switches_xml(per_node=1, gpus=2), cpus=16, vfs=2, bridged=True)
    daemon.configure(machine.config)
    alone = json.loads(daemon.cli("topology", "--json", env=machine.driver.env).stdout)
    start(machine)
    live = json.loads(daemon.cli("topology", "--json").stdout)
    assert (alone["daemon"], live["daemon"]) == (False, True)
    assert alone["machine"] == live["machine"]
    (switch,) = live["machine"]["children"][1]["children"][0]["children"]
    assert switch["type"] == "switch" and len(switch["devices"]) == 5

    kubelet.admit(f"ml/{'long-' * 40}job", GPU, machine.gpus[0])
    kubelet.admit("ml/train", HCA, "mlx5_1")
    daemon.cli("drain", "gpu3")
    drawn = daemon.cli("topology").stdout
    assert max(map(len, drawn.splitlines())) <= 100
    assert drawn[drawn.index("NUMA node 1") :].split() == NODE_1.split(), drawn
    plain = daemon.cli("topology", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "|- switch" in plain and "\\u" not in plain


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--config", "/k.yaml"], "ok      Topology Manager: its policy best-effort"),
        (
            ["--config=/k.yaml", "--config-dir=/d"],
            "warning Topology Manager: its policy restricted",
        ),
        (["--config=/k.yaml", "--topology-manager-policy", "single-numa-node"], "whole-node job"),
        ([], "its policy none"),
        (["--config=/missing.yaml"], "its policy is unknown"),
    ],
)
def test_check_advises_on_the_topology_manager(build, daemon, host, arguments, words):
    machine = build(switches_xml(per_node=1), hidden=True, cpus=16)
    put(machine.file, machine.file.read_text().replace("0000:10:", "0000:99:"))
    put(host.root / "k.yaml", "topologyManagerPolicy: best-effort")
    put(host.root / "d/1.conf", "topologyManagerPolicy: restricted")
    put(host.root / "proc/7/cmdline", "\0".join(["/usr/bin/kubelet", *arguments, ""]))
    daemon.configure(machine.config)
    shown = daemon.cli("check", env=machine.driver.env).stdout
    assert words in shown and "does not place gpu0\n" in shown and "1 of 2 GPUs share" in shown


def test_a_topology_file_that_names_a_card_once_places_both_its_ports(daemon, host, build):
    machine = build(switches_xml(per_node=1), hidden=True)
    host.add_hca("second", "0000:11:00.1", numa=-1)
    host.add_hca("vf", "0000:11:01.2", pf="0000:11:00.1", numa=-1)
    daemon.start(machine.config, env=machine.driver.env)
    place = daemon.wait_status("devices", "mlx5_0", lambda row: row["place"]["switches"])["place"]
    assert [daemon.wait_status("devices", name)["place"] for name in ("second", "vf")] == [
        place
    ] * 2
    assert "does not place" not in daemon.cli("check", env=machine.driver.env).stdout
