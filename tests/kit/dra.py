"""The scheduler's, the kubelet's and the runtime's part in DRA. tests/kubelet has the real ones."""

import json
import threading
import uuid
from contextlib import contextmanager, suppress

import grpc

from devwarden.proto.files.checkpoint import file_stamp
from devwarden.proto.stubs import dra_pb2 as api
from tests.kit.apiserver import DRIVER, NODE, ApiServer
from tests.kit.host import put
from tests.kit.runtime import Runtime
from tests.rigs.waiting import wait_for

PLUGIN = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/"
_NO_ANSWER = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED
# Prepare gives these errors while it still waits for one of the daemon's workers.
_NOT_READY = "API server has not answered", "is still finding", "has not said that it has CDI"


def kubelet_state(claims):
    """`claims` has, by name, the pods' UIDs and the devices of the answer to Prepare."""
    rows = [
        {
            "ClaimUID": f"uid-{name}",
            "ClaimName": name,
            "Namespace": "default",
            "PodUIDs": {uid: {} for uid in pods},
            "DriverState": {
                "other.example.com": {"Devices": [{"DeviceName": "theirs"}]},
                DRIVER: {
                    "Devices": [
                        {
                            "RequestNames": list(d.request_names),
                            "DeviceName": d.device_name,
                            "CDIDeviceIDs": list(d.cdi_device_ids),
                        }
                        for d in devices
                    ]
                    or None
                },
            },
        }
        for name, (pods, devices) in claims.items()
    ]
    return json.dumps({"Data": json.dumps({"ClaimInfoStateList": rows or None}), "Checksum": 0})


class Cluster:
    """Pods and claims are in the namespace "default", and a pod's name is its UID too."""

    def __init__(self, folder, kubelet, server: ApiServer):
        self.api, self.kubelet, self.runtime = server, kubelet, Runtime(folder)
        self.runtime.name, self.runtime.version = "containerd", "v2.1.0"
        self.cdi_dir = folder / "cdi"
        self.socket = kubelet.root / f"plugins_registry/{DRIVER}-reg.sock"
        self.socket.parent.mkdir(parents=True)
        self.closed = threading.Event()
        # By claim, as the kubelet has them: the pods, and the devices of the last answer.
        self._pods, self._devices = {}, {}
        self.runtime.serve_auto()
        kubelet.serve_pod_resources()

    def config(self, *resources):
        """With no resources, there is no [dra] table."""
        dra = f'[dra]\nresources = {list(resources)}\ncri_socket = "{self.runtime.cri_socket}"\n'
        node = f'{self.api.table}kubelet_root = "{self.kubelet.root}"\n'
        return f'{node}[cdi]\ndir = "{self.cdi_dir}"\n{dra if resources else ""}'

    def watch_registry(self):
        registered = None
        while not self.closed.wait(0.02):
            with suppress(grpc.RpcError):
                if (stamp := file_stamp(str(self.socket))) and stamp != registered:
                    service = "/pluginregistration.Registration/"
                    info = api.PluginInfo.FromString(self._call(f"{service}GetInfo", b""))
                    status = api.RegistrationStatus(plugin_registered=info.name == DRIVER)
                    self._call(f"{service}NotifyRegistrationStatus", status.SerializeToString())
                    registered = stamp

    def offered(self):
        """The value of each device's taint, or ""."""
        devices = self.api.devices().items()
        return {name: "".join(t["value"] for t in d.get("taints", ())) for name, d in devices}

    def expect(self, *names, tainted=None):
        wanted = dict.fromkeys(names, "") | (tainted or {})
        try:
            wait_for(lambda: self.offered() == wanted, f"the slices to have {str(wanted)[:400]}")
        except TimeoutError as error:
            error.add_note(f"they have {self.offered()}")
            raise

    def amounts(self):
        """The number of CPUs in each device that is an amount."""
        shared = {n: d for n, d in self.api.devices().items() if d.get("allowMultipleAllocations")}
        return {name: int(d["capacity"]["cpus"]["value"]) for name, d in shared.items()}

    def expect_amounts(self, wanted):
        try:
            wait_for(lambda: self.amounts() == wanted, f"the slices to have the amounts {wanted}")
        except TimeoutError as error:
            error.add_note(f"they have {self.amounts()}")
            raise

    def attributes(self, name):
        typed = self.api.devices()[name]["attributes"].items()
        return {key.rpartition("/")[2]: next(iter(value.values())) for key, value in typed}

    def allocate(self, claim, admin=False, **requests):
        """Each request has the names of its devices, or "name=count" for a share of an amount.

        Another driver has one in every claim.
        """

        def device(word):
            name, _, count = word.partition("=")
            share = {"shareID": str(uuid.uuid4()), "consumedCapacity": {"cpus": count}}
            return {"device": name} | (share if count else {})

        results = [{"request": "other", "driver": "other.example.com", "pool": "x", "device": "y"}]
        results += (
            {
                "request": request,
                "driver": DRIVER,
                "pool": NODE,
                "adminAccess": admin,
                **device(name),
            }
            for request, names in requests.items()
            for name in names.split()
        )
        status = {"allocation": {"devices": {"results": results}}}
        with self.api.lock:
            self.api.claims[claim] = {"metadata": {"uid": f"uid-{claim}"}, "status": status}

    def add_pod(self, pod, claim, **containers):
        """Each container has its requests, or "" for the whole claim. By default that is "main"."""

        def asking(requests):
            named = [{"name": "c", "request": each} for each in requests.split()]
            return {"claims": named or [{"name": "c"}]}

        spec = {
            "resourceClaims": [{"name": "c", "resourceClaimName": claim}],
            "containers": [
                {"name": name, "resources": asking(requests)}
                for name, requests in (containers or {"main": ""}).items()
            ],
        }
        with self.api.lock:
            metadata = {"namespace": "default", "name": pod, "uid": pod}
            self.api.pods[pod] = {"metadata": metadata, "spec": spec}
        (self.kubelet.root / "pods" / pod).mkdir(parents=True, exist_ok=True)
        self._pods.setdefault(claim, set()).add(pod)
        self._write_state()

    def add_claim(self, pod, claim, **containers):
        """Give a pod a further claim. Each container has its requests, or "" for all."""
        with self.api.lock:
            spec = self.api.pods[pod]["spec"]
            spec["resourceClaims"].append({"name": claim, "resourceClaimName": claim})
            for each in (c for c in spec["containers"] if c["name"] in containers):
                named = [{"name": claim, "request": r} for r in containers[each["name"]].split()]
                each["resources"]["claims"] += named or [{"name": claim}]
        self._pods.setdefault(claim, set()).add(pod)
        self._write_state()

    def prepare(self, claim, limit=45):
        """Return the error, or ""."""
        answer = self._call(f"{PLUGIN}NodePrepareResources", self._request(claim), limit)
        result = api.PrepareResponse.FromString(answer).claims[f"uid-{claim}"]
        if not result.error:
            self._devices[claim] = list(result.devices)
            self._write_state()
        return result.error

    def refusal(self, claim):
        """Return the error that Prepare gives once the daemon is able to judge the claim.

        Prepare keeps trying for most of the time that it is given, so each call gets little. A
        daemon that is starting or is short of CPU may need more, so it is called again, as the
        kubelet would call it.
        """

        def verdict():
            try:
                error = self.prepare(claim, limit=3)
            except grpc.RpcError as failure:
                if failure.code() not in _NO_ANSWER:
                    raise
                return None
            return None if any(words in error for words in _NOT_READY) else [error]

        return wait_for(verdict, f"Prepare to judge the claim {claim}")[0]

    def start(self, claim, **requests):
        """A claim with a pod of the same name. Return what its container gets."""
        self.allocate(claim, **requests)
        self.add_pod(claim, claim)
        assert self.prepare(claim) == ""
        return self.given(claim)

    def unprepare(self, claim, forget=True):
        """The kubelet forgets it only once the other drivers have unprepared it too."""
        answer = self._call(f"{PLUGIN}NodeUnprepareResources", self._request(claim))
        assert api.UnprepareResponse.FromString(answer).claims == {
            f"uid-{claim}": api.UnprepareResponse.Result()
        }
        if forget:
            for pod in self._pods.get(claim, ()):
                (self.kubelet.root / "pods" / pod).rmdir()
            self.forget(claim)

    def forget(self, claim):
        """Take it out of the kubelet's record."""
        self._pods.pop(claim, None)
        self._devices.pop(claim, None)
        self._write_state()

    def noted(self, claim):
        """The hardware that the notes in the last answer to Prepare name."""
        notes = (name for device in self._devices[claim] for name in device.request_names[1:])
        shares = (json.loads(note.partition(":")[2])["device"]["share"] for note in notes)
        return [key for share in shares for key in share["hardware"]]

    def take_notes(self, claim):
        """Make the kubelet's record as it is before the claim's answer is written. Return that."""
        answer = self._devices.pop(claim)
        self._write_state()
        return answer

    def put_notes(self, claim, answer):
        self._devices[claim] = answer
        self._write_state()

    def cdi_names(self, claim):
        return [name for device in self._devices[claim] for name in device.cdi_device_ids]

    def given(self, claim, request=""):
        """The variables and nodes of a container that starts now. None: it cannot."""
        return self.given_all((claim, request))

    def given_all(self, *asked):
        """The same for a container with several claims or requests, each as a pair."""
        known = {}
        for file in self.cdi_dir.glob("*.json"):
            with suppress(FileNotFoundError):
                spec = json.loads(file.read_text())
                known |= {
                    f"{spec['kind']}={d['name']}": d["containerEdits"] for d in spec["devices"]
                }
        env, nodes = {}, set()
        for device, request in ((d, r) for claim, r in asked for d in self._devices[claim]):
            for name in device.cdi_device_ids if request in ("", *device.request_names) else ():
                if name not in known:
                    return None
                env |= dict(each.split("=", 1) for each in known[name]["env"])
                nodes.update(node["path"].rpartition("/")[2] for node in known[name]["deviceNodes"])
        return env, sorted(nodes)

    def health(self):
        """By device: "HEALTHY", "UNHEALTHY" or "UNKNOWN", and the message."""
        with self._channel() as channel:
            stream = channel.unary_stream("/v1.DRAResourceHealth/NodeWatchResources")(b"", 30)
            devices = api.HealthResponse.FromString(next(stream)).devices
        name = api.HealthResponse.Health.Name
        return {d.device.device_name: f"{name(d.health)} {d.message}".strip() for d in devices}

    def _request(self, claim):
        ref = api.ClaimsRequest.Claim(namespace="default", name=claim, uid=f"uid-{claim}")
        return api.ClaimsRequest(claims=[ref]).SerializeToString()

    def _write_state(self):
        claims = {name: (pods, self._devices.get(name, ())) for name, pods in self._pods.items()}
        put(self.kubelet.root / "dra_manager_state", kubelet_state(claims))

    def _channel(self):
        return grpc.insecure_channel(f"unix:{self.socket}", [("grpc.use_local_subchannel_pool", 1)])

    def _call(self, method, request, limit=30):
        with self._channel() as channel:
            return channel.unary_unary(method)(request, limit)


@contextmanager
def stand_in_cluster(folder, kubelet):
    with ApiServer(folder) as server:
        cluster = Cluster(folder, kubelet, server)
        thread = threading.Thread(target=cluster.watch_registry)
        thread.start()
        try:
            yield cluster
        finally:
            cluster.closed.set()
            thread.join()
            cluster.runtime.stop_serving()
