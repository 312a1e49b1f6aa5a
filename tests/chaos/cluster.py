"""The node in a cluster: one pool and, at times, two HCAs are served through DRA."""

import shutil
from contextlib import ExitStack, suppress

import grpc

from tests.chaos import faults
from tests.chaos.checks import Broken
from tests.chaos.world import HCAS, MOVING, World, address
from tests.kit.dra import stand_in_cluster

CLAIMED_HCAS, CLAIMED_CPUS = "a.io/claimed", "cmss.cn/exclusive_b"
# What each device is called in a claim, and in `World.has`.
DEVICES = {f"pci-{address(name).replace(':', '-').replace('.', '-')}": name for name in HCAS[3:]}
DEVICES |= {f"cpu{number}": str(number) for number in range(2, 8)}


class ClusterWorld(World):
    moves_between = (MOVING[0], CLAIMED_HCAS)

    def surround(self):
        self._stack = ExitStack()
        self.cluster = self._stack.enter_context(stand_in_cluster(self.folder, self.kubelet))
        self.claims_prepared = 0
        return self.cluster.config(CLAIMED_HCAS, CLAIMED_CPUS) + "[cluster]\n"

    def close(self):
        super().close()
        self._stack.close()

    def end_pods(self, pods):
        for pod in list(pods):
            if not pod.startswith("claim"):
                super().end_pods([pod])
                continue
            with suppress(grpc.RpcError):  # The kubelet would try again.
                self.cluster.unprepare(pod)
                del self.has[pod]
                with self.cluster.api.lock:
                    del self.cluster.api.pods[pod], self.cluster.api.claims[pod]

    def view(self):
        offered = dict.fromkeys(map(DEVICES.get, self.cluster.offered()), "Healthy")
        specs = list(self.cluster.cdi_dir.glob("*claim*.json"))
        return super().view() | {"slices": offered, "specs": specs}

    def truth(self):
        truth = super().truth()
        claimed = truth.pop(CLAIMED_HCAS, {}) | truth.pop(CLAIMED_CPUS, {})
        offered = {name: health for name, health in claimed.items() if health == "Healthy"}
        return truth | {"slices": offered, "specs": []}

    def tally(self):
        return f"{super().tally()}, {self.claims_prepared} of them with a prepared claim"


def start_claims(world, dice):
    """One for a device that is offered, and one from a scheduler that is far behind."""
    cluster = world.cluster
    world.end_pods([pod for pod in sorted(world.has) if dice.random() < 0.3])
    for among in (sorted(cluster.offered()) or list(DEVICES), list(DEVICES)):
        device, name = among[int(dice.random() * len(among))], f"claim{world.pods_started}"
        taken = {each for held in world.has.values() for each in held}
        world.has[name], world.pods_started = set(), world.pods_started + 1
        cluster.allocate(name, request=device)
        cluster.add_pod(name, name)
        with suppress(grpc.RpcError):
            if not cluster.prepare(name, limit=0.6):
                if DEVICES[device] in taken:
                    raise Broken(f"{device} went to a second pod, through a claim")
                world.has[name], world.claims_prepared = (
                    {DEVICES[device]},
                    world.claims_prepared + 1,
                )
    yield


def fail_api_server(world, dice):
    api, how = world.cluster.api, dice.choice([401, 403, 429, 500, "silence"])
    if how == "silence":
        api.answering.clear()
    else:
        api.failure = how
    yield
    api.failure = 0
    api.answering.set()


def delete_slices(world, dice):
    with world.cluster.api.lock:
        world.cluster.api.slices.clear()
    yield


def delete_drivers_files(world, dice):
    world.cluster.socket.unlink(missing_ok=True)
    shutil.rmtree(world.cluster.cdi_dir, ignore_errors=True)
    yield


def kill_kube_worker(world, dice):
    yield from faults.kill_worker(world, dice, "kube")


FAULTS = (
    *faults.WHILE_IT_RUNS,
    *[start_claims] * 6,
    *(fail_api_server, delete_slices, delete_drivers_files, kill_kube_worker),
)
