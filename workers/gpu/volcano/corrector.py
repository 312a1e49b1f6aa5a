"""Keeps the annotations, by which the scheduler counts, true to the record of allocations."""

from collections.abc import Iterable

from devwarden.proto.facts import Holding
from devwarden.workers.gpu.volcano import annotations, pods
from devwarden.workers.gpu.volcano.pods import Gpus, Pod
from devwarden.workers.kube.apiserver import ApiTrouble
from devwarden.workers.kube.duty import Context, Duty

# A pod's UID, a container's name, and the indices of its cards.
_Grant = tuple[str, str, frozenset[int]]


class Corrector(Duty):
    """Looks at the pods whenever the record shows a grant that went elsewhere than it was meant to.

    After a start it knows of no grant, and so it looks once at all of them.
    """

    purpose = "cannot correct the annotations of Volcano's pods"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gpus: Gpus | None = None
        self._holdings: list[Holding] = []
        self._grants: set[_Grant] = set()
        # Those that the annotations are known to agree with.
        self._annotated: set[_Grant] = set()

    def show(self, gpus: Gpus, holdings: Iterable[Holding]) -> None:
        self._gpus = gpus
        self._holdings = [h for h in holdings if h.resource == gpus.resource and h.pod_uid]
        grants = {(h.pod_uid, h.container, frozenset(gpus.indices(h))) for h in self._holdings}
        if grants != self._grants:
            self._grants = grants
            self.poke()

    def expect(self, pod: Pod, present: Iterable[Pod]) -> None:
        """Note that a pod has been annotated with its cards, and what the other pods were like."""
        self._annotated &= self._grants
        self._annotated |= {(pod.uid, c.name, frozenset(c.cards)) for c in pod.containers}
        if edited := {each.uid for each in present if annotations.correction(each)}:
            self._annotated = {grant for grant in self._annotated if grant[0] not in edited}
            self.poke()

    async def sync(self) -> None:
        gpus, holdings, grants = self._gpus, self._holdings, self._grants
        if not gpus or grants <= self._annotated:
            return
        for pod in pods.read(await self.api.pods(), holdings, gpus):
            if changes := annotations.correction(pod):
                try:
                    await self.api.annotate_pod(pod.namespace, pod.name, pod.uid, changes)
                except ApiTrouble as trouble:
                    if trouble.code != 404:
                        raise
        self._annotated |= grants
