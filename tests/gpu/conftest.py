"""A daemon on this machine's NVIDIA cards. It writes only to a temporary folder.

It talks to a stand-in kubelet and API server, and to no container runtime. GPU_HOST_ROOT names
another host root, with which tests/daemon/test_gpu_suite.py runs these tests on a stand-in.
"""

import csv
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kit.apiserver import ApiServer
from tests.kit.daemon import Daemon
from tests.kit.kubelet import Kubelet
from tests.rigs.waiting import wait_for

FIELDS = "index,uuid,name,pci.bus_id,memory.total,driver_version,compute_cap,mig.mode.current"
# Without persistence mode, NVML can take minutes to open several cards.
PATIENCE = 300


def _nvidia_smi(*arguments):
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, text=True, timeout=PATIENCE
        )
        said, status = done.stdout + done.stderr, done.returncode
    except OSError as error:
        said, status = str(error), 1
    if status or not said.strip():
        needs = "these tests need an NVIDIA card, its driver and nvidia-smi"
        pytest.exit(f"{needs}; nvidia-smi says: {said.strip()}", returncode=1)
    return done.stdout


@pytest.fixture(scope="session")
def query():
    def query(fields):
        """Return a row for each card. A value that the card lacks is None."""
        lines = _nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
        rows = csv.DictReader(lines, fields.split(","), skipinitialspace=True)
        return [{k: None if v.startswith("[") else v for k, v in row.items()} for row in rows]

    return query


@pytest.fixture(scope="session", autouse=True)
def cards(query):
    return query(FIELDS)


@pytest.fixture(scope="session")
def cuda_version():
    return re.search(r"CUDA (?:UMD )?Version\s*: (\d+\.\d+)", _nvidia_smi("-q", "-d", "MEMORY"))[1]


@pytest.fixture(scope="session")
def folder():
    with tempfile.TemporaryDirectory(prefix="dw-") as path:
        yield Path(path)


@pytest.fixture(scope="session")
def api(folder):
    with ApiServer(folder) as api:
        yield api


@pytest.fixture(scope="session")
def kubelet(folder):
    kubelet = Kubelet(folder / "kubelet")
    kubelet.start()
    yield kubelet
    kubelet.close()


@pytest.fixture(scope="session")
def daemon(folder, kubelet, api):
    config = f"""
        nvidia.mig_strategy = "mixed"
        static_pods.enabled = false
        cdi = {{enabled = false, dir = "{folder}/cdi", cri_socket = "{folder}/no-runtime"}}
        metrics = {{textfile = "{folder}/metrics.prom", textfile_interval = 0.2}}
        [cluster]
        {api.table}kubelet_root = "{kubelet.root}"
    """
    daemon = Daemon(folder, os.environ.get("GPU_HOST_ROOT", "/"), kubelet.folder)
    try:
        daemon.start(config, interval=0.1)
        wait_for(lambda: daemon.status()["ready"], "the cards to be probed", timeout=PATIENCE)
        yield daemon
    finally:
        daemon.close()
        print(daemon.whole_log)
    assert not daemon.unexpected_crashes()
