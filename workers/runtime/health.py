"""What a health rule yields, for every kind of device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from devwarden.proto.devices import REMEDIES, Device, Remedy
from devwarden.proto.settings import Action


class HealthFinding(NamedTuple):
    action: Action
    # This says what is wrong and how to fix it. It holds no running total, so it is logged once.
    text: str
    # These two matter only if the action is "fail". `Device` explains them.
    remedy: Remedy = "inspect"
    useless: bool = False


NO_FAULT = HealthFinding("off", "")


def advice(by_hand: str, repairs: bool) -> str:
    """Return what to do about a fault that repair deals with, if `Host.repairs` is set."""
    return "repair is on, and `devwarden status` shows its step" if repairs else by_hand


def failures(findings: Iterable[HealthFinding]) -> list[str]:
    # A device without a fault's text counts as Healthy, and a rule may quote an empty file.
    return [each.text or "it has failed" for each in findings if each.action == "fail"]


def warnings(findings: Iterable[HealthFinding]) -> list[str]:
    return [finding.text for finding in findings if finding.action == "warn"]


def summed(findings: Iterable[HealthFinding]) -> HealthFinding:
    """Return all the faults as one, with the gravest remedy. Without any, it is NO_FAULT."""
    faults = [finding for finding in findings if finding.action == "fail"]
    if not faults:
        return NO_FAULT
    remedy = max((fault.remedy for fault in faults), key=REMEDIES.index)
    useless = any(fault.useless for fault in faults)
    return HealthFinding("fail", "; ".join(failures(faults)), remedy, useless)


def first(*faults: HealthFinding) -> HealthFinding:
    """Return the first of these that is a fault."""
    return next((fault for fault in faults if fault.action == "fail"), NO_FAULT)


def judged(device: Device, findings: Sequence[HealthFinding]) -> Device:
    """Return the device with its verdict."""
    _, fault, remedy, useless = summed(findings)
    warned = tuple(warnings(findings))
    return replace(device, fault=fault, remedy=remedy, useless=useless, warnings=warned)
