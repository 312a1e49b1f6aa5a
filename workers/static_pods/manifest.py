"""What a pod's manifest means, apart from how its file is written and named."""

import hashlib
import re
from collections import Counter
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})([eE][-+]?[0-9]{1,3}|[numkMGTPE]|[KMGTPE]i|)"
)
_POWERS = {"n": -3, "u": -2, "m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}
HUGE_PAGES = "hugepages-"
Json = dict[str, Any]


class Request(NamedTuple):
    """What one container asks of one device plugin's resource."""

    container: str
    resource: str
    amount: int


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def quantity(value: object) -> Decimal:
    """Return an amount such as 2, "500m" or "4Gi" as a number, or raise ValueError."""
    if not (match := _QUANTITY.fullmatch(str(value or 0).strip())):
        raise ValueError(f"{str(value)[:40]!r} is not an amount, such as 2, 500m or 4Gi")
    number, suffix = match.groups()
    if suffix.removesuffix("i") not in _POWERS:
        return Decimal(number + suffix)
    return Decimal(number) * Decimal(1024 if "i" in suffix else 1000) ** _POWERS[suffix[:1]]


def page_size(resource: str) -> int:
    """Return the bytes in a page of a resource such as hugepages-2Mi, or 0 for any other."""
    size = resource.removeprefix(HUGE_PAGES)
    return int(quantity(size)) if size != resource and _QUANTITY.fullmatch(size) else 0


def containers(spec: Json) -> list[Json]:
    """Return the containers in the order in which they start."""
    return [*spec.get("initContainers", ()), *spec.get("containers", ())]


def _limits(container: Json) -> Json:
    limits: Json = container.get("resources", {}).get("limits", {})
    return limits


class Manifest(Struct, frozen=True, dict=True):
    """One version of a static pod. Two files that mean the same give equal manifests."""

    # The pod as JSON with sorted keys, and with no UID. This is a stored format.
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

    @cached_property
    def requests(self) -> tuple[Request, ...]:
        """Return the requests for devices, in the order in which the kubelet allocates."""
        return tuple(
            Request(container["name"], resource, int(quantity(amount)))
            for container in containers(self.spec)
            for resource, amount in _limits(container).items()
            if is_extended(resource) and quantity(amount)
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
            own = {name: int(quantity(amount)) for name, amount in _limits(container).items()}
            most |= (with_it := lasting + Counter(own))
            if number >= inits or container.get("restartPolicy") == "Always":
                lasting = with_it
        return dict(most)

    @cached_property
    def volumes_in_memory(self) -> frozenset[str]:
        volumes = self.spec.get("volumes", ())
        return frozenset(v["name"] for v in volumes if v.get("emptyDir", {}).get("medium"))
