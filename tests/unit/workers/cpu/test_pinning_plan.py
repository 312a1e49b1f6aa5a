import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from devwarden.proto.cpulist import parse, render
from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.proto.settings import Cpu, NodeInfo
from devwarden.workers.cpu.pinning.grants import Entitlement
from devwarden.workers.cpu.pinning.plan import Container, Limits, plan
from devwarden.workers.cpu.pinning.retries import Retries
from devwarden.workers.cpu.pinning.spec import PinningSpec, pinning_units

ONLINE = parse("0-7")
CONFIG = CpuSpec(Cpu(), NodeInfo(), "/plugins", True)
POOLS = PinningSpec(CONFIG, "cmss.cn/shared", shared=(2, 3), default=(0, 1), exclusive=(4, 5, 6))
GRANTS = {
    ("pod", "exclusive"): Entitlement(parse("4-5")),
    ("pod", "mixed"): Entitlement(parse("6"), 200),
    ("pod", "shared"): Entitlement(shared_units=500),
}


def box(name: str, **limits) -> Container:
    return Container(name, "pod", name, "default/pod", Limits(**limits))


def cpus(*names: str, pools=POOLS, online=ONLINE) -> dict[str, str]:
    changes = plan(pools, online, GRANTS, [box(name) for name in names]).changes
    return {name: render(change.cpus) for name, change in changes.items()}


def test_each_kind_of_container_gets_its_cpus():
    wanted = {"exclusive": "4-5", "mixed": "2-3,6", "shared": "2-3", "other": "0-1"}
    assert cpus(*wanted) == wanted


def test_without_a_default_pool_others_run_on_the_cpus_of_no_exclusive_pool():
    pools = replace(POOLS, default=())
    assert cpus("other", pools=pools) == {"other": "0-3,7"}
    edited = replace(pools, exclusive=())
    assert cpus("exclusive", "other", pools=edited) == {"exclusive": "4-5", "other": "0-3,6-7"}
    assert cpus("other", pools=edited) == {}
    sold_out = plan(replace(pools, exclusive=tuple(ONLINE)), ONLINE, GRANTS, [box("other")])
    assert "every other container runs on CPUs 0-7" in sold_out.problems[0]


def test_a_grant_is_for_one_pod():
    stranger = replace(box("exclusive"), pod_uid="another")
    assert plan(POOLS, ONLINE, GRANTS, [stranger]).changes["exclusive"].cpus == {0, 1}


@pytest.mark.parametrize(
    ("name", "units_per_cpu", "own", "wanted"),
    [
        ("shared", 1000, (0, 0), (50_000, 100_000)),
        ("shared", 1000, (-1, 100_000), (50_000, 100_000)),
        ("shared", 1000, (80_000, 100_000), (50_000, 100_000)),
        ("shared", 1000, (20_000, 100_000), (0, 0)),
        ("shared", 1000, (8_000, 10_000), (5_000, 10_000)),
        ("shared", 250, (0, 0), (200_000, 100_000)),
        ("shared", 1_000_000, (0, 0), (1_000, 100_000)),
        ("mixed", 1000, (0, 0), (0, 0)),
        ("mixed", 1000, (80_000, 100_000), (0, 0)),
        ("other", 1000, (0, 0), (0, 0)),
        ("exclusive", 1000, (200_000, 100_000), (-1, 100_000)),
        ("exclusive", 1000, (20_000, 10_000), (-1, 10_000)),
        ("exclusive", 1000, (-1, 100_000), (0, 0)),
        ("exclusive", 1000, (0, 0), (0, 0)),
    ],
)
def test_shared_units_alone_set_a_quota_and_exclusive_cpus_alone_lift_it(
    name, units_per_cpu, own, wanted
):
    pools = replace(POOLS, config=replace(CONFIG, table=Cpu(units_per_cpu=units_per_cpu)))
    change = plan(pools, ONLINE, GRANTS, [box(name, quota=own[0], period=own[1])]).changes[name]
    assert (change.quota, change.period) == wanted


def test_held_cpus_stay_out_of_the_pools_that_an_edit_moved_them_to():
    edited = replace(POOLS, default=(0, 1, 4), shared=(2, 3, 5), exclusive=(6,))
    wanted = {"exclusive": "4-5", "shared": "2-3", "other": "0-1"}
    assert cpus(*wanted, pools=edited) == wanted
    assert cpus("shared", "other", pools=edited) == {"shared": "2-3,5", "other": "0-1,4"}


def test_offline_cpus_are_left_out_and_still_held():
    wanted = plan(POOLS, ONLINE - {5}, GRANTS, [box("exclusive")])
    assert (wanted.changes["exclusive"].cpus, wanted.held, wanted.problems) == ({4}, {4, 5}, ())


def test_a_container_with_no_cpu_online_runs_in_the_default_pool_and_is_reported():
    wanted = plan(POOLS, ONLINE - {4, 5}, GRANTS, [box("exclusive", quota=200_000)])
    assert wanted.changes["exclusive"] == Limits(parse("0-1")), "there it needs its quota"
    assert "default/pod/exclusive runs on CPUs 0-1" in wanted.problems[0]


@pytest.mark.parametrize(
    ("name", "had", "quota"),
    [
        ("exclusive", "4-5", 200_000),
        ("mixed", "6", 120_000),
        ("no longer granted", "6", 100_000),
        ("lifted by an operator", "0-7", 0),
    ],
)
def test_a_container_that_leaves_its_own_cpus_has_a_quota_again(name, had, quota):
    moved = box(name, cpus=parse(had), quota=-1)
    assert plan(POOLS, ONLINE - {4, 5}, GRANTS, [moved]).changes[name].quota == quota


def test_with_the_default_pool_offline_containers_still_keep_off_exclusive_cpus():
    wanted = plan(POOLS, ONLINE - {0, 1}, GRANTS, [box("other")])
    assert wanted.changes["other"].cpus == {2, 3, 7}
    assert "the default pool has no CPU" in wanted.problems[0]


def test_with_only_a_shared_pool_other_containers_are_left_alone_or_set_free():
    pools = replace(POOLS, default=(), exclusive=())
    assert cpus("other", "shared", pools=pools) == {"shared": "2-3"}
    assert plan(pools, ONLINE, GRANTS, [box("other", cpus={0})]).changes["other"].cpus == ONLINE


cpu_sets = st.frozensets(st.integers(0, 7))


@seed(1)
@settings(deadline=None, database=None, max_examples=300)
@given(cpu_sets, cpu_sets, cpu_sets.filter(bool), st.lists(st.sampled_from("abc--"), min_size=8))
def test_one_round_settles_and_held_cpus_are_shared_only_for_want_of_any_other(
    shared, default, online, owners
):
    pools = replace(POOLS, shared=tuple(shared), default=tuple(default))
    own = {name: frozenset(cpu for cpu in range(8) if owners[cpu] == name) for name in "abcde"}
    grants = {("pod", name): Entitlement(own[name], 300 * (name in "bd")) for name in own}
    first = plan(pools, online, grants, [box(name) for name in own])
    after = [box(name).moved(first.changes.get(name, Limits())) for name in own]
    assert plan(pools, online, grants, after).changes == {}
    for name, change in first.changes.items():
        assert own[name] & online <= change.cpus <= online and change.cpus
        assert not change.cpus & first.held - own[name] or online <= first.held


def test_retries_back_off_until_the_change_is_another():
    retries, change, times = Retries(1.0), {"a": Limits(parse("1"))}, []
    for now in range(100):
        due = retries.due(change, now)
        retries.sent(due, now)
        times += [now] * len(due)
    assert times == [0, 1, 3, 7, 15, 31, 61, 91]
    assert list(retries.stuck()) == ["a"]
    assert retries.due({"a": Limits(parse("2"))}, 100)
    assert not list(retries.stuck())


@pytest.mark.parametrize(
    ("table", "real_root", "units"),
    [
        (Cpu(), True, 1),
        (Cpu(pinning="off"), True, 0),
        (Cpu(), False, 0),
        (Cpu(cri_socket="/cri.sock"), False, 1),
        (Cpu(pinning="nri", cri_socket="/cri.sock"), False, 0),
    ],
)
def test_there_is_a_worker_only_where_it_has_a_socket_to_use(table, real_root, units):
    spec = replace(POOLS, config=replace(CONFIG, table=table))
    assert len(pinning_units(spec, real_root)) == units
