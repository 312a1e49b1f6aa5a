from devwarden.proto.facts import AllocationSummary
from devwarden.proto.settings import Cpu
from devwarden.workers.cpu.pinning.grants import Entitlement, entitlements


def holding(container, resource, count, env, kind="", unit_size=0):
    return AllocationSummary("pod", container, resource, kind, count, unit_size, env)


def test_a_containers_grants_add_up_with_their_siblings():
    holdings = [
        holding("main", "cmss.cn/exclusive_a", 1, {"EXCLUSIVE_CPUS": "4,44"}),
        holding("main", "cmss.cn/exclusive_b", 2, {"EXCLUSIVE_CPUS": "6-7"}),
        holding("main", "cmss.cn/shared", 3, {"SHARED_CPUS": "2-3"}),
        holding("init", "cmss.cn/exclusive_a", 1, {"EXCLUSIVE_CPUS": "4,44"}),
    ]
    assert entitlements(holdings, Cpu()) == {
        ("pod", "main"): Entitlement(frozenset({4, 44, 6, 7}), 3),
        ("pod", "init"): Entitlement(frozenset({4, 44})),
    }


def test_other_resources_grant_no_cpus():
    holdings = [
        holding("main", "example.com/exclusive", 1, {"EXCLUSIVE_CPUS": "4"}),
        holding("main", "cmss.cn/shared_rdma", 1, {}),
        holding("main", "cmss.cn/exclusive", 1, {"EXCLUSIVE_CPUS": "four"}),
    ]
    assert entitlements(holdings, Cpu()) == {}


def test_a_grant_keeps_its_meaning_under_another_prefix_and_another_unit():
    holdings = [
        holding("main", "old.io/exclusive", 1, {"EXCLUSIVE_CPUS": "4"}, "cpu"),
        holding("main", "old.io/shared", 500, {"SHARED_CPUS": "2"}, "cpu", 1 / 1000),
    ]
    assert entitlements(holdings, Cpu(units_per_cpu=10)) == {
        ("pod", "main"): Entitlement(frozenset({4}), 5)
    }
