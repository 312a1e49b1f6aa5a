"""Each function yields figures: a name, what was measured, and the most that it may be."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from pathlib import Path
from statistics import median, quantiles

from devwarden.proto import control
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.cli.fake_kubelet import Plugin
from tests.bench.cluster import dra, many_claims
from tests.bench.growth import admission, history
from tests.bench.net import idle_with_network_functions
from tests.bench.nodes import (
    EXCLUSIVE,
    LARGE,
    RDMA,
    SHARED,
    WORST_CASE,
    baseline_env,
    idle_side_by_side,
    node,
)
from tests.bench.placement import aligned, preference
from tests.kit.host import block, put
from tests.kit.nvml import NvidiaDriver

CALLS = 4000
# A cost may be this many times the baseline's.
NO_WORSE = 1.15
HALF = {part: count // 2 for part, count in LARGE.items()}


@contextmanager
def helper(name, *arguments):
    """Run one of the scripts beside this file, and wait for its first line."""
    command = [sys.executable, Path(__file__).with_name(name), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - started) * 1000


def request_for(device_id):
    return api.AllocateRequest(containers=[api.DeviceIds(ids=[device_id])]).SerializeToString()


def allocate_method(plugin):
    return plugin.channel.unary_unary("/v1beta1.DevicePlugin/Allocate")


def allocate():
    with node() as n, node() as old:
        n.start()
        old.start(env=baseline_env())
        ours, theirs = (allocate_method(each.kubelet.plugin(RDMA)) for each in (n, old))
        requests = [request_for(f"mlx5_{i}") for i in range(8)]
        with helper("floor.py", n.folder / "floor", ours(requests[0]).hex()):
            floor = allocate_method(Plugin(n.folder / "floor"))
            times = {ours: [], theirs: [], floor: []}
            for _ in range(CALLS // 100):  # In turns, so that all meet the same noise.
                for call, taken in times.items():
                    taken += [timed(call, requests[i % 8]) for i in range(100)]
        a, b, c = map(median, times.values())
        yield f"Allocate, median, x the floor ({a:.3f} / {c:.3f} ms)", a / c, 1.5
        yield f"Allocate, median, x the baseline ({a:.3f} / {b:.3f} ms)", a / b, NO_WORSE


def allocate_under_faults():
    def p99(seconds):
        taken, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            taken.append(timed(call, request))
        return quantiles(taken, n=100)[98]

    def crash_again_and_again():
        while not done.wait(0.25):
            for worker in n.daemon.status()["workers"]:
                if worker["name"] in crashing and worker["pid"]:
                    with suppress(ProcessLookupError):
                        os.kill(worker["pid"], signal.SIGKILL)

    with node() as n:
        n.start()
        call, request = allocate_method(n.kubelet.plugin(RDMA)), request_for("mlx5_7")
        at_rest = p99(8)
        crashing, done = [f"rdma/0000:{bus:02x}:00" for bus in (22, 24, 26)], threading.Event()
        for card in range(3):
            block(n.host.port(f"mlx5_{card}") / "state")
        crasher = threading.Thread(target=crash_again_and_again)
        crasher.start()
        troubled = p99(8)
        done.set()
        crasher.join()
        name = (
            f"Allocate p99, 6 of 13 workers failing, x at rest ({troubled:.2f} / {at_rest:.2f} ms)"
        )
        yield name, troubled / at_rest, 2


def start():
    with node() as n:
        ours, theirs, floor = [], [], []
        for _ in range(41):
            started = time.monotonic()
            with helper("floor.py", n.folder / "floor", ""):
                Plugin(n.folder / "floor").call("Allocate")
                floor.append(time.monotonic() - started)
            ours.append(n.start())
            theirs.append(n.start(env=baseline_env()))
            n.daemon.stop()
        for name, other, limit in ("floor", floor, 4), ("baseline", theirs, NO_WORSE):
            times = f"{median(ours) * 1000:.0f} / {median(other) * 1000:.0f} ms"
            # The machine's speed drifts, so a start is compared only with the one beside it.
            ratio = median(a / b for a, b in zip(ours, other, strict=True))
            yield f"Start to every resource listed, x the {name} ({times})", ratio, limit


def large_start():
    with node(**HALF) as half, node(**LARGE) as whole:
        small, large = [], []
        for _ in range(15):
            for n, taken in (half, small), (whole, large):
                taken.append(n.start())
                n.daemon.stop()
    times = f"{median(large):.2f} / {median(small):.2f}"
    ratio = median(a / b for a, b in zip(large, small, strict=True))
    yield f"Large node, x one of half its size: start, s ({times})", ratio, 2


def restart():
    """From the end of the first stream until every resource has Healthy devices again."""

    def gap(n, resources, **how):
        old = [n.kubelet.plugin(name) for name in resources]
        n.daemon.process.terminate()
        n.kubelet.wait(lambda: any(plugin.ended for plugin in old), "a stream to end")
        ended = time.monotonic()
        n.daemon.process.wait()
        n.daemon.start(**how)
        n.kubelet.wait(lambda: all(plugin.ended for plugin in old), "every stream to end")
        return max(healthy_at(n.kubelet, name) for name in resources) - ended

    def healthy_at(kubelet, resource):
        def first():
            lists = kubelet.plugins[resource].lists if kubelet.live(resource) else ()
            return next((at for at, m in lists if m.devices[-1].health == "Healthy"), None)

        return kubelet.wait(first, f"{resource} to be Healthy")

    with node() as cold, node() as plain, node() as gpus:
        driver = NvidiaDriver(gpus.folder / "nvml", gpus.host.root)
        for _ in range(8):
            driver.add()
        put(gpus.daemon.config, f"{gpus.daemon.config.read_text()}[nvidia]")
        plain.start()
        gpus.start(env=driver.env)
        time.sleep(3)
        put(driver.folder / "slow", 15)
        resources, starts, gaps, slow_gaps = (RDMA, EXCLUSIVE, SHARED), [], [], []
        for _ in range(15):  # In turns, each once the last has come to rest.
            starts.append(cold.start())
            cold.daemon.stop()
            gaps.append(gap(plain, resources))
            time.sleep(0.5)
            slow_gaps.append(gap(gpus, (*resources, "nvidia.com/gpu"), env=driver.env))
            time.sleep(1)
    ours = median(starts) * 1000
    for name, taken in ("", gaps), (" with 8 GPUs that take 15 s to open", slow_gaps):
        away = median(taken) * 1000
        yield (
            f"Restart{name}: no devices, x our start ({away:.0f} / {ours:.0f} ms)",
            away / ours,
            1.5,
        )


def kubelet_restart():
    with node() as n:
        n.start()
        taken = []
        for _ in range(21):
            n.kubelet.stop()
            time.sleep(0.3)
            started = time.monotonic()
            n.kubelet.start()
            taken.append(n.listed() - started)
        yield (
            "Kubelet restart to the first list of all three resources, median, ms",
            median(taken) * 1000,
            50,
        )


def faults():
    def fail(card, wake=lambda: None):
        seen = len(plugin.lists)
        n.host.set_state(f"mlx5_{card}", "DOWN")
        wake()
        started = time.monotonic()
        n.kubelet.wait(lambda: len(plugin.lists) > seen, "the fault")
        return (plugin.lists[seen][0] - started) * 1000

    def after_waking(card):
        pid = n.daemon.worker_pid(f"rdma/0000:{16 + 2 * card:02x}:00")
        os.kill(pid, signal.SIGSTOP)
        time.sleep(1.3)
        return fail(card, lambda: os.kill(pid, signal.SIGCONT))

    def by_poll(card):
        # The worst moment: polls fall on whole seconds of the monotonic clock.
        time.sleep(1.01 - time.monotonic() % 1)
        return fail(card)

    with node() as n:
        for name, measure, limit in (
            ("the worker wakes", after_waking, WORST_CASE),
            ("a poll", by_poll, 1000 + WORST_CASE),
        ):
            for card in range(8):
                n.host.set_state(f"mlx5_{card}", "ACTIVE")
            n.start()
            plugin = n.kubelet.plugin(RDMA)
            yield (
                f"Fault to kubelet, just after {name}, worst of 8, ms",
                max(map(measure, range(8))),
                limit,
            )
            n.daemon.stop()


def footprint():
    with node() as n, node() as old:
        # Both share the same libraries while they run together.
        n.start()
        old.start(env=baseline_env())
        cpu, lists, lines = n.idle()
        ratio = n.pss_mib() / old.pss_mib()
        old.daemon.stop()
        memory, processes = n.pss_mib(), len(n.processes())
    yield f"Memory, PSS of all {processes} processes, MiB", memory, 120
    yield "Memory, x the baseline", ratio, NO_WORSE
    with node(adapters=24) as n:
        n.start()
        time.sleep(10)
        yield "Memory for each further worker, MiB", (n.pss_mib() - memory) / 16, 5
    yield "Idle CPU, % of one core", cpu, 1
    yield "Lists sent and lines logged while idle", lists + lines, 0


def idle():
    """Equal daemons differ by up to a quarter at so low a cost, so four of each are compared."""
    is_old = [False, True, True, False] * 2
    with ExitStack() as stack:
        nodes = [stack.enter_context(node()) for _ in is_old]
        for n, old in zip(nodes, is_old, strict=True):
            n.start(env=baseline_env() if old else {})
        costs = [cpu for cpu, _, _ in idle_side_by_side(*nodes)]
    theirs = sum(compress(costs, is_old))
    yield "Idle CPU, x the baseline", (sum(costs) - theirs) / theirs, NO_WORSE


def _preferences(n):
    for resource, size in ((RDMA, 8), (EXCLUSIVE, 33), (SHARED, 1500)):
        plugin, request = n.kubelet.plugin(resource), api.PreferredAllocationRequest()
        ids = list(plugin.health())
        random.Random(1).shuffle(ids)
        request.containers.add(available=ids, must_include=ids[:1], size=size)
        encoded = request.SerializeToString()
        yield max(timed(plugin.call, "GetPreferredAllocation", encoded) for _ in range(5))


def _stir(n):
    """Everything that makes the supervisor work: faults, a resized pool, status, a reload."""
    for card in range(16):
        n.host.set_state(f"mlx5_{card}" if card % 4 else f"vf{card}_0", "DOWN")
    n.host.set_online(280, False)
    n.kubelet.wait(lambda: len(n.kubelet.plugin(SHARED).lists) > 1, "a smaller shared pool")
    for _ in range(3):
        control.ask(str(n.daemon.run_dir), control.Request("status"))
    put(n.daemon.config, n.daemon.config.read_text().replace("[[rdma]]", "[[rdma]]\nslots = 2"))
    n.daemon.process.send_signal(signal.SIGHUP)
    n.kubelet.wait(lambda: len(n.kubelet.plugin(RDMA).health()) == 2080, "the reload")


def scale():
    def costs(n, size):
        """Yield idle CPU against the baseline's, and return idle CPU and memory."""
        n.start()
        with node(**size) as old:
            old.start(env=baseline_env())
            (cpu, _, _), (old_cpu, _, _) = idle_side_by_side(n, old)
        name = f"Idle CPU with {size['vfs']} VFs, x the baseline ({cpu:.1f} / {old_cpu:.1f}%)"
        yield name, cpu / old_cpu, NO_WORSE
        return cpu, n.pss_mib()

    with node(**HALF) as n:
        half = yield from costs(n, HALF)
    with node(**LARGE) as n:
        whole = yield from costs(n, LARGE)
        for name, small, large in zip(("idle CPU, %", "memory, MiB"), half, whole, strict=True):
            yield (
                f"Large node, x one of half its size: {name} ({large:.1f} / {small:.1f})",
                large / small,
                2,
            )
        turns, stopwatch = n.folder / "turns", Path(__file__).with_name("stopwatch.py")
        n.start(prefix=[sys.executable, stopwatch], env={"TURNS": str(turns)})
        turns.write_text("")
        with helper("pinger.py", n.kubelet.plugin(EXCLUSIVE).path) as pinger:
            slowest = max(_preferences(n))
            _stir(n)
            waited = float(pinger.communicate()[0]) * 1000
        yield "Large node: GetPreferredAllocation, worst, ms", slowest, WORST_CASE
        held = max(map(float, turns.read_text().split()))
        yield "Large node: longest turn of the event loop, ms", held, WORST_CASE
        yield "Large node: slowest small RPC meanwhile, ms", waited, WORST_CASE


def network_functions():
    ours, old = idle_with_network_functions()
    name = "Idle CPU with 1024 network functions, x the baseline's with RDMA VFs"
    yield f"{name} ({ours:.1f} / {old:.1f}%)", ours / old, NO_WORSE


ALL = (
    allocate,
    allocate_under_faults,
    kubelet_restart,
    faults,
    start,
    large_start,
    restart,
    footprint,
    idle,
    scale,
    network_functions,
    history,
    admission,
    aligned,
    preference,
    dra,
    many_claims,
)
