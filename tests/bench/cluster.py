"""What DRA and [cluster] cost, beside a stand-in API server."""

import sys
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.bench.nodes import EXCLUSIVE, LARGE, RDMA, WORST_CASE, node
from tests.kit.dra import stand_in_cluster
from tests.kit.host import put
from tests.rigs.waiting import wait_for


@contextmanager
def in_a_cluster(devices, **size):
    """It is started with every HCA and exclusive CPU in the slices."""
    with node(**size) as n, stand_in_cluster(n.folder, n.kubelet) as cluster:
        tables = f"{n.daemon.config.read_text()}{cluster.config(RDMA, EXCLUSIVE)}[cluster]"
        put(n.daemon.config, tables)
        n.kubelet.start()
        stopwatch = [sys.executable, Path(__file__).with_name("stopwatch.py")] if size else []
        n.daemon.start(prefix=stopwatch, env={"TURNS": str(n.folder / "turns")})
        until_offered(cluster, devices)
        yield n, cluster


def until_offered(cluster, count):
    """Return the milliseconds that it took."""
    started = time.perf_counter()
    wait_for(lambda: len(cluster.api.devices()) == count, f"{count} devices", every=0.002)
    return (time.perf_counter() - started) * 1000


def dra():
    with in_a_cluster(28) as (n, cluster):
        time.sleep(3)
        before = len(cluster.api.requests)
        cpu, _, lines = n.idle()
        yield (
            "DRA: requests made and lines logged while idle",
            len(cluster.api.requests) - before + lines,
            0,
        )
        yield "DRA: idle CPU, % of one core", cpu, 1
        yield f"DRA: memory, PSS of all {len(n.processes())} processes, MiB", n.pss_mib(), 180
        prepared, restored = [], []
        for turn in range(15):
            cluster.allocate(name := f"job{turn}", hca="pci-0000-10-00-0", cpus="cpu60 cpu61")
            cluster.add_pod(name, name)
            started = time.perf_counter()
            assert cluster.prepare(name) == ""
            prepared.append((time.perf_counter() - started) * 1000)
            cluster.unprepare(name)
            with cluster.api.lock:
                cluster.api.slices.clear()
            restored.append(until_offered(cluster, 28))
            time.sleep(0.3)
        yield "DRA: Prepare, median, ms", median(prepared), 100
        yield "DRA: deleted slices are back, median, ms", median(restored), 200
    with in_a_cluster(1240, **LARGE) as (n, cluster):
        time.sleep(3)
        (n.folder / "turns").write_text("")
        before = len(cluster.api.writes())
        for card in range(4):
            n.host.set_state(f"mlx5_{card}", "DOWN")
            until_offered(cluster, 1240 - 65 * (card + 1))
        writes = [each for each in cluster.api.writes()[before:] if "resourceslices" in each]
        yield "DRA, large node: slices written for a PF with 64 VFs, of 20", len(writes) / 4, 3
        turns = map(float, (n.folder / "turns").read_text().split())
        yield "DRA, large node: longest turn of the event loop, ms", max(turns), WORST_CASE


def many_claims():
    """The node has as many pods as a kubelet allows by default, and they hold most of its VFs."""
    with in_a_cluster(1240, **LARGE) as (_, cluster):
        hcas = [name for name in cluster.api.devices() if name.startswith("pci")]
        prepared = []
        for turn in range(110):
            cluster.allocate(name := f"job{turn}", hca=" ".join(hcas[8 * turn : 8 * turn + 8]))
            cluster.add_pod(name, name)
            started = time.perf_counter()
            assert cluster.prepare(name) == ""
            prepared.append((time.perf_counter() - started) * 1000)
            time.sleep(0.2)
        figure = "DRA, large node: Prepare beside 100 claims of 8 VFs, median, ms"
        yield figure, median(prepared[100:]), WORST_CASE
