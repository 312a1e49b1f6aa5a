"""Debian root file systems: the guest's, as a tar file, and one with an arm64 Python."""

import compileall
import subprocess
from pathlib import Path

from tests.rigs.cache import cached
from tests.rigs.programs import require

SUITES = {12: "bookworm", 13: "trixie"}
PACKAGES = (
    "linux-image-amd64 initramfs-tools systemd systemd-sysv udev dbus kmod procps iproute2 "
    "rdma-core ibverbs-providers ibverbs-utils rdmacm-utils python3 python3-pyverbs "
    "containerd runc busybox-static irqbalance openssl"
)
OPTIONS = (
    "--variant=apt",
    "--architectures=amd64",
    f"--include={PACKAGES}",
    # Unpacking these, and an initramfs that the guest never boots, would take most of the time.
    *(
        f"--dpkgopt=path-exclude=*lib/modules/*/kernel/{folder}/*"
        for folder in ("sound", "drivers/media", "drivers/net/wireless", "drivers/gpu/drm/amd")
    ),
    '--essential-hook=chroot "$1" dpkg-divert --no-rename /usr/sbin/update-initramfs',
    '--essential-hook=ln -s /bin/true "$1/usr/sbin/update-initramfs"',
    # The exclusions are for this build; a package under test must be installed whole.
    '--customize-hook=rm "$1/etc/dpkg/dpkg.cfg.d/99mmdebstrap"',
)


def arm64_python() -> Path:
    """Debian 12's, with bytecode if this Python is of its version. Nothing in it is run here."""
    options = "--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6"

    def build(folder: Path) -> None:
        require("mmdebstrap", "debian-archive-keyring")
        command = ["mmdebstrap", *options, SUITES[12], folder / "root"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
        compileall.compile_dir(folder / "root/usr/lib/python3.11", quiet=2)

    return cached("debian-arm64", options, build) / "root"


def root_tar(release: int) -> Path:
    def build(folder: Path) -> None:
        require("mmdebstrap", "debian-archive-keyring")
        command = ["nice", "mmdebstrap", *OPTIONS, SUITES[release], folder / "root.tar"]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)

    return cached(f"debian{release}", OPTIONS, build) / "root.tar"
