"""Builds dist/devwarden_<version>_<architecture>.deb around a folder of dependencies."""

import gzip
import hashlib
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import tomllib
from email.utils import formatdate
from importlib import metadata
from pathlib import Path
from string import Template

import shtab
from argparse_manpage.manpage import Manpage

from devwarden.supervisor.cli.parser import build_parser

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
VERSION = runpy.run_path(str(HERE.parent / "build_version.py"))["VERSION"]
# With a revision, Debian takes changelog.gz for the program's own, which may have any format.
DEB_VERSION = f"{VERSION}-1"
PRIVATE = "usr/lib/devwarden"
DOC = "usr/share/doc/devwarden"


def put(target: Path, content: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    data = content.encode()
    target.write_bytes(gzip.compress(data, mtime=0) if target.suffix == ".gz" else data)


def add_program(root: Path, dependencies: Path) -> None:
    shutil.copytree(dependencies, root / PRIVATE)
    for package, folder in PYPROJECT["tool"]["setuptools"]["package-dir"].items():
        target = root / PRIVATE / package.replace(".", "/")
        shutil.copytree(CHECKOUT / folder, target, ignore=shutil.ignore_patterns("__pycache__"))
    about = f"Metadata-Version: 2.1\nName: devwarden\nVersion: {VERSION}\n"
    put(root / PRIVATE / f"devwarden-{VERSION}.dist-info/METADATA", about)
    for unit in CHECKOUT.glob("systemd/devwarden*"):
        put(root / "usr/lib/systemd/system" / unit.name, unit.read_text())
    put(root / "etc/devwarden/devwarden.toml", (CHECKOUT / "examples/devwarden.toml").read_text())
    for folder in ("conf.d", "static-pods"):
        (root / "etc/devwarden" / folder).mkdir()


def add_documents(root: Path) -> None:
    for folder in ("docs", "examples"):
        shutil.copytree(CHECKOUT / folder, root / DOC / folder)
    for page in ("README.md", "CONTRIBUTING.md"):
        shutil.copy(CHECKOUT / page, root / DOC)
    put(root / "usr/share/bash-completion/completions/devwarden", shtab.complete(build_parser()))
    about = {
        "project_name": f"devwarden {VERSION}",
        "description": "offer RDMA adapters, CPU pools and GPUs to the kubelet",
        "manual_title": "devwarden",
        "include": str(HERE / "manual.roff"),
    }
    page = Manpage(build_parser(), format="single-commands-section", _data=about)
    put(root / "usr/share/man/man1/devwarden.1.gz", str(page))

    control = (HERE / "files/DEBIAN/control").read_text()
    maintainer = control.split("Maintainer: ")[1].splitlines()[0]
    put(root / DOC / "changelog.gz", (CHECKOUT / "CHANGELOG.md").read_text())
    put(
        root / DOC / "changelog.Debian.gz",
        f"devwarden ({DEB_VERSION}) stable; urgency=medium\n\n  * See changelog.gz.\n\n"
        f" -- {maintainer}  {formatdate().replace('-0000', '+0000')}\n",
    )
    carried = sorted(
        f"  {each.name} {each.version}"
        for each in metadata.distributions(path=[str(root / PRIVATE)])
        if each.name != "devwarden"
    )
    put(root / DOC / "copyright", (HERE / "copyright").read_text() + "\n".join(carried) + "\n")


def add_control(root: Path, architecture: str) -> None:
    files = [f for f in sorted(root.rglob("*")) if f.is_file() and f.parent.name != "DEBIAN"]
    sums = [f"{hashlib.md5(f.read_bytes()).hexdigest()}  {f.relative_to(root)}\n" for f in files]
    put(root / "DEBIAN/md5sums", "".join(line for line in sums if "  etc/" not in line))
    size = sum(file.stat().st_size // 1024 + 1 for file in files)
    control = Template((root / "DEBIAN/control").read_text())
    fields = {"version": DEB_VERSION, "architecture": architecture, "size": size}
    put(root / "DEBIAN/control", control.substitute(fields))


def settle_modes(root: Path) -> None:
    """Neither the builder's umask nor a wheel's own modes belong in the package."""
    for path in (root, *root.rglob("*")):
        program = os.access(path, os.X_OK) and not path.is_relative_to(root / PRIVATE)
        path.chmod(0o755 if path.is_dir() or program else 0o644)


def main(dependencies: Path, architecture: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "root")
        shutil.copytree(HERE / "files", root)
        add_program(root, dependencies)
        add_documents(root)
        add_control(root, architecture)
        settle_modes(root)
        (CHECKOUT / "dist").mkdir(exist_ok=True)
        for old in CHECKOUT.glob(f"dist/devwarden_*_{architecture}.deb"):
            old.unlink()
        package = CHECKOUT / f"dist/devwarden_{DEB_VERSION}_{architecture}.deb"
        command = ["dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, package]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
