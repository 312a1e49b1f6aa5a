import os
from collections.abc import Iterator

import pytest

from tests.rigs.crashes import crashes
from tests.rigs.jail import Jail
from tests.rigs.standalone import Standalone

# The jail's user must be able to read the host trees that tests make.
os.umask(0o022)


def _jail(**options) -> Iterator[Jail]:
    with Jail(**options) as jail:
        yield jail
        print(jail.report())  # pytest shows it only when the test has failed.
        ours = (each.log for each in jail.processes if "devwarden" in each.log_file.name)
        assert not crashes("\n".join(ours))


@pytest.fixture
def jail() -> Iterator[Jail]:
    """A standalone kubelet."""
    yield from _jail()


@pytest.fixture
def node(jail: Jail) -> Standalone:
    """That kubelet, stopped, with folders for devwarden's static pods."""
    return Standalone(jail)


@pytest.fixture
def cluster_jail() -> Iterator[Jail]:
    """A kubelet with an API server, which is `cluster_jail.cluster`."""
    yield from _jail(api_server=True)


@pytest.fixture
def nri_jail() -> Iterator[Jail]:
    """A kubelet with an API server, on containerd 2."""
    yield from _jail(api_server=True, nri=True)


@pytest.fixture
def gated_jail() -> Iterator[Jail]:
    """The same, with the features of DRA that Kubernetes 1.34 has off."""
    gates = (
        "DRADeviceTaints",
        "ResourceHealthStatus",
        "DRAExtendedResource",
        "DRAConsumableCapacity",
    )
    yield from _jail(api_server=True, nri=True, gates=gates)
