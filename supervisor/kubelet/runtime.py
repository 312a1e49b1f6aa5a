"""Asks the container runtime what the kubelet cannot say of a pod, and takes in its answers."""

from collections.abc import Collection, Mapping

from devwarden.proto.facts import PodAnswers, PodQuestions, RuntimeCdi
from devwarden.proto.jobs import CONTAINER_RUNTIME
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.processes.unit_tree import UnitTree


class RuntimeEvidence:
    """Nothing follows from silence: only an answer ends a claim or frees a node."""

    def __init__(self, allocations: Allocations, units: UnitTree) -> None:
        self._units = units
        self._allocations = allocations
        self._questions = PodQuestions(0, (), {})
        self._taken: PodAnswers | None = None

    def has_cdi(self) -> bool | None:
        """Return whether it is known to act on CDI names, or None while it is first asked."""
        if verdict := self._units.fact(RuntimeCdi):
            return not verdict.objection
        worker = self._units.workers.get(CONTAINER_RUNTIME)
        return None if worker and not (worker.settled or worker.report) else False

    def questions(
        self, ending: Collection[str], renumbered: Mapping[str, tuple[str, ...]]
    ) -> PodQuestions:
        """Return the fact for the runtime's worker, under a new serial if it has changed."""
        last, wanted = self._questions, (tuple(sorted(ending)), dict(renumbered))
        if wanted != (last.ending, last.renumbered):
            self._questions = PodQuestions(last.serial + 1, *wanted)
        return self._questions

    def take_answers(self) -> bool:
        """Note which nodes the containers really have. Return whether that was news."""
        version, answers = self._allocations.version, self._units.fact(PodAnswers)
        # An answer to an earlier question may be older than the last change of the nodes.
        if answers and answers != self._taken and answers.serial == self._questions.serial:
            self._taken = answers
            self._allocations.take_nodes(answers.nodes)
        return self._allocations.version != version
