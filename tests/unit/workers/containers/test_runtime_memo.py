"""The runtime's last answer is a stored format."""

import msgspec
import pytest

from devwarden.proto.facts import RuntimeCdi
from devwarden.proto.jobs import RuntimeSpec
from devwarden.proto.messages import Host
from devwarden.workers.containers.worker import RuntimeWorker


@pytest.mark.parametrize("objection", ["", "containerd 1.7.24 has CDI off"])
def test_a_memo_that_is_only_the_objection_is_taken_over(tmp_path, objection):
    host = Host(str(tmp_path), "boot", 1.0, 5.0, False, "")
    spec = RuntimeSpec("", "/run/cdi", str(tmp_path), "", serves_claims=False, forced=False)
    first = RuntimeWorker(host, spec, objection).probe()
    second = RuntimeWorker(host, spec, msgspec.to_builtins(first.memo)).probe()
    assert first.facts == second.facts == (RuntimeCdi(objection),)
