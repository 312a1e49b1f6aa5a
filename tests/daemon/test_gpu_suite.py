"""Runs the tests of `make test-gpu` on the stand-in for NVML, so they work when a card comes."""

import os
import subprocess
import sys
from pathlib import Path


def run_suite(driver, host, *arguments):
    env = os.environ | driver.with_nvidia_smi() | {"GPU_HOST_ROOT": str(host.root)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu"]
    checkout = Path(__file__).parents[2]
    return subprocess.run(
        [*command, *arguments], capture_output=True, text=True, env=env, cwd=checkout
    )


def test_it_passes_on_sound_cards(driver, host):
    driver.add(celsius=40).bridge(driver.add())
    driver.add(celsius=50).divide("1g.10gb")
    done = run_suite(driver, host)
    assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout


def test_it_fails_on_a_card_that_is_broken_or_described_wrongly(driver, host):
    driver.add(recovery=1, smi_model="Another GPU")
    assert "3 failed" in run_suite(driver, host, "-k", "discovery or healthy or labels").stdout


def test_it_fails_without_a_card(driver, host):
    done = run_suite(driver, host)
    assert done.returncode == 1 and "need an NVIDIA card" in done.stdout + done.stderr
