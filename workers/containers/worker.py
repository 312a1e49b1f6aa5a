"""The worker that puts the supervisor's questions to the container runtime."""

import os
import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from devwarden.proto.facts import Finding, PodAnswers, PodQuestions, RuntimeCdi, RuntimeSetup
from devwarden.proto.files.checkpoint import file_stamp
from devwarden.proto.jobs import RuntimeSpec
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import Kind, of_kind
from devwarden.workers.host import kubelet
from devwarden.workers.host.sockets import cri_sockets, first_listening
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.runtime.base import Worker, recall

# The runtime may be absent for this many deadlines unreported, since devwarden starts before it.
_GRACE = 6
# One call may take this many seconds.
_CALL_LIMIT = 3.0
# Grants may be waiting for a runtime's first answer, so it is asked again after this many seconds.
_SOON = 0.25
_FIX = "start it, or set [cdi] cri_socket"
_ENDPOINT = "--container-runtime-endpoint", "containerRuntimeEndpoint", ""

# A silent runtime may yet answer. Where it is absent, nothing will until a socket changes.
NoAnswer = Literal["silent", "absent"]


class Memo(Struct, frozen=True):
    """The runtime's last answer. This is a stored format, which was once the objection alone."""

    objection: str
    setup: RuntimeSetup | None = None


def _sockets(spec: RuntimeSpec, tree: Tree) -> tuple[str, ...]:
    """Return the CRI sockets to try. Of several runtimes, only the kubelet's own counts."""
    if spec.cri_socket or not tree.real:
        return cri_sockets(spec.cri_socket, tree.real)
    endpoint = kubelet.setting(tree, spec.kubelet_root, *_ENDPOINT)
    return cri_sockets(endpoint.removeprefix("unix://"), real_root=True)


def _ask_about_setup(
    sockets: tuple[str, ...], tree: Tree, cdi_dir: str, seconds: float
) -> Memo | NoAnswer:
    if not (path := first_listening(sockets)):
        # A runtime that restarts can leave its socket behind. Only root may use one.
        return "silent" if any(os.access(each, os.W_OK) for each in sockets) else "absent"
    import grpc  # It is imported this late so that a node without a runtime never loads it.

    from devwarden.workers.containers import config

    try:
        return Memo(*config.ask(path, tree, cdi_dir, seconds))
    except grpc.RpcError as error:
        # containerd listens with CRI disabled too, as Docker runs it.
        return "absent" if error.code() == grpc.StatusCode.UNIMPLEMENTED else "silent"
    except msgspec.MsgspecError:
        return "absent"


def _ask_about_pods(sockets: tuple[str, ...], questions: PodQuestions) -> PodAnswers | None:
    """Ask the runtime about the pods in question. Return None if no runtime answers."""
    if path := first_listening(sockets):
        from devwarden.workers.containers import pods

        return pods.ask(path, questions, _CALL_LIMIT)
    return None


def ask_once(spec: RuntimeSpec, tree: Tree) -> Memo | None:
    answer = _ask_about_setup(_sockets(spec, tree), tree, spec.cdi_dir, _CALL_LIMIT)
    return answer if isinstance(answer, Memo) else None


def finding(spec: RuntimeSpec, verdict: Memo | None) -> Finding:
    if verdict and not verdict.objection:
        return Finding("ok", "CDI", f"the container runtime acts on specs in {spec.cdi_dir}")
    why, fix = (verdict.objection, "") if verdict else ("no container runtime answers", _FIX)
    if not spec.needed_for:
        return Finding("ok", "CDI", f"grants carry plain device nodes: {why}")
    return Finding("error" if verdict else "warning", "CDI", f"{spec.needed_for}: {why}", fix)


class RuntimeWorker(Worker[RuntimeSpec]):
    """Asks for its setup when the runtime or the kubelet has restarted, and about pods on demand.

    While the runtime is down, its last answer on that holds, and nothing is said of any pod.
    """

    def __init__(self, host: Host, spec: RuntimeSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        self._verdict = Memo(memo) if isinstance(memo, str) else recall(memo, Memo)
        # The first device list waits for the first report, so that comes straight from the memo.
        self._from_memo = bool(self._verdict)
        self._sockets: tuple[str, ...] = ()
        self._found_for: object = None
        self._asked: object = None
        self._is_absent = False
        self._started = time.monotonic()

    def probe(self) -> Report:
        if self._from_memo:
            self._from_memo = False
            self.probe_within(0)
            return self._report(None)
        kubelet_socket = os.path.join(self.spec.plugin_dir, "kubelet.sock")
        if (inputs := (self.spec, file_stamp(kubelet_socket))) != self._found_for:
            self._found_for, self._sockets = inputs, _sockets(self.spec, self.tree)
        if (now := (self.spec, [file_stamp(path) for path in self._sockets])) != self._asked:
            self._ask(now)
        questions = self.fact(PodQuestions)
        if questions and (questions.ending or questions.renumbered):
            return self._report(_ask_about_pods(self._sockets, questions))
        return self._report(None)

    def _ask(self, inputs: object) -> None:
        # Until this returns, grants are made as if a runtime that has just come were still absent.
        seconds = _SOON if self._is_absent else _CALL_LIMIT
        answer = _ask_about_setup(self._sockets, self.tree, self.spec.cdi_dir, seconds)
        self._asked = None if answer == "silent" else inputs
        if isinstance(answer, Memo):
            self._verdict = answer
        is_known = bool(self._verdict and self._verdict.setup)
        self._is_absent = answer == "absent" and not is_known
        if answer == "silent" and not is_known:
            self.probe_within(_SOON)

    def _report(self, answers: PodAnswers | None) -> Report:
        verdict, needed_for = self._verdict, self.spec.needed_for
        overdue = time.monotonic() - self._started > _GRACE * self.host.deadline
        why = verdict.objection if verdict else f"no container runtime answers; {_FIX}" * overdue
        kind: Kind = "dra" if self.spec.serves_claims else "cdi"
        cdi = RuntimeCdi(verdict.objection) if verdict else None
        setup = verdict.setup if verdict else None
        if self._is_absent:
            setup = RuntimeSetup()  # This tells those who wait that there is no runtime.
        return Report(
            problems=of_kind(kind, [needed_for and why and f"{needed_for}: {why}"]),
            facts=tuple(filter(None, (cdi, setup, answers))),
            memo=verdict,
        )
