"""The backlog of Events keeps their order and their IDs, also where it folds them."""

import pytest

from devwarden.proto.facts import DeviceEvent
from devwarden.workers.kube import events

NOW = 1e6


def backlog_of(happened, apart=1.0):
    """Each is a device and a kind of event. Its ID is its serial number."""
    backlog = events.Backlog(1.0)
    for serial, (device, kind) in enumerate(happened):
        backlog.add(
            serial, DeviceEvent(kind, serial * apart, device, device, (), "", (), str(serial))
        )
    return backlog


def posted(backlog, now=NOW):
    found = (events.event("n", events.about_node("n"), group) for group in backlog.take(now))
    return [
        (each["reason"], list(map(int, each["metadata"]["annotations"][events.IDS].split(","))))
        for each in found
    ]


def flaps(count):
    return [("a", "recovered" if number % 2 else "failed") for number in range(count)]


def test_only_devices_that_change_together_overtake_another_event():
    happened = [("a", "undrained"), ("a", "failed"), ("b", "undrained"), ("b", "failed")]
    assert [ids for _, ids in posted(backlog_of(happened))] == [[0], [1], [2], [3]]
    assert [ids for _, ids in posted(backlog_of(happened, apart=0))] == [[0, 2], [1, 3]]


@pytest.mark.parametrize("count", [7, 8, 9, 40, 41, 5000])
def test_a_fold_has_every_id_and_no_recovery_before_its_failure(count):
    told = posted(backlog_of(flaps(count)))
    assert sorted(number for _, ids in told for number in ids) == list(range(count))
    assert [reason for reason, _ in told[::2]] == ["DeviceFailed"] * len(told[::2])
    assert [reason for reason, _ in told[1::2]] == ["DeviceRecovered"] * len(told[1::2])
    assert told[-1][1][-1] == count - 1
    assert len(told) <= events.DEVICE_BURST + 2 + 3 * (count // events.MAX_IDS)


def test_a_flapping_device_waits_for_its_turn():
    backlog = backlog_of(flaps(6))
    assert len(posted(backlog)) == 6
    backlog.add(6, DeviceEvent("failed", 6, "a", "a", (), "", (), "6"))
    assert not posted(backlog, NOW + 299) and backlog.oldest == 6
    assert posted(backlog, NOW + 300) == [("DeviceFailed", [6])]


def test_an_annotation_is_bounded():
    told = posted(backlog_of([(f"vf{n}", "failed") for n in range(2001)], apart=0))
    assert [len(ids) for _, ids in told] == [2000, 1]
