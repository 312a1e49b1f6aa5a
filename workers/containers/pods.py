"""Finds which pods have ended, and which device nodes the others' containers really have."""

from collections.abc import Iterable
from contextlib import closing, suppress

import grpc
import msgspec

from devwarden.proto.facts import PodAnswers, PodQuestions
from devwarden.proto.stubs import cri_pb2 as pb
from devwarden.workers.host.cri import Cri

_POD_UID = "io.kubernetes.pod.uid"
_NAME = "io.kubernetes.container.name"


def ask(path: str, questions: PodQuestions, seconds: float) -> PodAnswers | None:
    """Answer all the questions, or none if a call fails: a part proves nothing."""
    with closing(Cri(path)) as cri, suppress(grpc.RpcError, msgspec.MsgspecError):
        return _answers(cri, questions, seconds)
    return None


def _answers(cri: Cri, questions: PodQuestions, seconds: float) -> PodAnswers:
    # This holds container IDs, by pod UID and then by container name.
    containers: dict[str, dict[str, list[str]]] = {}
    listing = pb.ListContainersResponse.FromString(cri.call("ListContainers", b"", seconds))
    for container in listing.containers:
        if container.state != listing.EXITED:
            by_name = containers.setdefault(container.labels.get(_POD_UID, ""), {})
            by_name.setdefault(container.labels.get(_NAME, ""), []).append(container.id)
    ended = set(questions.ending) - containers.keys()
    if ended:
        # A pod has no container between two restarts, but it keeps its sandbox.
        pods = pb.ListPodSandboxResponse.FromString(cri.call("ListPodSandbox", b"", seconds))
        ended -= {pod.labels.get(_POD_UID, "") for pod in pods.items if pod.state == pods.READY}
    nodes = {
        uid: {name: _nodes(cri, ids, seconds) for name, ids in containers.get(uid, {}).items()}
        for uid in questions.renumbered
    }
    return PodAnswers(questions.serial, tuple(sorted(ended)), nodes)


def _nodes(cri: Cri, container_ids: Iterable[str], seconds: float) -> tuple[str, ...]:
    specs = (cri.container_spec(each, seconds) for each in container_ids)
    return tuple(sorted({device.path for spec in specs for device in spec.devices}))
