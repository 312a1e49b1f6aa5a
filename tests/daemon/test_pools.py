"""CPU pools. The machine has 16 CPUs: n and n + 8 are siblings, and 4-7 are on NUMA node 1."""

import os
import signal
from pathlib import Path

import pytest

from tests.kit.captures import capture, unpack
from tests.kit.host import put
from tests.rigs.waiting import wait_for

A, B, SHARED = "cmss.cn/exclusive_a", "cmss.cn/exclusive_b", "cmss.cn/shared"
MULTI = ", hyperThreadingPolicy: multiThreaded"


def pools(**cpus):
    entries = (f"  {name}: {{cpus: {text}}}\n" for name, text in cpus.items())
    return "pools:\n" + "".join(entries)


@pytest.fixture
def file(folder, host):
    host.add_cpus()
    return folder / "pools/node.yaml"


@pytest.fixture
def start(daemon, file):
    def start(text, more="", *flags, **health):
        put(file, text)
        cpu = f'[cpu]\npool_files = "{file.parent}/*"\nunits_per_cpu = 2\n'
        daemon.start(cpu + more, *flags, **health)

    return start


def assert_never_double_booked(kubelet):
    """Replay the exclusive pools' lists in their order of arrival."""
    lists = [
        (at, name, m) for name, p in kubelet.plugins.items() for at, m in p.lists if name != SHARED
    ]
    healthy = {}
    for _, name, message in sorted(lists, key=lambda item: item[0]):
        healthy[name] = [device.id for device in message.devices if device.health == "Healthy"]
        everywhere = [cpu for cpus in healthy.values() for cpu in cpus]
        assert len(everywhere) == len(set(everywhere)), healthy


def test_the_three_kinds_of_pool(start, daemon, kubelet):
    start(pools(default=0, shared="1-2", exclusive_a="3-5", exclusive_b=f"[6, 7, 15]{MULTI}"))
    kubelet.expect(A, [3, 4, 5])
    kubelet.expect(B, [6, 7])
    kubelet.expect(SHARED, range(4))
    assert kubelet.numa(A) == {"3": [0], "4": [1], "5": [1]}
    assert sorted(kubelet.prefer(A, 2)) == ["4", "5"]
    env = {"EXCLUSIVE_CPUS": "3-5", "EXCLUSIVE_CPUS_EXCLUSIVE_A": "3-5"}
    assert kubelet.allocate(A, 5, 3, 4).envs == env
    assert kubelet.allocate(B, 7).envs["EXCLUSIVE_CPUS"] == "7,15"
    assert kubelet.allocate(SHARED, 3, 0).envs == {"SHARED_CPUS": "1-2"}
    assert "unknown" in kubelet.refusal(SHARED, 4) and "unknown" in kubelet.refusal(B, 15)
    assert sorted(kubelet.plugins) == [A, B, SHARED]


def test_pools_are_added_edited_and_removed_live(start, kubelet, file):
    start(pools(exclusive_a="2-3", shared=1))
    shared = kubelet.expect(SHARED, range(2))
    put(file, pools(exclusive_a="3-4", exclusive_b=2, shared=1))
    a = kubelet.expect(A, [3, 4])
    kubelet.expect(B, [2])
    put(file, pools(exclusive_b="2-4", shared=1))
    kubelet.expect(B, [2, 3, 4])
    assert a.ended and a.health() == {} and not os.path.exists(a.path)
    assert_never_double_booked(kubelet)
    assert len(shared.lists) == 1
    file.unlink()
    kubelet.wait(lambda: shared.ended, "the last pool to go")


def test_only_the_scanner_reads_the_pool_files(start, daemon, kubelet, file):
    def watches_files(name):
        links = Path(f"/proc/{daemon.worker_pid(name)}/fd").iterdir()
        return any("inotify" in os.path.realpath(link) for link in links)

    start(pools(exclusive_a=2))
    kubelet.expect(A, [2])
    put(file, pools(exclusive_a=3))
    kubelet.expect(A, [3])
    assert watches_files("cpu") and not watches_files("cpu/exclusive_a")


@pytest.mark.timeout(600)
def test_300_pools_are_served(start, daemon, kubelet, host):
    def running():
        workers = (w for w in daemon.status()["workers"] if w["state"] == "running")
        return sum(worker["name"].startswith("cpu/exclusive_") for worker in workers)

    host.add_cpus(512)
    # At the tests' usual interval, these workers would make 6,000 probes a second.
    start(pools(**{f"exclusive_{n}": n + 100 for n in range(300)}), interval=1)
    # No pool is listed until all the workers have started, so only a lack of progress is a failure.
    while (before := running()) < 300:
        wait_for(lambda: running() > before, f"more than {before} workers to run", every=1)
    for n in range(300):
        kubelet.expect(f"cmss.cn/exclusive_{n}", [n + 100])


def test_a_folder_in_place_of_a_pool_file_leaks_nothing(daemon, file, host):
    def descriptors():
        return len(os.listdir(f"/proc/{pid}/fd"))

    def polled():
        seconds.add(daemon.wait_status("workers", "cpu")["probe_seconds"])
        return len(seconds) > 20

    file.mkdir(parents=True)
    daemon.start(f'[cpu]\npool_files = "{file}"')
    daemon.wait_log("node.yaml", "Is a directory")
    pid, seconds = daemon.worker_pid("cpu"), set()
    before = descriptors()
    wait_for(polled, "twenty polls")
    assert descriptors() < before + 5


def test_a_cpu_waits_for_a_frozen_pool_to_give_it_up(start, daemon, kubelet, file):
    start(pools(exclusive_a="2-3", exclusive_b=4))
    kubelet.expect(A, [2, 3])
    pid = daemon.worker_pid("cpu/exclusive_a")
    os.kill(pid, signal.SIGSTOP)
    put(file, pools(exclusive_a="2", exclusive_b="3-4"))
    kubelet.expect(B, [4], [3])
    assert f"still offered by {A}" in kubelet.refusal(B, 3)
    os.kill(pid, signal.SIGCONT)
    kubelet.expect(B, [3, 4])
    assert_never_double_booked(kubelet)


def test_a_held_cpu_moves_only_once_released_even_across_a_restart(start, daemon, kubelet, file):
    kubelet.serve_pod_resources()
    start(pools(exclusive_a=f"2-4{MULTI}", shared=1), f'[node]\nkubelet_root = "{kubelet.root}"')
    kubelet.allocate(A, 2)
    kubelet.pods["telco/du"] = {A: ["2"]}
    daemon.wait_status("devices", "cpu2", lambda d: d["pods"] == ["telco/du"])
    put(file, pools(exclusive_a=4, exclusive_b="2-3", shared="[1, 10]"))
    for _ in range(2):
        b = kubelet.expect(B, [3], [2])
        assert "held by pod telco/du" in kubelet.refusal(B, 2)
        kubelet.expect(SHARED, [0, 1], [2, 3])
        assert kubelet.allocate(SHARED, 0).envs == {"SHARED_CPUS": "1"}
        daemon.stop(signal.SIGKILL)
        kubelet.wait(lambda: b.ended, "the stream to end")  # noqa: B023
        daemon.start()
    kubelet.expect(B, [3], [2])
    kubelet.pods.clear()
    kubelet.expect(B, [2, 3])
    kubelet.expect(SHARED, range(4))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('pools:\n  exclusive_a:\n    cpus: "2-', ["node.yaml:", "not valid YAML"]),
        ("", ["node.yaml:1:", "empty"]),
        ("pools:\n  exclusive_a:\n", ["node.yaml:2:", "has no CPUs"]),
        (pools(exclusive_a="2-5", shared="4-6"), ["node.yaml:3:", "overlap on CPUs 4-5"]),
        (pools(exclusive_a="2-17"), ["node.yaml:2:", "CPUs 16-17"]),
        (pools(exclusive_a=5, shared=0, shared2="6-7"), ["(CPUs 6-7) is a second shared pool"]),
        (pools(exclusive_a=f"2{MULTI}", default=10), ["siblings, CPUs 10,", "default"]),
        (pools(exclusive_a="2, hyperThreadingPolicy: multiThread"), ["mean 'multiThreaded'"]),
    ],
    ids=["cut", "empty", "no cpus", "overlap", "absent", "two shared", "sibling", "policy"],
)
def test_a_bad_edit_changes_nothing(start, daemon, kubelet, file, text, words):
    start(pools(exclusive_a="2-3"))
    plugin = kubelet.expect(A, [2, 3])
    put(file, text)
    daemon.wait_log(*words, "the last good pools stay in force")
    os.kill(daemon.worker_pid("cpu/exclusive_a"), signal.SIGKILL)
    daemon.wait_status(
        "workers", "cpu/exclusive_a", lambda w: w["restarts"] and w["state"] == "running"
    )
    put(file, pools(exclusive_a="2"))
    kubelet.expect(A, [2])
    assert len(plugin.lists) == 2 and list(kubelet.plugins) == [A]
    wait_for(lambda: not daemon.status()["problems"], "the problem to clear")


def test_a_file_that_is_still_being_written_is_not_believed(start, daemon, kubelet, file):
    start(pools(exclusive_a="2-3"))
    plugin = kubelet.expect(A, [2, 3])
    with open(file, "w") as writer:
        writer.write("pools:\n  exclusive_a:\n    cpus: 2")
        writer.flush()
        daemon.wait_log("node.yaml:3: is still open for writing")
        writer.write("-4\n")
    kubelet.expect(A, [2, 3, 4])
    assert len(plugin.lists) == 2


def test_the_last_good_pools_outlive_a_reboot(start, daemon, kubelet, file, host):
    start(pools(exclusive_a="2-3"))
    plugin = kubelet.expect(A, [2, 3])
    daemon.stop()
    kubelet.wait(lambda: plugin.ended, "the stream to end")
    put(file, "pools: [")
    host.reboot("second")
    daemon.start()
    kubelet.expect(A, [2, 3])
    daemon.wait_log("node.yaml:", "last good")


def test_offline_cpus(start, daemon, kubelet, host):
    start(pools(exclusive_a=f"2-3{MULTI}", exclusive_b="4-5", shared="0-1"))
    kubelet.expect(A, [2, 3])
    for cpu in (10, 4, 1):
        host.set_online(cpu, False)
    for _ in range(2):
        a = kubelet.expect(A, [3], [2])
        kubelet.expect(B, [5], [4])
        kubelet.expect(SHARED, range(2))
        assert "its sibling, CPU 10, is offline" in kubelet.refusal(A, 2)
        assert kubelet.numa(B)["4"] == [1]
        assert kubelet.allocate(SHARED, 0).envs == {"SHARED_CPUS": "0"}
        daemon.stop()
        kubelet.wait(lambda: a.ended, "the stream to end")  # noqa: B023
        daemon.start()
    for cpu in (10, 4, 1):
        host.set_online(cpu, True)
    kubelet.expect(A, [2, 3])
    kubelet.expect(B, [4, 5])
    kubelet.expect(SHARED, range(4))


def test_labels_choose_among_files_and_leftovers_do_not_count(start, daemon, kubelet, file):
    put(file.with_name("a.yaml"), pools(exclusive_a=1) + "nodeSelector: {role: cu}")
    for leftover in ("a.yaml~", "a.yaml.dpkg-old", ".a.yaml.swp", "#a.yaml#"):
        put(file.with_name(leftover), pools(exclusive_a=7) + "nodeSelector: {rack: 7}")
    start(pools(exclusive_a=2) + "nodeSelector: {role: du, rack: 7}")
    daemon.wait_log("no nodeSelector", "[node] labels")
    daemon.reload(f'[cpu]\npool_files = "{file.parent}/*"\n[node]\nlabels.rack = 7')
    kubelet.expect(A, [2])


def test_a_shared_pool_that_is_too_large_names_the_setting(daemon, kubelet, file):
    put(file, pools(exclusive_a=15, shared="0-9"))
    daemon.start(f'[cpu]\npool_files = "{file}"\nunits_per_cpu = 100000')
    kubelet.expect(A, [15])
    daemon.wait_log(SHARED, "set [cpu] units_per_cpu to 20501 or less")
    assert SHARED not in kubelet.plugins


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_devwarden_keeps_off_exclusive_cpus(start, daemon, kubelet, file):
    allowed = os.sched_getaffinity(0)
    start(pools(exclusive_a=min(allowed)))
    kubelet.plugin(A)
    threads = os.listdir(f"/proc/{daemon.process.pid}/task")
    pids = [daemon.process.pid, int(threads[1]), daemon.worker_pid("cpu/exclusive_a")]
    assert [os.sched_getaffinity(pid) for pid in pids] == [allowed - {min(allowed)}] * 3
    put(file, pools(shared=min(allowed)))
    wait_for(
        lambda: os.sched_getaffinity(daemon.process.pid) == allowed, "the CPU to be given back"
    )


@pytest.mark.parametrize("policy", ["single", "multi"])
def test_the_captured_cpu_pooler_files(daemon, kubelet, host, policy):
    host.add_cpus(80)
    file = capture(f"pools/poolconfig-{policy}*")
    daemon.start(f'[cpu]\npool_files = "{file}"\nresource_prefix = "nokia.k8s.io"')
    kubelet.expect("nokia.k8s.io/exclusive_caas", range(21, 40))
    kubelet.expect("nokia.k8s.io/shared_caas", range(12000))
    granted = kubelet.allocate("nokia.k8s.io/exclusive_caas", 22, 21).envs["EXCLUSIVE_CPUS"]
    assert granted == ("21-22" if policy == "single" else "21-22,61-62")
    assert kubelet.allocate("nokia.k8s.io/shared_caas", 11999).envs == {"SHARED_CPUS": "9-20"}


def test_the_captured_files_chosen_by_label_on_a_captured_machine(daemon, kubelet, folder):
    root = unpack("cpu/20em64t*", folder / "laptop")
    config = f'[cpu]\npool_files = "{capture("pools")}/*"\n[node]\nlabels.nodeType = "node1"'
    daemon.start(config, "--host-root", root)
    kubelet.expect("cmss.cn/exclusive-cpupool1", [4, 5])
    kubelet.expect("cmss.cn/exclusive-cpupool2", [2, 3])
    kubelet.expect("cmss.cn/sharedpool", range(1000))


def test_the_captured_overlap_is_refused_and_other_pools_are_not(start, daemon, kubelet, host):
    host.add_cpus(40)
    text = capture("pools/poolconfig-testpoolconfig1*").read_text()
    start(text.rstrip() + "\n  exclusive_a:\n    cpus: 19")
    daemon.wait_log("exclusive_caas and shared_caas overlap on CPUs 12;")
    kubelet.expect(A, [19])
    assert [resource["name"] for resource in daemon.status()["resources"]] == [A]


OVERLAPPING = ",".join(f"{n % 999}-{8000 - n // 999}" for n in range(90_000))
LARGE = {
    "spaces": (pools(exclusive_a=f"2{' ' * 200_000}3"), "node.yaml:2: cpus: '2  "),
    "cpus": (pools(**{f"p{n}": "0-8191" for n in range(100)}), "node.yaml:6: lists over 32768"),
    "pools": (pools(**{f"p{n}": n for n in range(4000)}), "node.yaml:1026: has over 1024 pools"),
    "ranges": (pools(exclusive_a=f"'{OVERLAPPING}'"), "node.yaml:2: pool exclusive_a lists CPUs"),
    "aliases": (
        f"x: &x '{'1,' * 300_000}'\n" + pools(**{f"p{n}": "*x" for n in range(1000)}),
        "node.yaml:8: holds over 4194304 characters once its aliases are expanded",
    ),
    "name": (
        f"pools:\n  ? {'a' * 500_000}\n  : {{cpus: 1}}",
        "node.yaml:2: a pool's name has over",
    ),
}


@pytest.mark.parametrize("kind", LARGE)
def test_a_huge_pool_file_is_refused_and_nothing_hangs(start, daemon, kubelet, file, kind):
    text, words = LARGE[kind]
    start(pools(exclusive_a="2-3"))
    plugin = kubelet.expect(A, [2, 3])
    put(file, text)
    assert "last good pools stay" in daemon.wait_problem("pool_file", words)
    assert len(plugin.lists) == 1 and not any(w["hangs"] for w in daemon.status()["workers"])


@pytest.mark.parametrize(
    ("text", "count", "words"),
    [
        (f"pools: {{}}\n#{'-' * 900_000}", 5, "over 4194304 characters in all"),
        (pools(**dict.fromkeys("abcd", "0-8191")), 130, "over 4194304 CPUs"),
        (f"pools: {{}}\nx: [{'a,' * 40_000}]", 10, "over 200000 values"),
    ],
    ids=["bytes", "cpus", "values"],
)
def test_the_pool_files_have_limits_together(start, daemon, kubelet, file, text, count, words):
    start(pools(exclusive_a="2-3") + "nodeSelector: {a: b}", '[node]\nlabels.a = "b"')
    plugin = kubelet.expect(A, [2, 3])
    for number in range(count):
        put(file.with_name(f"other{number}.yaml"), text)
    daemon.wait_problem("pool_file", words)
    assert len(plugin.lists) == 1 and not any(w["hangs"] for w in daemon.status()["workers"])
