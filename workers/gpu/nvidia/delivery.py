"""Follows how containers come by their GPUs, and finds those that do not get what they hold."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from devwarden.proto.facts import AllocationSummary, Granted, KubeletCdi, RuntimeSetup
from devwarden.proto.grouping import grouped
from devwarden.proto.kinds.nvidia import NvidiaSpec
from devwarden.proto.problems import Problem
from devwarden.workers.gpu.nvidia import cdi_specs, guard, toolkit
from devwarden.workers.gpu.nvidia.cdi_specs import KIND, REFRESH, SpecDevice
from devwarden.workers.gpu.nvidia.guard import GuardSpec
from devwarden.workers.gpu.nvidia.toolkit import VARIABLE, Delivery
from devwarden.workers.runtime.base import Worker

# The first list waits this many deadlines for the runtime's answer. After that only new pods wait.
_FIRST_WAIT = 3
_NO_ANSWER = (
    "the container runtime has yet to say how a pod would get its GPU; "
    "start it, or set [cdi] cri_socket"
)


class DeliveryWatch:
    """The scanner has one, so that the specs are read once for all cards."""

    def __init__(self, worker: Worker[Any]) -> None:
        self._worker = worker
        self._has_looked = False

    def look(self, spec: NvidiaSpec) -> tuple[Delivery, GuardSpec | None, list[Problem]]:
        """Return how cards are granted, what the guard is to watch if anything, and problems."""
        worker = self._worker
        # A grant lasts as long as its pod, so even the first one must suit the runtime.
        needs_answer = spec.asks_runtime and toolkit.depends_on_runtime(spec)
        if needs_answer and not self._has_looked:
            worker.await_fact(RuntimeSetup, _FIRST_WAIT * worker.host.deadline)
        self._has_looked = True
        answer = worker.fact(RuntimeSetup)
        setup = answer or RuntimeSetup()
        passes_names = (worker.fact(KubeletCdi) or KubeletCdi()).passes_names
        devices, granted = cdi_specs.read_devices(worker.tree, setup), worker.fact(Granted)
        holdings = granted.holdings if granted else None
        delivery = toolkit.delivery(worker.tree, spec, setup, devices, kubelet_has_cdi=passes_names)
        problems = list(_problems(holdings or (), devices, setup))
        if needs_answer and not answer:
            delivery = replace(delivery, withheld=_NO_ANSWER)
            problems.append(Problem("cdi", f"NVIDIA GPUs are offered to no new pod: {_NO_ANSWER}"))
        return delivery, self._guard(setup, devices, holdings), problems

    def _guard(
        self,
        setup: RuntimeSetup,
        devices: dict[str, SpecDevice],
        holdings: Iterable[AllocationSummary] | None,
    ) -> GuardSpec | None:
        # Only a grant that the kubelet has stored is replayed, and that one has a pod or a claim.
        stored = (each for each in holdings or () if each.pod_uid or each.of_claim)
        # While it is not known what pods hold, they may hold anything.
        uuids = devices if holdings is None else [uuid for each in stored for uuid in _named(each)]
        held = {uuid: devices[uuid].nodes for uuid in uuids if uuid in devices and not setup.no_cdi}
        path = f"{cdi_specs.preferred_folder(self._worker.tree, setup)}/{guard.FILE}"
        return GuardSpec(path, held) if held or os.path.exists(path) else None


def _named(holding: AllocationSummary) -> list[str]:
    """Return the UUIDs that it holds through the toolkit's CDI names."""
    return [uuid for kind, _, uuid in (n.partition("=") for n in holding.cdi) if kind == KIND]


def _problems(
    holdings: Iterable[AllocationSummary], devices: dict[str, SpecDevice], setup: RuntimeSetup
) -> Iterator[Problem]:
    with_gpus = (holding for holding in holdings if holding.pod_uid and VARIABLE in holding.env)
    containers = grouped(with_gpus, lambda holding: (holding.pod_uid, holding.container))
    for (uid, container), own in sorted(containers.items()):
        pod = max(holding.pod for holding in own) or uid
        who = f"container {container} of pod {pod}"
        uuids = [uuid for holding in own for uuid in _named(holding)]
        # A claim joins the variable itself, and the DRA front end reports where it cannot.
        is_joined = all(holding.of_claim for holding in own) and not uuids
        clash = len({holding.env[VARIABLE] for holding in own}) > 1 and not is_joined
        if clash and (setup.no_cdi or not all(map(_named, own))):
            resources = " and ".join(sorted({holding.resource for holding in own}))
            wrong = f"{who} has {resources}, and sees only one of them, as each sets {VARIABLE}"
            fix = "make CDI work for all of them, as `devwarden check` says, and re-create the pod"
            yield Problem("cdi", f"{wrong}; {fix}")
        # A runtime without CDI passes over the names, so they cannot stop a container.
        for uuid in () if setup.no_cdi else uuids:
            device = devices.get(uuid, SpecDevice((), f"no CDI spec names it; {REFRESH}"))
            if device.flaw:
                yield Problem("cdi", f"{who} has {uuid}, and cannot start anew: {device.flaw}")
                break
