"""Jobs of real sizes, on a node with 8 GPUs, 8 HCAs and 224 threads, with the gates on and off."""

import json
from collections import Counter

import pytest

from devwarden.proto import cpulist
from tests.kit.machines import CPU, GPU, HCA
from tests.rigs.dra_lab import DRIVER, EXAMPLES, REPORT, Lab, claim, job, user
from tests.rigs.jail import KUBELET_VERSION
from tests.rigs.node import pod

pytestmark = pytest.mark.skipif(KUBELET_VERSION < "1.34", reason="DRA needs Kubernetes 1.34")


def check_job(lab, name, gpus, cpus):
    """Its container is aligned, and started on just its own CPUs, in whole cores. Return those."""
    given, machine = lab.given(name), lab.machine
    assert [len(given[each]) for each in (GPU, HCA, CPU)] == [gpus, gpus, cpus]
    assert machine.is_aligned(given)
    assert machine.nodes({CPU: given[CPU]}) == machine.nodes({GPU: given[GPU]})
    own = set(map(int, given[CPU]))
    assert cpulist.parse(lab.first_cpus(name)) == own == {(cpu + 112) % 224 for cpu in own}
    return own


def cpus_on_one_of_the_gpus_two_numa_nodes_are_not_aligned(lab, has_amounts):
    lopsided = claim("lopsided", gpus="gpu", cpus="cpu-amount" if has_amounts else "cpu-block")
    gpus, cpus = (each["exactly"] for each in lopsided["spec"]["devices"]["requests"])
    gpus["count"] = 8
    if has_amounts:
        cpus["capacity"] = {"requests": {"cpus": "16"}}
    lab.apply(lopsided, user("lopsided", "lopsided"))
    given = lab.given("lopsided")
    assert [len(given[each]) for each in (GPU, CPU)] == [8, 16]
    assert [len(lab.machine.nodes({each: given[each]})) for each in (GPU, CPU)] == [2, 1]
    (layout,) = (each for each in lab.status()["containers"] if "lopsided" in each["pod"])
    assert (layout["aligned"], layout["miss"]) == (False, "claim")
    lab.delete("lopsided", "--wait=false")


def jobs_run_from_one_claim_each(lab, has_amounts):
    lab.apply(job("whole", lab.ready_made(8, 96)))
    check_job(lab, "whole", 8, 96)
    assert [each["aligned"] for each in lab.status()["containers"]] == [True]
    small, names = lab.ready_made(1, 30), [f"small{n}" for n in range(6)]
    lab.apply(*(job(name, small) for name in names))
    lab.delete("whole")
    own = {name: check_job(lab, name, 1, 30 if has_amounts else 32) for name in names}
    assert set(Counter(cpu for cpus in own.values() for cpu in cpus).values()) == {1}

    # The state is lost, and the pool changes its form, under three pods on one NUMA node.
    staying = [name for name in names if 0 in lab.machine.nodes(lab.given(name))]
    half = lab.ready_made(4, 48)
    lab.daemon.stop("KILL")
    lab.jail.sh("rm -r /var/lib/devwarden /run/devwarden")
    lab.dra = 'cpus = "blocks"\ncpu_block = 12'
    lab.start("*")
    lab.delete(*(name for name in names if name not in staying), "--wait=false")
    lab.apply(claim("block", cpus="cpu-block"), user("block", "block"))
    in_block = cpulist.parse(lab.first_cpus("block"))
    assert len(in_block) == 12 and in_block.isdisjoint(set().union(*map(own.get, staying)))
    lab.dra = 'cpus = "amount"'
    lab.reload("*")
    lab.apply(job("half", half))
    assert check_job(lab, "half", 4, 48).isdisjoint(in_block)
    for name in staying:
        assert cpulist.parse(lab.cpus(lab.container_id(name))) == own[name]
    lab.delete(*staying, "block", "half")


def slots_have_their_own_class_and_are_spread(lab):
    def slots():
        devices = (d for each in lab.slices() for d in each["spec"].get("devices", ()))
        return sum("-slot-" in device["name"] for device in devices)

    shared = lab.machine.gpus[:4]
    cards = f"[nvidia]\n[[nvidia.cards]]\nselect.uuids = {shared}\nslots = 4\n"
    lab.machine.config = lab.machine.config.replace("[nvidia]\n", cards)
    lab.reload("*")
    lab.wait(lambda: slots() == 16, "the slots")
    names = [f"replica{n}" for n in range(4)]
    lab.apply(*(each for n in names for each in (claim(n, gpu="gpu-slot"), user(n, n))))
    assert sorted(gpu for name in names for gpu in lab.given(name)[GPU]) == sorted(shared)

    # Slots with one number are on distinct cards. This container has two more claims.
    apart = claim("apart", gpus="gpu-slot")
    apart["spec"]["devices"]["requests"][0]["exactly"]["count"] = 3
    apart["spec"]["devices"]["constraints"] = [{"matchAttribute": f"{DRIVER}/slot"}]
    several = user("several", "apart")
    for name in ("one", "other"):
        several["spec"]["resourceClaims"].append({"name": name, "resourceClaimName": name})
        several["spec"]["containers"][0]["resources"]["claims"].append({"name": name})
    cpus = "cpu-amount" if "cpu-amount" in json.dumps(lab.slices()) else "cpu-block"
    more = (claim(name, gpu="gpu", hca="hca", cpus=cpus) for name in ("one", "other"))
    lab.apply(apart, *more, several)
    given = lab.given("several")
    assert Counter(gpu in shared for gpu in given[GPU]) == {True: 3, False: 2}
    assert len(given[HCA]) == 2 and len(given[CPU]) == (2 if cpus == "cpu-amount" else 32)
    assert cpulist.parse(lab.first_cpus("several")) == set(map(int, given[CPU]))


def test_with_cpus_as_amounts(gated_jail):
    lab = Lab(gated_jail, gpus=4, cpus=224)
    lab.dra = 'cpus = "amount"'
    lab.start("*")
    lab.cluster.apply((EXAMPLES / "extended-resources.yaml").read_text())
    lab.apply(pod("new", REPORT, {GPU: 2}))
    assert len(lab.given("new")[GPU]) == 2
    lab.delete("new", "--wait=false")

    cpus_on_one_of_the_gpus_two_numa_nodes_are_not_aligned(lab, has_amounts=True)
    jobs_run_from_one_claim_each(lab, has_amounts=True)
    slots_have_their_own_class_and_are_spread(lab)
    assert not lab.status()["problems"]


def test_with_blocks_in_their_place(nri_jail):
    lab = Lab(nri_jail, gpus=4, cpus=224)
    lab.dra = 'cpus = "amount"'
    lab.start("*")
    cpus_on_one_of_the_gpus_two_numa_nodes_are_not_aligned(lab, has_amounts=False)
    jobs_run_from_one_claim_each(lab, has_amounts=False)
    slots_have_their_own_class_and_are_spread(lab)
    (problem,) = lab.status()["problems"]
    assert "drops consumable capacity" in problem
