"""An adapter's worker on a made-up tree, with a clock that the test moves."""

import os
import time

from msgspec.structs import replace

from devwarden.proto.facts import KernelLog
from devwarden.proto.messages import Host
from devwarden.proto.settings import Rdma
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.rdma.adapter import AdapterSpec, AdapterWorker
from tests.kit.host import HostTree, put


def test_a_counters_window_that_ends_while_the_card_is_away_wakes_nobody(tmp_path, monkeypatch):
    def poll_after(seconds):
        nonlocal now
        now += seconds
        worker.due = now + 1
        return worker.probe().offers[0].devices[0]

    now, tree = 1000.0, HostTree(tmp_path)
    monkeypatch.setattr(time, "monotonic", lambda: now)
    tree.add_hca("mlx5_0", "0000:10:00.0")
    host = Host(root=str(tmp_path), interval=1.0, deadline=10.0, boot_id="b")
    worker = AdapterWorker(host, AdapterSpec("0000:10:00", ("mlx5_0",), (), (Rule(Rdma()),)), None)
    worker.facts = (KernelLog(),)
    poll_after(5)
    put(tree.port("mlx5_0") / "counters/link_downed", 1)
    assert "link_downed rose" in poll_after(5).warnings[0]
    (tree.nodes / "uverbs0").unlink()
    assert "does not exist" in poll_after(800).fault
    assert worker.due == now + 1


def test_a_vf_whose_driver_returns_does_not_wait_for_its_turn(tmp_path):
    def listed():
        """Probe with the names that the scanner would find."""
        names = tuple(sorted(os.listdir(tree.sys / "class/infiniband")))
        worker.reconfigure(replace(worker.spec, names=names))
        return {device.name for device in worker.probe().offers[0].devices}

    tree, pf, vf = HostTree(tmp_path), "0000:10:00.0", "0000:10:00.2"
    tree.add_hca("pf", pf)
    tree.add_hca("vf", vf, pf=pf, uverbs=1)
    # With no deadline a VF has no time for a rebind, and with this interval no turn comes.
    host = Host(root=str(tmp_path), interval=1000.0, deadline=0.0, boot_id="b")
    worker = AdapterWorker(host, AdapterSpec("0000:10:00", (), (), (Rule(Rdma()),)), None)
    assert listed() == {"pf", "vf"}
    tree.remove_hca("vf")
    assert listed() == {"pf"}
    tree.add_hca("vf", vf, pf=pf, uverbs=1)
    assert listed() == {"pf", "vf"}
