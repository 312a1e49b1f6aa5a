"""Installs the programs that the rigs run: Debian's with apt, Kubernetes from conda-forge."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.rigs.cache import CHECKOUT, cached, locked

# The kubelets that the jail's tests run on. The API server is always the newest's.
KUBELETS = ("1.34.3", "1.29.4")
KUBERNETES = (
    "kubernetes-node=1.34.3",
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd",
)


def require(*packages: str) -> None:
    with locked("apt"):
        subprocess.run([CHECKOUT / "packaging/deb/apt-install", *packages], check=True)


def kubernetes() -> Path:
    """A folder with kubelet, kube-apiserver, kube-scheduler, kubectl and etcd."""
    names = ("kubelet", "kube-apiserver", "kube-scheduler", "kubectl", "etcd")
    return _from_conda_forge("kubernetes", KUBERNETES, names)


def kubelet(version: str) -> Path:
    if version == KUBELETS[0]:
        return kubernetes() / "kubelet"
    return _from_conda_forge("kubelet", (f"kubernetes-node={version}",), ("kubelet",)) / "kubelet"


def _from_conda_forge(name: str, packages: tuple[str, ...], programs: tuple[str, ...]) -> Path:
    def build(folder: Path) -> None:
        if not shutil.which("micromamba"):
            raise RuntimeError("the rigs fetch Kubernetes with micromamba: put it on PATH")
        with tempfile.TemporaryDirectory() as temporary:
            prefix = Path(temporary, "env")
            channel = ["--override-channels", "--channel", "conda-forge"]
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *channel]
            subprocess.run([*create, *packages], check=True)
            for program in programs:
                shutil.copy(prefix / "bin" / program, folder)
        os.chmod(folder, 0o755)

    return cached(name, packages, build)
