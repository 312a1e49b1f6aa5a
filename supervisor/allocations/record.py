"""This keeps the one record of who holds what. An allocation ends on evidence, never on silence.

Only `Allocations.apply` changes the record. A grant of the device plugin API has three sources:

- Our own answer to Allocate has the IDs at once, but no pod.
- The checkpoint has every allocation, through any restart. It keeps an ended pod's until the
  kubelet has noticed the end and then writes the file again.
- PodResources is up to date, and has the pods' names. But it leaves out init containers, and a
  kubelet that has restarted lists no pod of the API server's until it has reached that server.

A claim's allocations follow from the claim, whose end `claim_lifetime.py` decides.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import assert_never

from msgspec.structs import replace

from devwarden.proto.grouping import grouped
from devwarden.supervisor.allocations import events
from devwarden.supervisor.allocations.allocation import Allocation, Key, nodes_at_start
from devwarden.supervisor.allocations.claim import Claim
from devwarden.supervisor.allocations.claim_lifetime import remaining_claims
from devwarden.supervisor.allocations.states import Row, State

# PodResources may say nothing of a grant that it has never listed for this many seconds.
GRACE = 10.0
# This limit applies instead after a restart of a kubelet whose checkpoint cannot be seen.
GRACE_WITHOUT_CHECKPOINT = 60.0
# A starting kubelet admits a pod within this many seconds of listing it.
ADMISSION_TIME = 2.0
# While nothing can tell, a starting kubelet is taken to be admitting a pod for this long.
READMISSION_LIMIT = 30.0


class Allocations:
    """This class keeps every allocation that may still be held.

    It does no I/O, and events bring the time.
    """

    def __init__(
        self, grants: Iterable[Allocation], claims: Iterable[Claim], boot_id: str, now: float
    ) -> None:
        self.boot_id = boot_id
        # It rises whenever an allocation, a claim or `readmitting` changes.
        self.version = 0
        # The clock alone changes the record at this time.
        self.due = math.inf
        self._rows = {each.key: Row(each.in_boot(boot_id)) for each in grants}
        self._claims: dict[str, Claim] = {}
        self._kubelet = events.KubeletSeen("", now)
        self._started, self._answered_at = now, -math.inf
        # The checkpoint last had these entries. It is None until that has been read.
        self._checkpoint: set[Key] | None = None
        # It has, by resource and pod, the IDs that PodResources listed and the IDs of the pod's
        # grants, if those covered them all. Comparing thousands again would slow each admission.
        self._explained: dict[tuple[str, str], object] = {}
        for claim in claims:
            self._set_claim(claim.ref.uid, claim.in_boot(boot_id))

    @property
    def claims(self) -> Mapping[str, Claim]:
        """Return the claims by UID."""
        return self._claims

    @property
    def readmitting(self) -> set[Key]:
        """Return the allocations whose holder a restarted kubelet has yet to admit again."""
        return {key for key, row in self._rows.items() if row.readmitting}

    @property
    def needs_fresh_checkpoint(self) -> bool:
        in_doubt = self._in(State.UNLISTED, State.ENDED).values()
        return any(allocation.pod_uid for allocation in in_doubt)

    def everything(self) -> dict[Key, Allocation]:
        """Return every allocation that withholds hardware, through either API."""
        return self._in(State.HELD, State.UNLISTED, State.ENDED, State.CLAIMED)

    def grants(self) -> dict[Key, Allocation]:
        """Return those that were made through the device plugin API."""
        return self._in(State.HELD, State.UNLISTED, State.ENDED)

    def live(self) -> list[Allocation]:
        """Return the allocations whose holder is not known to have gone."""
        return list(self._in(State.HELD, State.UNLISTED, State.CLAIMED).values())

    def get(self, key: Key) -> Allocation:
        return self._rows[key].allocation

    @property
    def kubelet_has_started(self) -> bool:
        """Return whether one has started in this boot, whose clock begins at zero."""
        return bool(self._kubelet.identity) and self._kubelet.started >= 0

    def apply(self, event: events.Event) -> bool:
        """Take in one event, and return whether it has changed `version`."""
        before = self.version
        match event:
            case events.Allocated(allocation, time):
                self._grant(allocation, time)
            case events.KubeletSeen():
                self._note_kubelet(event)
            case events.CheckpointRead(entries):
                self._take_checkpoint({entry.key: entry for entry in entries})
            case events.PodsNamed(names):
                self._name_pods(names)
            case events.PodsListed(pods, asked):
                self._take_pods(pods, asked)
            case events.ContainersInspected(nodes):
                self._take_container_nodes(nodes)
            case events.SharesFound(key, shares, kind):
                self._set(key, replace(self.get(key), shares=shares, kind=kind))
            case events.CardsSeen():
                self._take_card_nodes(event)
            case events.TimePassed(now, in_use):
                self._release_ended(in_use)
                self._follow_readmission(now)
            case events.ClaimPrepared(claim):
                self._set_claim(claim.ref.uid, claim)
            case events.ClaimUnprepared(uid):
                if uid in self._claims:
                    self._set_claim(uid, replace(self._claims[uid], unprepared=True))
            case events.ClaimRenewed(uid, devices):
                self._set_claim(uid, self._claims[uid].with_devices(devices, self.boot_id))
            case events.ClaimUsersFound(uid, users):
                if uid in self._claims:
                    self._set_claim(uid, self._claims[uid].with_users(users))
            case events.KubeletClaimsRead():
                remaining = remaining_claims(self._claims, event, self.boot_id)
                for uid in self._claims | remaining:
                    self._set_claim(uid, remaining.get(uid))
            case _:
                assert_never(event)
        return self.version != before

    # Our own grants and the kubelet's restarts.

    def _grant(self, allocation: Allocation, now: float) -> None:
        boot, kubelet = self.boot_id, self._kubelet.identity
        new = replace(allocation, boot_id=boot, started_in=boot, admitted_by=kubelet)
        key = new.key
        if key not in self._rows or self.get(key) != new:
            for other_key, other in self._sharing_ids(new):
                if other.pod_uid:
                    # Its pod has ended, or is the new holder itself. The checkpoint will say which.
                    self._set(other_key, replace(other, admitted_by=kubelet))
                    self._rows[other_key].granted_at = now
                else:
                    self._set(other_key, other.without(new.id_set))
            self._set(key, new)
        row = self._rows[key]
        row.state, row.granted_at = State.HELD, now

    def _note_kubelet(self, kubelet: events.KubeletSeen) -> None:
        if kubelet.identity != self._kubelet.identity:
            self._kubelet = kubelet
            for row in self._rows.values():
                row.shown_at = None

    def _follow_readmission(self, now: float) -> None:
        self.due = math.inf
        for key in self.grants():
            row, end = self._rows[key], self._readmission_end(key, now)
            self.version += row.readmitting != (now < end)
            row.readmitting = now < end
            if row.readmitting:
                self.due = min(self.due, end)

    def _readmission_end(self, key: Key, now: float) -> float:
        row, kubelet = self._rows[key], self._kubelet
        allocation = row.allocation
        if kubelet.identity in ("", allocation.admitted_by):
            return -math.inf
        if row.shown_at is not None:
            if row.readmitting and now < row.shown_at + ADMISSION_TIME:
                return row.shown_at + ADMISSION_TIME
            row.shown_at = None
            self._set(key, replace(allocation, admitted_by=kubelet.identity, boot_id=self.boot_id))
            return -math.inf
        if allocation.boot_id != self.boot_id:
            return -math.inf
        # While PodResources answers without a pod that it would show, the kubelet still waits.
        can_tell = allocation.pod and self._answered_at > kubelet.started
        return (self._answered_at if can_tell else kubelet.started) + READMISSION_LIMIT

    # The checkpoint.

    def _take_checkpoint(self, found: Mapping[Key, Allocation]) -> None:
        self._checkpoint = set(found)
        for key, row in list(self._rows.items()):
            if row.allocation.pod_uid and key not in found:
                if row.state is State.RELEASED:
                    del self._rows[key]
                elif row.state is not State.CLAIMED:
                    row.state = State.ENDED
        for key, entry in found.items():
            if key not in self._rows or not self.get(key).is_grant_of(entry):
                self._adopt(key, entry)
        podless = [key for key, each in self.grants().items() if not each.pod_uid]
        for key, entry in found.items() if podless else ():
            # A static pod that is made again has the same UID, and may get the same IDs.
            ours = self._rows.get(replace(entry, pod_uid="").key)
            if ours and not ours.allocation.inferred and ours.allocation.shares == entry.shares:
                self._adopt(key, entry)

    def _adopt(self, key: Key, entry: Allocation) -> None:
        """Let a new entry of the checkpoint take over from what we knew of its IDs."""
        ids, granted_at = entry.id_set, None
        for old_key, old in self._sharing_ids(entry):
            if old.pod_uid:
                if old.pod_uid == entry.pod_uid and not entry.admitted_by:
                    # One grant of ours stands for all of a pod's containers that have these IDs.
                    entry = replace(entry, admitted_by=old.admitted_by)
                continue
            entry = replace(
                entry.with_shares_of(old) if entry.inferred else entry,
                pod=old.pod,
                boot_id=old.boot_id or entry.boot_id,
                admitted_by=old.admitted_by,
                started_with=old.started_with,
                started_in=old.started_in,
            )
            if self._rows[old_key].granted_at > -math.inf:
                granted_at = self._rows[old_key].granted_at
            self._set(old_key, old.without(ids))
        row = self._hold(key, entry.in_boot(self.boot_id))
        if granted_at is not None:
            row.granted_at = granted_at

    # PodResources.

    def _name_pods(self, names: Mapping[str, str]) -> None:
        for key, allocation in self.grants().items():
            if not allocation.pod and (name := names.get(allocation.pod_uid)):
                self._set(key, replace(allocation, pod=name))

    def _take_pods(self, pods: events.PodList, asked: float) -> None:
        self._answered_at = asked
        for key, old in self._in(State.RELEASED).items():
            if old.pod and _listed_under(old, pods):
                self._hold(key, old)
        # An answer that was asked for before a grant says nothing of that grant.
        rows = {key: self._rows[key] for key in self.grants()}
        rows = {key: row for key, row in rows.items() if row.granted_at <= asked}
        listed = {key for key in rows if self._note_listing(key, pods)}
        self._name_pods({a.pod_uid: a.pod for a in self.grants().values() if a.pod_uid and a.pod})
        for key, row in rows.items():
            allocation = row.allocation
            if key not in listed and self._has_gone(row, pods, asked):
                row.state = State.ENDED
            elif row.state is not State.ENDED:
                is_unlisted = allocation.pod_uid and key not in listed
                row.state = State.UNLISTED if is_unlisted else State.HELD
            shown = key in listed or (allocation.pod_uid and allocation.pod in pods.names)
            if shown and row.shown_at is None and allocation.admitted_by != self._kubelet.identity:
                row.shown_at = asked
        self._add_unknown(pods)

    def _note_listing(self, key: Key, pods: events.PodList) -> bool:
        allocation = self.get(key)
        if pod := _listed_under(allocation, pods):
            self._set(key, replace(allocation, pod=pod, listed_by=self._kubelet.identity))
        return bool(pod)

    def _has_gone(self, row: Row, pods: events.PodList, asked: float) -> bool:
        """Return whether an answer that leaves the allocation out proves its holder gone."""
        allocation, kubelet = row.allocation, self._kubelet
        if allocation.listed_by == kubelet.identity:
            return True
        admitted = allocation.admitted_by == kubelet.identity
        waited = asked - max(row.granted_at, self._started)
        if allocation.pod_uid and allocation.pod:
            return admitted and allocation.pod not in pods.names
        if allocation.pod_uid:
            return admitted and not pods.names and waited >= GRACE
        if admitted:
            return waited >= GRACE
        # The kubelet has restarted. It would have this in its checkpoint, if we could see one.
        waited = min(waited, asked - kubelet.started)
        return waited >= (GRACE_WITHOUT_CHECKPOINT if self._checkpoint is None else GRACE)

    def _add_unknown(self, pods: events.PodList) -> None:
        """Add what only PodResources knows, as when the checkpoint cannot be read."""
        known, kubelet = self._in(State.HELD, State.UNLISTED).values(), self._kubelet.identity
        own = grouped(known, lambda each: (each.resource, each.pod))
        last, self._explained = self._explained, {}
        for resource, by_pod in pods.ids.items():
            for pod, ids in by_pod.items():
                inputs = ids, [each.ids for each in own.get((resource, pod), ())]
                if last.get((resource, pod)) == inputs or not ids.difference(*inputs[1]):
                    self._explained[resource, pod] = inputs
                elif rest := ids.difference(*(a.id_set for a in known if a.resource == resource)):
                    new = Allocation(resource, tuple(sorted(rest)), pod=pod, inferred=True)
                    new = replace(new, boot_id=self.boot_id, admitted_by=kubelet, listed_by=kubelet)
                    self._hold(new.key, new)

    # Device nodes, and the hardware that containers run on.

    def _take_card_nodes(self, seen: events.CardsSeen) -> None:
        allocation, boot = self.get(seen.key), self.boot_id
        admitted = allocation.boot_id == boot
        # The kubelet can start a pod again long before it says so.
        if allocation.api == "dra" or not (admitted or self.kubelet_has_started):
            return
        if admitted and seen.is_valid:
            allocation = replace(allocation, rebooted=False)
        if allocation.cdi_names and self.get(seen.key).cards and allocation.started_in != boot:
            allocation = replace(allocation, start_unseen=True, started_in=boot)
        if seen.nodes and (allocation.cdi_names or not allocation.fixed_nodes):
            nodes = tuple(sorted(seen.nodes.union(allocation.started_with)))
            allocation = replace(allocation, started_with=nodes, started_in=boot)
        self._set(seen.key, allocation)

    def _take_container_nodes(self, by_pod: Mapping[str, Mapping[str, Collection[str]]]) -> None:
        asked = [each for each in self.everything().values() if each.pod_uid in by_pod]
        for key, old in self.grants().items():
            # The runtime shows the nodes that came through CDI, but not those that a hook added.
            if old.pod_uid in by_pod and (old.cdi_names or old.grant.cdi):
                nodes = old.started_with
                if containers := by_pod[old.pod_uid]:
                    beside = [a for a in asked if (a.pod_uid, a.container) == key[1:]]
                    nodes = nodes_at_start(old, beside, set(containers.get(old.container, ())))
                self._set(key, replace(old, started_with=nodes, start_unseen=False))
        for uid, claim in list(self._claims.items()):
            if claim.pod_uids and all(by_pod.get(pod) for pod in claim.pod_uids):
                self._set_claim(uid, claim.with_only_nodes(by_pod))

    def _release_ended(self, in_use: Collection[str]) -> None:
        def unexplained(by: Iterable[Allocation]) -> set[str]:
            return set(in_use).difference(*(each.hardware for each in by if each.pod_uid))

        if not (ended := self._in(State.ENDED)):
            return
        # Hardware in use keeps an allocation, unless another allocation's container uses it.
        by_live, by_any = unexplained(self.live()), unexplained(self.everything().values())
        for key, allocation in ended.items():
            if (by_live if allocation.pod_uid else by_any).isdisjoint(allocation.hardware):
                self._set(key, None)
                if key in (self._checkpoint or ()):
                    self._rows[key] = Row(allocation, State.RELEASED)

    # The rows.

    def _in(self, *states: State) -> dict[Key, Allocation]:
        return {key: row.allocation for key, row in self._rows.items() if row.state in states}

    def _sharing_ids(self, new: Allocation) -> list[tuple[Key, Allocation]]:
        return [(key, each) for key, each in self.grants().items() if each.shares_ids_with(new)]

    def _hold(self, key: Key, allocation: Allocation) -> Row:
        """Set the allocation, and make it HELD whatever state it was in."""
        self._set(key, allocation)
        row = self._rows[key]
        self.version += row.state is State.RELEASED
        row.state = State.HELD
        return row

    def _set(self, key: Key, allocation: Allocation | None) -> None:
        row = self._rows.get(key)
        if allocation == (row.allocation if row else None):
            return
        self.version += 1
        if not allocation:
            del self._rows[key]
        elif row:
            row.allocation = allocation
        else:
            self._rows[key] = Row(allocation)

    def _set_claim(self, uid: str, claim: Claim | None) -> None:
        if claim == (old := self._claims.get(uid)):
            return
        self.version += 1
        for key in old.allocations(self.boot_id) if old else ():
            del self._rows[key]
        if claim:
            self._claims[uid] = claim
            for key, allocation in claim.allocations(self.boot_id).items():
                self._rows[key] = Row(allocation, State.CLAIMED)
        else:
            del self._claims[uid]


def _listed_under(allocation: Allocation, pods: events.PodList) -> str:
    """Return the pod under which PodResources has the allocation, or ""."""
    by_pod = pods.ids.get(allocation.resource, {})
    if allocation.pod:
        listed = by_pod.get(allocation.pod, frozenset())
        return "" if allocation.id_set.isdisjoint(listed) else allocation.pod
    for pod, ids in reversed(by_pod.items()):
        if not ids.isdisjoint(allocation.ids[:1]):
            return pod
    # Where several pods have some of its IDs, the last pod to list the lowest of them is taken.
    common = {pod: ids & allocation.id_set for pod, ids in reversed(by_pod.items())}
    return min(filter(common.get, common), key=lambda pod: min(common[pod]), default="")
