import os
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.rigs.crashes import crashes
from tests.rigs.guest import Guest, build_package, installed

# GUEST_UNTIL cuts off the end of a run, so what no other rig can show, and is cheap, comes first.
# A file that is not named here runs before all of these.
ORDER = (
    "service kernel_log rdma sriov repair pinning dra package isolation standalone intel "
    "standalone_page renumbering"
)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    ranks = {f"test_{name}": rank for rank, name in enumerate(ORDER.split())}
    items.sort(key=lambda item: ranks.get(item.path.stem, -1))


@pytest.fixture(scope="session")
def guest() -> Iterator[Guest]:
    """One boot for the whole run, with the package installed."""
    with installed(int(os.environ.get("DEBIAN", "13")), bool(os.environ.get("KEEP"))) as guest:
        yield guest


@pytest.fixture(scope="session")
def package() -> Path:
    return build_package()


@pytest.fixture(scope="module", autouse=True)
def _clean_start_and_no_crash(guest: Guest) -> Iterator[None]:
    """A file's tests must not pay for an earlier file, or an earlier run, that failed half-way."""
    guest.reset()
    since = guest.sh("date +%s")
    yield
    assert not crashes(guest.sh(f"journalctl --unit devwarden --since @{since} --output cat"))


def pytest_runtest_setup() -> None:
    if time.time() > float(os.environ.get("GUEST_UNTIL", "inf")):
        pytest.skip("GUEST_UNTIL has passed; `make test-guest` without it runs every test")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Iterator[None]:
    try:
        return (yield)
    except Exception:
        print(traceback.format_exc(limit=-3))  # The run's own report may be half an hour away.
        for unit, lines in ("containerd", 150), ("kubelet", 60), ("devwarden", 60):
            print(item.funcargs["guest"].journal(unit, lines))
        raise
