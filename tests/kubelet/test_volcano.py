"""Volcano's handshake with a real kubelet and API server. The tests play the scheduler."""

import json
import random
import time
from collections import Counter

import pytest

from tests.kit.nvml import GPU_IS_LOST, NvidiaDriver
from tests.rigs.cache import CHECKOUT
from tests.rigs.node import CHECKPOINT, NODE_NAME, container, pod

MEMORY, NUMBER = "volcano.sh/gpu-memory", "volcano.sh/gpu-number"
UNHEALTHY, INDEX = "volcano.sh/gpu-unhealthy-ids", "volcano.sh/gpu-index"
REPORT = 'echo "$NVIDIA_VISIBLE_DEVICES $VOLCANO_GPU_ALLOCATED $VOLCANO_GPU_MEMORY_TOTAL."'


def scheduled(name, index, resource, limits, init=(), sidecar=0):
    """Return a pod as the scheduler leaves it just before it binds it."""

    def lasting(container_name, limit):
        return container(container_name, f"{REPORT}; exec sleep 1d", {resource: limit})

    first = [lasting("proxy", sidecar) | {"restartPolicy": "Always"}] if sidecar else []
    manifest = pod(
        name,
        initContainers=first + [container("init", REPORT, {resource: limit}) for limit in init],
        containers=[lasting(f"c{n}", limit) for n, limit in enumerate(limits)],
    )
    notes = {INDEX: str(index), "volcano.sh/predicate-time": str(time.time_ns())}
    manifest["metadata"]["annotations"] = notes
    return manifest


class Lab:
    def __init__(self, jail):
        self.jail, self.cluster = jail, jail.cluster
        self.driver = NvidiaDriver(jail.dir / "nvml", jail.dir / "host")
        self.cluster.apply((CHECKOUT / "examples/rbac.yaml").read_text())
        self.kubeconfig = self.cluster.service_account("devwarden", "kube-system")

    def start(self, *flags, kubeconfig=None, kubelet_root="/var/lib/kubelet"):
        env = {"KUBECONFIG": kubeconfig or self.kubeconfig, "NODE_NAME": NODE_NAME}
        config = "[health]\ninterval = 0.2\nrecover_after = 0\n"
        config += f'[node]\nkubelet_root = "{kubelet_root}"\n'
        flags += ("--host-root", self.jail.dir / "host")
        return self.jail.devwarden(config, *flags, env=self.driver.env | env)

    def node_notes(self):
        return self.cluster.get("node", NODE_NAME)["metadata"].get("annotations", {})

    def wait_offered(self, memory, number):
        def offered():
            status = self.cluster.get("node", NODE_NAME)["status"]
            seen = [
                [status[p].get(r) for r in (MEMORY, NUMBER)] for p in ("capacity", "allocatable")
            ]
            return seen == [[memory, number]] * 2

        self.jail.wait_for(offered, f"the Node to offer {memory} memory and {number} GPUs")

    def schedule(self, *arguments, **keywords):
        """Lock the node, annotate the pod and bind it, as the scheduler does."""
        self.cluster.kubectl("annotate", "--overwrite", "node", NODE_NAME, "gpu=locked")
        manifest = scheduled(*arguments, **keywords)
        manifest["spec"]["nodeName"] = NODE_NAME
        self.cluster.apply(manifest)

    def bind(self, gang):
        """Bind the pods all at once in one shuffled order, and then edit them in another."""
        self.cluster.apply({"apiVersion": "v1", "kind": "List", "items": gang})
        names = [each["metadata"]["name"] for each in gang]
        script = []
        for name in random.sample(names, len(names)):
            binding = {"metadata": {"name": name}, "target": {"name": NODE_NAME}}
            url = f"/api/v1/namespaces/default/pods/{name}/binding"
            script.append(f"echo '{json.dumps(binding)}' | kubectl create --raw {url} -f - &")
            script.append('jobs="$jobs $!"')
        self.jail.sh("\n".join([*script, "for job in $jobs; do wait $job; done"]))
        self.cluster.kubectl("label", "pods", *random.sample(names, len(names)), "edited=yes")

    def bind_to_busy_kubelet(self, gang):
        """The whole gang is bound and edited before the kubelet admits the first of it."""
        self.jail.kubelet.signal("STOP")
        self.bind(gang)
        self.jail.kubelet.signal("CONT")

    def bind_to_starting_kubelet(self, gang, resource):
        """Such a kubelet admits the pods by their age. It hears of them once it has the GPUs."""
        self.jail.stop_kubelet()
        self.bind(gang)
        self.cluster.api_server.signal("STOP")
        self.jail.start_kubelet(wait_for_node=False)
        self.jail.wait_registered(resource)
        self.cluster.api_server.signal("CONT")

    def pods(self):
        items = json.loads(self.cluster.kubectl("get", "pods", "--output=json"))["items"]
        return {each["metadata"]["name"]: each for each in items}

    def cards_seen(self, gang, cards):
        """Return by pod the indices that its containers see, once its annotation says the same."""

        def started():
            phases = {name: each["status"] for name, each in self.pods().items() if name in specs}
            assert not [status for status in phases.values() if status["phase"] == "Failed"]
            return all(status["phase"] == "Running" for status in phases.values())

        def indices(name, container_name):
            uuids = self.seen_by(name, container_name).split()[0].split(",")
            return [index for index, card in enumerate(cards) if card.uuid in uuids]

        def annotated():
            notes = {name: each["metadata"]["annotations"] for name, each in self.pods().items()}
            return all(
                set(map(int, notes[name][INDEX].split(","))) == set(seen[name])
                and notes[name].get("volcano.sh/gpu-assigned") == "true"
                for name in seen
            )

        specs = {each["metadata"]["name"]: each["spec"] for each in gang}
        self.jail.wait_for(started, "the gang to run")
        seen = {
            name: [
                index
                for each in spec["initContainers"] + spec["containers"]
                for index in indices(name, each["name"])
            ]
            for name, spec in specs.items()
        }
        self.jail.wait_for(annotated, f"the annotations to agree with {seen}", timeout=20)
        return seen

    def delete(self, *names):
        self.cluster.kubectl("delete", "pods", *names)

    def seen_by(self, name, container_name):
        return self.jail.wait_for_log(name, ".\n", container_name).removesuffix(".\n")

    def rejection(self, name):
        def message():
            status = self.cluster.get("pod", name)["status"]
            return status["phase"] == "Failed" and status["message"]

        return self.jail.wait_for(message, f"pod {name} to be rejected")

    def wait_unlocked(self):
        self.jail.wait_for(lambda: "gpu" not in self.node_notes(), "the node lock to be lifted")


@pytest.fixture
def lab(cluster_jail):
    return Lab(cluster_jail)


def test_memory_comes_from_the_card_that_the_scheduler_chose(lab):
    small, large = lab.driver.add(mib=1000), lab.driver.add(mib=8000)
    lab.start("--gpu-memory-factor", "2")
    lab.wait_offered("4500", "2")

    # The API server rewrites 1000 as "1k".
    lab.schedule("pair", "1", MEMORY, [1000, 30], init=[1200])
    assert lab.seen_by("pair", "init") == f"{large.uuid} 2400 8000"
    assert lab.seen_by("pair", "c0") == f"{large.uuid} 2000 8000"
    assert lab.seen_by("pair", "c1") == f"{large.uuid} 60 8000"
    notes = lab.cluster.get("pod", "pair")["metadata"]["annotations"]
    assert notes["volcano.sh/gpu-assigned"] == "true"
    lab.wait_unlocked()

    small.set(error=GPU_IS_LOST)
    lab.jail.wait_for(
        lambda: lab.node_notes().get(UNHEALTHY) == "0", "GPU 0 to be published as bad"
    )
    lab.schedule("unlucky", "0", MEMORY, [30])
    assert "gpu0 is Unhealthy" in lab.rejection("unlucky")
    lab.wait_unlocked()

    small.set(error="")
    lab.jail.wait_for(lambda: UNHEALTHY not in lab.node_notes(), "GPU 0 to be published as good")
    lab.schedule("lucky", "0", MEMORY, [30])
    assert lab.seen_by("lucky", "c0") == f"{small.uuid} 60 1000"


def test_each_container_sees_only_its_own_whole_cards(lab):
    cards = [lab.driver.add(mib=64) for _ in range(4)]
    # The kubelet's own credentials go only so far.
    first = lab.start("--gpu-strategy", "number", kubeconfig=lab.cluster.kubelet_kubeconfig)
    lab.wait_offered("0", "4")
    lab.schedule("forbidden", "0", NUMBER, [1])
    assert "examples/rbac.yaml" in lab.rejection("forbidden")
    first.stop()
    lab.jail.wait_for(lambda: lab.cluster.allocatable(NUMBER) == "0", "the GPUs to be withdrawn")

    lab.start("--gpu-strategy", "number")
    lab.wait_offered("0", "4")
    lab.schedule("one", "2", NUMBER, [1])
    assert lab.seen_by("one", "c0") == f"{cards[2].uuid} 1 64"
    lab.schedule("three", "3,0,1", NUMBER, [1, 2])
    assert lab.seen_by("three", "c0") == f"{cards[3].uuid} 1 64"
    assert lab.seen_by("three", "c1") == f"{cards[0].uuid},{cards[1].uuid} 2 64"
    lab.wait_unlocked()


def test_each_pod_of_a_gang_gets_the_memory_that_the_scheduler_chose(lab):
    cards = [lab.driver.add(mib=16000) for _ in range(4)]
    daemon = lab.start("--gpu-memory-factor", "100")
    lab.wait_offered("640", "4")

    gang = [scheduled(f"a{n}", n // 2, MEMORY, [60]) for n in range(8)]
    lab.bind_to_busy_kubelet(gang)
    assert lab.cards_seen(gang, cards) == {f"a{n}": [n // 2] for n in range(8)}

    daemon.stop("KILL")
    lab.start("--gpu-memory-factor", "100")
    lab.jail.wait_registered(MEMORY)
    gang = [scheduled(f"b{n}", 3 - n, MEMORY, [15, 15], init=[15]) for n in range(4)]
    lab.bind_to_starting_kubelet(gang, MEMORY)
    assert lab.cards_seen(gang, cards) == {f"b{n}": [3 - n] * 3 for n in range(4)}

    # The scheduler counts 10 for this pod, which is what each card has left.
    lab.schedule("tight", 0, MEMORY, [10], sidecar=5)
    assert "sidecar proxy" in lab.rejection("tight")

    # The kubelet holds the IDs of each pod's own card, so another card's failure cannot reject it.
    entries = json.loads(lab.jail.sh(f"cat {CHECKPOINT}"))["Data"]["PodDeviceEntries"]
    named = {p["metadata"]["uid"]: p["metadata"]["annotations"][INDEX] for p in lab.pods().values()}
    assert len(entries) == 20
    for entry in entries:
        ids = [each for ids in entry["DeviceIDs"].values() for each in ids]
        assert {each.split("-")[0] for each in ids} == {named[entry["PodUID"]]}


def test_a_whole_card_is_granted_once_however_often_the_scheduler_names_it(lab):
    cards = [lab.driver.add(mib=64) for _ in range(8)]
    lab.start("--gpu-strategy", "number")
    lab.wait_offered("0", "8")

    gang = [scheduled(f"a{n}", index, NUMBER, [1]) for n, index in enumerate([5, 3, 1, 7])]
    lab.bind_to_busy_kubelet(gang)
    assert lab.cards_seen(gang, cards) == {"a0": [5], "a1": [3], "a2": [1], "a3": [7]}

    # In its next cycle the scheduler has forgotten those four.
    gang = [scheduled(f"b{n}", n, NUMBER, [1]) for n in range(4)]
    lab.bind_to_starting_kubelet(gang, NUMBER)
    seen = lab.cards_seen(gang, cards)
    assert (seen["b0"], seen["b2"], sorted(seen["b1"] + seen["b3"])) == ([0], [2], [4, 6])

    lab.delete("a0", "a1")
    gang = [scheduled("proxied", 3, NUMBER, [1], sidecar=1)]
    lab.bind(gang)
    assert lab.cards_seen(gang, cards) == {"proxied": [3, 5]}


def test_wrong_guesses_are_put_right_where_the_kubelet_does_not_list_its_pods(lab):
    cards = [lab.driver.add(mib=100) for _ in range(3)]
    lab.start("--gpu-strategy", "share", kubelet_root="/run/elsewhere")
    lab.wait_offered("300", "3")

    gang = [scheduled(f"a{n}", n // 2, MEMORY, [25, 25]) for n in range(6)]
    lab.bind_to_busy_kubelet(gang)
    seen = lab.cards_seen(gang, cards)
    assert Counter(map(tuple, seen.values())) == {(0, 0): 2, (1, 1): 2, (2, 2): 2}


def test_a_standalone_kubelet_gets_the_best_fitting_card_and_never_two(jail):
    driver = NvidiaDriver(jail.dir / "nvml", jail.dir / "host")
    large, small = driver.add(mib=100), driver.add(mib=40)
    flags = ("--host-root", jail.dir / "host")
    jail.devwarden('[nvidia]\nstrategy = "share"', *flags, env=driver.env | {"KUBECONFIG": ""})
    jail.wait_for(lambda: len(jail.healthy(MEMORY)) == 140, "all the memory")

    for name, card, size in (("first", small, 40), ("second", large, 100)):
        jail.publish(pod(name, f"{REPORT}; exec sleep 1d", {MEMORY: 30}))
        assert jail.wait_for_log(name, ".\n") == f"{card.uuid} 30 {size}.\n"
    jail.publish(pod("wide", REPORT, {MEMORY: 75}))
    assert "would span devices" in jail.wait_for(
        lambda: jail.pod_status("wide").get("message"), "the wide pod to be rejected"
    )
