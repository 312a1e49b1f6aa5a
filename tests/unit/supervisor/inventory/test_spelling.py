"""What an operator may call a device."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from devwarden.proto.control import ControlError
from devwarden.proto.devices import Device
from devwarden.supervisor.cli.screen import fold_names
from devwarden.supervisor.inventory.spelling import Names

PCI = "0000:3b:00.0"


@pytest.mark.parametrize("slots", [0, 4])
def test_any_id_that_a_pod_can_hold_means_its_device(slots):
    device = Device("card", PCI, "mlx5_1::" if slots else "mlx5_1", units=slots)
    for word in ("card", PCI, "mlx5_1", "mlx5_1::7", f"{PCI}::1"):
        assert [each.device for each in Names([device], {}).find(word)] == [device]
    for word in ("", "::1", "mlx5_10", "mlx5_"):
        with pytest.raises(ControlError, match="no device is called"):
            Names([device], {}).find(word)


def found(word, devices):
    return [each.name for each in Names(devices, {}).find(word)]


@given(st.sets(st.integers(0, 300), min_size=1), st.sampled_from(["cpu", "mlx5_", "ibp9s", "a-"]))
def test_what_status_folds_unfolds_to_the_same(numbers, stem):
    devices = [Device(f"{stem}{n}", f"key{n}", f"id{n}") for n in range(301)]
    names = [f"{stem}{n}" for n in sorted(numbers)]
    assert found(fold_names(names), devices) == found(f"{fold_names(names)} x4", devices) == names


def test_a_range_of_cards_goes_before_the_id_of_a_slot():
    cards = [Device(f"card{n}", f"key{n}", f"card{n}-", units=4) for n in range(2)]
    assert found("card0-1", cards) == ["card0", "card1"]
    assert found("card0-1", cards[:1]) == found("card0-3", cards) == ["card0"]
    assert found("card1-0", cards) == ["card1"]
