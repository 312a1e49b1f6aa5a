"""Which pod an Allocate is for, which cards it gets, and what the scheduler is told."""

import random
from collections import Counter

import pytest

from devwarden.proto.devices import Attributes
from devwarden.proto.facts import AllocationSummary, Listed
from devwarden.workers.gpu.volcano import annotations, cards, matching, pods
from devwarden.workers.gpu.volcano.cards import Refusal

MEMORY, NUMBER = "volcano.sh/gpu-memory", "volcano.sh/gpu-number"
UNHEALTHY = "volcano.sh/gpu-unhealthy-ids"
INDEX, ASSIGNED = "volcano.sh/gpu-index", "volcano.sh/gpu-assigned"
# A kubelet that is still starting leaves this status on a pod that it rejects.
REJECTED = {"phase": "Pending", "startTime": "2026-01-01T00:00:00Z"}
RUNNING = REJECTED | {"phase": "Running", "containerStatuses": [{"containerID": "containerd://1"}]}


def card(index, healthy=True, mib=100):
    return Listed(f"gpu{index}", f"GPU-{index}", healthy, Attributes(index=index, memory_mib=mib))


def gpus(resource=MEMORY, cards=None, factor=1):
    return pods.Gpus(resource, factor, tuple(cards or map(card, range(4))))


class Node:
    """The pods of one node and the record of their grants, with the decisions between them."""

    def __init__(self, *arguments, **keywords):
        self.gpus = gpus(*arguments, **keywords)
        self.objects, self.holdings = {}, []

    def bind(self, name, index, *limits, init=(), sidecar=0, version=None):
        def container(container_name, limit, **more):
            limits = {self.gpus.resource: str(limit)} if limit else {}
            return {"name": container_name, "resources": {"limits": limits}, **more}

        first = [container("proxy", sidecar, restartPolicy="Always")] if sidecar else []
        meta = {"namespace": "ns", "name": name, "uid": name, "annotations": {INDEX: str(index)}}
        self.objects[name] = {
            "metadata": meta | {"resourceVersion": str(version or len(self.objects))},
            "spec": {
                "initContainers": first + [container("init", limit) for limit in init],
                "containers": [container(f"c{n}", limit) for n, limit in enumerate(limits)],
            },
            "status": {"phase": "Pending"},
        }
        return self.objects[name]

    def read(self):
        return {p.name: p for p in pods.read(self.objects.values(), self.holdings, self.gpus)}

    def notes(self, name):
        return self.objects[name]["metadata"]["annotations"]

    def annotate(self, name, changes):
        notes = self.notes(name) | changes
        self.objects[name]["metadata"]["annotations"] = {k: v for k, v in notes.items() if v}

    def hold(self, uid, container, count, devices, factor=None):
        size = self.gpus.factor if factor is None else factor
        env = {"NVIDIA_VISIBLE_DEVICES": devices}
        self.holdings.append(
            AllocationSummary(uid, container, self.gpus.resource, "", count, size, env)
        )

    def candidates(self, count, heard_of=None, refused=()):
        names = heard_of and {f"ns/{name}" for name in heard_of}
        return [p.name for p in matching.candidates(self.read().values(), count, names, refused)]

    def admit(self, name, guess=False):
        """Return the cards of each of the pod's containers, which the kubelet asks for in turn."""
        given = []
        for container in self.read()[name].unserved:
            present = self.read()
            pod = present[self.candidates(container.limit, None if guess else [name])[0]]
            chosen = cards.choose(pod, list(present.values()), self.gpus)
            served = pod.with_next_served(chosen, self.gpus)
            self.annotate(pod.name, annotations.progress(served, chosen))
            given.append(list(pod.next_cards(chosen, self.gpus)))
            if self.holdings is not None:
                uuids = ",".join(f"GPU-{index}" for index in sorted(given[-1]))
                self.hold(name, container.name, container.limit, uuids)
        return given

    def correct(self):
        for name, pod in self.read().items():
            self.annotate(name, annotations.correction(pod))


def test_the_pod_is_the_one_that_the_kubelet_has_heard_of_and_that_has_no_grant():
    node = Node()
    for name in ("served", "queued", "admitting", "queued too"):
        node.bind(name, 0, 5)
    node.hold("served", "c0", 5, "GPU-0")
    assert node.candidates(5, ["served", "admitting"]) == ["admitting"]
    assert node.candidates(6, ["served", "admitting"]) == []
    assert node.candidates(5, ["served", "static"]) == []


def test_a_guess_follows_the_order_of_binding_and_finishes_a_pod_first():
    node = Node()
    node.bind("late", 0, 5, version=100)
    node.bind("early", 0, 5, version=20)
    assert node.candidates(5) == ["early", "late"]
    assert node.candidates(5, ["early", "late"]) == ["late", "early"]
    node.bind("half", 0, 3, 5, version=200)
    node.hold("half", "c0", 3, "GPU-0")
    assert node.candidates(5)[0] == "half"


def test_a_refused_pod_counts_only_when_no_other_does():
    node = Node()
    node.bind("refused", 0, 5)
    assert node.candidates(5, refused={"refused"}) == ["refused"]
    node.bind("next", 0, 5)
    assert node.candidates(5, refused={"refused"}) == ["next"]


def test_a_pod_that_one_kubelet_rejected_and_left_pending_is_served_for_the_next_kubelet():
    node = Node()
    node.bind("rejected", 1, 5)["status"] = REJECTED
    node.bind("fresh", 0, 5)
    assert node.candidates(5, ["rejected", "fresh"]) == ["fresh"]
    assert node.candidates(5, ["rejected"]) == ["rejected"]
    assert node.admit("rejected") == [[1]]


def test_a_guess_finishes_the_pod_that_was_served_last():
    node = Node()
    node.bind("abandoned", 0, 3, 5), node.hold("abandoned", "c0", 3, "GPU-0")
    node.bind("admitting", 1, 5, init=[5]), node.hold("admitting", "init", 5, "GPU-1")
    assert node.candidates(5)[0] == "admitting"


def test_a_limit_that_is_too_large_to_read_harms_no_other_pod():
    node = Node()
    node.bind("absurd", 0, "1e30"), node.bind("p", 1, 5)
    assert node.admit("p") == [[1]]


@pytest.mark.parametrize(("limit", "count"), [("2k", 2000), ("1Ki", 1024)])
def test_a_limit_counts_in_the_form_that_the_api_server_gives_it(limit, count):
    node = Node()
    node.bind("p", 0, limit)
    assert node.candidates(count) == ["p"]


def test_a_pod_waits_until_it_has_a_grant_or_has_run_whatever_its_annotations_say():
    node = Node()
    node.bind("rejected", 0, 5)["status"]["phase"] = "Failed"
    node.bind("running", 0, 5)["status"] = RUNNING
    node.bind("copied", 0, 5)["metadata"]["annotations"][ASSIGNED] = "true"
    node.bind("deleted", 0, 5)["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert node.candidates(5) == ["copied", "deleted"]


@pytest.mark.parametrize("holdings", [[], None], ids=["record", "no record"])
def test_every_container_of_a_sharing_pod_gets_the_pods_card(holdings):
    node = Node()
    node.holdings = holdings
    node.bind("p", 2, 30, 0, 30, init=[90], sidecar=10)
    assert node.admit("p") == [[2]] * 4
    assert node.notes("p") == {INDEX: "2", ASSIGNED: "true"}
    assert node.candidates(10) == []
    node.bind("next", 2, 1)
    assert node.admit("next") == [[0]]


def test_whole_cards_are_dealt_out_and_an_init_container_passes_its_own_on():
    node = Node(NUMBER)
    node.bind("p", "3,0,2,1", 1, 2, sidecar=1, init=[2])
    assert node.admit("p") == [[3], [0, 2], [0], [2, 1]]
    assert node.notes("p")[INDEX] == "3,0,2,1"


def test_a_card_that_is_named_twice_is_replaced_by_one_that_no_waiting_pod_names():
    node = Node(NUMBER)
    node.bind("first", 0, 1), node.bind("second", "0,0", 1, 1), node.bind("third", 1, 1)
    given = [node.admit(name) for name in node.objects]
    assert given == [[[0]], [[2], [3]], [[1]]]
    assert node.notes("second")[INDEX] == "2,3"
    node.bind("fourth", 0, 1)
    with pytest.raises(Refusal, match="fourth needs 1 whole GPU, but other pods hold or await all"):
        node.admit("fourth")


def test_a_small_card_is_not_overfilled_and_the_fullest_card_that_fits_is_taken():
    node = Node(cards=[card(0, mib=40), card(1, mib=200), card(2, mib=70)])
    node.bind("first", 0, 30), node.bind("second", 0, 30), node.bind("large", 0, 100)
    assert [node.admit(name) for name in node.objects] == [[[0]], [[2]], [[1]]]


def test_a_sidecar_gets_what_the_scheduler_left_out():
    whole, shared = Node(NUMBER), Node()
    whole.bind("p", 2, 1, sidecar=1)
    assert whole.admit("p") == [[2], [0]]
    assert whole.notes("p")[INDEX] == "2,0"
    shared.bind("p", 0, 40, sidecar=40), shared.bind("next", 0, 40)
    assert (shared.admit("p"), shared.admit("next")) == ([[1], [1]], [[0]])


def test_a_sidecar_takes_no_room_that_another_pod_was_promised():
    node = Node(MEMORY, [card(0)])
    node.bind("p", 0, 40, sidecar=40), node.bind("next", 0, 50)
    with pytest.raises(Refusal, match=r"with its sidecar proxy.* gpu0 has 50 MiB free"):
        node.admit("p")
    assert node.admit("next") == [[0]]


@pytest.mark.parametrize(("resource", "limit"), [(MEMORY, 60), (NUMBER, 1)])
def test_the_reason_names_a_sidecar_for_which_there_is_no_room(resource, limit):
    node = Node(resource, [card(0)])
    node.bind("p", 0, limit, sidecar=limit)
    with pytest.raises(Refusal, match=f"pod ns/p needs {2 * limit} .* with its sidecar proxy"):
        node.admit("p")


def test_a_card_is_in_use_for_as_long_as_its_pod_is_there_and_has_not_ended():
    node = Node(NUMBER)
    node.bind("ended", 0, 1)["status"]["phase"] = "Succeeded"
    node.bind("ending", 1, 1)["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    node.bind("mirror", "", 1)["metadata"]["annotations"]["kubernetes.io/config.mirror"] = "static"
    for index, uid in enumerate(["ended", "ending", "static", "gone"]):
        node.hold(uid, "c0", 1, f"GPU-{index}")
    node.bind("p", "1,2", 2)
    assert node.admit("p") == [[0, 3]]


def test_grants_count_that_another_plugin_or_factor_made_or_that_the_record_has_lost():
    node = Node(factor=2)
    node.bind("volcanos", 3, 50), node.hold("volcanos", "c0", 50, "0", factor=0)
    node.bind("coarser", 3, 10), node.hold("coarser", "c0", 10, "GPU-1", factor=10)
    node.bind("lost", 2, 50)["status"] = RUNNING
    node.bind("p", 0, 1)
    assert node.admit("p") == [[3]]


def test_a_correction_follows_the_record_and_leaves_alone_what_it_cannot_tell():
    node = Node()
    node.bind("wrong", 0, 5), node.hold("wrong", "c0", 5, "GPU-1")
    node.bind("half", 0, 5, 5), node.hold("half", "c0", 5, "GPU-1")
    node.bind("card gone", 0, 5), node.hold("card gone", "c0", 5, "GPU-9")
    node.bind("waiting", 0, 5)
    changes = {name: annotations.correction(pod) for name, pod in node.read().items()}
    assert changes.pop("wrong") == {INDEX: "1", ASSIGNED: "true"}
    assert not any(changes.values())


def test_a_pod_that_took_anothers_place_leaves_its_own_to_a_waiting_pod():
    node = Node()
    for n in range(8):
        node.bind(f"p{n}", n // 2, 40)
    assert cards.moves(list(node.read().values()), node.gpus) == []
    node.hold("p7", "c0", 40, "GPU-0")
    ((pod, chosen),) = cards.moves(list(node.read().values()), node.gpus)
    assert (pod.name, chosen) == ("p1", [3])


@pytest.mark.parametrize(
    ("resource", "limits", "slots"),
    [(MEMORY, [40], 2), (MEMORY, [15, 15], 3), (NUMBER, [1], 1)],
)
def test_a_gang_that_fills_the_node_runs_however_wrong_the_guesses_are(resource, limits, slots):
    wrong = 0
    for seed in range(50):
        node, dice = Node(resource), random.Random(seed)
        for n in range(4 * slots):
            node.bind(f"p{n}", n // slots, *limits)
        given = {}
        for name in dice.sample(list(node.objects), 4 * slots):
            ((given[name],),) = set(map(tuple, node.admit(name, guess=True)))
            wrong += given[name] != int(name[1:]) // slots
            if dice.random() < 0.5:
                node.correct()
        node.correct()
        assert Counter(given.values()) == dict.fromkeys(range(4), slots)
        for name, index in given.items():
            assert node.notes(name) == {INDEX: str(index), ASSIGNED: "true"}
    assert wrong


@pytest.mark.parametrize("resource", [MEMORY, NUMBER])
def test_no_card_is_overfilled_whatever_the_scheduler_says_and_whatever_is_guessed(resource):
    unit, refusals = 20 if resource == MEMORY else 1, 0
    for seed in range(200):
        node, dice = Node(resource), random.Random(seed)
        for n in range(8):
            limits = [unit * dice.randint(1, 2) for _ in range(dice.randint(1, 2))]
            node.bind(f"p{n}", dice.randrange(4), *limits, sidecar=unit * dice.randint(0, 1))
        for name in dice.sample(list(node.objects), 8):
            try:
                node.admit(name, guess=True)
            except Refusal:
                refusals += 1
                node.objects[name]["status"]["phase"] = "Failed"
            use = Counter()
            for holding in (h for h in node.holdings if h.pod_uid in node.read()):
                for index in node.gpus.indices(holding):
                    use[index] += holding.count if resource == MEMORY else 100
            assert max(use.values(), default=0) <= 100, seed
    assert 0 < refusals < 200 * 8


@pytest.mark.parametrize(
    ("limits", "index", "why"),
    [
        ([1], "", "has no volcano.sh/gpu-index"),
        ([1], "7", r"GPUs are \[0, 1, 2\]"),
        ([1], "-1", "GPUs are"),
        ([1], "0,1", "comes from one GPU"),
        ([6, 6], "1", "needs 120 MiB, but gpu1 has 50 MiB free, and no other GPU has room"),
        ([1], "2", "gpu2 is Unhealthy"),
    ],
)
def test_a_refusal_names_the_pod_and_the_reason(limits, index, why):
    node = Node(cards=[card(0), card(1, mib=50), card(2, healthy=False, mib=500)], factor=10)
    node.bind("p", index, *limits)
    with pytest.raises(Refusal, match=f"pod ns/p .*{why}"):
        node.admit("p")


def node(notes, resources):
    return {
        "metadata": {"annotations": notes},
        "status": {"capacity": resources, "allocatable": resources},
    }


def test_a_gap_in_the_indices_is_published_as_a_bad_card():
    listed = [card(0), card(2, healthy=False), card(3)]
    patch = annotations.node_patch(node({}, {}), gpus(cards=listed), unlock=False)
    assert patch == node({UNHEALTHY: "1,2"}, {NUMBER: "4"})


def test_number_publishes_the_memory_key_that_the_scheduler_insists_on():
    patch = annotations.node_patch(node({}, {NUMBER: "4"}), gpus(NUMBER), unlock=False)
    assert patch == {"status": {"capacity": {MEMORY: "0"}, "allocatable": {MEMORY: "0"}}}


def test_only_what_differs_is_patched_and_the_lock_only_when_asked():
    locked = node({"gpu": "now"}, {NUMBER: "4"})
    assert annotations.node_patch(locked, gpus(), unlock=False) == {}
    locked["metadata"]["annotations"][UNHEALTHY] = "1"
    assert annotations.node_patch(locked, gpus(), unlock=True) == {
        "metadata": {"annotations": {UNHEALTHY: None, "gpu": None}}
    }
