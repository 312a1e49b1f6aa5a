"""Unpacks the pinned dependencies into one folder that serves every supported Python."""

import filecmp
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# Keep the range in files/DEBIAN/control in step.
PYTHONS = ("3.11", "3.12", "3.13")
# What wheels call each of Debian's architectures.
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
PLATFORMS = ("manylinux2014", "manylinux_2_17", "manylinux_2_24", "manylinux_2_28")


def install(python: str, machine: str, target: Path) -> None:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    command += ["--no-compile", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={each}_{machine}" for each in PLATFORMS]
    command += [f"--constraint={CHECKOUT}/constraints.txt", f"--target={target}"]
    subprocess.run([*command, *project["dependencies"]], check=True)
    shutil.rmtree(target / "bin", ignore_errors=True)


def merge(source: str, target: str) -> None:
    """Compiled modules have the Python version in their names. The rest must be the same."""
    if not Path(target).exists():
        shutil.copy2(source, target)
    elif ".dist-info/" not in target and not filecmp.cmp(source, target, shallow=False):
        sys.exit(
            f"{target} differs between the wheels for {PYTHONS}, so they cannot share a folder"
        )


def main(target: Path, architecture: str) -> None:
    if architecture not in MACHINES:
        sys.exit(f"ARCH={architecture} cannot be built; use one of: {' '.join(MACHINES)}")
    with tempfile.TemporaryDirectory() as temporary:
        merged = Path(temporary, "merged")
        for python in PYTHONS:
            install(python, MACHINES[architecture], Path(temporary, python))
            shutil.copytree(
                Path(temporary, python), merged, copy_function=merge, dirs_exist_ok=True
            )
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(merged, target)
        target.touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
