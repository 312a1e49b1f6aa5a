"""Turnover of jobs on the real scheduler. It needs the jail: `python -m tests.bench.scheduler`."""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from statistics import median

from tests.rigs.dra_lab import Lab, job
from tests.rigs.jail import Jail
from tests.rigs.waiting import wait_for

# Each is a number of GPUs, which come with as many HCAs, and a number of CPUs.
JOBS = [(1, 8), (1, 30), (2, 24), (4, 48), (8, 96), (8, 192), (0, 8), (0, 32), (0, 64)]
NODES, GPUS, CPUS, BLOCK = (0, 1), 4, 110, 16
LIMIT = 1.0
_WATCH = (
    "jsonpath={.metadata.name} node={.spec.nodeName} "
    'reason={.status.conditions[?(@.type=="PodScheduled")].reason}{"\\n"}'
)


class Turnover:
    """Keeps its own books of what is free, from the scheduler's allocations."""

    def __init__(self, lab, step):
        self.lab, self.step = lab, step
        self.templates = {size: lab.ready_made(*size) for size in JOBS}
        devices = (d for each in lab.slices() for d in each["spec"].get("devices", ()))
        self.attributes = {device["name"]: device["attributes"] for device in devices}
        # Each running job has, by role and NUMA node, how many GPUs, HCAs and CPUs it holds.
        self.running = {}
        self.watch = lab.jail.spawn("kubectl", "get", "pods", "--watch", "--output", _WATCH)

    def fits(self, gpus, cpus):
        """Every job takes GPUs with their HCAs, so a free GPU is one of a free pair."""
        used, parts = sum(self.running.values(), Counter()), 2 if gpus > GPUS else 1
        room = CPUS // self.step * self.step
        with_room = (
            used["gpu", node] + gpus / parts <= GPUS and used["cpu", node] + cpus / parts <= room
            for node in NODES
        )
        return sum(with_room) >= parts

    def submit(self, name, size):
        """Return whether the pod was bound, and the seconds from its creation to that verdict."""

        def seen(*words):
            return any(f"{name} {each}" in self.watch.log for each in words) and time.monotonic()

        file = f"{self.lab.jail.dir}/pod.json"
        self.lab.jail.write(file, json.dumps(job(name, self.templates[size])))
        creating = self.lab.jail.spawn("kubectl", "create", "--validate=false", "--filename", file)
        created = wait_for(lambda: seen("node="), name, every=0.002)
        verdicts = "node=node1", "node= reason=Unschedulable", "node= reason=SchedulerError"
        took = wait_for(lambda: seen(*verdicts), f"a verdict on {name}", 120, 0.002) - created
        creating.outside.wait()
        bound = bool(seen("node=node1"))
        self.running[name] = self._held(name) if bound else Counter()
        return bound, took

    def end(self, name):
        self.lab.cluster.kubectl("delete", "pod", name, "--force", "--grace-period=0")
        self.lab.wait(lambda: not self._results(name), f"the claim of {name} to be freed")
        del self.running[name]

    def _results(self, name):
        claims = json.loads(self.lab.cluster.kubectl("get", "resourceclaims", "-ojson"))["items"]
        own = (c for c in claims if c["metadata"]["ownerReferences"][0]["name"] == name)
        allocation = next(own, {}).get("status", {}).get("allocation")
        return allocation["devices"]["results"] if allocation else []

    def _held(self, name):
        held, switches = Counter(), {"gpu": set(), "hca": set(), "cpu": set()}
        for result in self._results(name):
            attributes = self.attributes[result["device"]]
            role = attributes["role"]["string"][:3]
            amount = int(result.get("consumedCapacity", {}).get("cpus", BLOCK))
            node = attributes["resource.kubernetes.io/numaNode"]["int"]
            held[role, node] += amount if role == "cpu" else 1
            switches[role].add(attributes.get("pcieSwitch", {}).get("string"))
        with_gpus, with_cpus = ({n for n in NODES if held[r, n]} for r in ("gpu", "cpu"))
        assert switches["gpu"] == switches["hca"] and with_gpus in (set(), with_cpus), held
        return held


def measure(form, jobs, seed):
    """Return, for each job, whether it could be aligned, whether it was bound, and the time."""
    gates = ("DRAConsumableCapacity",) if form == "amount" else ()
    with Jail(api_server=True, nri=True, gates=gates) as jail:
        lab = Lab(jail, gpus=GPUS, cpus=224)
        lab.dra = f'cpus = "amount"\ncpu_block = {BLOCK}'
        lab.start("*")
        turnover, dice = Turnover(lab, 1 if gates else BLOCK), random.Random(seed)
        # The slices stay. Pods that really started would only compete with the scheduler for CPU.
        jail.stop_kubelet()
        # The first claim waits for the scheduler's own start.
        turnover.submit("first", JOBS[0])
        turnover.end("first")
        outcomes = []
        for number in range(jobs):
            while turnover.running and dice.random() < 0.45:
                turnover.end(dice.choice(sorted(turnover.running)))
            name, size = f"job{number:04}", dice.choice(JOBS)
            # Large jobs would seldom fit otherwise.
            while dice.random() < 0.6 and not turnover.fits(*size):
                turnover.end(dice.choice(sorted(turnover.running)))
            fits = turnover.fits(*size)
            bound, took = turnover.submit(name, size)
            outcomes.append((fits, bound, took, size))
            if not bound:
                turnover.end(name)
        return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=["amount", "blocks"])
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    flags, missed = parser.parse_args(), False
    os.umask(0o022)
    for form in flags.forms:
        outcomes = measure(form, flags.jobs, flags.seed)
        could = sum(fits for fits, *_ in outcomes)
        times = [took for fits, bound, took, _ in outcomes if fits and bound]
        refusals = [took for _, bound, took, _ in outcomes if not bound]
        whole = sum(bound and size[0] > GPUS for _, bound, _, size in outcomes)
        print(
            f"{form}: {len(times)} of {could} that could be aligned were bound, {whole} of them "
            f"with all GPUs; time to bind, median {median(times):.2f} s, worst {max(times):.2f} s; "
            f"{len(refusals)} were turned away, in {max(refusals, default=0):.2f} s at worst; "
            f"load {os.getloadavg()[0]:.1f}",
            flush=True,
        )
        missed |= len(times) < could or max(times) >= LIMIT
    return missed


if __name__ == "__main__":
    sys.exit(main())
