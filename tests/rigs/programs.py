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
CONTAINERD_2_SOURCE = (
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} forky main\n"
)


def require(*packages: str) -> None:
    with locked("apt"):
        subprocess.run([CHECKOUT / "packaging/deb/apt-install", *packages], check=True)


def kubernetes() -> Path:
    """A folder with the kubelet, kubectl and the control plane."""
    names = ("kubelet", "kubectl", "etcd")
    names += ("kube-apiserver", "kube-scheduler", "kube-controller-manager")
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

    return cached(name, (packages, programs), build)


def containerd_2() -> Path:
    """A folder with containerd 2, ctr and the shim, from Debian's next release."""

    def build(folder: Path) -> None:
        require("debian-archive-keyring")
        with tempfile.TemporaryDirectory() as temporary:
            # An apt of its own, so that the machine's sources stay as they are.
            apt = Path(temporary)
            apt.chmod(0o777)
            (apt / "lists/partial").mkdir(parents=True)
            (apt / "sources.list").write_text(CONTAINERD_2_SOURCE.format(mirror=_debian_mirror()))
            places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "Cache": ""}
            places |= {"State::Lists": "lists", "State::Status": "/dev/null"}
            options = [f"-oDir::{name}={apt / place}" for name, place in places.items()]
            for command in (["update"], ["download", "containerd"]):
                subprocess.run(["apt-get", "-qq", *options, *command], cwd=apt, check=True)
            subprocess.run(["dpkg-deb", "-x", *apt.glob("*.deb"), apt / "root"], check=True)
            shutil.copytree(apt / "root/usr/bin", folder, dirs_exist_ok=True)

    return cached("containerd", CONTAINERD_2_SOURCE, build)


def _debian_mirror() -> str:
    """The one that this machine's apt has its own release from."""
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return next(mirror for mirror in mirrors if mirror.endswith("/debian/"))
