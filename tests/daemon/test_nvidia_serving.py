"""MIG, choosing among NVIDIA cards, the file of NVIDIA's plugin, and the Container Toolkit."""

import re

import pytest

from tests.kit import nvml
from tests.kit.host import put
from tests.kit.kubelet import nodes

GPU, SMALL, LARGE = "nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
MIXED = '[nvidia]\nmig_strategy = "mixed"\n'
SPEC = "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices:\n- name: {}"


@pytest.fixture
def driver(folder, host):
    return nvml.NvidiaDriver(folder / "nvml", host.root)


@pytest.mark.parametrize("named", [True, False], ids=["by name", "by size"])
def test_mixed_has_a_resource_for_each_profile(daemon, driver, kubelet, named):
    whole, card = driver.add(), driver.add(mib=80 << 10, numa=1)
    driver.add_capabilities(card)
    one, two, media, large, _ = card.divide(
        "1g.10gb", "1g.10gb", "1g.10gb+me", "3g.40gb", "1c.3g.40gb", named=named
    )
    daemon.start(f"{MIXED}device_nodes = true", env=driver.env)
    served = {GPU: [whole.uuid], SMALL: [one, two], f"{SMALL}.me": [media], LARGE: [large]}
    for resource, ids in served.items():
        kubelet.expect(resource, ids)
    assert kubelet.numa(LARGE) == {large: [1]}
    grant = kubelet.allocate(SMALL, two)
    assert grant.envs == {"NVIDIA_VISIBLE_DEVICES": two}
    capabilities = [f"/dev/nvidia-caps/nvidia-cap{n}" for n in (20, 21)]
    assert nodes(grant) == [*capabilities, "/dev/nvidia-uvm", "/dev/nvidia1", "/dev/nvidiactl"]
    daemon.wait_problem("device", "gpu1:4 is not offered: it is 1c.3g.40gb")
    assert "gpu1:0-1" in daemon.cli("topology").stdout


def test_single_serves_only_equal_instances(daemon, driver, kubelet):
    first, second = driver.add(), driver.add()
    equal = first.divide("1g.10gb", "1g.10gb") + second.divide("1g.10gb", "3g.40gb")[:1]
    daemon.start('[nvidia]\nmig_strategy = "single"', env=driver.env)
    kubelet.expect(GPU, equal)
    daemon.wait_problem("device", 'gpu1:1 is not offered: it is 3g.40gb, and under "single"')


def test_an_instance_fails_alone_or_with_its_card(daemon, driver, kubelet):
    card = driver.add()
    one, two = card.divide("1g.10gb", "1g.10gb")
    daemon.start(MIXED, env=driver.env)
    kubelet.expect(SMALL, [one, two])
    card.raise_xid("48@2")
    kubelet.expect(SMALL, [one], [two])
    card.set(error=nvml.UNKNOWN)
    kubelet.expect(SMALL, [], [one, two])
    daemon.stop()
    daemon.start(env=driver.env)
    daemon.wait_reason("gpu0:0", "NVML says")
    card.set(error=0)
    kubelet.expect(SMALL, [one], [two])
    daemon.cli("drain", "gpu0:0")
    kubelet.expect(SMALL, [], [one, two])
    assert daemon.cli("undrain", "--clear", "gpu0:0").returncode == 0
    kubelet.expect(SMALL, [one], [two])
    assert daemon.cli("undrain", "--clear", "gpu0").returncode == 0
    kubelet.expect(SMALL, [one, two])


def test_a_new_layout_needs_no_poll(daemon, driver, kubelet):
    card = driver.add()
    small = card.divide("1g.10gb", "1g.10gb")
    daemon.start(MIXED, env=driver.env, interval=86400)
    kubelet.expect(SMALL, small)
    kept, large = card.divide("1g.10gb", "3g.40gb")
    kubelet.expect(LARGE, [large])
    kubelet.expect(SMALL, [kept])


def test_a_card_is_never_held_both_whole_and_in_parts(daemon, driver, kubelet):
    card = driver.add(mig=0)
    kubelet.serve_pod_resources()
    daemon.start(f'{MIXED}[node]\nkubelet_root = "{kubelet.root}"', env=driver.env)
    kubelet.expect(GPU, [card.uuid])
    kubelet.admit("ml/whole", GPU, card.uuid)
    daemon.cli("drain", "gpu0")
    parts = card.divide("1g.10gb", "1g.10gb")
    daemon.cli("undrain", "gpu0")
    daemon.wait_reason("gpu0:0", "the whole card is still held by pod ml/whole")
    kubelet.expect(GPU, [], [card.uuid])
    kubelet.expect(SMALL, [], parts)
    kubelet.end("ml/whole")
    kubelet.expect(SMALL, parts)

    kubelet.admit("ml/part", SMALL, parts[0])
    assert "gpu0:0-1 are drained" in daemon.cli("drain", "gpu0").stdout
    assert "all of gpu0 is drained" in daemon.cli("undrain", "gpu0:0").stderr
    kubelet.expect(SMALL, [], parts)
    card.set(mig=0)
    daemon.stop()
    (daemon.state_dir / "holds.json").unlink()
    daemon.start(env=driver.env)
    daemon.cli("wait")
    assert daemon.cli("undrain", "gpu0").returncode == 0
    daemon.wait_reason("gpu0", "parts of it are still held by")
    kubelet.end("ml/part")
    kubelet.expect(GPU, [card.uuid])


def test_a_card_in_mig_mode_can_be_drained_although_it_is_not_served(daemon, driver, kubelet):
    card = driver.add(mig=1)
    daemon.start("[nvidia]", env=driver.env)
    daemon.wait_status("skipped", "gpu0")
    assert daemon.cli("drain", "gpu0").stdout.startswith("gpu0 is drained.\n")
    card.set(mig=0)
    daemon.stop()
    daemon.start(env=driver.env)
    daemon.cli("wait")
    assert daemon.cli("undrain", "gpu0").returncode == 0
    kubelet.expect(GPU, [card.uuid])


def test_cards_are_selected_and_served_each_in_their_own_way(daemon, driver, kubelet):
    plain, sliced, _display, _spare, _other = (driver.add() for _ in range(5))
    sliced.set(model="Test L4")
    put(driver.folder.parent / f"host/proc/driver/nvidia/gpus/{sliced.address}/information", "")
    config = f"""
        [nvidia]
        one_slot_only = true
        select = {{ models = "test *", pci_addresses = ["00000000:3[B-E]:00.0"] }}
        exclude.uuids = ["{_display.uuid}", "gpu-fc*"]
        [[nvidia.cards]]
        select.models = "* L4"
        resource = "nvidia.com/l4"
        slots = 2
    """
    daemon.start(config, env=driver.env)
    kubelet.expect(GPU, [plain.uuid])
    slots = [f"{sliced.uuid}::{n}" for n in range(2)]
    kubelet.expect("nvidia.com/l4", slots)
    assert "ask for 1, not 2" in kubelet.refusal("nvidia.com/l4", *slots)
    assert kubelet.allocate("nvidia.com/l4", slots[0]).envs
    reasons = [each["reason"].split()[1] for each in daemon.status()["skipped"]]
    assert reasons == ["exclude", "exclude", "select"]


THEIRS = """\
version: v1
flags:
  migStrategy: "mixed"
  failOnInitError: true
  nvidiaDriverRoot: "/"
  gdsEnabled: false
  mofedEnabled: true
  plugin:
    passDeviceSpecs: true
    deviceListStrategy: [envvar]
    deviceIDStrategy: uuid
  gfd: {oneshot: false, sleepInterval: 60s}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
    - name: nvidia.com/gpu
      replicas: 2
    - name: mig-3g.40gb
      replicas: 3
"""


def test_the_file_of_nvidias_plugin(daemon, driver, kubelet, host):
    whole, card = driver.add(), driver.add()
    driver.add_capabilities(card)
    small, large = card.divide("1g.10gb", "3g.40gb")
    host.add_hca("mlx5_0", "0000:10:00.0")
    put(file := daemon.config.with_name("theirs.yaml"), THEIRS)
    daemon.start('[compat]\nnvidia_config = "theirs.yaml"', env=driver.env)
    slots = [f"{whole.uuid}::{n}" for n in range(2)]
    kubelet.expect(f"{GPU}.shared", slots)
    kubelet.expect(f"{LARGE}.shared", [f"{large}::{n}" for n in range(3)])
    kubelet.expect(SMALL, [small])
    assert "/dev/nvidia0" in nodes(kubelet.allocate(f"{GPU}.shared", slots[0]))
    assert "ask for 1" in kubelet.refusal(f"{GPU}.shared", *slots)
    assert daemon.problems("compat_file") == [
        f"{file}:7: mofedEnabled: this key is not supported; it has no effect"
    ]
    assert not any(worker["name"].startswith("rdma") for worker in daemon.status()["workers"])

    put(file, THEIRS.replace("replicas: 2", "replicas: two"))
    daemon.wait_problem("compat_file", ":19: replicas: expected a whole number")
    daemon.stop()
    host.reboot("second")
    daemon.start(env=driver.env)
    daemon.wait_problem("compat_file", "last good content stays in force")
    daemon.wait_status("resources", f"{GPU}.shared", lambda row: row["healthy"] == 2)
    put(file, THEIRS.replace("replicas: 2", "replicas: 3"))
    kubelet.expect(f"{GPU}.shared", [*slots, f"{whole.uuid}::2"])


def test_the_toolkits_cdi_names_can_be_forced(daemon, driver, kubelet, host):
    card = driver.add()
    daemon.start("[nvidia]\ncdi_names = true", env=driver.env)
    daemon.wait_log("gpu0: no CDI spec names it", "nvidia-ctk cdi generate")
    put(host.root / "etc/cdi/nvidia.yaml", SPEC.format(card.uuid))
    daemon.wait_status("devices", "gpu0", lambda row: row["healthy"] and not row["warnings"])
    kubelet.expect(GPU, [card.uuid])
    (name,) = kubelet.allocate(GPU, card.uuid).cdi_devices
    assert name.name == f"nvidia.com/gpu={card.uuid}"


HARMLESS = """\
version: v1
flags:
  migStrategy: none
  failOnInitError: true
  mpsRoot: /run/nvidia/mps
  nvidiaDevRoot: /
  useNodeFeatureAPI: true
  plugin:
    deviceListStrategy: [envvar]
    cdiAnnotationPrefix: cdi.k8s.io/
    nvidiaCTKPath: /usr/bin/nvidia-ctk
    containerDriverRoot: /driver-root
resources:
  gpus: [{pattern: "*", name: nvidia.com/gpu}]
sharing:
  timeSlicing:
    renameByDefault: true
    resources: [{name: nvidia.com/gpu, rename: nvidia.com/gpu.shared, devices: all, replicas: 2}]
  mps: {failRequestsGreaterThanOne: true, resources: []}
imex: {required: true, channelIDs: []}
"""


def test_keys_that_ask_for_nothing_pass_the_check(daemon, driver, host):
    driver.add()
    put(host.root / "usr/bin/nvidia-container-runtime", "")
    put(file := daemon.config.with_name("theirs.yaml"), HARMLESS)
    daemon.configure('[compat]\nnvidia_config = "theirs.yaml"')
    assert daemon.cli("check", env=driver.env).returncode == 0
    asking = HARMLESS.replace("resources: []", "resources: [{name: gpu, replicas: 2}]")
    put(file, asking.replace("IDs: []", "IDs: [0]").replace("nvidia.com/gpu}", "a100}"))
    refused = daemon.cli("check", env=driver.env).stdout
    assert all(f"{key}: this key is not" in refused for key in ("mps", "imex", "resources"))


def test_undrain_says_when_a_cleared_card_returns(daemon, driver, kubelet):
    card = driver.add()
    daemon.start("[nvidia]", env=driver.env, recover_after=3600)
    kubelet.expect(GPU, [card.uuid])
    card.raise_xid(79)
    daemon.wait_reason("gpu0", "undrain --clear")
    daemon.cli("drain", "gpu0")
    said = daemon.cli("undrain", "--clear", "gpu0").stdout
    assert re.fullmatch(
        rf"gpu0 .* in {GPU} it is good again, and will be Healthy in 3\d+ s\n", said
    )
