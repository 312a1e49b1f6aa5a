"""Static pods under a real kubelet. tests/guest has real reboots, and the unit."""

import json
import re

import yaml

from tests.kit.host import HostTree
from tests.rigs.cache import CHECKOUT
from tests.rigs.node import CTR, container, pod
from tests.rigs.standalone import COUNT_STARTS, RDMA, SHOW_POD_RESOURCES, SLEEP, Standalone
from tests.rigs.static_pods import EMPTY_DIRS, with_empty_dir


def test_a_pod_waits_until_enough_devices_are_healthy_and_free(node: Standalone):
    node.set_links("DOWN", 3)
    node.write(pod("first", SLEEP, {RDMA: 2}))
    node.write(pod("second", SLEEP, {RDMA: 2}), "YAML")
    node.write(pod("third", SLEEP, {RDMA: 2}), "yml")
    node.start()
    node.wait("first", "running")
    assert node.wait("second", "waiting", "3 Healthy, 1 free")["exit"] == 1
    assert node.files() == ["default_first.json"]

    node.set_links("ACTIVE", 3)
    node.wait("second", "running")
    node.jail.sh(f"rm {node.source}/first.yaml")
    assert node.wait("third", "running")["exit"] == 0
    assert "rejected" not in node.daemon.log and not node.jail.pod_status("first")


def test_a_rejected_pod_is_reported_and_tried_again_once_it_fits(node: Standalone):
    init = container("init", "true", {RDMA: 4})
    node.write(pod("app", SLEEP, {RDMA: 4}, initContainers=[init]))
    node.write(
        pod("job", "echo done", restartPolicy="Never", nodeSelector={"kubernetes.io/os": "linux"})
    )
    node.start()
    node.wait("app", "running")
    node.wait("job", "finished")

    # A kubelet that starts kills a pod with an init container whose device has failed.
    node.set_links("DOWN", 0)
    node.jail.wait_healthy(RDMA, ["mlx5_1", "mlx5_2", "mlx5_3"])
    node.jail.stop_kubelet()
    node.start_kubelet()
    assert node.wait("app", "rejected", "UnexpectedAdmissionError")["exit"] == 2
    assert "pod default/app was rejected" in node.daemon.log
    node.set_links("ACTIVE", 0)
    node.wait("app", "running")
    assert "UnexpectedAdmissionError" in node.wait_event("pod_rejected", "app")["reason"]

    # What devwarden cannot foresee is tried again too.
    node.write(pod("greedy", SLEEP, nodeSelector={"no": "such"}))
    node.wait("greedy", "rejected", "NodeAffinity")
    show = f"cat {node.published}/default_greedy.json"
    first = node.jail.run(show).stdout
    node.jail.wait_for(lambda: node.jail.run(show).stdout not in ("", first), "a second try")
    node.write(pod("greedy", SLEEP))
    node.wait("greedy", "running")
    assert [event["event"] for event in node.events()] == ["pod_rejected"] * 2


def test_no_bad_edit_touches_a_running_pod_or_outlasts_a_reboot(node: Standalone):
    def version(number: int, count: int = 1, resource: str = RDMA, **more) -> dict:
        manifest = pod("app", f"echo version {number}; {SLEEP}", {resource: count})
        manifest["spec"]["containers"][0] |= more
        return manifest

    node.write(version(1))
    node.start()
    node.wait("app", "running")
    running, devices = node.jail.container_id("app"), node.devices("app")

    node.write_text("app.yaml", yaml.safe_dump(version(2)) + "  oops: [\n")
    node.wait_problem(r"app\.yaml:\d+: is not valid YAML")
    node.write(version(2, name="Main_1"))
    node.wait_problem(r"app\.yaml:\d+: name: 'Main_1' is not a name")
    node.write(version(2, resource="tencent.com/rmda"))
    node.wait_problem(r"app\.yaml:\d+: .* did you mean 'tencent.com/rdma'")
    node.write(version(2, count=5))
    assert node.wait("app", "running", edit="it needs 5")["exit"] == 1
    # Only the kubelet knows this rule.
    node.write(version(2, ports=[{"containerPort": 99999}]))
    node.wait("app", "running", edit="the kubelet does not take it")
    assert node.jail.container_id("app") == running

    node.cut_power()
    node.start()
    node.wait("app", "running", edit="the kubelet does not take it")
    assert node.jail.in_pod("app", "true").returncode == 0
    assert "version 2" not in node.jail.logs("app")

    node.write(version(3, env=[{"name": "A", "value": "010"}], ports=[{"containerPort": 80}]))
    node.jail.wait_for_log("app", "version 3")
    assert node.wait("app", "running")["exit"] == 0
    assert node.devices("app") == devices and len(node.files()) == 1

    # Neither a comment nor another file name makes it another pod.
    running = node.jail.container_id("app")
    node.jail.sh(f"cd {node.source}; mv app.yaml new.yaml; echo '# remark' >>new.yaml")
    assert node.deploy("new.yaml").returncode == 0
    assert node.wait("app", "running")["static_pods"][0]["file"] == "new.yaml"
    node.daemon.stop()
    node.start_daemon()
    node.wait("app", "running")
    assert node.jail.container_id("app") == running


def test_after_a_reboot_each_container_has_the_devices_that_it_had(node: Standalone):
    # They come by their devices in an order that no policy would repeat.
    node.set_links("DOWN", 0, 1, 2)
    node.write(pod("a", SLEEP, {RDMA: 1}))
    node.start()
    node.wait("a", "running")
    node.set_links("ACTIVE", 1, 2)
    pair = [container(name, SLEEP, {RDMA: 1}) for name in ("one", "two")]
    node.write(pod("b", containers=pair))
    node.wait("b", "running")
    before = {name: node.devices(name) for name in "ab"}
    node.set_links("ACTIVE", 0)

    # The HCAs come back under other names, and a's link is late. Another HCA is free.
    node.cut_power()
    for old, new in ("mlx5_1", "x"), ("mlx5_2", "mlx5_1"), ("x", "mlx5_2"):
        node.host.rename_hca(old, new)
    node.set_links("DOWN", 3)
    # The kubelet keeps the last boot's grants until PodResources is asked, which can be late too.
    node.jail.sh("rm /run/kubelet")
    node.start_daemon(boot_hold=600)
    node.start_kubelet()
    node.wait("b", "waiting", "its last run")
    node.jail.sh(SHOW_POD_RESOURCES)
    node.wait("b", "running")
    node.wait("a", "waiting", "its own adapter mlx5_3")
    node.set_links("ACTIVE", 3)
    node.wait("a", "running")
    assert {name: node.devices(name) for name in "ab"} == before
    # An old ID that lived on in a new pod would shut out the HCA that has this name now.
    ids = {each["key"]: each["id"] for each in node.status()["devices"]}
    assert (ids["0000:11:00.0"], ids["0000:12:00.0"]) == ("mlx5_2", "mlx5_1")

    # One whose adapter stays away waits for it, since the spare can be on another network.
    node.cut_power()
    node.set_links("DOWN", 3)
    node.start()
    node.wait("b", "running")
    node.wait_problem(r"pod default/a waits: its own adapter mlx5_3 \(0000:13:00.0\)")
    assert "was not restarted: its own adapter" in node.jail.run("devwarden restart a").stderr
    assert not node.jail.pod_status("a") and not node.events()
    node.jail.sh("devwarden restart --move a")
    node.wait("a", "running")
    assert node.devices("a") == {"main": ["0000:10:00.0"]} and node.devices("b") == before["b"]
    moved = "it has moved from mlx5_3 (0000:13:00.0) to mlx5_0 (0000:10:00.0) of tencent.com/rdma"
    assert node.wait_event("pod_moved", "a")["reason"] == moved and moved in node.daemon.log

    # Where the config allows it, a pod moves by itself.
    node.cut_power()
    node.set_links("DOWN", 0)
    node.set_links("ACTIVE", 3)
    node.start_daemon(more='may_move = ["a"]')
    node.start_kubelet()
    node.wait("a", "running")
    node.wait("b", "running")
    assert {name: node.devices(name) for name in "ab"} == before
    node.jail.wait_for(lambda: len(node.events()) == 2, "the second move")


def test_an_empty_dir_lasts_as_long_as_its_manifest(node: Standalone):
    jail = node.jail
    init = container("init", "true", {RDMA: 1})
    user = {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000}
    app = with_empty_dir(
        pod("app", COUNT_STARTS, {RDMA: 1}, initContainers=[init], securityContext=user)
    )
    app["spec"]["volumes"] += {"name": "ram", "emptyDir": {"medium": "Memory"}}, {"name": "bare"}
    app["spec"]["containers"][0]["volumeMounts"] += (
        {"name": "ram", "mountPath": "/ram"},
        {"name": "bare", "mountPath": "/part", "subPath": "part"},
    )
    node.set_links("DOWN", 1, 2, 3)
    node.write(app)
    node.start()
    assert node.starts("app") == 1
    private = "mkdir -m 1700 /data/own; touch /data/own/file /ram/file /part/file"
    assert jail.in_pod("app", private).returncode == 0
    node.wait_kept(2)

    # The kubelet has removed what it had of the pod by the time that the link comes up.
    node.cut_power()
    node.set_links("DOWN", 0)
    node.start()
    jail.wait_for(lambda: not jail.sh("ls /var/lib/kubelet/pods"), "the kubelet to clean up")
    node.set_links("ACTIVE", 0)
    assert node.starts("app") == 2
    look = "touch /data/new; stat -c %u:%g /data/new; ls /part; ls /ram; grep /ram /proc/mounts"
    assert jail.in_pod("app", look).stdout.split()[:3] == ["1000:2000", "file", "tmpfs"]

    # Neither a remark nor a new daemon replaces the pod that has got its volumes back.
    running = jail.container_id("app")
    node.daemon.stop()
    jail.sh(f"echo '# remark' >>{node.source}/app.yaml")
    node.start_daemon()
    assert node.deploy("app").returncode == 0
    assert node.starts("app") == 2 and jail.container_id("app") == running

    node.set_links("DOWN", 0)
    jail.wait_healthy(RDMA, [])
    jail.stop_kubelet()
    node.start_kubelet()
    node.wait("app", "rejected")
    node.set_links("ACTIVE", 0)
    assert node.starts("app") == 3

    node.write(with_empty_dir(pod("app", f"echo edited; {COUNT_STARTS}", {RDMA: 1})))
    jail.wait_for_log("app", "edited")
    assert node.starts("app") == 1
    node.wait_kept(1)
    jail.sh(f"rm {node.source}/app.yaml")
    left = f"find {EMPTY_DIRS} /var/lib/kubelet/pods -mindepth 1"
    jail.wait_for(lambda: not jail.sh(left), "the volumes to be deleted")


def test_a_pod_without_devices_keeps_its_empty_dir_whatever_becomes_of_its_file(node: Standalone):
    names = "same", "renamed", "broken"
    for name in names:
        node.write(with_empty_dir(pod(name, COUNT_STARTS)))
    node.start()
    assert [node.starts(name) for name in names] == [1, 1, 1]
    node.jail.sh(f"cd {node.source}; mv renamed.yaml new.yaml; echo '[' >>broken.yaml")
    node.write(with_empty_dir(pod("same", "true", hostname="Not_a_name")))
    node.wait_kept(3)

    # The daemon is late, so the unit publishes each pod's last good manifest.
    node.cut_power()
    node.run_unit()
    node.start_kubelet()
    for name in names:
        node.jail.wait_running(name)
    node.write(with_empty_dir(pod("same", COUNT_STARTS)))
    node.start_daemon()
    assert [node.starts(name) for name in names] == [2, 2, 2]


def test_the_documented_set_up_shows_pods_only_to_a_client_with_the_key(node: Standalone):
    def check() -> str:
        config = f"--config {jail.dir}/etc/devwarden.toml --host-root {node.host.root}"
        return jail.run(f"devwarden check --json {config}").stdout

    def ask_without_certificate() -> str:
        request = r"printf 'GET /pods HTTP/1.0\r\n\r\n'"
        return jail.run(f"{request} | openssl s_client -quiet -connect 127.0.0.1:10250").stdout

    jail = node.jail
    node.write(pod("app", SLEEP, {RDMA: 1}))
    node.start_daemon(address="127.0.0.1:10255")
    node.start_kubelet()
    node.wait("app", "running")
    running = jail.container_id("app")
    assert "any local user can read every pod's env" in check()

    page = (CHECKOUT / "docs/standalone-kubelet.md").read_text()
    page = page.replace("/etc/devwarden", f"{node.host.root}/etc/devwarden")
    command, config, *_ = re.findall(r"(?s)```\w+\n(.*?)```", page)
    jail.sh(command)
    assert jail.sh(f"stat -c %a {node.host.root}/etc/devwarden/kubelet.pem") == "600"
    settings = yaml.safe_load(config)
    del settings["staticPodPath"], settings["cgroupDriver"]
    node.daemon.stop()
    node.start_daemon()
    jail.stop_kubelet()
    # None leaves the rig's own settings at the kubelet's defaults.
    node.start_kubelet(**{"enableServer": None, "readOnlyPort": None} | settings)
    node.wait("app", "running")
    node.write(pod("greedy", SLEEP, nodeSelector={"no": "such"}))
    node.wait("greedy", "rejected", "NodeAffinity")
    assert re.search(rf"{running} +\d+ +RUNNING", jail.sh(f"{CTR} tasks list"))
    assert not jail.pod_status("app") and "401 Unauthorized" in ask_without_certificate()
    findings = [f for f in json.loads(check())["findings"] if f["subject"] == "static pods"]
    assert [each["level"] for each in findings] == ["ok"]


def test_a_pod_waits_for_another_plugins_resource(node: Standalone):
    node.write(pod("app", SLEEP, {"example.com/foreign": 1}))
    node.start()
    node.wait("app", "waiting", "no plugin offers example.com/foreign")
    # A second daemon is as good as any other plugin.
    other = HostTree(node.jail.dir / "other")
    other.add_cpus()
    node.jail.write("/run/other/pools.yaml", "pools: {exclusive: {cpus: 1}}")
    settings = '[cpu]\npool_files = "pools.yaml"\nresource_prefix = "example.com"\n'
    node.jail.write("/run/other/config.toml", settings)
    node.write(pod("app", SLEEP, {"example.com/exclusive": 1}))
    node.write(pod("more", SLEEP, {"example.com/exclusive": 1}))
    node.wait("more", "waiting", "no plugin offers")
    folders = "--run-dir /run/other --state-dir /run/other/state --config /run/other/config.toml"
    node.jail.spawn("devwarden", "run", "--host-root", other.root, *folders.split())
    node.wait("app", "running")
    node.wait("more", "waiting", "1 Healthy, 0 free")


def test_pods_of_an_earlier_release_run_on_and_a_closed_port_only_blinds(node: Standalone):
    node.start_daemon(address="")
    node.start_kubelet()
    node.jail.wait_healthy(RDMA, [f"mlx5_{number}" for number in range(4)])
    node.daemon.stop()
    # Like a database, it takes its volume for itself. It ends when it is told to.
    script = "chown 70 /data; chmod 700 /data; echo start | tee -a /data/starts /part/starts"
    old = with_empty_dir(pod("old", f"{script}; until rm /data/end; do sleep 1; done", {RDMA: 1}))
    part = {"name": "data", "mountPath": "/part", "subPath": "part"}
    old["spec"]["containers"][0]["volumeMounts"].append(part)
    text = json.dumps(old, indent="\t").replace("\n", "\r\n")
    node.jail.sh("rm -r /var/lib/devwarden")
    node.jail.devwarden("[[rdma]]\n", "--host-root", node.host.root)
    node.jail.wait_registered(RDMA)
    for folder in (node.source, node.published):
        node.jail.write(f"{folder}/old.json", text)
    node.jail.wait_running("old")
    node.jail.wait_for_log("old", "start")
    running = node.jail.container_id("old")
    node.jail.processes[-1].stop()

    node.start_daemon(address="")
    node.write(pod("new", SLEEP, {RDMA: 3}))
    assert node.wait("new", "published")["exit"] == 0
    node.jail.wait_running("new")
    assert node.jail.container_id("old") == running
    assert node.files() == ["default_new.json", "old.json"]

    def wait_starts(count: int) -> None:
        files = f"cat {EMPTY_DIRS}/*/data/data/starts {EMPTY_DIRS}/*/data/data/part/starts"
        node.jail.wait_for(lambda: node.jail.sh(files).count("start") == 2 * count, "the count")

    # Its volume is moved while it runs. A new kubelet and a new container find it there.
    node.wait_kept(1)
    node.jail.stop_kubelet()
    node.start_kubelet()
    node.jail.wait_running("old")
    assert node.jail.container_id("old") == running
    assert node.jail.in_pod("old", "touch /data/end").returncode == 0
    wait_starts(2)
    node.cut_power()
    node.start_daemon(address="")
    node.start_kubelet()
    wait_starts(3)
