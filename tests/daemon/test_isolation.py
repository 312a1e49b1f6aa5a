"""The audit of exclusive CPUs, and the daemon with the isolation service, on a host tree.

Tasks, systemd and irqbalance are in tests/guest/test_isolation.py.
"""

import json
import subprocess
import sys

import pytest

from devwarden.proto import isolation
from devwarden.proto.files.checkpoint import NAME as CHECKPOINT
from tests.kit.host import put
from tests.kit.runtime import Runtime, checkpoint
from tests.rigs.waiting import wait_for

EXCLUSIVE = "cmss.cn/exclusive"
MASKS = {
    "proc/irq/9/smp_affinity": "ff,ffffffff",
    "proc/irq/10/smp_affinity": "00,00000020",
    "proc/irq/default_smp_affinity": "ff,ffffffff",
    "sys/devices/virtual/workqueue/cpumask": "00,000000ff",
}


class Node:
    def __init__(self, daemon, host, folder):
        self.daemon, self.root, self.pools = daemon, host.root, folder / "pools.yaml"
        self.service, self.runtime = None, Runtime(folder)
        self.runtime.serve_cri()
        host.add_cpus(40, threads=1)
        put(self.root / "sys/fs/cgroup/cgroup.controllers", "cpuset cpu")
        for path, mask in MASKS.items():
            put(self.root / path, mask)
        (self.root / "run").mkdir()
        (self.root / "run/devwarden").symlink_to(daemon.run_dir)
        self.sell("4-7")

    def sell(self, cpus):
        put(self.pools, f"pools: {{default: {{cpus: 1}}, exclusive: {{cpus: '{cpus}'}}}}")

    def config(self, isolate):
        return f"""
            [cpu]
            pool_files = "{self.pools}"
            pinning = "cri"
            cri_socket = "{self.runtime.cri_socket}"
            isolate = {isolate}
        """

    def start_service(self):
        """As devwarden-isolation.path does."""
        wait_for((self.daemon.run_dir / isolation.ORDER).exists, "the order")
        command = [sys.executable, "-m", "devwarden.workers.cpu.isolation", self.root]
        self.service = subprocess.Popen(command)

    def masks(self):
        texts = ((self.root / path).read_text() for path in MASKS)
        return [int(text.replace(",", "") or "0", 16) for text in texts]

    def wait_masks(self, *masks):
        wait_for(lambda: self.masks() == list(masks), f"the masks {list(map(hex, masks))}")


@pytest.fixture
def node(daemon, host, folder):
    node = Node(daemon, host, folder)
    yield node
    node.runtime.stop_serving()
    if node.service:
        node.service.kill()
        node.service.wait()


def warnings(daemon, *subjects):
    findings = json.loads(daemon.cli("check", "--json").stdout)["findings"]
    ours = (f for f in findings if f["subject"] in subjects and f["level"] == "warning")
    return [f"{finding['message']}: {finding['fix']}" for finding in ours]


def test_check_warns_of_pools_that_cannot_be_exclusive(daemon, host, folder):
    host.add_cpus(16)
    daemon.configure(f'[cpu]\npool_files = "{folder}/p.yaml"\npinning = "off"')
    put(folder / "p.yaml", "pools: {exclusive: {cpus: '0,2,3,8'}, shared: {cpus: 10}}")
    zero, with_host, with_pool = warnings(daemon, "pool exclusive", "CPU pools")
    assert "sells CPU 0" in zero and "with the host, which has their threads 11:" in with_host
    assert "with pool shared, which has their threads 10:" in with_pool
    put(folder / "p.yaml", "pools: {exclusive: {cpus: 0-15}}")
    assert "every CPU is in an exclusive pool" in warnings(daemon, "CPU pools")[0]
    put(folder / "p.yaml", "pools: {exclusive: {cpus: '2,10'}, default: {cpus: '0,8'}}")
    assert warnings(daemon, "pool exclusive", "CPU pools") == []


def test_check_names_what_runs_on_exclusive_cpus_with_both_fixes(daemon, node):
    daemon.configure(node.config("false"))
    irqs, workqueues = warnings(daemon, "CPU isolation")
    assert "IRQs 9-10 can" in irqs and "isolate = true, or boot with irqaffinity=0-3,8-39" in irqs
    assert "workqueue.unbound_cpus=0-3,8-39" in workqueues


def test_it_follows_pools_and_holders_through_restarts_and_is_undone(daemon, kubelet, node):
    before = node.masks()
    daemon.start(node.config("true"))
    node.start_service()
    node.wait_masks(0xFFFFFFFF0F, 0xFFFFFFFF0F, 0xFFFFFFFF0F, 0x0F)
    assert warnings(daemon, "CPU isolation") == []

    held = "app", "main", EXCLUSIVE, ["4"], {"EXCLUSIVE_CPUS": "4"}
    kubelet.allocate(EXCLUSIVE, 4)
    put(f"{kubelet.folder}/{CHECKPOINT}", checkpoint(held).decode())
    box = node.runtime.run("app")
    wait_for(lambda: box.cpus == "4", "the pod to be pinned")
    node.sell("6-7,39")
    node.wait_masks(0x7FFFFFFF2F, 0x20, 0x7FFFFFFF2F, 0x2F)

    order = (daemon.run_dir / isolation.ORDER).stat()
    daemon.stop()
    node.service.kill()
    node.service.wait()
    node.start_service()
    daemon.start()
    kubelet.expect(EXCLUSIVE, [6, 7, 39], [4])
    assert (daemon.run_dir / isolation.ORDER).stat().st_mtime_ns == order.st_mtime_ns

    daemon.reload(node.config("false"))
    assert node.service.wait(30) == 0 and node.masks() == before


def test_a_broken_pool_file_lets_nothing_onto_the_cpus(daemon, kubelet, node):
    daemon.start(node.config("true"))
    kubelet.expect(EXCLUSIVE, range(4, 8))
    put(node.pools, "pools: [")
    daemon.stop()
    (daemon.run_dir / isolation.ORDER).unlink(missing_ok=True)  # As a reboot does.
    daemon.start().wait_log("pools.yaml")
    node.start_service()
    node.wait_masks(0xFFFFFFFF0F, 0xFFFFFFFF0F, 0xFFFFFFFF0F, 0x0F)


def test_what_the_service_cannot_do_is_a_problem_of_the_daemons(daemon, node):
    put(node.pools, "pools: {exclusive: {cpus: 0-39}}")
    before = node.masks()
    daemon.start(node.config("true"))
    node.start_service()
    daemon.wait_problem("isolation", "leave one to the host")
    assert node.masks() == before
    node.sell("4-7")
    wait_for(lambda: not daemon.problems("isolation"), "the problem to go")
