"""The node in a cluster: one pool, in changing forms, and at times two HCAs go through DRA."""

import shutil
import signal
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
DEVICES |= {f"block1-cpu{number}": str(number) for number in range(2, 8)}


class ClusterWorld(World):
    moves_between = (MOVING[0], CLAIMED_HCAS)

    def surround(self):
        self._stack = ExitStack()
        self.cluster = self._stack.enter_context(stand_in_cluster(self.folder, self.kubelet))
        self.cluster.api.keeps_capacity = True
        self.claims_prepared = self.amounts_prepared = 0
        return self._tables("amount")

    def _tables(self, form):
        self.form = form
        dra = f'cpus = "{form}"\ncpu_block = 1\n'
        return f"{self.cluster.config(CLAIMED_HCAS, CLAIMED_CPUS)}{dra}[cluster]\n"

    def set_form(self, form):
        self._more_tables = self._tables(form)
        self.write_config(self.moving)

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
        amounts = self.cluster.amounts()
        names = self.cluster.offered().keys() - amounts.keys()
        offered = dict.fromkeys(map(DEVICES.get, names), "Healthy")
        specs = list(self.cluster.cdi_dir.glob("*claim*.json"))
        return super().view() | {
            "slices": offered,
            "amounts": sum(amounts.values()),
            "specs": specs,
        }

    def truth(self):
        truth = super().truth()
        in_amounts = truth.pop(CLAIMED_CPUS, {}) if self.form == "amount" else {}
        claimed = truth.pop(CLAIMED_HCAS, {}) | truth.pop(CLAIMED_CPUS, {})
        offered = {name: health for name, health in claimed.items() if health == "Healthy"}
        return truth | {"slices": offered, "amounts": len(in_amounts), "specs": []}

    def tally(self):
        claims = f"{self.claims_prepared} of them with a prepared claim"
        return f"{super().tally()}, {claims}, {self.amounts_prepared} with an amount"


def start_claims(world, dice):
    """One for a device that is offered, and one from a scheduler that is far behind."""
    cluster = world.cluster
    world.end_pods([pod for pod in sorted(world.has) if dice.random() < 0.3])
    amounts = [f"{name}={count}" for name in cluster.amounts() for count in (1, 2)]
    offered = sorted(cluster.offered().keys() - cluster.amounts().keys()) + amounts
    for among in (offered or list(DEVICES), [*DEVICES, *amounts * 4]):
        device, name = among[int(dice.random() * len(among))], f"claim{world.pods_started}"
        taken = {each for held in world.has.values() for each in held}
        world.has[name], world.pods_started = set(), world.pods_started + 1
        cluster.allocate(name, request=device)
        cluster.add_pod(name, name)
        with suppress(grpc.RpcError):
            if not cluster.prepare(name, limit=0.6):
                own = {DEVICES[device]} if device in DEVICES else _picked(cluster, name, device)
                if twice := own & taken:
                    raise Broken(f"{sorted(twice)} went to a second pod, through a claim")
                world.has[name] = own
                world.claims_prepared += 1
                world.amounts_prepared += device in amounts
    yield


def _picked(cluster, claim, amount):
    cpus = {DEVICES[key] for key in cluster.noted(claim)}
    if len(cpus) != int(amount.partition("=")[2]):
        raise Broken(f"a claim for {amount} got the CPUs {sorted(cpus)}")
    return cpus


def change_form(world, dice):
    world.set_form(dice.choice(["single", "blocks", "amount"]))
    world.daemon.process.send_signal(signal.SIGHUP)
    yield
    world.set_form("amount")
    world.daemon.process.send_signal(signal.SIGHUP)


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
    *(change_form, fail_api_server, delete_slices, delete_drivers_files, kill_kube_worker),
)
# Among all those faults few claims are prepared. Among these, many are.
AROUND_AMOUNTS = (*[start_claims] * 3, change_form, faults.remove_state, faults.edit_pools)
