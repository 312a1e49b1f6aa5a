"""Real cpusets: through NRI on Debian 13, and through CRI on Debian 12.

Pods are slow to start here, so the tests share two, and the last test removes one of them.
"""

import json
import re
from collections.abc import Iterator

import pytest

from devwarden.proto.cpulist import parse, render
from tests.rigs.guest import CONFIG, Guest
from tests.rigs.node import container, pod

POOL_FILE = "/etc/cpusets-pool/cpusets-test.yaml"
THREADS, CORES, SHARED = "cmss.cn/exclusive_threads", "cmss.cn/exclusive_cores", "cmss.cn/shared"
EVERY_CPU = "0-7"
UNBALANCED = {"loadBalancing": False}
# The worker must stay frozen for as long as a test likes.
SETTINGS = "[health]\nrecover_after = 0\ndeadline = 600\n[cpu]\npin_memory = true\n"
# Prints "<CPUs> <uptime> <granted CPUs>" as its first act, and again until it is pinned.
LOOK = f"""
until [ "${{2:-{EVERY_CPU}}}" != {EVERY_CPU} ]; do
    [ -z "$2" ] || sleep 0.2
    set -- $(grep Cpus_allowed_list /proc/self/status)
    read uptime idle </proc/uptime
    echo $2 $uptime ${{EXCLUSIVE_CPUS:-none}}
done
"""
STAY = f"{LOOK}exec sleep 1d"
# CRI's StopContainer, with 999 s of grace. Process 1 ignores the signal, and outlives the caller.
STOP_SLOWLY = r"""
import grpc, sys
channel = grpc.insecure_channel("unix:/run/containerd/containerd.sock")
request = b"\x0a\x40" + sys.argv[1].encode() + b"\x10\xe7\x07"
channel.unary_unary("/runtime.v1.RuntimeService/StopContainer")(request)
"""
PODS = {"plain": "plain", **dict.fromkeys(("sidecar", "thread", "core", "mixed", "low"), "granted")}


def write_pools(
    guest: Guest, default: str = "0", shared: str = "1-2", threads: str = "3-5"
) -> None:
    pools = {
        "default": {"cpus": default},
        "shared": {"cpus": shared},
        "exclusive_cores": {"cpus": "6", "hyperThreadingPolicy": "multiThreaded"} | UNBALANCED,
        **({"exclusive_threads": {"cpus": threads} | UNBALANCED} if threads else {}),
    }
    guest.write(POOL_FILE, json.dumps({"pools": pools}))


def worker(guest: Guest) -> dict:
    workers = json.loads(guest.run("devwarden status --json").stdout)["workers"]
    return next((each for each in workers if each["name"] == "cpu/pinning"), {"note": ""})


def wait_pinning(guest: Guest) -> None:
    note = "pinning through " + ("NRI" if guest.release >= 13 else "CRI")
    guest.wait_for(lambda: note in worker(guest)["note"], note)


class Boxes:
    """The containers that stay, by name."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.pids = {name: guest.container_pid(PODS[name], name) for name in PODS}
        self.granted = {name: self.lines(name)[0][2] for name in ("init", "thread", "mixed")}
        self.wanted = {
            "plain": "0",
            "sidecar": "1-2",
            "low": "1-2",
            "thread": self.granted["thread"],
            "core": "6-7",
            "mixed": render(parse(f"1-2,{self.granted['mixed']}")),
        }

    def lines(self, name: str, run: int = 0) -> list[list[str]]:
        """What one run of a container has printed, once that is anything."""
        log = f"cat /var/log/pods/*_{PODS.get(name, 'granted')}-*/{name}/{run}.log"
        text = self.guest.wait_for(lambda: self.guest.run(log).stdout, f"run {run} of {name}")
        return [line.split()[3:] for line in text.splitlines()]

    def inside(self, command: str, path: str) -> dict[str, str]:
        """Read a file of each container's own /proc or /sys."""
        files = " ".join(f"/proc/{pid}/root{path}" for pid in self.pids.values())
        return dict(zip(self.pids, self.guest.sh(f"{command} {files}").splitlines(), strict=True))

    def cpus(self) -> dict[str, str]:
        return self.inside("sed -n 's/^Cpus_allowed_list:\\s*//p'", "/proc/1/status")

    def wait_cpus(self, **other: str) -> None:
        wanted = {name: (self.wanted | other)[name] for name in self.pids}
        try:
            self.guest.wait_for(lambda: self.cpus() == wanted, f"containers on {wanted}")
        except TimeoutError as error:
            error.add_note(f"they are on {self.cpus()}")
            raise

    def pod_quota(self) -> str:
        cgroup = f"/sys/fs/cgroup$(cut -d: -f3 /proc/{self.pids['low']}/cgroup)"
        return self.guest.sh(f"cat {cgroup}/../cpu.max")

    def wait_unbalanced(self, cpus: str | None = None) -> str:
        """Wait until only these CPUs are in no scheduling domain, and return the other CPUs."""
        cpus = f"{self.wanted['thread']},6-7" if cpus is None else cpus
        wanted = parse(cpus if self.guest.release >= 13 else "")

        def without_domain() -> set[int]:
            text = self.guest.sh("cat /proc/schedstat")
            return set(map(int, re.findall(r"^cpu(\d+) .*$(?!\ndomain)", text, re.MULTILINE)))

        self.guest.wait_for(lambda: without_domain() == wanted, f"no balancing on CPUs {cpus}")
        return render(parse(EVERY_CPU) - wanted)

    def restart(self, name: str) -> str:
        """The CPUs of its first read. Once for each container: after that the kubelet backs off."""
        old = self.guest.container_id(PODS[name], name)
        self.guest.sh(f"kill -KILL {self.pids[name]}")
        first = self.lines(name, run=1)[0][0]
        self.guest.wait_for(lambda: self.guest.container_id(PODS[name], name) != old, "its new ID")
        self.pids[name] = self.guest.container_pid(PODS[name], name)
        return first

    def check_restart(self, name: str) -> None:
        first = self.restart(name)
        if self.guest.release >= 13:
            assert first == self.wanted[name]
        self.wait_cpus()


@pytest.fixture(scope="module")
def boxes(guest: Guest) -> Iterator[Boxes]:
    guest.wait_booted()
    try:
        write_pools(guest)
        guest.configure(SETTINGS)
        guest.wait_registered(THREADS, CORES, SHARED)
        wait_pinning(guest)

        forger = pod("plain", containers=[container("plain", STAY)])
        forger["metadata"]["annotations"] = {"EXCLUSIVE_CPUS": "6-7", "cmss.cn/cpus": "6-7"}
        forger["spec"]["containers"][0]["env"] = [{"name": "EXCLUSIVE_CPUS", "value": "6-7"}]
        guest.publish(forger)
        # Each container has a CPU limit, so the kubelet gives the pod a quota too.
        first = [
            container("init", LOOK, {THREADS: 1, "cpu": "500m"}),
            container("sidecar", STAY, {SHARED: 800, "cpu": "900m"}) | {"restartPolicy": "Always"},
        ]
        then = [
            container("thread", STAY, {THREADS: 1, "cpu": "500m"}),
            container("core", STAY, {CORES: 1, "cpu": 2}),
            container("mixed", STAY, {THREADS: 1, SHARED: 100, "cpu": "600m"}),
            container("low", STAY, {SHARED: 900, "cpu": "700m"}),
        ]
        guest.publish(pod("granted", initContainers=first, containers=then))
        guest.wait_running("plain")
        guest.wait_running("granted")
        yield Boxes(guest)
    finally:
        guest.sh("for cpu in /sys/devices/system/cpu/cpu[1-7]; do echo 1 >$cpu/online; done")
        guest.reset()


def test_each_container_runs_on_its_own_cpus(guest: Guest, boxes: Boxes):
    assert {*boxes.granted.values()} <= {"3", "4", "5"}
    assert boxes.granted["thread"] != boxes.granted["mixed"]
    assert boxes.lines("plain")[0][2] == "6-7", "the pod's own variable should have reached it"
    boxes.wait_cpus()
    for name, cpus in (boxes.wanted | {"init": boxes.granted["init"]}).items():
        guest.wait_for(lambda name=name: boxes.lines(name)[-1][0] != EVERY_CPU, f"{name} to see it")
        lines = boxes.lines(name)
        assert lines[-1][0] == cpus
        if guest.release >= 13:
            assert lines[0][0] == cpus
        print(
            f"{name}: on {cpus}, {float(lines[-1][1]) - float(lines[0][1]):.2f} s after its start"
        )


def test_shared_units_set_a_quota_and_exclusive_cpus_lift_it(guest: Guest, boxes: Boxes):
    boxes.wait_cpus()
    quotas = dict.fromkeys(PODS, "max 100000") | {"sidecar": "80000 100000", "low": "70000 100000"}
    quotas["mixed"] = "60000 100000"
    assert boxes.inside("cat", "/sys/fs/cgroup/cpu.max") == quotas
    guest.wait_for(lambda: boxes.pod_quota() == "max 100000", "the pod's quota to go")
    assert "CFS quota lifted" in guest.journal("devwarden-isolation")


def test_load_balancing_ends_where_a_container_has_no_other_cpus(guest: Guest, boxes: Boxes):
    boxes.wait_unbalanced()
    assert boxes.cpus() == boxes.wanted
    words = "mixed keeps load balancing" if guest.release >= 13 else "takes Linux 6.7"
    guest.wait_for(lambda: words in guest.run("devwarden status --json").stdout, "the problem")


def test_isolation_and_the_end_of_load_balancing_go_together(guest: Guest, boxes: Boxes):
    def reload(keys: str, host_cpus: str) -> None:
        guest.write(CONFIG, SETTINGS + keys)
        guest.sh("systemctl reload devwarden")
        guest.wait_for(
            lambda: guest.sh("taskset -cp 1").split()[-1] == host_cpus, "the host's CPUs"
        )
        boxes.wait_unbalanced()
        boxes.wait_cpus()

    before = guest.sh("taskset -cp 1").split()[-1]
    reload("isolate = true\n", "0-2")
    reload("", before)


def test_memory_follows_exclusive_cpus(boxes: Boxes):
    boxes.wait_cpus()
    nodes = dict.fromkeys(PODS, "0-1") | {"core": "1"}
    nodes |= {name: str(int(boxes.granted[name]) // 4) for name in ("thread", "mixed")}
    assert boxes.inside("sed -n 's/^Mems_allowed_list:\\s*//p'", "/proc/1/status") == nodes


def test_devwarden_keeps_off_exclusive_cpus(guest: Guest, boxes: Boxes):
    threads = "/sys/fs/cgroup/system.slice/devwarden.service/cgroup.threads"
    files = f"$(sed 's,.*,/proc/&/status,' {threads})"
    lines = guest.run(f"grep -h Cpus_allowed_list {files}").stdout.splitlines()
    assert len(lines) > 5 and {line.split()[1] for line in lines} == {"0-2"}


def test_check_names_the_method_and_the_cpu_manager(guest: Guest, boxes: Boxes):
    shown = " ".join(guest.run("devwarden check").stdout.split())
    assert ("through NRI" if guest.release >= 13 else "through CRI (containerd") in shown
    assert "policy is none" in shown and "warning CPU pinning" not in shown


def test_pins_survive_a_daemon_reload(guest: Guest, boxes: Boxes):
    # With devwarden frozen, nothing could put back what systemd undoes.
    pid, quotas = worker(guest)["pid"], boxes.inside("cat", "/sys/fs/cgroup/cpu.max")
    pid = f"{pid} {guest.unit('MainPID', 'devwarden-isolation')}"
    assert not pid.endswith(" 0"), "the isolation service should run"
    guest.sh(f"kill -STOP {pid}")
    try:
        guest.sh("systemctl daemon-reload; systemctl is-system-running --wait || true")
        assert boxes.pod_quota() == "max 100000"
        boxes.wait_unbalanced()
        assert boxes.cpus() == boxes.wanted
        assert boxes.inside("cat", "/sys/fs/cgroup/cpu.max") == quotas
    finally:
        guest.sh(f"kill -CONT {pid}")


def test_a_frozen_worker_blocks_no_container_and_catches_up(guest: Guest, boxes: Boxes):
    pid, unpinned = worker(guest)["pid"], boxes.wait_unbalanced()
    guest.sh(f"kill -STOP {pid}")
    try:
        assert boxes.restart("plain") == unpinned
    finally:
        guest.sh(f"kill -CONT {pid}")
    boxes.wait_cpus()


def test_a_container_that_started_without_devwarden_is_reconciled(guest: Guest, boxes: Boxes):
    guest.sh("systemctl stop devwarden")
    unpinned = boxes.wait_unbalanced()
    assert boxes.restart("sidecar") == unpinned
    assert boxes.cpus() == boxes.wanted | {"sidecar": unpinned}
    # As after a failed liveness probe: the kubelet lists the pod, and only the journal tells.
    guest.write("/run/stop_slowly.py", STOP_SLOWLY)
    stop = f"python3 /run/stop_slowly.py {guest.container_id('plain', 'plain')}"
    guest.sh(f"systemd-run --collect --unit stopping --setenv PYTHONPATH=/usr/lib/devwarden {stop}")
    try:
        guest.wait_for(lambda: "with timeout 999" in guest.journal("containerd"), "the stop")
        guest.sh("systemctl start devwarden")
        boxes.wait_cpus()
        assert boxes.inside("cat", "/sys/fs/cgroup/cpu.max")["sidecar"] == "80000 100000"
        if guest.release >= 13:
            guest.wait_for(lambda: "plain has stopped" in worker(guest)["note"], "NRI to wait")
    finally:
        guest.sh("systemctl stop stopping")
    wait_pinning(guest)


def restart_containerd(guest: Guest) -> bool:
    """Return whether it has found its pods again.

    It allows each a fixed 10 s, which an emulated CPU can lose. It then calls the pod's sandbox
    not ready, and the kubelet makes all the pod's containers anew.
    """
    guest.sh("systemctl stop containerd")
    guest.wait_for(lambda: "waiting" in worker(guest)["note"], "the worker to miss the runtime")
    guest.sh("systemctl start containerd")
    wait_pinning(guest)
    run = guest.unit("InvocationID", "containerd")
    log = guest.sh(f"journalctl --sync; journalctl _SYSTEMD_INVOCATION_ID={run}")
    return not re.search("Failed to load (sandbox|container)", log)


def test_a_restarted_container_is_pinned_after_a_restart_of_containerd(guest: Guest, boxes: Boxes):
    # Frozen, the kubelet cannot act on the outage. Restarted, it could reject the pod.
    kubelet = guest.unit("MainPID", "kubelet")
    guest.sh(f"kill -STOP {kubelet}")
    try:
        assert restart_containerd(guest) or restart_containerd(guest)
    finally:
        guest.sh(f"systemctl start containerd; kill -CONT {kubelet}")
    assert boxes.cpus() == boxes.wanted
    boxes.check_restart("core")
    boxes.wait_unbalanced()


def test_cpus_go_offline_and_come_back(guest: Guest, boxes: Boxes):
    own, mixed = boxes.granted["thread"], boxes.granted["mixed"]
    switch = f"for n in 2 7 {own}; do echo %d >/sys/devices/system/cpu/cpu$n/online; done"
    guest.sh(switch % 0)
    boxes.wait_cpus(thread="0", core="6", sidecar="1", low="1", mixed=f"1,{mixed}")
    guest.wait_healthy(THREADS, sorted({"3", "4", "5"} - {own}))
    guest.wait_healthy(CORES, [])
    guest.wait_for(lambda: len(guest.healthy(SHARED)) == 1000, "one shared CPU")
    assert "granted-node1/thread runs on CPUs 0," in guest.run("devwarden status --json").stdout
    assert boxes.pod_quota() == "max 100000"

    # No container is then on exclusive CPUs alone, so the pod gets the sum of its limits back.
    guest.sh("echo 0 >/sys/devices/system/cpu/cpu6/online")
    guest.wait_for(lambda: boxes.pod_quota() == "470000 100000", "the pod's quota to come back")
    guest.sh("echo 1 >/sys/devices/system/cpu/cpu6/online")

    guest.sh(switch % 1)
    boxes.wait_cpus()
    guest.wait_for(lambda: boxes.pod_quota() == "max 100000", "the pod's quota to go")
    boxes.wait_unbalanced()
    guest.wait_healthy(THREADS, ["3", "4", "5"])
    guest.wait_healthy(CORES, ["6"])
    guest.wait_for(lambda: len(guest.healthy(SHARED)) == 2000, "two shared CPUs")


def test_a_pool_edit_moves_a_free_cpu_at_once_and_a_held_one_later(guest: Guest, boxes: Boxes):
    own, mixed = boxes.granted["thread"], boxes.granted["mixed"]
    (free,) = {"3", "4", "5"} - {own, mixed}
    write_pools(guest, default=f"0,{mixed}", shared=f"1-2,{own},{free}", threads="")
    shared = render(parse(f"1-2,{free}"))
    boxes.wait_cpus(sidecar=shared, low=shared, mixed=render(parse(f"{shared},{mixed}")))
    guest.wait_for(lambda: len(guest.healthy(SHARED)) == 3000, "three shared CPUs")
    assert "still held" in guest.run(f"devwarden status --json cpu{own}").stdout

    boxes.wait_unbalanced("6-7")

    guest.withdraw("granted")
    boxes.wait_unbalanced("")
    boxes.pids = {"plain": boxes.pids["plain"]}
    boxes.wait_cpus(plain=f"0,{mixed}")
    guest.wait_for(lambda: len(guest.healthy(SHARED)) == 4000, "four shared CPUs")
    guest.wait_for(
        lambda: not guest.run("cat /sys/fs/cgroup/*/cpuset.cpus.exclusive").stdout.strip(),
        "the cgroups above the pod to be as they were",
    )
