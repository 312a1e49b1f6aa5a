import tempfile
from pathlib import Path

import pytest

from devwarden.proto.kinds import CpuSpec
from devwarden.proto.settings import Cpu, NodeInfo
from devwarden.workers.cpu.pinning.checks import findings
from tests.kit.runtime import Runtime


@pytest.fixture
def runtime():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory() as folder:
        runtime = Runtime(Path(folder))
        yield runtime
        runtime.stop_serving()


def check(runtime, pinning="auto", kubelet_root=""):
    sockets = {"nri_socket": str(runtime.nri_socket), "cri_socket": str(runtime.cri_socket)}
    config = CpuSpec(Cpu(pinning=pinning, **sockets), NodeInfo(kubelet_root=kubelet_root), "", True)
    return findings(config, real_root=False)


def test_it_names_the_method_that_would_be_used(runtime):
    (nothing,) = check(runtime)
    assert nothing.level == "warning" and str(runtime.nri_socket) in nothing.fix

    runtime.serve_cri()
    (cri,) = check(runtime)
    assert cri.level == "ok" and "through CRI (standin 1" in cri.message
    assert check(runtime, "nri")[0].level == "warning"

    runtime.serve_nri()
    assert "through NRI" in check(runtime)[0].message
    assert "through CRI" in check(runtime, "cri")[0].message
    assert "only advice" in check(runtime, "off")[0].message
    assert runtime.nri.registrations == 0


@pytest.mark.parametrize(
    ("state", "levels"),
    [('{"policyName":"static"}', ["error"]), ('{"policyName":"none"}', ["ok"]), ("{", [])],
)
def test_it_reads_the_cpu_managers_policy(runtime, tmp_path, state, levels):
    (tmp_path / "cpu_manager_state").write_text(state)
    assert [each.level for each in check(runtime, kubelet_root=str(tmp_path))[1:]] == levels
