"""The labels of GPU Feature Discovery, and the same as attributes under DRA."""

import pytest

from tests.kit import nvml
from tests.kit.host import put
from tests.rigs.waiting import wait_for

CLIQUE = "abababab-abab-abab-abab-abababababab.7"
IN_CLIQUE = {"fabric": "3 0 0 1", "clique": "ab 7"}
LABELS = {
    **{"gpu.product": "Test-GPU-SHARED", "gpu.count": "2", "gpu.memory": "16"},
    **{"gpu.replicas": "3", "gpu.sharing-strategy": "time-slicing", "gpu.clique": CLIQUE},
    **{"gpu.family": "ada-lovelace", "gpu.compute.major": "8", "gpu.compute.minor": "9"},
    **{"cuda.driver-version.full": "570.86.15", "cuda.driver-version.major": "570"},
    **{"cuda.driver-version.minor": "86", "cuda.driver-version.revision": "15"},
    **{"cuda.driver.major": "570", "cuda.driver.minor": "86", "cuda.driver.rev": "15"},
    **{"cuda.runtime-version.full": "12.8", "cuda.runtime-version.major": "12"},
    **{"cuda.runtime-version.minor": "8", "cuda.runtime.major": "12", "cuda.runtime.minor": "8"},
}


@pytest.fixture
def driver(folder, host):
    return nvml.NvidiaDriver(folder / "nvml", host.root)


def labels(api):
    with api.lock:
        found = api.node["metadata"].get("labels", {})
        return {name.removeprefix("nvidia.com/"): value for name, value in found.items()}


def test_they_follow_the_driver_and_outlast_its_failure(daemon, api, driver, host):
    cards = [driver.add(compute="8.9", **IN_CLIQUE) for _ in range(2)]
    host.reboot("first")
    config = f"[nvidia]\nslots = 3\n{api.table}[cluster]"
    daemon.start(config, env=driver.env)
    wait_for(lambda: labels(api) == LABELS, "all the labels")
    daemon.stop()
    host.reboot("second")
    driver.fail_init(nvml.UNKNOWN)
    daemon.start(config, env=driver.env, boot_hold=0)
    wait_for(lambda: "NVML says" in str(api.node["status"]), "the condition")
    assert labels(api) == LABELS

    put(driver.folder / "driver_version", "580.65")
    cards[1].set(clique="ab 8")
    driver.fail_init(0)
    wait_for(lambda: labels(api)["cuda.driver-version.full"] == "580.65", "the new driver")
    gone = {"gpu.clique", "cuda.driver.rev", "cuda.driver-version.revision"}
    wait_for(lambda: LABELS.keys() - labels(api).keys() == gone, "the labels that do not apply")


def test_divided_cards_have_no_replicas(daemon, api, driver):
    driver.add(fabric="3 0 0 1").divide("1g.10gb")
    daemon.start(f'[nvidia]\nmig_strategy = "mixed"\n{api.table}[cluster]', env=driver.env)
    wanted = {"gpu.replicas": "0", "gpu.family": "hopper", "mig-1g.10gb.replicas": "1"}
    wait_for(lambda: wanted.items() <= labels(api).items(), str(wanted))
    assert labels(api)["mig-1g.10gb.sharing-strategy"] == "none"
    assert not {"mig-1g.10gb.family", "gpu.clique"} & labels(api).keys()


def test_the_same_are_attributes_under_dra(daemon, cluster, driver):
    driver.add(**IN_CLIQUE), driver.add(compute="7.5")
    daemon.start(f"[nvidia]\nslots = 2\n{cluster.config('*')}", env=driver.env)
    wait_for(lambda: len(cluster.offered()) == 4, "every slot")
    found = {each["name"]: each for each in map(cluster.attributes, cluster.offered())}
    wanted = {"driverVersion": "570.86.15", "driverMajor": 570, "cudaMajor": 12, "cudaMinor": 8}
    wanted |= {"computeMajor": 9, "computeMinor": 0, "family": "hopper", "replicas": 2}
    assert (wanted | {"clique": CLIQUE}).items() <= found["gpu0"].items()
    assert found["gpu1"]["family"] == "turing" and "clique" not in found["gpu1"]
