"""Joint placement under a real kubelet, and what it assumes of that kubelet."""

import json

import pytest

from tests.kit.host import HostTree
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.rigs.jail import Jail
from tests.rigs.node import CHECKPOINT, container, pod

JOB = {GPU: 2, HCA: 2, CPU: 8}
STAY = "exec sleep 1d"
# Notes each call for advice and each grant, with the checkpoint's stamp at that moment.
TRACE = """
import json
from devwarden.supervisor.placement.placer import Placer

def traced(kind, method, describe):
    def call(self, *arguments):
        with open("/run/trace", "a") as file:
            print(json.dumps({"call": kind, **describe(*arguments)}), file=file)
        return method(self, *arguments)
    return call

def at(snapshot, *rest):
    return {"resource": snapshot.resource.name, "stamp": str(rest[-2])}

Placer.advise = traced("advise", Placer.advise, at)
Placer.granted = traced("grant", Placer.granted, at)
Placer.advise = traced("offer", Placer.advise, lambda _, free, *rest: {"free": list(free)})
"""


def serve(jail: Jail, policy: str = "none") -> Machine:
    """Eight GPUs, each under a switch with an HCA, and 46 CPUs on each of two NUMA nodes."""
    machine = Machine(jail.dir, HostTree(jail.dir / "host"), switches_xml())
    jail.lend_nodes(machine.host.nodes)
    jail.show_two_numa_nodes()
    jail.restart_kubelet(topologyManagerPolicy=policy)
    config = f'{machine.config}kubelet_root = "/var/lib/kubelet"\n[health]\ninterval = 0.2'
    jail.devwarden(config, "--host-root", machine.host.root, env=machine.driver.env)
    for resource, spots in machine.spots.items():
        jail.wait_healthy(resource, list(spots))
    return machine


def entries(jail: Jail) -> list[dict]:
    return json.loads(jail.sh(f"cat {CHECKPOINT}"))["Data"]["PodDeviceEntries"] or []


def run(jail: Jail, name: str, limits: dict[str, int]) -> dict[str, list[str]]:
    """The IDs that the kubelet has recorded for the pod, by resource."""
    jail.publish(pod(name, containers=[container(name, STAY, limits)]))
    jail.wait_running(name)
    own = (entry for entry in entries(jail) if entry["ContainerName"] == name)
    return {e["ResourceName"]: [i for ids in e["DeviceIDs"].values() for i in ids] for e in own}


@pytest.mark.parametrize("policy", ["none", "best-effort"])
def test_jobs_come_out_aligned_among_other_pods(jail: Jail, policy):
    machine = serve(jail, policy)
    run(jail, "one-gpu", {GPU: 1})
    run(jail, "one-hca", {HCA: 1})
    run(jail, "cpus", {CPU: 6})
    # Enough turns for each resource to come first, as a rule.
    for turn in range(4):
        jobs = [f"job{turn}-{n}" for n in range(3)]
        for name in jobs:
            given = run(jail, name, JOB)
            assert machine.is_aligned(given), given
        layouts = json.loads(jail.run("devwarden status --json").stdout)["containers"]
        shown = {(c["spread"], c["aligned"]) for c in layouts if c["container"] in jobs}
        assert shown == {("numa", True)}
        jail.withdraw(*jobs)
        jail.run("devwarden status")  # It asks PodResources, as the daemon does every 10 s.
    assert f"its policy {policy} " in jail.sh(
        f"devwarden check --config {jail.dir}/etc/*.toml --host-root {machine.host.root} || true",
    )

    jail.withdraw()
    jail.run("devwarden status")
    given = run(jail, "whole", {GPU: 8, HCA: 8, CPU: 64})
    assert [machine.spots[CPU][cpu].numa for cpu in given[CPU]].count(0) == 32


def test_single_numa_node_uses_both_nodes_and_rejects_a_whole_node_job(jail: Jail):
    machine = serve(jail, "single-numa-node")
    jail.publish(pod("whole", STAY, {GPU: 8, HCA: 8}))
    jail.wait_for(lambda: jail.pod_status("whole").get("reason") == "TopologyAffinityError", "no")
    halves = [run(jail, name, {GPU: 3, HCA: 3}) for name in ("left", "right")]
    assert all(map(machine.is_aligned, halves))
    assert machine.nodes(halves[0]) != machine.nodes(halves[1])


def test_what_is_assumed_of_the_kubelets_calls_and_its_checkpoint(jail: Jail):
    def calls(*kinds: str) -> list[dict]:
        lines = jail.sh("cat /run/trace").splitlines()
        return [call for call in map(json.loads, lines) if call["call"] in kinds]

    def stamp() -> str:
        return jail.sh(f"stat -c '%i %z' {CHECKPOINT}")

    jail.write(f"{jail.dir}/python/sitecustomize.py", TRACE)
    machine, small = serve(jail), {GPU: 1, HCA: 1, CPU: 2}
    for name in ("a", "b", "c"):
        jail.publish(pod(name, containers=[container(each, STAY, small) for each in "xy"]))
    for name in ("a", "b", "c"):
        jail.wait_running(name)

    # One container at a time, one resource at a time, and a new checkpoint only between containers.
    found = calls("advise", "grant")
    assert [call["call"] for call in found] == ["advise", "grant"] * 18
    assert [call["resource"] for call in found[::2]] == [call["resource"] for call in found[1::2]]
    sixes = [found[start : start + 6] for start in range(0, 36, 6)]
    assert all({call["resource"] for call in six} == set(small) for six in sixes)
    assert all(len({call["stamp"] for call in six}) == 1 for six in sixes)
    assert len({six[0]["stamp"] for six in sixes}) == 6

    # Any list makes a new one too.
    before = stamp()
    jail.sh(f"devwarden drain {jail.healthy(CPU)[-1]}")
    jail.wait_for(lambda: stamp() != before, "a new checkpoint")

    # It keeps a pod that has ended, whose IDs are on offer in the next call.
    before = stamp()
    jail.withdraw("a", "b", "c")
    assert stamp() == before and len(entries(jail)) == 18
    jail.sh(": >/run/trace")
    reuse = {"initContainers": [container("init", "true", {GPU: 1})]}
    jail.publish(pod("later", STAY, {GPU: 1}, **reuse))
    jail.wait_running("later")
    assert sorted(calls("offer")[0]["free"]) == sorted(machine.gpus)
    assert len(entries(jail)) == 2

    # A container that reuses an init container's device is granted it without advice.
    assert [call["call"] for call in calls("advise", "grant")] == ["advise", "grant", "grant"]
