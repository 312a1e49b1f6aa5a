"""The repair service, on orders that these tests give in the place of a real daemon.

Real function resets and RDMA traffic are in tests/guest/test_repair.py.
"""

import asyncio
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from devwarden.proto import control
from devwarden.proto.devices import ResetScope
from devwarden.proto.repair_orders import Order, Target
from devwarden.supervisor.system.repair_client import RepairClient
from tests.kit import nvml
from tests.kit.amdgpu import AmdDriver
from tests.kit.daemon import alive, descendants
from tests.kit.host import link, put
from tests.kit.machines import HCA
from tests.kit.repair_service import RepairService
from tests.rigs.waiting import wait_for

GPU = "nvidia.com/gpu"
# No fault lasts long enough for the daemon to give an order of its own.
ON = '[repair]\nmode = "on"\ndelay = 3600\n'
# A holder is waited for no longer than the step may take.
IMPATIENT = "reset_timeout = 3\nverify_timeout = 3\n"


@pytest.fixture
def service(daemon):
    with RepairService(daemon) as service:
        yield service


@pytest.fixture
def driver(folder, host):
    driver = nvml.NvidiaDriver(folder / "nvml", host.root)
    driver.with_nvidia_smi()
    return driver


def gpu(card, *peers):
    scope = ResetScope(card.address, tuple(peer.address for peer in peers))
    return Target("nvidia", f"gpu{card.minor}", card.uuid, scope)


def hca(name, address):
    return Target("rdma", name, address, ResetScope(address))


def drain(daemon, *devices):
    """Keep them from pods, as the daemon does before it gives an order."""
    for device in devices:
        daemon.wait_status("devices", device.name)
        control.ask(str(daemon.run_dir), control.Request("drain", (device.name,)))
        daemon.wait_status("devices", device.name, lambda row: not row["healthy"])


def expect(service, *cases):
    """Give the orders at once. Each case is an order, its state, and words of its message."""
    for order, state, words in cases:
        result = service.outcome(order)
        assert result.state == state and words in result.message, result


def script(folder, name, text):
    put(path := folder / name, f"#!/bin/sh\n{text}")
    path.chmod(0o755)
    return path


def run_pod(host, kubelet, pod):
    """Show a process in the pod's cgroup, as systemd's cgroup driver names it."""
    uid = kubelet.manager.running[pod].replace("-", "_")
    put(file := host.root / f"proc/{len(kubelet.manager.running)}/cgroup", f"0::/k-pod{uid}.slice")
    return file


def test_a_gpu_is_reset_once_with_its_peers_and_gets_persistence_back(daemon, driver, service):
    sick = driver.add(recovery=1, persistence=1)
    old, peer = driver.add(compute="7.0"), driver.add(compute="7.0", persistence=1)
    unable, broken = driver.add(reset_status=3, persistence=1), driver.add(reset_status=255)
    old.bridge(peer)
    daemon.start(f"[nvidia]\n{ON}", env=driver.env)
    drain(daemon, *map(gpu, driver.cards))
    expect(
        service,
        (first := service.order("reset", gpu(sick)), "done", "nvidia-smi --gpu-reset"),
        (service.order("reset", gpu(old, peer)), "done", ""),
        (service.order("reset", gpu(unable)), "unsupported", "Not Supported"),
        (service.order("reset", gpu(broken)), "failed", "exited with 255: The following GPUs"),
    )
    assert [card.get("persistence") for card in driver.cards] == ["1", "", "1", "1", ""]
    assert sick.get("recovery") == "0"

    wait_for(lambda: not service.is_running, "the service's end")
    result = service.result(first)
    service.order("reset", gpu(sick), id=first.id)
    wait_for(lambda: not os.listdir(service.folders.orders), "the repeated order to be dropped")
    assert service.result(first) == result
    assert [card.resets for card in driver.cards] == [1, 1, 1, 0, 0]


def test_no_gpu_is_reset_that_is_held_offered_or_not_ours(daemon, host, kubelet, driver, service):
    in_pod, opened, offered, excluded, free, peer, other = (driver.add() for _ in range(7))
    divided = driver.add(mib=81920)
    divided.divide("1g.10gb")
    table = f'[nvidia]\nmig_strategy = "mixed"\nexclude.uuids = ["{excluded.uuid}"]\n'
    daemon.start(table + ON + IMPATIENT, env=driver.env)
    kubelet.expect(GPU, [card.uuid for card in (in_pod, opened, offered, free, peer, other)])
    for pod, card in ("ml/a", in_pod), ("ml/b", peer):
        kubelet.admit(pod, GPU, card.uuid)
    pod_process = run_pod(host, kubelet, "ml/a")
    put(host.root / "proc/9/cgroup", f"0::/kubepods/pod{kubelet.manager.running['ml/b']}/main")
    drain(daemon, *map(gpu, (in_pod, opened, free, peer, other)))
    with open(host.root / f"dev/nvidia{opened.minor}"):
        expect(
            service,
            (service.order("reset", gpu(in_pod)), "refused", "the pod with the UID uid-0 holds"),
            (service.order("reset", gpu(free, peer)), "refused", "the pod with the UID uid-1"),
            (service.order("reset", gpu(opened)), "refused", f"process {os.getpid()} ("),
            (service.order("reset", gpu(offered)), "refused", "gpu2 is still offered to pods"),
            (service.order("reset", gpu(excluded)), "refused", "serves no nvidia device"),
            (service.order("reset", replace(gpu(other), key=free.uuid + "0")), "refused", ", not"),
            (service.order("reset", gpu(divided)), "unsupported", "MIG instances"),
        )
    assert not any(card.resets for card in driver.cards)
    # The checkpoint still has the pod, but it has ended.
    pod_process.unlink()
    daemon.configure(table + ON)
    expect(service, (service.order("reset", gpu(in_pod)), "done", ""))


def test_an_amd_gpu_is_reset_only_while_its_whole_hive_is_free(daemon, host, service):
    driver = AmdDriver(host)
    card, peer = (driver.add(f"0000:{bus}:00.0", mode="DPX", hive=7) for bus in (10, 20))
    daemon.start(f"[[amd_gpu]]\n{ON}{IMPATIENT}")
    rows = wait_for(lambda: len(found := daemon.status()["devices"]) == 4 and found, "the GPUs")
    targets = [Target("amd_gpu", row["name"], row["key"], ResetScope(card.address)) for row in rows]
    drain(daemon, *targets)
    (device,) = (t for t, row in zip(targets, rows, strict=True) if row["id"] == card.address)
    expect(service, (service.order("reset", device), "unsupported", "amd-smi is not installed"))
    tool = script(host.root, "opt/rocm/bin/amd-smi", 'echo "$@" >>$0.calls; cat $0.says')
    with open(host.root / f"dev/dri/renderD{128 + peer.minors[1]}") as node:
        expect(service, (service.order("reset", device), "refused", Path(node.name).name))
    daemon.configure(f"[[amd_gpu]]\n{ON}")
    for state, said in ("failed", "Failed to reset GPU"), ("done", "Successfully reset GPU"):
        put(f"{tool}.says", f"GPU: 0\n    GPU_RESET: {said}")
        expect(service, (service.order("reset", device), state, "amd-smi reset --gpureset"))
    assert Path(f"{tool}.calls").read_text() == f"reset --gpureset --gpu {card.address}\n" * 2


def test_a_claim_of_a_running_pod_holds_its_device(daemon, host, cluster, service):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(cluster.config(HCA) + ON + IMPATIENT)
    cluster.expect(name := "pci-0000-10-00-0")
    cluster.allocate("job", a=name)
    cluster.add_pod("job", "job", main="")
    assert cluster.prepare("job") == ""
    (uid,) = {each["pod_uid"] for each in daemon.status()["allocations"]}
    put(pod_process := host.root / "proc/1/cgroup", f"0::/kubepods/pod{uid}/main")
    drain(daemon, device := hca("mlx5_0", "0000:10:00.0"))
    expect(service, (service.order("verify", device), "refused", f"the UID {uid} holds"))
    pod_process.unlink()
    expect(service, (service.order("verify", device), "untested", ""))


def test_a_new_client_finds_the_result_and_a_withdrawn_order_never_runs(daemon, host):
    (sentinel := host.root / "run/reboot-required").parent.mkdir()
    host.reboot("this")
    daemon.configure(ON)
    service, order = RepairService(daemon), Order("a", "this", "request_reboot")

    async def outcome(order, *, withdraw=False):
        client = RepairClient(str(daemon.run_dir), "this", (changed := asyncio.Event()).set)
        while not (result := (client.withdraw if withdraw else client.submit)(order)).is_final:
            await asyncio.wait_for(changed.wait(), 60)
            changed.clear()
        client.close()
        return result

    unwanted = service.order("request_reboot")
    assert asyncio.run(outcome(unwanted, withdraw=True)).state == "refused"
    assert asyncio.run(outcome(replace(order, boot_id="last"))).state == "interrupted"
    with service:
        assert (first := asyncio.run(outcome(order))).state == "done"
        sentinel.unlink()
        assert asyncio.run(outcome(order)) == asyncio.run(outcome(order, withdraw=True)) == first
    assert not sentinel.exists() and not service.result(unwanted)


def test_only_a_fresh_and_whole_order_is_carried_out(daemon, driver, folder):
    device = gpu(card := driver.add())
    daemon.start(f"[nvidia]\n{ON}", env=driver.env)
    drain(daemon, device)
    service = RepairService(daemon)
    stale = service.order("reset", device)
    os.utime(service.folders.order(stale.id), (time.time() - 600,) * 2)
    put(service.folders.order("garbled"), "{")
    astray = replace(device, scope=ResetScope("../../../devices"))
    with service:
        expect(
            service,
            (stale, "refused", "s old"),
            (replace(stale, id="garbled"), "refused", "cannot be read"),
            (service.order("reset", device, version=2), "refused", "version 1"),
            (service.order("reset", device, boot_id="last"), "refused", "another boot"),
            (service.order("reset", replace(device, kind="rdma")), "refused", "of a kind"),
            (service.order("reset", astray), "refused", "not a PCI address"),
        )
        for config, words in ('[repair]\nmode = "plan"', 'mode = "on"'), ("[", "devwarden check"):
            daemon.configure(f"[nvidia]\n{config}")
            expect(service, (service.order("reset", device), "refused", words))
    assert not card.resets


def test_a_hung_reset_delays_no_other_and_a_kill_repeats_none(daemon, driver, service):
    hung, other = driver.add(reset_hangs=1, persistence=1), driver.add()
    daemon.start(f"[nvidia]\n{ON}", env=driver.env)
    drain(daemon, gpu(hung), gpu(other))
    order = service.order("reset", gpu(hung))
    wait_for(lambda: hung.resets, "the reset to begin")
    # An upgrade replaces the service's first process, and leaves the others.
    survivors = descendants(service.process.pid)
    service.process.terminate()
    expect(
        service,
        (service.order("reset", gpu(other)), "done", ""),
        (service.order("reset", gpu(hung)), "refused", "has not ended"),
        (service.order("verify", gpu(hung)), "refused", "has not ended"),
    )
    assert service.result(order).state == "running" and hung.get("persistence") == "0"
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    expect(service, (order, "interrupted", "was killed"))
    assert (hung.resets, hung.get("persistence")) == (1, "1")

    daemon.configure(f"[nvidia]\n{ON}{IMPATIENT}")
    expect(service, (service.order("reset", gpu(hung)), "failed", "at its timeout of 3 s"))
    assert hung.get("persistence") == "1"


def test_a_kill_or_an_error_before_the_reset_does_not_pass_for_one(daemon, driver, service):
    """The daemon would forget the card's fault, or else ask for a reboot."""
    card = driver.add()
    daemon.start(f"[nvidia]\n{ON}", env=driver.env)
    order = service.order("reset", gpu(card))
    wait_for(lambda: service.result(order), "the service to wait for the card")
    service.kill()
    expect(service, (order, "refused", "killed before it began"))
    drain(daemon, gpu(card))
    os.symlink("nowhere", f"{service.folders.own}/undo")
    expect(service, (service.order("reset", gpu(card)), "refused", "undo"))
    assert not card.resets


def test_the_sites_commands(daemon, host, folder, service):
    devices = [hca(f"mlx5_{n}", f"0000:3{n}:00.0") for n in range(4)]
    for device in devices:
        host.add_hca(device.name, device.key)
    reset = script(
        folder, "reset", f'echo "$1 $DEVWARDEN_KIND $DEVWARDEN_PCI_ADDRESS" >{folder}/env'
    )
    verify = script(
        folder,
        "verify",
        f"""case $DEVWARDEN_DEVICE in
            mlx5_1) head -c 5000000 /dev/zero; printf 'bad \\033 memory'; exit 7;;
            mlx5_2) sleep 1000 & echo $! >{folder}/pid; wait;;
        esac""",
    )
    commands = f'[repair.commands.rdma]\nreset = ["{reset}", "a b"]\nverify = ["{verify}"]'
    daemon.start(f"[[rdma]]\n{ON}{commands}")
    drain(daemon, *devices)
    expect(
        service,
        (service.order("verify", devices[0]), "done", f"{verify}; no RDMA traffic"),
        (loud := service.order("verify", devices[1]), "failed", "exited with 7"),
        (service.order("reset", devices[3]), "done", f"reset by {reset}"),
    )
    assert service.result(loud).message.endswith(r"bad \x1b memory")
    assert (folder / "env").read_text() == "a b rdma 0000:33:00.0\n"

    daemon.configure(f"[[rdma]]\n{ON}{IMPATIENT}{commands}")
    expect(service, (service.order("verify", devices[2]), "failed", "at its timeout of 3 s"))
    assert not alive(int((folder / "pid").read_text()))

    daemon.configure("[[rdma]]")
    expect(service, (service.order("verify", devices[0]), "untested", "another host root"))


def test_an_adapter_is_reset_only_if_nothing_is_lost_by_it(daemon, host, service):
    names = "plain", "routed", "bonded", "moved", "pf", "bus", "unable"
    cards = {name: hca(f"mlx5_{n}", f"0000:3{n}:00.0") for n, name in enumerate(names)}
    for name, card in cards.items():
        host.above[card.key] = "pci0000:00", f"0000:00:0{names.index(name)}.0"
        host.add_hca(card.name, card.key, netdevs=[name])
        link(host.sys / "bus/pci/devices" / card.key, host.function(card.key))
        if name != "unable":
            put(host.function(card.key) / "reset", "")
        put(host.function(card.key) / "reset_method", "bus" if name == "bus" else "flr bus")
    host.above["0000:35:00.1"] = host.above[cards["bus"].key]
    host.add_function("0000:35:00.1")
    host.add_hca("mlx5_9", "0000:34:00.2", pf=cards["pf"].key)
    host.add_bond("bond0", "bonded")
    link(host.netdev("bond0").resolve() / "lower_bonded", host.netdev("bonded").resolve())
    put(unbind := host.sys / "bus/pci/drivers/mlx5_core/unbind", "")
    put(host.root / "proc/net/route", "routed 0000000A 00000000 0001 0 0 0 00FFFFFF 0 0 0")
    zeros = "0" * 32
    put(host.root / "proc/net/ipv6_route", f"fe80{zeros[4:]} 40 {zeros} 00 {zeros} 1 1 0 1 plain")
    daemon.start(f"[[rdma]]\n{ON}")
    drain(daemon, *cards.values())
    host.remove_netdev("moved")
    orders = {name: service.order("reset", cards[name]) for name in names if name != "moved"}
    expect(
        service,
        (orders["plain"], "done", "function reset (flr) and a new binding of mlx5_core"),
        (orders["routed"], "unsupported", "addresses and routes of routed"),
        (orders["bonded"], "unsupported", "from under bond0"),
        (orders["pf"], "unsupported", "ip is not installed"),
        (orders["bus"], "unsupported", "which 0000:35:00.1 is on too"),
        (orders["unable"], "unsupported", "no way to reset it"),
    )
    daemon.configure(f"[[rdma]]\n{ON}{IMPATIENT}")
    expect(
        service, (service.order("reset", cards["moved"]), "refused", "another network namespace")
    )
    resets = {path.parent.name for path in host.sys.glob("**/reset") if path.read_text().strip()}
    assert resets == {unbind.read_text()} == {cards["plain"].key}

    # A site's command may lose settings, but it cuts off neither the host nor a VF's user.
    commands = f'[repair.commands.rdma]\nreset = ["{shutil.which("true")}"]'
    daemon.configure(f"[[rdma]]\n{ON}{IMPATIENT}{commands}")
    put(host.root / "proc/net/ipv6_route", f"{zeros} 00 {zeros} 00 {zeros} 1 1 0 3 bond0")
    link(host.sys / "bus/pci/devices/0000:34:00.2", host.function("0000:34:00.2"))
    with open(host.nodes / "uverbs7"):
        expect(
            service,
            (service.order("reset", cards["routed"]), "done", ""),
            (service.order("reset", cards["bonded"]), "refused", "the host's default route"),
            (service.order("reset", cards["pf"]), "refused", "has /dev/infiniband/uverbs7 open"),
        )


def test_only_our_own_request_for_a_reboot_is_taken_back(daemon, host, service):
    (sentinel := host.root / "run/reboot-required").parent.mkdir()
    daemon.configure(ON)

    def give(action, words):
        expect(service, (service.order(action, reason="gpu0 is lost"), "done", words))

    give("request_reboot", "asks for a reboot")
    assert sentinel.read_text() == "devwarden: gpu0 is lost\n"
    give("cancel_reboot", "was removed")
    assert not sentinel.exists()
    # apt touches the file when it wants a reboot too.
    give("request_reboot", "")
    os.utime(sentinel, (time.time() + 1,) * 2)  # A touch within one tick leaves the same time.
    give("cancel_reboot", "no longer ours")
    give("request_reboot", "already asks")
    give("cancel_reboot", "")
    assert sentinel.exists()
