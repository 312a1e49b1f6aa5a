"""One static pod's life: when it is published, replaced by an edit, and tried again."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.facts import Wish
from devwarden.proto.status import PodState, StaticPodStatus
from devwarden.workers.static_pods import trial
from devwarden.workers.static_pods.empty_dirs import Run
from devwarden.workers.static_pods.kubelet import KubeletPod
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.published import TRIAL, Published, file_name
from devwarden.workers.static_pods.supply import Devices, Supply

# Seconds before a rejected pod is tried again. They double with each rejection.
FIRST_RETRY, LONGEST_RETRY = 5.0, 300.0
# Seconds for the kubelet to take a file. One whose event it has missed, it finds within 20.
TAKE_LIMIT = 30.0
# Seconds after which a pod that an edit has not replaced is taken to be unchanged by it.
UNCHANGED_AFTER = 5.0
# Seconds that a pod waits for the devices of its last run to be freed, before it is tried anyway.
RELEASE_LIMIT = 30.0
NOT_TAKEN = "the kubelet does not take it; `journalctl -u kubelet` says why"


class Kept(Struct, frozen=True, omit_defaults=True):
    """What is remembered of one pod, through reboots. This is a stored format."""

    # The last manifest that the kubelet took, and a newer valid one.
    proven: Manifest | None = None
    edit: Manifest | None = None
    # The kubelet has been shown the edit, and has not taken it.
    refused: bool = False
    # Numbers its files.
    serial: int = 0
    # The devices that it last had: in all, and by container.
    devices: Devices = {}
    by_container: dict[str, Devices] = {}
    # The boot and the UID in which it ran to its end, so that it is not run again.
    ended: str = ""


class World(NamedTuple):
    """What a pod's next step depends on."""

    now: float
    boot_id: str
    folder: Published
    # The kubelet's static pods, and since when it has been answering. None: it does not.
    pods: Mapping[str, KubeletPod] | None
    answering_since: float
    # The kubelet runs, and yet cannot be asked.
    blind: bool
    supply: Supply
    # Seconds that a pod waits for the devices that it had, while it could run on others.
    patience: float
    # What all the other pods that are waiting had.
    kept_for_others: Callable[["StaticPod"], Devices]
    # True once it is this pod's turn, and the kubelet will be advised as it wishes.
    take_turn: Callable[["StaticPod", tuple[Wish, ...]], bool]


class StaticPod:
    """Each `step` takes one look at the world, and changes its own files in the folder."""

    def __init__(self, source: str, kept: Kept) -> None:
        self.source = source
        self.kept = kept
        # Its name in the kubelet's folder, while it is there.
        self.file = ""
        self.state: PodState = "waiting"
        self.reason = self.edit_waits = ""
        self._published_at, self._was_withdrawn = -math.inf, False
        self._replaced_uid = ""
        self._retry_at, self._backoff = math.inf, FIRST_RETRY
        self._could_start_since = math.inf
        # The edit on trial, the pod that stands in for it, and since when.
        self._trial: tuple[Manifest, str, float] | None = None
        self._trial_file = ""
        self._passed: Manifest | None = None

    @property
    def name(self) -> str:
        return next((each.pod for each in (self.kept.proven, self.kept.edit) if each), "")

    def status(self) -> StaticPodStatus:
        return StaticPodStatus(self.name, self.source, self.state, self.reason, self.edit_waits)

    def take_source(self, source: Manifest) -> None:
        edit = None if source == self.kept.proven else source
        if edit != self.kept.edit:
            self.kept = replace(self.kept, edit=edit, refused=False)
            self._backoff = FIRST_RETRY
            self._retry_at = 0.0 if self._retry_at < math.inf else math.inf

    def adopt(self, file: str, found: Manifest) -> None:
        """A file that was published before this worker started."""
        self.file = file
        if found.pod and not self.kept.proven and found != self.kept.edit:
            self.kept = replace(self.kept, proven=found)

    def withdraw(self, folder: Published) -> None:
        self._end_trial(folder)
        if self.file:
            folder.remove(self.file)
        self.file, self._retry_at, self._was_withdrawn = "", math.inf, True

    def is_being_admitted(self, world: World) -> bool:
        """Until the record has its devices, they would pass for free."""
        waited = world.now - self._published_at
        if not self.file or waited > TAKE_LIMIT:
            return False
        live = world.folder.manifests[self.file]
        seen = (world.pods or {}).get(live.pod)
        if world.blind:
            return waited < UNCHANGED_AFTER
        if not seen or (seen.uid == self._replaced_uid and waited < UNCHANGED_AFTER):
            return True
        held = {(h.container, h.resource) for h in world.supply.held_by(live.pod, seen.uid)}
        wanted = {(request.container, request.resource) for request in live.requests}
        return seen.state in ("waiting", "running") and not wanted <= held

    def run(self, world: World, source: Manifest | None) -> Run | None:
        """Return the kubelet's pod for the published file, or None while that is in doubt."""
        if not (live := world.folder.manifests.get(self.file)):
            return None
        seen = (world.pods or {}).get(live.pod)
        uids = {seen.uid} if seen and seen.state != "rejected" else set()
        if world.blind:
            uids = {held.pod_uid for held in world.supply.held_by(live.pod)}
        is_recent = world.now < self._published_at + UNCHANGED_AFTER
        if len(uids) != 1 or (is_recent and (world.blind or self._replaced_uid in uids)):
            return None
        # At a boot, the unit publishes a pod with no devices as its source is, and under that name.
        # Such a pod needs a store if this changes its UID, and the unit must be able to find it.
        will_differ = (self.file, live) != (self.source, source)
        needs_store = bool(live.needs) or (will_differ and world.folder.empty_dirs.is_in_usual_root)
        finished = bool(seen and seen.state == "finished")
        return Run(live, uids.pop(), world.folder.stores[self.file], needs_store, finished)

    def step(self, world: World) -> None:
        self.edit_waits = ""
        if self._trial and self._trial[0] != self.kept.edit:
            self._end_trial(world.folder)
        if self.file:
            self._follow(world, world.folder.manifests[self.file])
        if not self.file:
            self.state, self.reason = "waiting", self._start(world)

    def _follow(self, world: World, live: Manifest) -> None:
        seen = (world.pods or {}).get(live.pod)
        if live.pod and (seen or world.blind):
            edit = None if self.kept.edit == live else self.kept.edit
            self.kept = replace(self.kept, proven=live, edit=edit)
        self._observe(world, live, seen)
        kept = self.kept
        if seen and self.state == "rejected":
            self._retry(world, live)
        elif live == kept.proven:
            self.edit_waits = self._replace(world, live, kept.edit, seen) if kept.edit else ""
        elif live != kept.edit:
            self.withdraw(world.folder)  # The kubelet never took it, and it is out of date.
        elif kept.proven and (kept.refused or self.state == "rejected"):
            self.kept = replace(kept, refused=True)
            self.withdraw(world.folder)

    def _observe(self, world: World, live: Manifest, seen: KubeletPod | None) -> None:
        if seen:
            self.state, self.reason, run = seen.state, seen.reason, f"{world.boot_id}/{seen.uid}"
            if seen.state in ("finished", "failed"):
                self.kept = replace(self.kept, ended=run)
            elif seen.state == "rejected" and self.kept.ended == run:
                # A kubelet that restarts admits even those again.
                self.state, self.reason = "finished", ""
        elif world.blind:
            self.state, self.reason = "published", ""
        elif self._overdue(world, self._published_at):
            self.state, self.reason = "rejected", f"{NOT_TAKEN}, unless staticPodPath is wrong"
        else:
            silent = world.pods is None
            self.state = "waiting"
            self.reason = "the kubelet does not answer" if silent else "the kubelet starts it"
        if self.state == "running":
            self._retry_at, self._backoff = math.inf, FIRST_RETRY
        if world.blind or (seen and seen.state != "rejected"):
            self._note_devices(world, live, seen.uid if seen else "")

    def _note_devices(self, world: World, live: Manifest, uid: str) -> None:
        supply, by_container = world.supply, dict[str, Devices]()
        ids: dict[str, set[str]] = {}
        for held in supply.held_by(live.pod, uid):
            if keys := supply.count_by_key(held.resource, held.ids):
                by_container.setdefault(held.container, {})[held.resource] = keys
                ids.setdefault(held.resource, set()).update(held.ids)
        devices = {resource: supply.count_by_key(resource, its) for resource, its in ids.items()}
        # What cannot be told just now, as while the daemon starts, stays as it was.
        before = {r: keys for r, keys in self.kept.devices.items() if r in live.needs}
        containers = {request.container for request in live.requests}
        old = self.kept.by_container
        by_container = {c: old.get(c, {}) | by_container.get(c, {}) for c in sorted(containers)}
        self.kept = replace(self.kept, devices=before | devices, by_container=by_container)

    def _retry(self, world: World, live: Manifest) -> None:
        """The rejected file stays until then, so that the kubelet goes on showing why."""
        if self._retry_at == math.inf:
            self._retry_at = world.now + self._backoff
            self._backoff = min(self._backoff * 2, LONGEST_RETRY)
        if lack := self._choose(world, live.pod)[1]:
            self.edit_waits = lack if self.kept.edit else ""
        elif world.now >= self._retry_at:
            self.withdraw(world.folder)

    def _choose(self, world: World, successor_of: str = "") -> tuple[Manifest | None, str]:
        """The newest manifest that fits. With none, what the newest lacks."""
        kept = self.kept
        choices = list(filter(None, (None if kept.refused else kept.edit, kept.proven)))
        lacks = [world.supply.lack(each, successor_of or each.pod) for each in choices]
        if "" in lacks:
            return choices[lacks.index("")], ""
        return None, lacks[0] if lacks else "its manifest has an error"

    def _start(self, world: World) -> str:
        """Return what it waits for."""
        new, lack = self._choose(world)
        if not new:
            self._could_start_since = math.inf
            # A grant that a reboot has made wrong keeps its IDs Unhealthy until it is freed.
            is_held = self.kept.proven and world.supply.awaits_release(self.kept.proven.pod)
            return f"{lack}; the kubelet has yet to free its last run's" if is_held else lack
        if new.pod in (world.pods or ()):
            return "the kubelet still has a pod of this name"
        self._could_start_since = min(self._could_start_since, world.now)
        waited = world.now - self._could_start_since
        # A held device keeps its ID, which since a reboot can be another device's name.
        if waited < RELEASE_LIMIT and world.supply.awaits_release(new.pod):
            return "for the kubelet to free the devices of its last run"
        if waited < world.patience and not world.supply.can_keep(
            new, self.kept.devices, world.kept_for_others(self)
        ):
            return f"for up to {world.patience:g} s, for each pod to get the devices that it had"
        if new.needs and not world.take_turn(self, self._wishes(new)):
            return "for its turn"
        # Under a new name, the kubelet cannot replay an old grant or an old rejection. With no
        # devices, a pod has its first name in every boot, and so keeps its UID.
        serial = self.kept.serial + 1 if new.needs or self._was_withdrawn else 1
        while file_name(self.source, serial) in world.folder.manifests:
            serial += 1
        self.kept = replace(self.kept, serial=serial)
        self._publish(world, file_name(self.source, serial), new)
        return "the kubelet starts it"

    def _replace(
        self, world: World, live: Manifest, edit: Manifest, seen: KubeletPod | None
    ) -> str:
        """Return why the edit is not in force yet."""
        if lack := world.supply.lack(edit, live.pod):
            return lack
        if not world.blind and (doubt := self._try_out(world, edit)):
            return doubt
        if edit.pod != live.pod:
            self.withdraw(world.folder)
        elif edit.needs and not world.take_turn(self, self._wishes(edit)):
            return "for its turn"
        else:
            self._publish(world, self.file, edit)
            self._replaced_uid = seen.uid if seen else ""
        self.kept = replace(self.kept, proven=edit, edit=None, refused=False)
        return ""

    def _try_out(self, world: World, edit: Manifest) -> str:
        if self._passed == edit:
            return ""
        if world.pods is None:
            return "the kubelet does not answer"
        if not self._trial:
            stand_in = trial.make(edit)
            self._trial_file = stand_in.pod.partition("/")[2] + TRIAL
            world.folder.write(self._trial_file, stand_in.text)
            self._trial = edit, stand_in.pod, world.now
        _, pod, since = self._trial
        if pod in world.pods:
            self._end_trial(world.folder)
            self._passed, self.kept = edit, replace(self.kept, refused=False)
            return ""
        if self._overdue(world, since):
            self.kept = replace(self.kept, refused=True)
        return NOT_TAKEN if self.kept.refused else "the kubelet checks it"

    def _end_trial(self, folder: Published) -> None:
        if self._trial:
            folder.remove(self._trial_file)
        self._trial = None

    def _publish(self, world: World, file: str, new: Manifest) -> None:
        world.folder.put(file, new)
        self.file, self._published_at, self._could_start_since = file, world.now, math.inf

    def _wishes(self, new: Manifest) -> tuple[Wish, ...]:
        had = self.kept.by_container
        return tuple(
            Wish(r.resource, r.count, had.get(r.container, {}).get(r.resource, {}))
            for r in new.requests
        )

    @staticmethod
    def _overdue(world: World, since: float) -> bool:
        return world.now > max(since, world.answering_since) + TAKE_LIMIT
