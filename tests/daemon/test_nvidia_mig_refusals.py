"""MIG instances that NVML describes only in part, or not at all."""

from tests.kit import nvml
from tests.rigs.waiting import wait_for

SMALL = "nvidia.com/mig-1g.10gb"
MIXED = '[nvidia]\nmig_strategy = "mixed"'


def test_only_a_part_of_a_card_is_taken_for_media_extensions(daemon, folder, host, kubelet):
    driver = nvml.NvidiaDriver(folder / "nvml", host.root)
    large, small = driver.add(bytes=""), driver.add(bytes="", mig_slots=2)
    media, *whole = *large.divide("1g.10gb+me", "7g.80gb"), *small.divide("2g.48gb")
    large.set(**{"mig1/flow_engines": 1}), small.set(**{"mig0/flow_engines": 1})
    daemon.start(MIXED, env=driver.env)
    kubelet.expect(f"{SMALL}.me", [media])
    kubelet.expect("nvidia.com/mig-7g.80gb", whole[:1])
    kubelet.expect("nvidia.com/mig-2g.48gb", whole[1:])


def test_a_refused_call_is_a_problem_and_forgets_nothing(daemon, folder, host, kubelet):
    driver = nvml.NvidiaDriver(folder / "nvml", host.root)
    card = driver.add(refuse=f"{nvml.NO_PERMISSION} GetMigDeviceHandle")
    one, two = card.divide("1g.10gb", "1g.10gb")
    daemon.start(MIXED, env=driver.env)
    daemon.wait_problem("device", "MIG instances of gpu0: NVML says: Insufficient Permissions")
    assert "no instances" not in daemon.log
    card.set(refuse="")
    kubelet.expect(SMALL, [one, two])
    card.raise_xid("48@2")
    kubelet.expect(SMALL, [one], [two])
    for file, call in ("refuse", "GetMaxMig"), ("mig0/refuse", "GetAttr"), ("refuse", "GetMigMode"):
        card.set(**{file: f"{nvml.NO_PERMISSION} {call}"})
        daemon.wait_reason("gpu0:0", "Insufficient Permissions")
        card.set(**{file: ""})
        wait_for(lambda: "Permissions" not in str(daemon.problems("device")), "the problem to end")
        kubelet.expect(SMALL, [one], [two])
