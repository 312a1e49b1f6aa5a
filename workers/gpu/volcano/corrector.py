"""Keeps the annotations, by which the scheduler counts, true to the record of allocations."""

import asyncio
from collections.abc import Iterable

from devwarden.proto.facts import AllocationSummary
from devwarden.workers.gpu.volcano import annotations, cards, pods
from devwarden.workers.gpu.volcano.pods import INDEX, Gpus, Pod
from devwarden.workers.kube.apiserver import ApiTrouble
from devwarden.workers.kube.controller import Context, Controller

# A grant is a pod's UID, a container's name, and the indices of its cards.
_Grant = tuple[str, str, frozenset[int]]


class Corrector(Controller):
    """Checks the pods whenever the record shows a grant that their annotations may not match.

    After a start it knows of no grant, and so it checks all of them once.

    A pod that took another's place swaps cards with it, and both are patched together. With half a
    swap written, the scheduler would see room that is not there, and send more pods.
    """

    purpose = "cannot correct the annotations of Volcano's pods"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gpus: Gpus | None = None
        self._holdings: list[AllocationSummary] = []
        self._grants: set[_Grant] = set()
        # The annotations are known to agree with these grants.
        self._annotated: set[_Grant] = set()

    def show(self, gpus: Gpus, holdings: Iterable[AllocationSummary]) -> None:
        self._gpus = gpus
        self._holdings = [h for h in holdings if h.resource == gpus.resource and h.pod_uid]
        grants = {(h.pod_uid, h.container, frozenset(gpus.indices(h))) for h in self._holdings}
        if grants != self._grants:
            self._grants = grants
            self.trigger()

    def expect(self, pod: Pod | None, present: Iterable[Pod]) -> None:
        """Note the pod that has just been annotated with its cards, if any, and check the rest."""
        self._annotated &= self._grants
        if pod:
            self._annotated |= {(pod.uid, c.name, frozenset(c.cards)) for c in pod.containers}
        if edited := {each.uid for each in present if annotations.correction(each)}:
            self._annotated = {grant for grant in self._annotated if grant[0] not in edited}
            self.trigger()

    async def sync(self) -> None:
        gpus, holdings, grants = self._gpus, self._holdings, self._grants
        if not gpus or grants <= self._annotated:
            return
        present = pods.read(await self.api.pods(), holdings, gpus)
        wrong = [(pod, changes) for pod in present if (changes := annotations.correction(pod))]
        moves = cards.moves(present, gpus) if wrong else []
        wrong += [(pod, {INDEX: ",".join(map(str, chosen))}) for pod, chosen in moves]
        patches = (self.api.annotate_pod(p.namespace, p.name, p.uid, notes) for p, notes in wrong)
        errors = await asyncio.gather(*patches, return_exceptions=True)
        # A pod that was moved may have been served meanwhile, so its grant is looked at again.
        moved = {pod.uid for pod, _ in moves}
        self._annotated = {grant for grant in self._annotated if grant[0] not in moved}
        for error in errors:
            if error and not (isinstance(error, ApiTrouble) and error.code == 404):
                raise error
        self._annotated |= grants
