"""DRM cards in a fake host tree, laid out as the kernel and udev lay them out."""

import shutil
from pathlib import Path

from tests.kit.host import link, put


class DrmCard:
    """`function` is the card's PCI folder, whose attributes a test may write."""

    def __init__(
        self,
        root: Path,
        number: int,
        driver: str = "i915",
        vendor: str = "8086",
        device_id: str = "56c0",
        numa: int = -1,
        address: str = "",
    ) -> None:
        self._root = root
        self.address = address or f"0000:{0xA0 + number:02x}:00.0"
        self.function = root / "sys/devices/pci0000:a0" / self.address
        (self.function / "power").mkdir(parents=True)
        self.set("vendor", f"0x{vendor}")
        self.set("device", f"0x{device_id}")
        self.set("class", "0x030000")
        self.set("numa_node", numa)
        self.set("power/runtime_status", "active")
        (self.function / "config").write_bytes(bytes(64))
        self._on_bus = root / "sys/bus/pci/devices" / self.address
        link(self._on_bus, self.function)
        self.bind(driver, number)

    def set(self, attribute: str, value: object) -> None:
        put(self.function / attribute, value)

    def bind(self, driver: str, number: int | None) -> None:
        """With no number, the driver makes no DRM card."""
        drivers = self._root / "sys/bus/pci/drivers" / driver
        self._links = [drivers / self.address, self.function / "driver"]
        drivers.mkdir(parents=True, exist_ok=True)
        self._links[0].symlink_to(self.function)
        self._links[1].symlink_to(drivers)
        if number is None:
            return
        self.name, render = f"card{number}", f"renderD{128 + number}"
        self.nodes = [f"/dev/dri/{self.name}", f"/dev/dri/{render}"]
        self.by_path = [f"/dev/dri/by-path/pci-{self.address}-{end}" for end in ("card", "render")]
        dri, drm_class = self._root / "dev/dri", self._root / "sys/class/drm"
        for folder in (dri / "by-path", drm_class):
            folder.mkdir(parents=True, exist_ok=True)
        for name, by_path in zip((self.name, render), self.by_path, strict=True):
            self._link(self._root / by_path[1:], f"../{name}")
        minors = (render, f"controlD{64 + number}", self.name)
        for name in minors:
            (dri / name).touch()
            self._links.append(dri / name)
            (self.function / "drm" / name).mkdir(parents=True)
            (self.function / "drm" / name / "device").symlink_to(self.function)
        connector = self.function / "drm" / self.name / f"{self.name}-DP-1"
        connector.mkdir()
        (connector / "device").symlink_to(self.function)
        for folder in (connector, *(self.function / "drm" / name for name in minors)):
            self._link(drm_class / folder.name, folder)

    def _link(self, path: Path, target: Path | str) -> None:
        path.symlink_to(target)
        self._links.append(path)

    def unbind(self) -> None:
        while self._links:
            self._links.pop().unlink(missing_ok=True)
        shutil.rmtree(self.function / "drm", ignore_errors=True)

    def remove(self) -> None:
        self.unbind()
        self._on_bus.unlink()
        shutil.rmtree(self.function)
