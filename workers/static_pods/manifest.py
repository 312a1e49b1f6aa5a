"""What a pod's manifest means, apart from how its file is written and named."""

import hashlib
import re
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

HUGE_PAGES = "hugepages-"
Json = dict[str, Any]


class Request(NamedTuple):
    """Says what one container asks of one device plugin's resource."""

    container: str
    resource: str
    amount: int


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def quantity(value: object) -> Decimal:
    """Return an amount such as 2, "500m" or "4Gi" as a number, or raise ValueError."""
    # It is loaded late, since it is large and most nodes have no static pods.
    from lightkube.utils.quantity import parse_quantity

    # Kubernetes also takes a capital E before an exponent.
    text = re.sub(r"E(?=[-+]?[0-9])", "e", str(value or 0).strip())
    with suppress(ValueError):
        if text.isascii() and (amount := parse_quantity(text)) is not None and amount >= 0:
            return amount
    raise ValueError(f"{str(value)[:40]!r} is not an amount, such as 2, 500m or 4Gi")


def page_size(resource: str) -> int:
    """Return the bytes in a page of a resource such as hugepages-2Mi, or 0 for any other."""
    with suppress(ValueError):
        return int(quantity(resource[len(HUGE_PAGES) :])) if resource.startswith(HUGE_PAGES) else 0
    return 0


def containers(spec: Json) -> list[Json]:
    """Return the containers in the order in which they start."""
    return [*spec.get("initContainers", ()), *spec.get("containers", ())]


def _limits(container: Json) -> dict[str, int]:
    written = container.get("resources", {}).get("limits", {})
    return {resource: int(quantity(amount)) for resource, amount in written.items()}


class Manifest(Struct, frozen=True, dict=True):
    """Holds one version of a static pod. Two files that mean the same give equal manifests."""

    # This is the pod as JSON with sorted keys, and with no UID. It is a stored format.
    body: str

    @classmethod
    def of(cls, pod: Json) -> "Manifest":
        return cls(msgspec.json.encode(pod, order="sorted").decode())

    def to_json(self) -> Json:
        """Return a copy that the caller may change."""
        return msgspec.json.decode(self.body, type=Json)

    @cached_property
    def spec(self) -> Json:
        spec: Json = self.to_json()["spec"]
        return spec

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.body.encode()).hexdigest()

    @cached_property
    def pod(self) -> str:
        """Return "namespace/name". The kubelet adds the node's name to it."""
        metadata = self.to_json()["metadata"]
        return f"{metadata['namespace']}/{metadata['name']}"

    @property
    def restart_policy(self) -> str:
        return str(self.spec.get("restartPolicy") or "Always")

    @property
    def grace_period(self) -> float:
        return float(self.spec.get("terminationGracePeriodSeconds", 30))

    @property
    def liveness_delay(self) -> float:
        """Return the seconds that it takes the slowest liveness probe to find a container dead."""
        probes = filter(None, (each.get("livenessProbe") for each in containers(self.spec)))
        delays = (
            probe.get("initialDelaySeconds", 0)
            + (probe.get("periodSeconds") or 10) * (probe.get("failureThreshold") or 3)
            for probe in probes
        )
        return float(max(delays, default=0))

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        """Return the requests for devices, in the order in which the kubelet allocates."""
        return tuple(
            Request(container["name"], resource, amount)
            for container in containers(self.spec)
            for resource, amount in _limits(container).items()
            if is_extended(resource) and amount
        )

    @cached_property
    def needs(self) -> dict[str, int]:
        """Return how many IDs of each device plugin's resource the pod holds at most."""
        return {name: amount for name, amount in self.peaks.items() if is_extended(name)}

    @cached_property
    def peaks(self) -> dict[str, int]:
        """Return the most that the pod uses at one time of each resource that it limits."""
        inits = len(self.spec.get("initContainers", ()))
        # The kubelet hands on to later containers what an init container had, once that has ended.
        lasting, most = Counter[str](), Counter[str]()
        for number, container in enumerate(containers(self.spec)):
            most |= (with_it := lasting + Counter(_limits(container)))
            if number >= inits or container.get("restartPolicy") == "Always":
                lasting = with_it
        return dict(most)

    @cached_property
    def volumes_in_memory(self) -> frozenset[str]:
        volumes = self.spec.get("volumes", ())
        return frozenset(v["name"] for v in volumes if v.get("emptyDir", {}).get("medium"))
