"""How the findings of health rules become a device's verdict."""

from devwarden.proto.devices import Device
from devwarden.workers.runtime.health import NO_FAULT, HealthFinding, judged

DEVICE = Device("tty0", "tty0", "tty0")


def test_a_failure_without_a_text_still_fails():
    assert judged(DEVICE, [NO_FAULT, HealthFinding("fail", "")]).fault == "it has failed"


def test_nothing_else_fails():
    findings = [NO_FAULT, HealthFinding("off", "slow"), HealthFinding("warn", "hot")]
    assert judged(DEVICE, findings) == Device("tty0", "tty0", "tty0", warnings=("hot",))
