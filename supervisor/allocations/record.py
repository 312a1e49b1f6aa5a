"""The one record of who holds what. An allocation ends on evidence, never on silence.

Three sources feed it: our own grants, the kubelet's checkpoint, and its PodResources API.

- The checkpoint has every allocation, through any restart. It keeps an ended pod's until the
  kubelet has noticed the end and then writes the file again.
- PodResources is up to date, and has the pods' names. But it leaves out init containers, and a
  kubelet that has restarted lists no pod of the API server's until it has reached that server.

Claims are in it too. The kubelet says when one ends, so nothing of that applies to them.
"""

import math
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from devwarden.supervisor.allocations.allocation import Allocation, nodes_at_start
from devwarden.supervisor.allocations.claim import Claim

# Seconds for which PodResources may say nothing of a grant that it has never listed.
GRACE = 10.0
# The same after a restart of a kubelet that shows no checkpoint to settle the matter.
GRACE_WITHOUT_CHECKPOINT = 60.0
# A starting kubelet lists a pod just before it admits it.
ADMISSION_TIME = 2.0
# How long a starting kubelet is taken to be admitting a pod while nothing can tell.
READMISSION_LIMIT = 30.0

# Resource, pod UID and container. Without a UID, the last part tells the IDs.
Key = tuple[str, str, str]


class PodList(Struct, frozen=True):
    """One answer of PodResources. Pods go by "namespace/name"."""

    names: frozenset[str] = frozenset()
    # By resource and ID.
    holders: dict[str, dict[str, str]] = {}


def _key(allocation: Allocation) -> Key:
    if allocation.pod_uid:
        return allocation.resource, allocation.pod_uid, allocation.container
    ids = allocation.ids or (allocation.pod, *(share.key for share in allocation.shares))
    return allocation.resource, "", ",".join(ids)


class Allocations:
    """Every allocation that may still be held. It does no I/O, and the time is handed in."""

    def __init__(self, stored: Iterable[Allocation], boot_id: str, now: float) -> None:
        # Those of the device plugin API.
        self.by_key = {_key(allocation): allocation.in_boot(boot_id) for allocation in stored}
        # By UID, and the allocations that each is made of.
        self.claims: dict[str, Claim] = {}
        self._claimed: dict[str, dict[Key, Allocation]] = {}
        # Those that a kubelet which has restarted in this boot has yet to admit again.
        self.readmitting: frozenset[Key] = frozenset()
        # Rises with every change of any of those.
        self.version = 0
        self.boot_id = boot_id
        # What tells the running kubelet from any other, and since when it has run.
        self._kubelet, self._kubelet_since = "", now
        self._started, self._answered_at = now, -math.inf
        # The keys in the checkpoint. None until one has been read.
        self._checkpointed: set[Key] | None = None
        self._granted_at: dict[Key, float] = {}
        # When PodResources first showed the holder, under a kubelet that had not admitted it yet.
        self._shown_at: dict[Key, float] = {}
        # Those that PodResources left out of its last answer, and that only the checkpoint can end.
        self._unlisted: set[Key] = set()
        # Those whose holder has gone, but whose hardware a container still runs on.
        self._ended: set[Key] = set()
        # Those that have ended, and that the checkpoint still has.
        self._released: dict[Key, Allocation] = {}

    @property
    def needs_fresh_checkpoint(self) -> bool:
        return not self._unlisted.isdisjoint(self.by_key)

    @property
    def kubelet_has_started(self) -> bool:
        """Whether one has in this boot, whose clock starts at zero. Its socket outlives a boot."""
        return bool(self._kubelet) and self._kubelet_since >= 0

    def everything(self) -> dict[Key, Allocation]:
        """Through either API."""
        of_claims = (pair for each in self._claimed.values() for pair in each.items())
        return self.by_key | dict(of_claims)

    def live(self) -> list[Allocation]:
        """Without those whose holder is known to have gone."""
        return [each for key, each in self.everything().items() if key not in self._ended]

    def load_claims(self, stored: Iterable[Claim]) -> None:
        for claim in stored:
            self.set_claim(claim.ref.uid, claim.in_boot(self.boot_id))

    def set_claim(self, uid: str, claim: Claim | None) -> None:
        if claim == self.claims.get(uid):
            return
        self.version += 1
        if claim:
            self.claims[uid] = claim
            self._claimed[uid] = {
                (each.resource, each.pod_uid, f"{each.container}/{uid}"): each
                for each in claim.allocations(self.boot_id)
            }
        else:
            del self.claims[uid], self._claimed[uid]

    def grant(self, allocation: Allocation, now: float) -> None:
        """We have just answered an Allocate. Its IDs are sorted."""
        boot = self.boot_id
        new = replace(allocation, boot_id=boot, started_in=boot, admitted_by=self._kubelet)
        key = _key(new)
        if self.by_key.get(key) != new:
            ids = set(new.ids)
            for other_key, other in self._sharing_ids(new.resource, ids):
                if not other.pod_uid:
                    self._set(other_key, other.without(ids))
                else:
                    # Its pod has ended, or is the new holder itself. The checkpoint will say which.
                    self._set(other_key, replace(other, admitted_by=self._kubelet))
                    self._granted_at[other_key] = now
            self._set(key, new)
        self._granted_at[key] = now
        self._ended.discard(key)

    def set_kubelet(self, identity: str, since: float) -> None:
        if identity != self._kubelet:
            self._kubelet, self._kubelet_since = identity, since
            self._shown_at.clear()

    def take_checkpoint(self, entries: Iterable[Allocation]) -> None:
        """The checkpoint has been read. One that is missing or broken is no news at all."""
        found = {_key(entry): entry for entry in entries}
        self._checkpointed = set(found)
        self._released = {key: old for key, old in self._released.items() if key in found}
        self._ended.update(key for key in self.by_key if key[1] and key not in found)
        for key, entry in found.items():
            known = self.by_key.get(key) or self._released.get(key)
            if not known or not known.is_grant_of(entry):
                self._adopt(key, entry)
        for key, entry in found.items():
            # A static pod that is made again has the same UID, and may get the same IDs.
            granted = self.by_key.get(_key(replace(entry, pod_uid="")))
            if granted and not granted.inferred and granted.shares == entry.shares:
                self._adopt(key, entry)
        # A hold of version 1 on slots stands for all of its device's entries.
        for key, old in list(self.by_key.items()):
            entries = (e for e in found.values() if e.resource == old.resource)
            if not old.ids and any(old.among(entry.ids) for entry in entries):
                self._set(key, None)

    def name_pods(self, names: Mapping[str, str]) -> None:
        """`names` has "namespace/name" by pod UID."""
        for key, allocation in list(self.by_key.items()):
            if not allocation.pod and (name := names.get(allocation.pod_uid)):
                self._set(key, replace(allocation, pod=name))

    def take_pods(self, pods: PodList, asked: float) -> None:
        """The present kubelet has answered a question that was put to it at the time `asked`."""
        self._answered_at = asked
        for key, old in list(self._released.items()):
            if old.pod and self._listed_as(old, pods):
                self._set(key, self._released.pop(key))
        keys = [key for key in self.by_key if self._granted_at.get(key, -math.inf) <= asked]
        listed = {key for key in keys if self._note_listing(key, pods)}
        self.name_pods({a.pod_uid: a.pod for a in self.by_key.values() if a.pod_uid and a.pod})
        self._unlisted = {key for key in keys if key[1] and key not in listed}
        for key in keys:
            allocation = self.by_key[key]
            if key not in listed and self._has_gone(key, pods, asked):
                self._ended.add(key)
            shown = key in listed or (allocation.pod_uid and allocation.pod in pods.names)
            if shown and allocation.admitted_by != self._kubelet:
                self._shown_at.setdefault(key, asked)
        self._add_unknown(pods)

    def update(self, key: Key, allocation: Allocation) -> None:
        """For whoever has worked out more of an allocation's shares."""
        self._set(key, allocation)

    def take_nodes(self, by_pod: Mapping[str, Mapping[str, Collection[str]]]) -> None:
        """Take in the nodes that some pods really have, by pod UID and container name."""
        asked = [each for each in self.everything().values() if each.pod_uid in by_pod]
        for key, old in list(self.by_key.items()):
            # The runtime shows the nodes that came through CDI, but not those that a hook added.
            if old.pod_uid in by_pod and (old.cdi_names or old.grant.cdi):
                nodes = old.started_with
                if containers := by_pod[old.pod_uid]:
                    beside = [a for a in asked if (a.pod_uid, a.container) == key[1:]]
                    nodes = nodes_at_start(old, beside, set(containers.get(old.container, ())))
                self._set(key, replace(old, started_with=nodes, start_unseen=False))
        for uid, claim in list(self.claims.items()):
            if claim.pod_uids and all(by_pod.get(pod) for pod in claim.pod_uids):
                self.set_claim(uid, claim.with_only_nodes(by_pod))

    def advance(self, in_use: Collection[str], now: float) -> float:
        """End what has ended, and say who is being admitted again. Return when to call next.

        `in_use` is the hardware that containers run on, whatever the kubelet says.
        """
        if self._ended:
            self._remove_ended(in_use)
        ends = {key: self._readmission_end(key, now) for key in list(self.by_key)}
        readmitting = frozenset(key for key, end in ends.items() if now < end)
        if readmitting != self.readmitting:
            self.readmitting, self.version = readmitting, self.version + 1
        return min((ends[key] for key in readmitting), default=math.inf)

    def _readmission_end(self, key: Key, now: float) -> float:
        allocation = self.by_key[key]
        if allocation.admitted_by == self._kubelet or not self._kubelet:
            return -math.inf
        if key in self._shown_at:
            if key in self.readmitting and now < self._shown_at[key] + ADMISSION_TIME:
                return self._shown_at[key] + ADMISSION_TIME
            del self._shown_at[key]
            self._set(key, replace(allocation, admitted_by=self._kubelet, boot_id=self.boot_id))
            return -math.inf
        if allocation.boot_id != self.boot_id:
            return -math.inf
        # While PodResources answers without a pod that it would show, the kubelet still waits.
        can_tell = allocation.pod and self._answered_at > self._kubelet_since
        return (self._answered_at if can_tell else self._kubelet_since) + READMISSION_LIMIT

    def _remove_ended(self, in_use: Collection[str]) -> None:
        def unexplained(by: Iterable[Allocation]) -> set[str]:
            return set(in_use).difference(*(each.hardware for each in by if each.pod_uid))

        # Hardware in use keeps an allocation, unless it is that of another one's container.
        by_live = unexplained(self.live())
        by_any = unexplained(self.everything().values())
        for key in list(self._ended):
            if (by_live if key[1] else by_any).isdisjoint(self.by_key[key].hardware):
                if key in (self._checkpointed or ()):
                    self._released[key] = self.by_key[key]
                self._set(key, None)

    def _sharing_ids(self, resource: str, ids: Collection[str]) -> list[tuple[Key, Allocation]]:
        return [(k, a) for k, a in self.by_key.items() if k[0] == resource and a.among(ids)]

    def _adopt(self, key: Key, entry: Allocation) -> None:
        """A new entry of the checkpoint takes over from what we knew of its IDs without a UID."""
        ids = set(entry.ids)
        for old_key, old in self._sharing_ids(entry.resource, ids):
            if old.pod_uid:
                if old.pod_uid == entry.pod_uid and not entry.admitted_by:
                    # One grant of ours stands for all of a pod's containers that have these IDs.
                    entry = replace(entry, admitted_by=old.admitted_by)
                continue
            entry = replace(
                entry.with_shares_of(old) if entry.inferred else entry,
                # Version 1 did not store which of a device's pods had which slot.
                pod=old.pod if old.ids else "",
                boot_id=old.boot_id or entry.boot_id,
                admitted_by=old.admitted_by,
                started_with=old.started_with,
                started_in=old.started_in,
            )
            if old_key in self._granted_at:
                self._granted_at[key] = self._granted_at[old_key]
            if old.ids:
                self._set(old_key, old.without(ids))
        self._released.pop(key, None)
        self._ended.discard(key)
        self._set(key, entry.in_boot(self.boot_id))

    def _listed_as(self, allocation: Allocation, pods: PodList) -> tuple[str, list[str]] | None:
        """The pod under which PodResources has the allocation, and with which IDs."""
        holders = pods.holders.get(allocation.resource, {})
        ids = [i for i in allocation.among(holders) if allocation.pod in ("", holders[i])]
        if not ids:
            return None
        return holders[ids[0]], [each for each in ids if holders[each] == holders[ids[0]]]

    def _note_listing(self, key: Key, pods: PodList) -> bool:
        allocation = self.by_key[key]
        if found := self._listed_as(allocation, pods):
            pod, ids = found
            ids = list(allocation.ids) or sorted(ids)
            self._set(key, replace(allocation, pod=pod, ids=tuple(ids), listed_by=self._kubelet))
        return bool(found)

    def _has_gone(self, key: Key, pods: PodList, asked: float) -> bool:
        """Whether an answer that leaves the allocation out proves that its holder has gone."""
        allocation = self.by_key[key]
        if allocation.listed_by == self._kubelet:
            return True
        admitted = allocation.admitted_by == self._kubelet
        waited = asked - self._granted_at.get(key, self._started)
        if allocation.pod_uid and allocation.pod:
            return admitted and allocation.pod not in pods.names
        if allocation.pod_uid:
            return admitted and not pods.names and waited >= GRACE
        if admitted:
            return waited >= GRACE
        # The kubelet has restarted. It would have this in its checkpoint, if we could see one.
        waited = min(waited, asked - self._kubelet_since)
        return waited >= (GRACE_WITHOUT_CHECKPOINT if self._checkpointed is None else GRACE)

    def _add_unknown(self, pods: PodList) -> None:
        """What PodResources alone knows, as when the checkpoint cannot be read."""
        known: dict[str, set[str]] = {}
        for key, allocation in self.by_key.items():
            if key not in self._ended:
                known.setdefault(allocation.resource, set()).update(allocation.ids)
        for resource, holders in pods.holders.items():
            by_pod: dict[str, list[str]] = {}
            for device_id in sorted(holders.keys() - known.get(resource, ())):
                by_pod.setdefault(holders[device_id], []).append(device_id)
            for pod, ids in by_pod.items():
                new = Allocation(resource, tuple(ids), pod=pod, inferred=True, boot_id=self.boot_id)
                self._ended.discard(_key(new))
                self._set(
                    _key(new), replace(new, admitted_by=self._kubelet, listed_by=self._kubelet)
                )

    def _set(self, key: Key, allocation: Allocation | None) -> None:
        if allocation == self.by_key.get(key):
            return
        self.version += 1
        if allocation:
            self.by_key[key] = allocation
        else:
            del self.by_key[key]
            self._granted_at.pop(key, None)
            self._shown_at.pop(key, None)
            self._ended.discard(key)
