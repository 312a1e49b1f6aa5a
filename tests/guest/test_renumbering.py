"""A real kernel gives the cards other numbers, under the config as it is shipped.

A pod from `staticPodURL` stands for one of the API server's. The kubelet keeps its grant through a
reboot, and admits it again only once that source answers.
"""

import json
from collections.abc import Iterator

import pytest

from tests.rigs.guest import RDMA, Guest
from tests.rigs.node import pod
from tests.rigs.static_pods import PUBLISHED, SOURCE, StaticPods

KUBELET, CONTAINERD = "/var/lib/kubelet/config.yaml", "/etc/containerd/config.toml"
SERVED = "/root/served"
HCA_UNIT = "/etc/systemd/system/hca.service"
# The first card does not come back, so the others move down.
HCAS_AT_BOOT = """\
[Unit]
Before=devwarden.service
[Service]
Type=oneshot
ExecStart=modprobe --all dummy rdma_rxe
ExecStart=sh -ec 'for n in 1 2 3; do ip link add net$$n up type dummy; \\
    ip address add 10.0.$$n.1/24 dev net$$n; rdma link add rxe$$n type rxe netdev net$$n; done'
[Install]
WantedBy=multi-user.target
"""


def serve_pods(guest: Guest) -> None:
    guest.sh(f"systemd-run --collect --unit pods busybox httpd -f -p 127.0.0.1:8099 -h {SERVED}")


@pytest.fixture(params=[True, False], ids=["with CDI", "without CDI"])
def cdi(request, guest: Guest) -> Iterator[bool]:
    if request.param and guest.release == 12:
        pytest.skip("containerd 1.6 has no CDI")
    guest.wait_booted()
    originals = {path: guest.sh(f"cat {path}") for path in (KUBELET, CONTAINERD)}
    sources = {"staticPodPath": PUBLISHED, "staticPodURL": "http://127.0.0.1:8099/pods.json"}
    sources["httpCheckFrequency"] = "2s"
    try:
        guest.write(KUBELET, json.dumps(json.loads(originals[KUBELET]) | sources))
        guest.sh(f"sed -i '/^enable_cdi/s/true/{str(request.param).lower()}/' {CONTAINERD}")
        guest.write(f"{SERVED}/pods.json", "")
        serve_pods(guest)
        guest.sh("systemctl restart containerd devwarden devwarden-static-pods kubelet")
        yield request.param
    finally:
        guest.run(f"systemctl stop devwarden pods; systemctl disable hca; rm {HCA_UNIT}")
        guest.sh(f"rm -rf {SERVED} {SOURCE}/* {PUBLISHED}/*")
        for path, text in originals.items():
            guest.write(path, text)
        guest.sh("systemctl restart containerd devwarden-static-pods kubelet")
        guest.reset()
        guest.wait_booted()


def cards_in(guest: Guest, name: str) -> list[str]:
    """The HCAs that the nodes in a pod lead to."""
    script = (
        "for node in /dev/infiniband/uverbs*; do cat /sys/class/*_verbs/${node##*/}/ibdev; done"
    )
    return guest.in_pod(name, script).stdout.split()


def test_a_driver_reload_and_then_a_reboot(guest: Guest, cdi: bool):
    static = StaticPods(guest)
    guest.add_hca(0)
    guest.wait_registered(RDMA)
    guest.sh("devwarden drain rxe0")
    guest.add_hca(1)
    guest.wait_healthy(RDMA, ["rxe1"])
    guest.write(f"{SERVED}/pods.json", json.dumps(pod("train", limits={RDMA: 1})))
    guest.wait_running("train")
    guest.add_hca(2)
    static.write(pod("local", limits={RDMA: 1}))
    static.wait("local", "running")
    guest.add_hca(3)
    guest.wait_healthy(RDMA, ["rxe1", "rxe2", "rxe3"])
    assert (cards_in(guest, "train"), cards_in(guest, "local")) == (["rxe1"], ["rxe2"])

    guest.sh("""
        for n in 1 3; do rdma link delete rxe$n; done
        for n in 3 1; do rdma link add rxe$n type rxe netdev net$n; done
    """)
    assert cards_in(guest, "train") == ["rxe3"]
    static.wait_problem(r"pod default/train-node1 has \S+uverbs1, which is now rxe3's")
    guest.wait_healthy(RDMA, ["rxe1", "rxe2"])
    assert guest.device("rxe3")["pods"] == ["default/train-node1"]
    if cdi:
        guest.sh(f"kill -9 {guest.container_pid('train')}")
        guest.wait_healthy(RDMA, ["rxe1", "rxe2", "rxe3"])
        guest.wait_running("train")
        assert cards_in(guest, "train") == ["rxe1"]

    guest.write(HCA_UNIT, HCAS_AT_BOOT)
    guest.sh("systemctl enable hca")
    guest.reboot()
    guest.wait_booted()
    assert guest.uverbs("rxe2").endswith("uverbs1")
    # Without CDI every card is withheld, until the kubelet knows its pods and frees their grants.
    guest.wait_registered("--any-health", RDMA)
    serve_pods(guest)
    if cdi:
        guest.wait_running("train")
        guest.wait_for(lambda: cards_in(guest, "train") == ["rxe1"], "its own card")
        guest.pingpong("train", "train", "rxe1")
    else:
        guest.wait_for(lambda: guest.pod_status("train").get("phase") == "Failed", "the rejection")
        assert "cannot allocate unhealthy" in guest.pod_status("train")["message"]
    static.wait("local", "running")
    assert cards_in(guest, "local") == ["rxe2"]
    guest.wait_healthy(RDMA, ["rxe1", "rxe2", "rxe3"])
    guest.wait_for(lambda: not static.status()["problems"], "the problems to end")
