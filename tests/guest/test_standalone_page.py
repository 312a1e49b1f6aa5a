"""A new user follows docs/standalone-kubelet.md, and types what stands there."""

import json
import re
from collections.abc import Iterator

import pytest

from tests.rigs.cache import CHECKOUT
from tests.rigs.guest import CONFIG, SLOW, Guest
from tests.rigs.node import CTR, IMAGE
from tests.rigs.static_pods import PUBLISHED, SOURCE

KUBELET_FILES = "/var/lib/kubelet/config.yaml", "/etc/systemd/system/kubelet.service"
AS_NOBODY = "setpriv --reuid nobody --regid nogroup --clear-groups"


@pytest.fixture
def without_kubelet(guest: Guest) -> Iterator[None]:
    guest.wait_booted()
    guest.reset()
    guest.sh("systemctl disable --now kubelet")
    for file in KUBELET_FILES:
        guest.sh(f"mv {file} {file}.rig")
    try:
        yield
    finally:
        guest.sh(f"systemctl stop devwarden; rm -f {SOURCE}/* {PUBLISHED}/* /etc/devwarden/*.pem")
        for file in KUBELET_FILES:
            guest.sh(f"mv {file}.rig {file}")
        guest.sh("systemctl daemon-reload; systemctl enable kubelet; systemctl restart kubelet")
        guest.wait_booted()
        guest.reset()


def test_the_page_leads_to_a_pod_whose_secrets_are_closed(guest: Guest, without_kubelet):
    page = (CHECKOUT / "docs/standalone-kubelet.md").read_text()
    certificate, config, unit, manifest, start = re.findall(r"(?s)```\w+\n(.*?)```", page)[:5]
    guest.add_hca(0)
    # An emulated CPU can stand still for longer than the usual deadline.
    guest.write(CONFIG, "[health]\ndeadline = 60\n")
    guest.sh(f"{CTR} images tag --force {IMAGE} localhost/worker:1; systemctl start devwarden")
    guest.sh(certificate)
    for file, text in zip(KUBELET_FILES, (config, unit), strict=True):
        guest.write(file, text)
    guest.write(f"{SOURCE}/worker.yaml", manifest)
    print(guest.sh(f"systemctl daemon-reload\n{start}", timeout=SLOW))
    assert guest.sh("devwarden status | grep worker.yaml").split()[2:] == ["running", "yes", "0"]
    findings = json.loads(guest.sh("devwarden check --json"))["findings"]
    assert [f["level"] for f in findings if f["subject"] == "static pods"] == ["ok"]

    for secret in (f"{SOURCE}/worker.yaml", "/etc/devwarden/kubelet.pem"):
        assert "Permission denied" in guest.run(f"{AS_NOBODY} cat {secret}").stderr
    for folder in (PUBLISHED, "/var/lib/devwarden-static-pods"):
        assert "Permission denied" in guest.run(f"{AS_NOBODY} ls {folder}").stderr
    assert not guest.sh("ss --no-header --listening --tcp sport 10255")

    guest.write(f"{SOURCE}/worker.yaml", manifest.replace("worker:1", "worker:2"))
    problem = "devwarden status | grep 'its image cannot be had'"
    guest.wait_for(lambda: guest.succeeds(problem), "the missing image to show")
    guest.write(f"{SOURCE}/worker.yaml", manifest)
    before = guest.sh(f"cat {PUBLISHED}/default_worker.json")
    guest.sh("devwarden restart worker; devwarden wait --timeout 600 worker", timeout=SLOW)
    assert guest.sh(f"cat {PUBLISHED}/default_worker.json") != before
