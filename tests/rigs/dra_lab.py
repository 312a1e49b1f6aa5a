"""A jail with the scheduler, made-up devices and devwarden as the DRA driver."""

import json
import re

import yaml

from devwarden.proto import cpulist
from tests.kit.host import HostTree
from tests.kit.machines import CPU, GPU, HCA, Machine, switches_xml
from tests.rigs.cache import CHECKOUT
from tests.rigs.jail import Jail
from tests.rigs.node import CTR, container, pod
from tests.rigs.pod_image import IMAGE

EXAMPLES = CHECKOUT / "examples"
DRIVER = "devwarden.local"
REPORT = "env; ls /dev/infiniband/*; echo ready; exec sleep 1d"
RUNTIME = """
nri_socket = "/var/run/nri/nri.sock"
cri_socket = "/run/containerd/containerd.sock"
"""
# The Node authorizer can learn of a new claim after the kubelet has asked for it, which then waits
# for over a minute.
KUBELETS_READ_CLAIMS = """
kubectl create clusterrole claims --verb=get --resource=resourceclaims.resource.k8s.io
kubectl create clusterrolebinding claims --clusterrole=claims --group=system:nodes
"""


def claim(name, **requests):
    """Each request is a class, or a class and the name of the one device that will do."""

    def exactly(kind, device=""):
        named = [{"cel": {"expression": f'device.attributes["{DRIVER}"].name == "{device}"'}}]
        return {"deviceClassName": f"{kind}.{DRIVER}", "selectors": named if device else []}

    asked = [{"name": each, "exactly": exactly(*what.split())} for each, what in requests.items()]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": asked}},
    }


def user(name, claim_name, **requests):
    """A pod with one container that has the whole claim, and more with some requests each."""
    containers = [container(each, REPORT) for each in ("main", *requests)]
    for each in containers:
        parts = [{"request": name} for name in requests.get(each["name"], "").split()] or [{}]
        each["resources"] = {"claims": [{"name": claim_name, **part} for part in parts]}
    claims = [{"name": claim_name, "resourceClaimName": claim_name}]
    return pod(name, containers=containers, resourceClaims=claims)


def job(name, *templates):
    """A pod whose container has a claim from each template."""
    main = container("main", REPORT) | {"resources": {"claims": [{"name": t} for t in templates]}}
    claims = [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    return pod(name, containers=[main], resourceClaims=claims)


class Lab:
    """Each of two NUMA nodes has `gpus` GPUs, each under a switch with an HCA."""

    def __init__(self, jail: Jail, kubeconfig: str = "", gpus: int = 2, **sizes) -> None:
        self.jail, self.cluster = jail, jail.cluster
        self.machine = Machine(
            jail.dir, HostTree(jail.dir / "host"), switches_xml(gpus), **({"cpus": 24} | sizes)
        )
        self.host, self.kubeconfig = (
            self.machine.host,
            kubeconfig or self.cluster.kubelet_kubeconfig,
        )
        # These are further keys of [dra].
        self.dra = ""
        # The daemon writes Multus's device-info files beneath it.
        (self.host.root / "var").mkdir()
        (self.host.root / "var").chmod(0o777)
        jail.lend_nodes(self.host.nodes)
        jail.sh(KUBELETS_READ_CLAIMS)
        self.cluster.apply((EXAMPLES / "device-classes.yaml").read_text())
        self.cluster.start_scheduling()

    def config(self, resources) -> str:
        return (
            self.machine.config.replace("[node]", f"{RUNTIME}[node]")
            + f'kubelet_root = "/var/lib/kubelet"\nkubeconfig = "{self.kubeconfig}"\n'
            + f"[cluster]\n[dra]\nresources = {list(resources)}\n{self.dra}\n"
            + "[health]\ninterval = 0.2\nrecover_after = 0\n"
        )

    def launch(self, *resources) -> None:
        flags = "--host-root", self.host.root
        self.daemon = self.jail.devwarden(
            self.config(resources), *flags, env=self.machine.driver.env
        )

    def start(self, *resources) -> None:
        self.launch(*resources)
        self.jail.wait_registered(GPU, HCA, CPU)
        self.wait(lambda: "through NRI" in json.dumps(self.status()["workers"]), "NRI")

    def reload(self, *resources) -> str:
        self.jail.write(f"{self.jail.dir}/etc/devwarden.toml", self.config(resources))
        return self.jail.sh("devwarden reload")

    def wait(self, probe, what):
        return self.jail.wait_for(probe, what)

    def status(self):
        return json.loads(self.jail.run("devwarden status --json").stdout)

    def slices(self):
        return json.loads(self.cluster.kubectl("get", "resourceslices", "--output=json"))["items"]

    def offered(self, role):
        """The taints of each device in the slices, by its name for people."""
        devices = (d for each in self.slices() for d in each["spec"].get("devices", ()))
        return {
            d["attributes"]["name"]["string"]: [taint["value"] for taint in d.get("taints", ())]
            for d in devices
            if d["attributes"]["role"]["string"] == role
        }

    def wait_offered(self, role, wanted) -> None:
        self.wait(lambda: self.offered(role) == wanted, f"the slices to have {wanted}")

    def apply(self, *manifests) -> None:
        self.cluster.apply({"apiVersion": "v1", "kind": "List", "items": manifests})

    def seen_by(self, name, container_name="main", starts=1):
        """A container's variables, and its nodes."""
        self.wait(lambda: self.jail.logs(name, container_name).count("ready\n") >= starts, name)
        lines = self.jail.logs(name, container_name).split("ready\n")[starts - 1].splitlines()
        env = dict(line.split("=", 1) for line in lines if "=" in line)
        return env, sorted(line for line in lines if line.startswith("/dev/"))

    def container_id(self, name, container_name="main"):
        def running():
            found = self.cluster.get("pod", name)["status"].get("containerStatuses", ())
            own = (c for c in found if c["name"] == container_name and "running" in c["state"])
            return next(own, {}).get("containerID", "").removeprefix("containerd://")

        return self.wait(running, f"pod {name} to run")

    def bundle(self, name, container_name="main"):
        task = "io.containerd.runtime.v2.task/k8s.io"
        return f"/run/containerd/{task}/{self.container_id(name, container_name)}"

    def first_cpus(self, name, container_name="main"):
        spec = self.jail.sh(f"cat {self.bundle(name, container_name)}/config.json.at-start")
        return json.loads(spec)["linux"]["resources"]["cpu"].get("cpus")

    def cpus(self, container_id):
        spec = self.jail.sh(f"{CTR} containers info --spec {container_id}")
        return json.loads(spec)["linux"]["resources"]["cpu"].get("cpus")

    def wait_described(self, kind, name, pattern) -> None:
        def described():
            return re.search(pattern, self.cluster.kubectl("describe", kind, name))

        self.wait(described, f"`kubectl describe {kind} {name}` to show {pattern!r}")

    def wait_unschedulable(self, name) -> None:
        self.wait_described("pod", name, "FailedScheduling.*cannot allocate all claims")

    def delete(self, *names) -> None:
        self.cluster.kubectl("delete", "pod", *names)

    def example(self, name):
        text = (EXAMPLES / "pod-claim.yaml").read_text().replace("claim-demo", name)
        text = text.replace("image: busybox", f"image: {IMAGE}\n      imagePullPolicy: Never")
        self.apply(*yaml.safe_load_all(text))

    def ready_made(self, gpus, cpus):
        """Apply the template that `devwarden claim` prints, and return its name."""
        text = self.jail.sh(f"devwarden claim --gpus {gpus} --cpus {cpus}")
        self.cluster.apply(text)
        return yaml.safe_load(text)["metadata"]["name"]

    def given(self, name, container_name="main"):
        """What a container's variables name, as `Machine` has it."""
        env = self.seen_by(name, container_name)[0]
        found = {
            GPU: env.get("NVIDIA_VISIBLE_DEVICES", ""),
            HCA: env.get("RDMA_HCAS_TENCENT_COM_RDMA", ""),
            CPU: ",".join(map(str, cpulist.parse(env.get("EXCLUSIVE_CPUS", "")))),
        }
        return {resource: names.split(",") for resource, names in found.items() if names}
