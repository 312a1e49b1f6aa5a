"""This module asks the container runtime what the kubelet cannot say of a pod."""

from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from devwarden.proto.facts import PodAnswers, PodQuestions, RuntimeCdi
from devwarden.proto.jobs import CONTAINER_RUNTIME
from devwarden.supervisor.allocations.events import ContainersInspected
from devwarden.supervisor.inventory.renumbering import Renumbering
from devwarden.supervisor.processes.unit_tree import UnitTree


class RuntimeEvidence(Struct):
    """Nothing follows from silence: only an answer ends a claim or frees a node."""

    _units: UnitTree
    _renumbering: Renumbering
    # It returns the UIDs of the pods that keep a claim only while they run.
    _ending_pods: Callable[[], Collection[str]]
    _questions: PodQuestions = PodQuestions(0, (), {})
    _taken: PodAnswers | None = None

    def has_cdi(self) -> bool | None:
        """Return whether it is known to act on CDI names, or None while it is first asked."""
        if verdict := self._units.fact(RuntimeCdi):
            return not verdict.objection
        worker = self._units.workers.get(CONTAINER_RUNTIME)
        return None if worker and not (worker.settled or worker.report) else False

    def facts(self, topics: set[str]) -> Iterator[PodQuestions]:
        """Yield the questions for the runtime's worker, under a new serial if they have changed."""
        if PodQuestions.topic_of() in topics:
            last = self._questions
            wanted = tuple(sorted(self._ending_pods())), dict(self._renumbering.former_nodes)
            if wanted != (last.ending, last.renumbered):
                self._questions = PodQuestions(last.serial + 1, *wanted)
            yield self._questions

    def new_answers(self) -> ContainersInspected | None:
        answers = self._units.fact(PodAnswers)
        # An answer to an earlier question may be older than the last change of the nodes.
        if not answers or answers == self._taken or answers.serial != self._questions.serial:
            return None
        self._taken = answers
        return ContainersInspected(answers.nodes)
