"""What must hold during the chaos, and after it."""

import os
import threading
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

import grpc

from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.processes.worker import MAX_BACKOFF
from tests.chaos.world import HEALTH, SHARED, STEADY
from tests.kit.daemon import descendants

RPC_LIMIT = 1.0
SETTLE_LIMIT = HEALTH["deadline"] + MAX_BACKOFF + HEALTH["recover_after"]
# A worker that found inotify exhausted, or that sees a folder come, differs by a descriptor.
ALLOWED_GROWTH = {"processes": 0, "sockets": 0, "descriptors": 10, "MiB": 40}


class Broken(Exception):
    pass


def _live(kubelet):
    return {name: plugin for name in list(kubelet.plugins) if (plugin := kubelet.live(name))}


def _healthy(message):
    return {device.id for device in message.devices if device.health == "Healthy"}


def _healthy_now(plugin):
    stream = plugin.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"", RPC_LIMIT)
    try:
        return _healthy(api.ListAndWatchResponse.FromString(next(stream)))
    finally:
        stream.cancel()


class Watchman(threading.Thread):
    """Calls the daemon without pause, and looks for devices that are offered twice."""

    def __init__(self, world):
        super().__init__(daemon=True)
        self.kubelet, self.done = world.kubelet, threading.Event()
        self.broken, self.calls, self.slowest = "", 0, 0.0

    def run(self):
        while not (self.done.wait(0.01) or self.broken):
            plugins = _live(self.kubelet)
            for name, plugin in plugins.items():
                del plugin.lists[:-1]
                self._guarded(self._call, name, plugin)
            for pair in combinations(sorted(plugins.keys() - {SHARED}), 2):
                self._guarded(self._compare, {name: plugins[name] for name in pair})

    def _guarded(self, check, *arguments):
        try:
            check(*arguments)
        except (ValueError, StopIteration):
            pass  # The kubelet has been stopped under the call.
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self.broken = f"an RPC took over {RPC_LIMIT:g} s"

    def _call(self, name, plugin):
        # A grant pins its device to its resource for a while, so only ask where none moves.
        method, request = "GetPreferredAllocation", api.PreferredAllocationRequest()
        if device_id := {STEADY: "mlx5_0", SHARED: "0"}.get(name):
            method = "Allocate"
            request = api.AllocateRequest(containers=[api.DeviceIds(ids=[device_id])])
        started = time.monotonic()
        try:
            plugin.call(method, request.SerializeToString(), RPC_LIMIT)
        finally:
            self.calls, self.slowest = self.calls + 1, max(self.slowest, time.monotonic() - started)

    def _compare(self, pair):
        a, b = pair.values()
        suspects = _healthy(a.lists[-1][1]) & _healthy(b.lists[-1][1])
        # One of this process's readers may only be behind, so have the daemon say it again.
        if both := suspects and _healthy_now(a) & _healthy_now(b) & _healthy_now(a):
            self.broken = f"{sorted(both)} are Healthy in both {' and '.join(pair)}"


def settle(world):
    """Wait for the kubelet's view to equal the truth, and return how long that took."""
    started, truth = time.monotonic(), world.truth()
    while (seen := {name: p.health() for name, p in _live(world.kubelet).items()}) != truth:
        if time.monotonic() > started + SETTLE_LIMIT:
            wrong = {
                n: (str(seen.get(n))[:200], str(truth.get(n))[:200])
                for n in seen | truth
                if seen.get(n) != truth.get(n)
            }
            raise Broken(f"the kubelet's view is not the truth after {SETTLE_LIMIT} s: {wrong}")
        time.sleep(0.1)
    return time.monotonic() - started


def footprint(world):
    pid = world.daemon.process.pid
    total = Counter(sockets=len(os.listdir(world.kubelet.folder)))
    for process in (pid, *descendants(pid)):
        try:
            status = Path(f"/proc/{process}/status").read_text()
            anonymous = int(status.partition("RssAnon:")[2].split()[0]) / 1024
            total.update(
                processes=1, descriptors=len(os.listdir(f"/proc/{process}/fd")), MiB=anonymous
            )
        except (OSError, IndexError):
            continue
    return total


def no_growth(world, before):
    """Return the growth, once workers that are on their way out or in have had time for that."""
    started = time.monotonic()
    while True:
        now = footprint(world)
        growth = {name: round(now[name] - before[name]) for name in ALLOWED_GROWTH}
        if growth["processes"] == 0 and all(
            growth[n] <= most for n, most in ALLOWED_GROWTH.items()
        ):
            return growth
        if time.monotonic() > started + SETTLE_LIMIT:
            raise Broken(f"the daemon has grown by {growth}")
        time.sleep(0.1)
