import tempfile
from pathlib import Path

import pytest

from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.proto.settings import Cpu, NodeInfo
from devwarden.workers.cpu.pinning.checks import findings
from devwarden.workers.cpu.pinning.nri import deadlock_risk
from devwarden.workers.cpu.pinning.stops import unfinished_stops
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
    sockets["runtime_log"] = str(runtime.nri_socket.with_name("log"))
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


def test_it_warns_of_what_makes_registering_a_risk(runtime):
    def warnings(pinning="auto"):
        return " ".join(each.fix for each in check(runtime, pinning) if each.level == "warning")

    runtime.serve_nri()
    assert "cri_socket" in warnings()
    runtime.serve_cri()
    runtime.name, runtime.version = "containerd", "2.1.9"
    assert "runtime_log" in warnings()
    runtime.nri_socket.with_name("log").write_text('level=info msg="starting containerd"')
    assert not warnings()
    runtime.version = "1.7.13"
    assert not warnings() and 'pinning = "auto"' in warnings("nri")


@pytest.mark.parametrize(
    ("version", "risky"),
    [
        *[(each, True) for each in ("containerd v1.7.15", "containerd 1.7.2~ds1", "cri-o 1.30.14")],
        *[(each, False) for each in ("containerd 1.7.16", "containerd v2.0.0", "cri-o 1.31.0")],
        *[(each, False) for each in ("containerd unknown", "other 0.1.0", "")],
    ],
)
def test_which_runtimes_can_deadlock(version, risky):
    assert bool(deadlock_risk(version)) == risky


def test_a_stop_is_unfinished_until_the_log_says_otherwise_or_containerd_restarts():
    log = [
        r'level=info msg="StopContainer for \"before\" with timeout 30 (s)"',
        'level=info msg="containerd successfully booted in 0.1s"',
        *(rf'msg="StopContainer for \"{id}\" with timeout 30 (s)"' for id in "abc"),
        r'level=info msg="StopContainer for \"a\" returns successfully"',
        *(rf'level=error msg="StopContainer for \"{id}\" failed" error="canceled"' for id in "bc"),
        r'{"level":"info","msg":"StopContainer for \"c\" with timeout 30 (s)"}',
    ]
    assert unfinished_stops(reversed(log)) == {"c"}
