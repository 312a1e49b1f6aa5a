"""A pod really gets its NVIDIA card: the toolkit's CDI names, the variable, and `check`."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.kit import nvml
from tests.kit.host import put
from tests.kit.runtime import Runtime
from tests.kit.toolkit import LIBRARY, containerd_config, nodes_of, spec
from tests.kit.troubles import slow_first_probe
from tests.rigs.waiting import wait_for

GPU, OTHER = "nvidia.com/gpu", "nvidia.com/other"
SPEC, PROGRAM = "run/cdi/nvidia.yaml", "usr/bin/nvidia-ctk"
CONFIG = "etc/nvidia-container-runtime/config.toml"
ACCEPT = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"


@pytest.fixture
def driver(folder, host):
    put(host.root / LIBRARY[1:], "")
    return nvml.NvidiaDriver(folder / "nvml", host.root)


@pytest.fixture
def runtime(folder):
    runtime = Runtime(folder)
    runtime.name, runtime.version = "containerd", "v2.1.0"
    runtime.config = containerd_config("nvidia")
    runtime.table = f'[cdi]\ndir = "{folder}/cdi"\ncri_socket = "{runtime.cri_socket}"\n'
    runtime.serve_cri()
    yield runtime
    runtime.stop_serving()


def named(kubelet, *cards, resource=GPU):
    grant = kubelet.allocate(resource, *(card.uuid for card in cards))
    assert grant.envs["NVIDIA_VISIBLE_DEVICES"] == ",".join(card.uuid for card in cards)
    return [device.name.removeprefix(f"{GPU}=") for device in grant.cdi_devices]


def wait_named(kubelet, card, is_named):
    wait_for(lambda: named(kubelet, card) == [card.uuid] * is_named, "the grant to follow")


def wait_warning(daemon, words):
    return daemon.wait_status("devices", "gpu0", lambda row: words in "".join(row["warnings"]))


def test_the_grant_follows_the_spec_while_the_variable_works(
    daemon, driver, kubelet, host, runtime
):
    first, second = driver.add(), driver.add()
    good = spec(nodes_of(first, second))
    put(host.root / SPEC, good)
    daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env)
    kubelet.expect(GPU, [first.uuid, second.uuid])
    assert named(kubelet, first, second) == [first.uuid, second.uuid]
    lists = len(kubelet.plugin(GPU).lists)
    assert f"{GPU}={first.uuid}" in daemon.cli("discover", "--json", env=driver.env).stdout

    # The spec voids the variable, so one name would cost the container its other card.
    put(host.root / SPEC, spec(nodes_of(first)))
    wait_named(kubelet, second, False)
    assert (named(kubelet, first), named(kubelet, first, second)) == ([first.uuid], [])

    spoilers = [
        (SPEC, spec(nodes_of(first), library="/usr/lib/libcuda.so.535")),
        (SPEC, spec({first.uuid: "/dev/nvidia1"})),
        (SPEC, f"kind: {GPU}\ndevices: [{first.uuid}"),
        ("run/cdi/second.json", good),
    ]
    for file, text in spoilers:
        put(host.root / file, text)
        wait_named(kubelet, first, False)
        (host.root / file).unlink()
        put(host.root / SPEC, good)
        wait_named(kubelet, first, True)

    # What the toolkit writes at each boot wins over an old spec in /etc.
    put(host.root / "etc/cdi/nvidia.yaml", spec({first.uuid: "/dev/nvidia1"}))
    put(host.root / SPEC, spec(nodes_of(first)))
    wait_named(kubelet, second, False)
    assert named(kubelet, first) == [first.uuid]
    (host.root / SPEC).unlink()
    assert wait_warning(daemon, "gives /dev/nvidia1, which is not its node")["healthy"]
    assert len(kubelet.plugin(GPU).lists) == lists and not daemon.status()["problems"]


def test_where_only_cdi_works_a_pod_waits_for_the_spec_and_gets_no_other_card(
    daemon, driver, kubelet, host, runtime
):
    card, other = driver.add(), driver.add()
    runtime.config = containerd_config()
    put(host.root / PROGRAM, "")
    daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    assert named(kubelet, card) == [card.uuid]
    wait_warning(daemon, "no CDI spec names it")
    put(host.root / SPEC, spec({card.uuid: "/dev/nvidia1"} | nodes_of(other)))
    kubelet.expect(GPU, [other.uuid], [card.uuid])
    put(host.root / SPEC, spec(nodes_of(card, other)))
    daemon.wait_status("devices", "gpu0", lambda row: row["healthy"] and not row["warnings"])

    # The runtime's last answer holds through a restart.
    runtime.stop_serving()
    daemon.stop()
    daemon.start(env=driver.env)
    kubelet.expect(GPU, [card.uuid, other.uuid])
    assert named(kubelet, card) == [card.uuid]

    daemon.reload(f"[nvidia]\ncdi_names = false\n{runtime.table}")
    wait_warning(daemon, "starts with no GPU")
    assert named(kubelet, card) == []


def test_the_first_grant_waits_for_a_late_answer_about_the_runtime(
    daemon, driver, kubelet, host, runtime, folder
):
    card = driver.add()
    put(host.root / SPEC, spec(nodes_of(card)))
    late = slow_first_probe(folder, "containers.worker:RuntimeWorker", 4)
    daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env | late)
    kubelet.expect(GPU, [card.uuid])
    assert named(kubelet, card) == [card.uuid]


def test_the_first_grant_waits_for_a_runtime_that_misses_its_first_call(
    daemon, driver, kubelet, host, runtime
):
    card = driver.add()
    runtime.config = containerd_config()
    put(host.root / PROGRAM, "")
    runtime.stop_serving()
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(runtime.cri_socket))
        silent.listen()
        daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env, interval=1)
        daemon.worker_pid("runtime-cdi")
        # It connects once to see that something listens, and once more for each call.
        silent.settimeout(30)
        for _ in range(6):
            silent.accept()[0].close()
        assert not any(device["healthy"] for device in daemon.status()["devices"])
    runtime.serve_cri()
    kubelet.expect(GPU, [card.uuid])
    assert named(kubelet, card) == [card.uuid]


def test_only_new_pods_wait_for_a_runtime_that_has_a_socket_and_has_never_answered(
    daemon, driver, kubelet, host, runtime
):
    held, free = driver.add(), driver.add()
    put(host.root / SPEC, spec(nodes_of(held)))
    runtime.config = containerd_config()
    runtime.stop_serving()
    kubelet.serve_pod_resources()
    config = f'{runtime.table}[node]\nkubelet_root = "{kubelet.root}"\n[nvidia]\n'
    daemon.start(config, env=driver.env)

    # With no socket at all, a grant has both the name and the variable, of which either may work.
    kubelet.expect(GPU, [held.uuid, free.uuid])
    assert kubelet.admit("ml/train", GPU, held.uuid).cdi_devices
    daemon.wait_status("devices", "gpu0", lambda row: row["pods"])

    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(runtime.cri_socket))
    kubelet.expect(GPU, [held.uuid], [free.uuid])
    assert daemon.wait_reason("gpu1", "container runtime")["remedy"] == "wait"
    daemon.wait_problem("cdi", "offered to no new pod")
    daemon.reload(f"{config}cdi_names = false")
    kubelet.expect(GPU, [held.uuid, free.uuid])
    daemon.reload(config)
    kubelet.expect(GPU, [held.uuid], [free.uuid])

    # Docker's containerd listens too, and has no CRI.
    with ThreadPoolExecutor(1) as threads:
        without_cri = grpc.server(threads)
        without_cri.add_insecure_port(f"unix:{runtime.cri_socket}")
        without_cri.start()
        kubelet.expect(GPU, [held.uuid, free.uuid])
        without_cri.stop(0).wait()


def test_a_kubelet_that_would_drop_the_names_gets_none(daemon, driver, kubelet, host, runtime):
    put(host.root / SPEC, spec(nodes_of(card := driver.add())))
    daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    options = [("grpc.primary_user_agent", "grpc-go/1.56.3")]
    with grpc.insecure_channel(f"unix:{kubelet.plugin(GPU).path}", options) as channel:
        next(stream := channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""))
        wait_named(kubelet, card, False)
        stream.cancel()


def test_holders_that_do_not_get_their_cards_are_reported(daemon, driver, kubelet, host, runtime):
    one, two = driver.add(), driver.add()
    kubelet.serve_pod_resources()
    cards = f'[[nvidia.cards]]\nselect.uuids = "{two.uuid}"\nresource = "{OTHER}"\n'
    daemon.start(f'{cards}{runtime.table}[node]\nkubelet_root = "{kubelet.root}"', env=driver.env)

    def admit(pod):
        for resource, card in (GPU, one), (OTHER, two):
            kubelet.expect(resource, [card.uuid])
            kubelet.admit(pod, resource, card.uuid)
        daemon.wait_status("devices", "gpu1", lambda row: row["pods"] == [pod])

    admit("ml/old")
    daemon.wait_problem("cdi", f"pod ml/old has {GPU} and {OTHER}, and sees only one")
    put(host.root / SPEC, spec(nodes_of(one, two)))
    kubelet.end("ml/old")
    for resource, card in (GPU, one), (OTHER, two):
        wait_for(lambda c=card, r=resource: named(kubelet, c, resource=r), "CDI names")
    admit("ml/new")
    wait_for(lambda: not daemon.problems("cdi"), "no clash")
    (host.root / SPEC).unlink()
    daemon.wait_problem("cdi", f"pod ml/new has {one.uuid}, and cannot start anew")
    assert len(daemon.problems("cdi")) == 1
    kubelet.expect(GPU, [one.uuid])


def test_a_held_name_that_would_give_another_card_gives_nothing_until_the_spec_is_mended(
    daemon, driver, kubelet, host, runtime
):
    held, other, divided = driver.add(), driver.add(), driver.add()
    (instance,) = divided.divide("1g.10gb")
    driver.add_capabilities(divided)
    driver.reload(held, other)
    guard = host.root / "run/cdi/devwarden.local-nvidia-guard.json"

    def write_spec():
        put(host.root / SPEC, spec(nodes_of(held, other) | {instance: "/dev/nvidia2"}))

    write_spec()
    kubelet.serve_pod_resources()
    node = f'[node]\nkubelet_root = "{kubelet.root}"'
    daemon.start(f'[nvidia]\nmig_strategy = "single"\n{runtime.table}{node}', env=driver.env)
    kubelet.expect(GPU, [held.uuid, other.uuid, instance])
    assert kubelet.admit("ml/train", GPU, held.uuid, instance).cdi_devices
    daemon.wait_status("devices", "gpu0", lambda row: row["pods"])

    daemon.cli("drain", "gpu0", "gpu1")
    driver.reload(other, held)
    written = json.loads(wait_for(lambda: guard.exists() and guard.read_text(), "the guard"))
    ((name, edits),) = [device.values() for device in written["devices"]]
    assert (written["kind"], name) == (GPU, held.uuid)
    assert not os.path.exists(edits["deviceNodes"][0]["path"])
    daemon.wait_problem("cdi", f"no container can start with {held.uuid}")

    # It stays through a restart, and a command that only looks leaves it alone.
    daemon.stop()
    made = guard.stat().st_mtime_ns
    daemon.start(env=driver.env).wait_problem("cdi", "no container can start")
    assert guard.stat().st_mtime_ns == made
    daemon.stop()
    write_spec()
    daemon.cli("discover", env=driver.env)
    assert guard.exists()
    daemon.start(env=driver.env)
    wait_for(lambda: not guard.exists(), "the guard to go")


@pytest.mark.parametrize("trouble", ["left out", "no NVML"])
def test_a_name_is_blocked_and_freed_though_nvml_does_not_describe_its_card(
    daemon, driver, kubelet, host, runtime, trouble
):
    card, other = driver.add(), driver.add()
    held = card.uuid
    guard = host.root / "run/cdi/devwarden.local-nvidia-guard.json"
    put(host.root / SPEC, right := spec({held: "/dev/nvidia0"}))
    kubelet.serve_pod_resources()
    config = f'{runtime.table}[node]\nkubelet_root = "{kubelet.root}"\n[nvidia]\n'
    daemon.start(config, env=driver.env)
    kubelet.expect(GPU, [held, other.uuid])
    assert kubelet.admit("ml/train", GPU, held).cdi_devices
    wait_for(lambda: any(row["pods"] for row in daemon.status()["devices"]), "the holder")

    daemon.stop()
    host.reboot("another")
    if trouble == "left out":
        config += f'exclude.uuids = "{card.uuid}"'
    else:
        driver.fail_init(nvml.UNKNOWN)
    put(host.root / SPEC, spec({held: "/dev/nvidia1"}))
    daemon.start(config, env=driver.env).wait_problem("cdi", f"no container can start with {held}")
    put(host.root / SPEC, right)
    wait_for(lambda: not guard.exists(), "the guard to go")


def test_a_block_follows_the_runtime_to_another_folder(daemon, driver, kubelet, host, runtime):
    card = driver.add()
    old, new = (
        host.root / f"{top}/cdi/devwarden.local-nvidia-guard.json" for top in ("run", "etc")
    )
    put(host.root / SPEC, spec(nodes_of(card)))
    daemon.start(f"[nvidia]\n{runtime.table}", env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    assert kubelet.admit("ml/train", GPU, card.uuid).cdi_devices
    put(host.root / SPEC, spec({card.uuid: "/dev/nvidia1"}))
    wait_for(old.exists, "the guard")
    runtime.stop_serving()
    runtime.config["cdiSpecDirs"] = ["/var/run/cdi", "/etc/cdi"]
    runtime.serve_cri()
    wait_for(lambda: new.exists() and not old.exists(), "the guard to move")


CRIO = {
    "etc/crio/crio.conf.d/10-crio.conf": '[crio.runtime]\ndefault_runtime = "crun"',
    "etc/crio/crio.conf.d/99-nvidia.toml": '[crio.runtime]\ndefault_runtime = "nvidia"\n'
    '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/nvidia-container-runtime"',
}
PLAIN, NVIDIA = containerd_config(cdi=False), containerd_config("nvidia")
V1, V2 = "containerd 1.7.24", "containerd v2.1.0"
# Each has the runtime, its config, the files, the finding's level and words, and words on the leak.
NODES = {
    "no toolkit": (V2, containerd_config(), {}, "error", "install nvidia-container-toolkit", ""),
    "set up for Docker": (V1, PLAIN, {PROGRAM: ""}, "error", "=containerd --set-as-default", ""),
    "CDI is off": (V1, PLAIN, {SPEC: "0.5.0"}, "error", "enable_cdi = true", ""),
    "CDI alone": (V2, containerd_config(), {SPEC: "0.7.0"}, "ok", "through its CDI spec", ""),
    "a spec too new": (
        *("containerd 1.7.12", containerd_config(), {SPEC: "0.7.0"}),
        *("error", "too old for the spec", ""),
    ),
    "not the default": (
        *(V2, containerd_config(nvidia=True), {PROGRAM: ""}),
        *("warning", "unless their RuntimeClass", "under NVIDIA's RuntimeClass"),
    ),
    "both": (V2, NVIDIA, {SPEC: "0.5.0"}, "ok", "CDI spec", f"do set {ACCEPT} in /{CONFIG}"),
    "shut": (V2, NVIDIA, {SPEC: "0.5.0", CONFIG: ACCEPT}, "ok", "CDI spec", ""),
    "shut without CDI": (V2, NVIDIA, {CONFIG: ACCEPT}, "error", "start with no GPU", ""),
    "CRI-O": ("cri-o 1.31.0", {}, CRIO, "ok", "NVIDIA_VISIBLE_DEVICES", "do make CDI work"),
    "plain CRI-O": ("cri-o 1.31.0", {}, {}, "error", "--runtime=crio", ""),
    "no runtime": ("", {}, {PROGRAM: ""}, "warning", "no container runtime answers", ""),
}


@pytest.mark.parametrize("node", NODES)
def test_check_says_what_the_runtime_will_do(daemon, driver, host, runtime, node):
    name, runtime.config, files, level, words, leak = NODES[node]
    runtime.name, _, runtime.version = name.partition(" ")
    if not name:
        runtime.stop_serving()
    card = driver.add()
    for file, text in files.items():
        put(host.root / file, spec(nodes_of(card), text) if file == SPEC else text)
    daemon.configure(f"[nvidia]\n{runtime.table}")
    result = daemon.cli("check", "--json", env=driver.env)
    findings = json.loads(result.stdout)["findings"]
    found = {f["subject"]: f"{f['level']} {f['message']} {f['fix']}" for f in findings}
    assert found["Container Toolkit"].startswith(level) and words in found["Container Toolkit"]
    assert ("GPU isolation" in found) == bool(leak) and leak in found.get("GPU isolation", "")
    assert result.returncode == (2 if level == "error" else 0)


def test_check_does_not_advise_shutting_the_variable_while_a_card_needs_it(
    daemon, driver, host, runtime
):
    first, second = driver.add(), driver.add()
    put(host.root / SPEC, spec(nodes_of(first) | {second.uuid: "/dev/nvidia0"}))
    daemon.configure(f"[nvidia]\n{runtime.table}")
    said = daemon.cli("check", env=driver.env).stdout
    assert "warning Container Toolkit: its CDI spec has only some" in said
    assert f"fix: make CDI work (no CDI spec is right about {second.address}" in said
    assert f"warning {GPU}: gpu1: its CDI spec gives /dev/nvidia0" in said


def test_a_claim_has_names_for_all_its_cards_or_for_none(daemon, driver, host, cluster):
    cards = [driver.add() for _ in range(4)]
    put(host.root / SPEC, spec(nodes_of(*cards[:3])))
    daemon.start(f"[nvidia]\n{cluster.config(GPU)}", env=driver.env)
    wait_for(lambda: len(cluster.api.devices()) == 4, "the slices")
    names = [card.uuid.lower() for card in cards]
    cluster.start("listed", gpus=" ".join(names[:2]))
    cluster.start("partly", gpus=" ".join(names[2:]))
    given = cluster.cdi_names("listed") + cluster.cdi_names("partly")
    assert [n for n in given if n.startswith(GPU)] == [f"{GPU}={card.uuid}" for card in cards[:2]]
