"""What must hold during the chaos, and after it."""

import os
import threading
import time
from collections import Counter
from itertools import combinations
from pathlib import Path

import grpc

from devwarden.proto import cpulist
from devwarden.proto.stubs import deviceplugin_pb2 as api
from devwarden.supervisor.processes.worker import MAX_BACKOFF
from tests.chaos.world import HEALTH, SHARED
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


def _list_now(plugin):
    stream = plugin.channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b"", RPC_LIMIT)
    try:
        return api.ListAndWatchResponse.FromString(next(stream))
    finally:
        stream.cancel()


def _healthy_now(plugin):
    return _healthy(_list_now(plugin))


def start_pod(world, resource, choice, container):
    kubelet, plugin = world.kubelet, world.kubelet.live(resource)
    if not (plugin and kubelet.manager.knows_its_pods) or world.held_up_since(time.monotonic() - 1):
        return
    with kubelet.books:
        free = kubelet.manager.free(resource, _healthy(plugin.lists[-1][1]))
    if not free:
        return
    device_id = free[int(choice * len(free))]
    request = api.AllocateRequest(containers=[api.DeviceIds(ids=[device_id])])
    try:
        answer = plugin.call("Allocate", request.SerializeToString(), RPC_LIMIT)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise Broken(f"an RPC took over {RPC_LIMIT:g} s") from None
        return
    grant = api.AllocateResponse.FromString(answer).containers[0]
    taken = {device for devices in world.has.values() for device in devices}
    shared = set(map(str, cpulist.parse(grant.envs.get("SHARED_CPUS", ""))))
    own = set() if resource == SHARED else {device_id}
    if twice := taken & (own | shared):
        raise Broken(f"{sorted(twice)} went to a second pod, through {resource}")
    pod, world.pods_started = f"chaos/pod{world.pods_started}", world.pods_started + 1
    kubelet.admit(pod, resource, device_id, container=container, grant=grant)
    world.has[pod] = own


class Watchman(threading.Thread):
    """Calls the daemon without pause, and looks for devices that are offered twice."""

    def __init__(self, world):
        super().__init__(daemon=True)
        self.world, self.kubelet, self.done = world, world.kubelet, threading.Event()
        self.broken, self.calls, self.slowest = "", 0, 0.0

    def run(self):
        while not (self.done.wait(0.01) or self.broken):
            plugins = _live(self.kubelet)
            for name, plugin in plugins.items():
                del plugin.lists[:-1]
                self._guarded(self._call, plugin)
                self._guarded(self._look_for_held_ids, name, plugin)
            for pair in combinations(sorted(plugins.keys() - {SHARED}), 2):
                self._guarded(self._compare, {name: plugins[name] for name in pair})

    def _guarded(self, check, *arguments):
        started = time.monotonic()
        try:
            check(*arguments)
        except (ValueError, StopIteration):
            pass  # The kubelet has been stopped under the call.
        except grpc.RpcError as error:
            late = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if late and not self.world.held_up_since(started):
                self.broken = f"an RPC took over {RPC_LIMIT:g} s"

    def _call(self, plugin):
        # No Allocate without a pod: it would be a grant, and keep PodResources from being asked.
        started = time.monotonic()
        try:
            plugin.call("GetDevicePluginOptions", b"", RPC_LIMIT)
        finally:
            if not self.world.held_up_since(started):
                self.calls += 1
                self.slowest = max(self.slowest, time.monotonic() - started)

    def _look_for_held_ids(self, name, plugin):
        def unlisted(message):
            with self.kubelet.books:
                held = {i for e in entries if e in self.kubelet.manager.held() for i in e.ids}
            return held and held.difference(device.id for device in message.devices)

        with self.kubelet.books:
            entries = [each for each in self.kubelet.manager.held() if each.resource == name]
        if unlisted(plugin.lists[-1][1]) and (missing := unlisted(_list_now(plugin))):
            self.broken = f"{sorted(missing)} of {name} are held, and not listed"

    def _compare(self, pair):
        a, b = pair.values()
        suspects = _healthy(a.lists[-1][1]) & _healthy(b.lists[-1][1])
        # One of this process's readers may only be behind, so have the daemon say it again.
        if both := suspects and _healthy_now(a) & _healthy_now(b) & _healthy_now(a):
            self.broken = f"{sorted(both)} are Healthy in both {' and '.join(pair)}"


def settle(world, limit=SETTLE_LIMIT):
    """Wait for the kubelet's view to equal the truth, and return how long that took."""
    started, truth = time.monotonic(), world.truth()
    while (seen := world.view()) != truth or world.has:
        world.end_pods(world.has)
        if time.monotonic() > started + limit:
            wrong = {
                n: (str(seen.get(n))[:200], str(truth.get(n))[:200])
                for n in seen | truth
                if seen.get(n) != truth.get(n)
            }
            raise Broken(f"the kubelet's view is not the truth after {limit} s: {wrong}")
        time.sleep(0.1)
    return time.monotonic() - started


def marks(world):
    """What changes once the kubelet is sent a list, or a worker is replaced."""
    lists = {name: plugin.lists[-1][0] for name, plugin in _live(world.kubelet).items()}
    return lists | {w["name"]: (w["pid"], w["hangs"]) for w in world.daemon.status()["workers"]}


def nothing_changed(world, before):
    now = marks(world)
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        raise Broken(f"its own troubles changed {len(changed)} lists and workers: {changed[:4]}")


def footprint(world):
    pid = world.daemon.process.pid
    total = Counter(sockets=len(list(Path(world.kubelet.folder).glob("*.sock"))))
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
