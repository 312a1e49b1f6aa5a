"""The search for GPUs on the PCI bus."""

from devwarden.workers.host import sysfs
from devwarden.workers.host.pci import Bus
from tests.kit.gpu import DrmCard
from tests.kit.host import put


def test_a_function_is_read_once_and_a_new_gpu_is_found(tmp_path, monkeypatch):
    for number in range(20):
        put(tmp_path / f"sys/bus/pci/devices/0000:10:{number:02x}.0/class", "0x020700")
    bus = Bus(sysfs.Tree(str(tmp_path)), interval=0)
    assert not list(bus.gpus("8086"))
    card, paths, read = DrmCard(tmp_path, 0), [], sysfs.read
    monkeypatch.setattr(sysfs, "read", lambda path: paths.append(path) or read(path))
    assert [address for address, _ in bus.gpus("8086")] == [card.address]
    assert paths and all(card.address in path for path in paths)
