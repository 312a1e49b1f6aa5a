"""The kind of device that CONTRIBUTING.md adds works, in a copy of the source."""

import json
import shutil

import pytest

from devwarden.proto.settings import DEVICE_TABLES
from tests.kit.host import put
from tests.kit.kubelet import nodes
from tests.kit.pages import CHECKOUT, blocks


def edit(path, old, new):
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def source(folder, host, monkeypatch):
    """Follow the page, and have every command run the result."""
    source = folder / "source/devwarden"
    for package in ("proto", "supervisor", "workers"):
        shutil.copytree(CHECKOUT / package, source / package)
    table, *files = blocks("CONTRIBUTING.md", "python")
    edit(source / "proto/settings.py", "class Settings(", f"{table}\n\nclass Settings(")
    edit(source / "proto/settings.py", "    paths: P", "    tpm: Tpm | None = None\n    paths: P")
    edit(source / "proto/kinds/__init__.py", "kinds import ", "kinds import tpm, ")
    edit(source / "proto/kinds/__init__.py", "rdma.KIND,", "rdma.KIND, tpm.KIND,")
    for text in ("# workers/tpm/__init__.py", *files):
        put(source / text.splitlines()[0].removeprefix("# "), text)
    monkeypatch.setenv("PYTHONPATH", str(source.parent))
    for name in ("tpmrm0", "tpmrm1"):
        (host.sys / "class/tpmrm" / name).mkdir(parents=True)
        put(host.root / "dev" / name, "")
    return source


def test_it_is_served_judged_and_replayed(source, daemon, kubelet, host, folder):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start('[tpm]\nresource = "example.com/chip"')
    kubelet.expect("example.com/chip", ["tpmrm0", "tpmrm1"])
    assert "/dev/tpmrm1" in str(nodes(kubelet.allocate("example.com/chip", "tpmrm1")))
    (host.root / "dev/tpmrm0").unlink()
    kubelet.expect("example.com/chip", ["tpmrm1"], ["tpmrm0"])

    unpacked = daemon.report()
    assert '"tpm/tpmrm0"' in (unpacked / "status.json").read_text()
    daemon.flags = ["--host-root", str(unpacked), "--run-dir", str(folder / "other")]
    replayed = json.loads(daemon.cli("discover", "--json").stdout)["devices"]
    assert [(d["resource"], d["name"], d["reason"]) for d in replayed] == [
        ("example.com/chip", "tpmrm0", "/dev/tpmrm0 is missing; see the kernel log"),
        ("example.com/chip", "tpmrm1", ""),
    ]


def test_it_says_why_it_serves_nothing(source, daemon):
    daemon.configure('[tpm]\nexclude = ["tpmrm0", "tpmrm1"]')
    shown = daemon.cli("discover").stdout
    assert "example.com/tpm: 0 of 0 Healthy" in shown and "it is in [tpm] exclude" in shown
    assert "none is looked for: rdma, cpu, intel_gpu, nvidia, amd_gpu" in shown
    assert f"none is looked for: {', '.join(DEVICE_TABLES)}\n" in shown


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("proto/kinds/__init__.py", " tpm.KIND,", "", "tpm has no entry in KINDS"),
        ("proto/kinds/tpm.py", "files=(),", "", "missing 1 required positional argument: 'files'"),
        ("workers/tpm/scanner.py", "KIND.name", '"chip"', "the kind chip, which is not in KINDS"),
        ("workers/tpm/chip.py", "key=name", 'key="tpm"', "tpmrm0 and tpmrm1 share the key tpm"),
    ],
)
def test_what_is_forgotten_fails_loudly(source, daemon, file, old, new, complaint):
    edit(source / file, old, new)
    daemon.expected_crashes += ["Traceback", complaint]
    daemon.configure("[tpm]")
    result = daemon.cli("check")
    assert result.returncode and complaint in result.stdout + result.stderr
