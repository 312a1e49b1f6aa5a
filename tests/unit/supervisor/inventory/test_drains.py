"""What an operator may call a device."""

import pytest

from devwarden.proto.control import ControlError
from devwarden.proto.devices import Device
from devwarden.supervisor.inventory.drains import resolve

PCI = "0000:3b:00.0"


@pytest.mark.parametrize("slots", [0, 4])
def test_any_id_that_a_pod_can_hold_means_its_device(slots):
    device = Device("card", PCI, "mlx5_1::" if slots else "mlx5_1", units=slots)
    for word in ("card", PCI, "mlx5_1", "mlx5_1::7", f"{PCI}::1"):
        assert resolve(word, [device]) == device
    for word in ("", "::1", "mlx5_10", "mlx5_"):
        with pytest.raises(ControlError, match="no device is called"):
            resolve(word, [device])
