"""What a health rule yields, for every kind of device."""

from collections.abc import Iterable
from typing import NamedTuple

from devwarden.proto.settings import Action


class HealthFinding(NamedTuple):
    action: Action
    # This says what is wrong and how to fix it. It holds no running total, so it is logged once.
    text: str


def failures(findings: Iterable[HealthFinding]) -> list[str]:
    return [finding.text for finding in findings if finding.action == "fail"]


def warnings(findings: Iterable[HealthFinding]) -> list[str]:
    return [finding.text for finding in findings if finding.action == "warn"]
