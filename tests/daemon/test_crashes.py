"""Bugs of our own, put in on purpose: neither the daemon nor the tests may pass over one."""

import subprocess
import sys
from pathlib import Path

from tests.kit.daemon import environment
from tests.kit.troubles import site

CRASH_AFTER_EACH_PROBE = """
import os

def sabotage():
    from devwarden.workers.gpu.intel.card import IntelCardWorker
    IntelCardWorker.wait = lambda self: 1 / 0

os.register_at_fork(after_in_child=sabotage)
"""
FAIL_TO_JUDGE_A_FAULT = """
import sys

if "run" in sys.orig_argv:
    from devwarden.supervisor.inventory import inventory
    judge = inventory.judge
    inventory.judge = lambda last, fault, *rest: 1 / 0 if fault else judge(last, fault, *rest)
"""


def test_a_worker_that_crashes_after_every_probe_fails_a_test_that_would_pass(folder):
    test = f"{Path(__file__).with_name('test_intel.py')}::test_a_card_grants_its_own_nodes"
    command = [sys.executable, "-m", "pytest", "-q", f"{test}_and_links_and_nothing_else"]
    env = environment(site(folder, CRASH_AFTER_EACH_PROBE))
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "1 passed, 1 error" in result.stdout and "crashed: ZeroDivisionError" in result.stdout


def test_a_failed_refresh_ends_the_daemon_and_its_log_outlives_a_restart(
    daemon, kubelet, host, folder
):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(env=site(folder, FAIL_TO_JUDGE_A_FAULT))
    plugin = kubelet.expect("tencent.com/rdma", ["mlx5_0"])
    host.set_state("mlx5_0", "DOWN")
    assert daemon.process.wait(30) == 1 and "ZeroDivisionError" in daemon.log
    kubelet.wait(lambda: plugin.ended, "the stream to end")
    daemon.start()
    kubelet.expect("tencent.com/rdma", [], ["mlx5_0"])
    assert daemon.unexpected_crashes()
    daemon.expected_crashes.append("Traceback")
