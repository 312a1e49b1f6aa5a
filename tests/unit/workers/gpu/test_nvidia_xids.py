"""How long an XID counts against a card."""

import pytest

from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia import xids
from devwarden.workers.gpu.nvidia.nvml import Reading

TABLE = Nvidia(xid_hold=60)
CLEAN, LOST, GLITCH = Reading(), Reading("lost", needs_reset=True), Reading("a timeout")


def after(xid, *readings, now=1, table=TABLE):
    strikes = xids.record((), xid, 0)
    for reading in readings:
        strikes = xids.standing(strikes, reading, table, now)
    return xids.fault(strikes, table)


def test_an_ordinary_xid_counts_until_it_has_been_quiet_for_the_hold():
    assert "XID 63" in after(63, CLEAN, now=59)
    assert after(63, CLEAN, now=60) == ""
    again = xids.record(xids.record((), 63, 0), 63, 50)
    assert len(xids.standing(again, CLEAN, TABLE, 109)) == 1
    assert xids.standing(again, CLEAN, TABLE, 110) == ()


def test_a_fatal_xid_ends_only_with_the_proof_of_a_reset():
    assert "fatal XID 79" in after(79, CLEAN, now=10**7)
    assert "fatal XID 79" in after(79, GLITCH, CLEAN)
    assert "fatal XID 79" in after(79, LOST, GLITCH)
    assert after(79, LOST, GLITCH, CLEAN) == ""


def test_ignoring_an_xid_lifts_its_strike():
    assert after(79, CLEAN, table=Nvidia(ignored_xids=(79,))) == ""


@pytest.mark.parametrize(
    ("disabled", "counted"),
    [("", [7, 48, 79]), ("48, 79", [7]), ("79,XIDS", []), ("all", [])],
)
def test_disable_healthchecks_adds_to_the_ignored_xids(disabled, counted):
    table = Nvidia(disable_healthchecks=disabled)
    assert [xid for xid in (7, 13, 48, 79, 109) if xids.counts(xid, table)] == counted
