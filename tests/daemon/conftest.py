"""Black-box tests: the real command, real processes and real gRPC, on a host tree."""

import tempfile
from pathlib import Path

import pytest

from tests.kit.apiserver import ApiServer
from tests.kit.daemon import Daemon
from tests.kit.dra import stand_in_cluster
from tests.kit.host import HostTree
from tests.kit.kubelet import Kubelet
from tests.kit.nvml import NvidiaDriver


@pytest.fixture
def folder():
    """Shorter than `tmp_path`, since a socket's path holds only 107 bytes."""
    with tempfile.TemporaryDirectory(prefix="dw-") as path:
        yield Path(path)


@pytest.fixture
def host(folder):
    return HostTree(folder / "host")


@pytest.fixture
def kubelet(folder):
    kubelet = Kubelet(folder / "kubelet")
    kubelet.start()
    yield kubelet
    kubelet.close()


@pytest.fixture
def daemon(folder, host, kubelet):
    """Not started yet. Its log is shown when a test fails, and any crash in it fails the test."""
    daemon = Daemon(folder, host.root, kubelet.folder)
    daemon.after_stop = kubelet.notice_ends
    yield daemon
    daemon.close()
    print(daemon.whole_log)
    assert not daemon.unexpected_crashes()


@pytest.fixture
def api(folder):
    with ApiServer(folder) as api:
        yield api


@pytest.fixture
def cluster(folder, kubelet):
    with stand_in_cluster(folder, kubelet) as cluster:
        yield cluster


@pytest.fixture
def driver(folder, host):
    return NvidiaDriver(folder / "nvml", host.root)
