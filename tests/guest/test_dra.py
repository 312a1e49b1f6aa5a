"""DRA inside the shipped unit's sandbox, with a real HCA, real cpusets and containerd's own config.

The guest has no network, so the API server is the stand-in. The kubelet is real and registers the
driver, but is standalone: the test itself calls Prepare, for a static pod that is already running.
"""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

import pytest

from devwarden.proto.claims import DRIVER, socket_path
from tests.guest.test_pinning import POOL_FILE
from tests.kit import apiserver
from tests.kit.dra import PLUGIN
from tests.rigs.guest import RDMA, Guest
from tests.rigs.node import NODE_NAME, pod

FOLDER = "/run/cluster"
EXCLUSIVE = "cmss.cn/exclusive"
CONFIG = f"""
[health]
recover_after = 0
deadline = 60
[[rdma]]
link.flaps.action = "off"
[cpu]
[node]
name = "{NODE_NAME}"
kubeconfig = "{FOLDER}/kubeconfig"
[cluster]
[dra]
resources = ["{RDMA}", "{EXCLUSIVE}"]
"""
SERVE = """
import apiserver, pathlib
with apiserver.ApiServer(pathlib.Path()) as server:
    pathlib.Path("url").write_text(server.url)
    server.closed.wait()
"""
# Prints the error, or nothing.
CALL = f"""
import grpc, sys
from devwarden.proto.stubs import dra_pb2 as api
claim = api.ClaimsRequest.Claim(namespace="default", name=sys.argv[2], uid="uid")
channel = grpc.insecure_channel("unix:{socket_path("/var/lib/kubelet")}")
call = channel.unary_unary("{PLUGIN}Node" + sys.argv[1] + "Resources")
answer = call(api.ClaimsRequest(claims=[claim]).SerializeToString())
print(getattr(api, sys.argv[1] + "Response").FromString(answer).claims["uid"].error)
"""


@pytest.fixture(autouse=True)
def _cluster(guest: Guest) -> Iterator[None]:
    if guest.release < 13:
        pytest.skip("containerd 1.6 has no CDI")
    guest.publish(pod("job"))
    guest.copy(Path(apiserver.__file__), f"{FOLDER}/apiserver.py")
    unit = f"--collect --unit api --working-directory {FOLDER}"
    guest.sh(f"systemd-run {unit} python3 -c {shlex.quote(SERVE)}")
    guest.add_hca(0)
    pools = {"default": {"cpus": "0-5"}, "exclusive": {"cpus": "6-7"}}
    guest.write(POOL_FILE, json.dumps({"pools": pools}))
    guest.wait_for(lambda: guest.succeeds(f"test -s {FOLDER}/url"), "the API server")
    yield
    guest.reset()
    guest.sh(f"systemctl stop api; rm -rf {FOLDER} /run/cdi/{DRIVER}-claim-*")


def request(guest: Guest, path: str, post: dict | None = None) -> dict:
    data = f"--post-data {shlex.quote(json.dumps(post))}" if post else ""
    return json.loads(guest.sh(f"busybox wget -qO- {data} $(cat {FOLDER}/url)/v1/{path}"))


def offered(guest: Guest) -> dict[str, str]:
    """Each device's name in the slices, by the name that it has on the node."""
    slices = request(guest, "resourceslices")["items"]
    devices = (device for each in slices for device in each["spec"]["devices"])
    return {device["attributes"]["name"]["string"]: device["name"] for device in devices}


def allocate(guest: Guest, *devices: str) -> str:
    """Give these to the pod "job", and return the claim's name."""
    results = [{"request": "r", "driver": DRIVER, "pool": NODE_NAME, "device": d} for d in devices]
    claim = {
        "metadata": {"generateName": "claim", "uid": "uid"},
        "status": {"allocation": {"devices": {"results": results}}},
    }
    name = request(guest, "namespaces/default/resourceclaims", claim)["metadata"]["name"]
    uid = guest.sh("ls -d /var/log/pods/default_job-*").rpartition("_")[2]
    user = {
        "metadata": {"generateName": "job", "namespace": "default", "uid": uid},
        "spec": {
            "resourceClaims": [{"name": "c", "resourceClaimName": name}],
            "containers": [{"name": "main", "resources": {"claims": [{"name": "c"}]}}],
        },
    }
    request(guest, "namespaces/default/pods", user)
    return name


def call(guest: Guest, method: str, claim: str) -> str:
    return guest.sh(f"PYTHONPATH=/usr/lib/devwarden python3 - {method} {claim}", CALL)


def test_a_claim_is_prepared_and_pinned_and_its_fault_reaches_the_node(guest: Guest):
    def wait_cpus(cpus: str) -> None:
        look = f"grep -x 'Cpus_allowed_list:\\s*{cpus}' /proc/{pid}/status"
        guest.wait_for(lambda: guest.succeeds(look), f"the container on CPUs {cpus}")

    def failed() -> str:
        conditions = request(guest, f"nodes/{NODE_NAME}")["status"].get("conditions", ())
        return "".join(each["message"] for each in conditions if each["status"] == "True")

    guest.configure(CONFIG)
    guest.wait_registered(RDMA, EXCLUSIVE)
    guest.wait_for(lambda: offered(guest).keys() == {"rxe0", "cpu6", "cpu7"}, "the slices")
    guest.wait_running("job")
    pid, claim = guest.container_pid("job"), allocate(guest, offered(guest)["rxe0"], "cpu6")

    assert call(guest, "Prepare", claim) == ""
    spec = f"/run/cdi/{DRIVER}-claim-uid.json"
    edits = [device["containerEdits"] for device in json.loads(guest.sh(f"cat {spec}"))["devices"]]
    nodes = {node["path"] for each in edits for node in each["deviceNodes"]}
    assert nodes == {guest.uverbs("rxe0"), "/dev/infiniband/rdma_cm"}
    wait_cpus("6")

    assert not failed()
    guest.sh("ip link set net0 down")
    assert guest.wait_for(failed, "the Node's condition").startswith("rxe0: port 1 DOWN")
    guest.wait_for(lambda: "rxe0" not in offered(guest), "the HCA to leave its slice")

    assert call(guest, "Unprepare", claim) == ""
    assert guest.device("cpu6")["pods"]
    guest.withdraw("job")
    guest.wait_for(lambda: not guest.succeeds(f"test -e {spec}"), "the spec to go")
