"""One static pod's life: when it is published, replaced by an edit, brought back and tried again.

An edit goes through a trial, replaces the pod, and is then on probation. Only if it starts well is
it put in force. Until then the manifest before it is kept, with its volumes and its devices.
"""

import math

from devwarden.proto.evictions import Eviction
from devwarden.proto.messages import Restart
from devwarden.proto.status import PodState, StaticPodStatus
from devwarden.workers.static_pods import devices, eviction, kubelet
from devwarden.workers.static_pods.kubelet import KubeletPod
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.probation import Probation
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Record, Run
from devwarden.workers.static_pods.sources import Refused, Source
from devwarden.workers.static_pods.trial import NOT_TAKEN, Objection, Trial
from devwarden.workers.static_pods.world import TAKE_LIMIT, World

# A rejected pod is tried again after this many seconds, which double with each rejection.
FIRST_RETRY, LONGEST_RETRY = 5.0, 300.0
# An admission is given this many seconds when the kubelet cannot be asked about it.
BLIND_ADMISSION = 5.0
# A pod waits this many seconds for its last run to let go, before it is tried anyway.
RELEASE_LIMIT = 30.0
# After this many seconds without a crash the kubelet, too, takes a crash loop to be over.
CALM = 600.0
# A pod's own adapter can seem taken for this many seconds while its last grant is being recorded.
PASSING = 5.0
STARTING, ENDING = "the kubelet starts it", "for its last run to end"
_UNSEEN = f"{NOT_TAKEN}. If it says nothing, check its staticPodPath"


class StaticPod:
    """Each `step` takes one look at the world, and changes the pod's own files in the folder."""

    def __init__(self, record: Record) -> None:
        self.record = record
        # This is the operator's file for it, and since when it has had none.
        self.source: Source | Refused | None = None
        self.missing_since = math.inf
        self.state: PodState = "waiting"
        self.reason = ""
        # These say why the edit is not in force, and what an operator must fix for the pod to run.
        self.objection: Objection | None = None
        self.problem = ""
        self._seen: KubeletPod | None = None
        self._probation = Probation(-math.inf)
        self._trial: Trial | None = None
        self._retry_at = 0.0 if record.run and record.run.spent else math.inf
        self._backoff = FIRST_RETRY
        # This manifest was published at the last step.
        self._live: Manifest | None = None
        self._could_start_since = self._stuck_since = self._calm_since = math.inf
        # The kubelet has rejected this edit once.
        self._retried: Manifest | None = None

    @property
    def name(self) -> str:
        return self.record.current.pod

    @property
    def is_settled(self) -> bool:
        """Return whether the manifest in force is known to run well just now, or has finished."""
        record, seen = self.record, self._seen
        is_known_good = bool(seen and seen.up and record.proven and not record.alarm)
        is_up = self.state == "running" and (is_known_good or self._probation.is_steady)
        is_in_force = not record.edit and self._live in (None, record.current)
        return (is_up or self.state == "finished") and is_in_force and not self._is_spent

    @property
    def _is_spent(self) -> bool:
        return bool(self.record.run and self.record.run.spent and not self.record.ended)

    def status(self) -> StaticPodStatus:
        record, source, seen, objection = self.record, self.source, self._seen, self.objection
        copies = source.copies if isinstance(source, Source) else ()
        refusal = objection.text if objection and objection.text == NOT_TAKEN else record.failure
        if self.reason == _UNSEEN and not record.edit:
            refusal = _UNSEEN
        return StaticPodStatus(
            name := (self._live or record.current).pod,
            record.file,
            self.state,
            self.reason,
            objection.text if objection else "",
            ready=bool(seen and seen.ready and self.state == "running"),
            restarts=seen.restarts if seen else 0,
            settled=self.is_settled and isinstance(source, Source),
            error=source.error if isinstance(source, Refused) else refusal,
            aliases=(*{m.pod for m in record.manifests} - {name}, *copies),
        )

    def is_displaced(self, folder: Published) -> bool:
        """Return whether the manifest in force is without the devices that it had."""
        return folder.live(self.record) != self.record.current or self.state == "rejected"

    def is_being_admitted(self, world: World) -> bool:
        """Return True until the record has its devices, which would otherwise pass for free."""
        run, live, seen = self.record.run, world.folder.live(self.record), self._look(world)
        waited = world.now - self._probation.published_at
        if not (run and live) or waited > (BLIND_ADMISSION if world.blind else TAKE_LIMIT):
            return False
        is_active = not seen or seen.state in ("waiting", "running")
        return is_active and not devices.are_recorded(world, live, run.uid)

    def withdraw(self, folder: Published) -> None:
        self._end_trial(folder)
        folder.withdraw(self.record)

    def restart(self, world: World, wanted: Restart) -> str:
        """Have the pod run anew, or its edit tried again. Return why that cannot be done."""
        record = self.record
        if wanted.retry_edit:
            if not record.failure:
                return f"{self.name} has no edit that was taken back"
            record.failure, record.passed, self._retried = "", False, None
            return ""
        record.may_move = wanted.may_move
        obstacle = world.silence or devices.lack(world, record, record.current)
        if obstacle := obstacle or devices.wrong_adapter(world, record, record.current):
            record.may_move = False
            return f"{self.name} was not restarted: {obstacle}"
        record.ended, record.end_reason, self._backoff = "", "", FIRST_RETRY
        self._spend_run(retry_at=world.now)
        return ""

    def evict(self, world: World, *, dry_run: bool) -> Eviction:
        """Have the pod run anew without those of its devices that have failed."""
        record = self.record
        if record.ended:
            return Eviction("gone", "it has finished")
        if self._is_spent or not world.folder.live(record):
            return Eviction("ending")
        if obstacle := eviction.obstacle(world, record):
            return obstacle
        if not dry_run:
            record.leaving = world.supply.unhealthy(record.devices)
            self._spend_run(retry_at=world.now)
        return Eviction("evicted")

    def step(self, world: World) -> None:
        record = self.record
        self.objection, self.problem, self._seen = None, "", self._look(world)
        if live := world.folder.live(record):
            self._follow(world, live)
        if not world.folder.live(record):
            self._note_absence(world)
        self._try_edit(world)
        self._publish_next(world)
        self._live = world.folder.live(record)

    def _look(self, world: World) -> KubeletPod | None:
        """Return the kubelet's pod for the published file."""
        run = self.record.run
        if not (run and world.folder.live(self.record)):
            return None
        seen = (world.pods or {}).get(run.pod)
        if not run.uid and (seen or world.blind):
            run.uid = (
                seen.uid if seen else kubelet.latest_uid(world.tree, run.pod, world.supply.node)
            )
        return seen if seen and seen.uid == run.uid else None

    def _follow(self, world: World, live: Manifest) -> None:
        """Take in how the published pod is doing."""
        record, seen, run = self.record, self._seen, self.record.run
        assert run
        if self._probation.published_at == -math.inf:
            self._probation.published_at = world.now - BLIND_ADMISSION
        self._probation.update(world, live, seen, is_retry=self._retried == live)
        self.state, self.reason = self._describe(world, seen)
        run.began |= bool(seen and seen.began)
        if self.state == "waiting" and seen and not seen.began:
            self._note_queue(world, live)
        if seen and seen.state == "rejected":
            self._take_rejection(world, live)
        elif self.state == "rejected":
            self._announce_rejection(world)
        elif run.spent:
            return
        if live != record.current and world.folder.live(record):
            self._judge_edit(world, live)
        if live == record.current and not run.spent and (seen or world.blind):
            self._follow_current(world, run, seen)

    def _describe(self, world: World, seen: KubeletPod | None) -> tuple[PodState, str]:
        if seen:
            return seen.state, seen.reason or (seen.last_crash if seen.state == "failed" else "")
        if world.blind:
            return "published", ""
        if self._probation.failure:
            return "rejected", _UNSEEN
        return "waiting", world.silence or STARTING

    def _note_queue(self, world: World, live: Manifest) -> None:
        """Say so if the pod waits for its last run, which a hung lifecycle hook can keep alive."""
        for run in (each for each in world.ending if each.pod == live.pod):
            stop = f"stop the containers of the pod with the UID {run.uid}, as with `crictl`"
            self.reason, self.problem = ENDING, f"its last run outlasts its grace period; {stop}"

    def _take_rejection(self, world: World, live: Manifest) -> None:
        """The rejected file stays until its next try, so that the kubelet goes on showing why."""
        record = self.record
        record.note_lost_run(has_logs=False)
        if record.ended and live == record.current:
            # A kubelet that restarts admits even a pod that has ended, and might run it again.
            return world.folder.withdraw(record)
        if self._retry_at == math.inf:
            self._spend_run(retry_at=world.now + self._backoff)
            self._backoff = min(self._backoff * 2, LONGEST_RETRY)
        return self._announce_rejection(world)

    def _announce_rejection(self, world: World) -> None:
        if self.record.alarm != "pod_rejected":
            self.record.alarm = "pod_rejected"
            world.announce(self.record, "pod_rejected", self.reason)

    def _judge_edit(self, world: World, live: Manifest) -> None:
        record, probation = self.record, self._probation
        # A manifest that a later edit has overtaken can be good too, but not one that is reverted.
        if record.edit and (probation.is_steady or not world.config.table.asks_kubelet):
            record.put_in_force(live)
        elif live == record.edit and probation.failure and not record.failure:
            record.failure = f"it did not start: {probation.failure}"
            world.announce(
                record, "pod_rolled_back", f"its edit was taken back, as {record.failure}"
            )

    def _follow_current(self, world: World, run: Run, seen: KubeletPod | None) -> None:
        record, policy = self.record, self.record.current.restart_policy
        record.started |= run.began or world.blind
        record.proven |= self._probation.is_steady
        if seen and seen.state == "finished" and policy != "Always":
            record.end("finished", "")
        elif seen and seen.state == "failed" and policy == "Never":
            record.end("failed", self.reason)
        elif not (record.ended and self.state != "running"):
            record.ended = ""
            devices.note(world, record, run.uid)
        if seen:
            self._follow_crashes(world, seen)

    def _follow_crashes(self, world: World, seen: KubeletPod) -> None:
        record = self.record
        self._calm_since = min(self._calm_since, world.now) if seen.up else math.inf
        if seen.is_crash_looping and record.alarm != "pod_crashing":
            record.alarm = "pod_crashing"
            world.announce(record, "pod_crashing", seen.last_crash or "a container keeps ending")
        elif (seen.began and record.alarm == "pod_rejected") or world.now > self._calm_since + CALM:
            record.alarm, self._backoff = "", FIRST_RETRY

    def _note_absence(self, world: World) -> None:
        record, self._seen = self.record, None
        if record.run and not (record.run.spent or record.ended):
            record.note_lost_run(has_logs=kubelet.has_logs(world.tree, record.run.uid))
        if record.edit and not record.started:
            record.put_in_force(record.edit)  # The manifest before it has never run.
        self.state, self.reason = record.ended or "waiting", record.end_reason

    def _try_edit(self, world: World) -> None:
        record = self.record
        if self._trial and (self._trial.edit != record.edit or record.passed):
            self._end_trial(world.folder)
        if not record.edit:
            return
        record.passed |= not world.config.table.asks_kubelet
        if record.failure:
            self.objection = Objection(record.failure, is_problem=True)
        elif record.passed:
            self.objection = Objection("it has yet to start, and to run steadily")
        elif world.pods is None:
            self.objection = Objection("the kubelet does not answer, so it cannot be tried")
        else:
            is_up = self._seen and self._seen.up and not self.is_displaced(world.folder)
            self._trial = self._trial or Trial(record.edit, record.current if is_up else None)
            self.objection = self._trial.step(world)
            record.passed = not self.objection

    def _end_trial(self, folder: Published) -> None:
        if self._trial:
            self._trial.end(folder)
        self._trial = None

    def _candidates(self, world: World) -> list[Manifest]:
        """Return the manifests that should replace what is published, the newest first."""
        record, live = self.record, world.folder.live(self.record)
        is_due = not live or bool(record.run and record.run.spent and world.now >= self._retry_at)
        running = None if is_due else live
        found = [record.edit] if record.edit and record.passed and not record.failure else []
        has_failed = self._probation.failure or (running == record.edit and record.failure)
        if not record.ended and (is_due or has_failed or not record.edit):
            found.append(record.current)
        return [each for each in found if each != running]

    def _publish_next(self, world: World) -> None:
        """Publish the first candidate whose devices are to be had, or note what it waits for."""
        record, waits, lack, wrong = self.record, "", "", ""
        for new in self._candidates(world):
            lack = devices.lack(world, record, new)
            wrong = "" if lack else devices.wrong_adapter(world, record, new)
            waits = lack or wrong or self._publish(world, new)
            is_problem = bool(wrong) and world.now > self._stuck_since + PASSING
            is_revert = not record.edit and self._live not in (None, new)
            if (new == record.edit or is_revert) and waits not in (STARTING, ENDING):
                self.objection = Objection(waits, is_problem)
            elif is_problem:
                self.problem = wrong
            if not (lack or wrong):
                break
            # A grant that a reboot has made wrong keeps its IDs Unhealthy until it is freed.
            if lack and not world.folder.live(record) and world.supply.awaits_release(new.pod):
                waits += "; the kubelet has yet to free its last run's"
        else:
            self._could_start_since = math.inf
        self._stuck_since = min(self._stuck_since, world.now) if lack or wrong else math.inf
        is_replaced = not world.folder.live(record) or (record.run and record.run.spent)
        if waits and is_replaced and self.state != "rejected" and not record.ended:
            self.state, self.reason = "waiting", waits

    def _publish(self, world: World, new: Manifest) -> str:
        """Work towards running a manifest whose devices are free. Return what it waits for."""
        record = self.record
        if world.folder.live(record):
            return self._end_run(world, new)
        if waits := self._wait_for_room(world, new):
            return waits
        if new.needs and not world.take_turn(record, devices.preferences(record, new)):
            return "for its turn"
        if record.ended or not record.proven:
            record.put_in_force(new)  # There is nothing to go back to.
        world.folder.put(record, new)
        record.alarm = record.alarm if record.alarm == "pod_rejected" else ""
        self._probation, self._seen = Probation(world.now), None
        self._retry_at = self._could_start_since = math.inf
        self.state, self.reason = "waiting", STARTING
        return STARTING

    def _end_run(self, world: World, new: Manifest) -> str:
        """Withdraw the published pod, so that it has ended before the next one is published.

        The kubelet would start the two side by side if their names differ, or if it restarts.
        """
        if world.silence:
            return world.silence
        record, seen = self.record, self._seen
        record.proven |= bool(seen and seen.working and not record.alarm and new != record.current)
        self._retried = new if self.state == "rejected" else None
        self._spend_run(retry_at=world.now)
        world.folder.withdraw(record)
        self.state, self._seen = "waiting", None
        return ENDING

    def _wait_for_room(self, world: World, new: Manifest) -> str:
        """Return what a pod that is not published waits for, although its devices are to be had."""
        record, run = self.record, self.record.run
        if any(each.precedes(record.file, new.pod) for each in world.ending):
            return ENDING
        if new.pod in world.folder.entries or new.pod in (world.pods or ()):
            return "the kubelet still has a pod of this name"
        self._could_start_since = min(self._could_start_since, world.now)
        waited, patience = world.now - self._could_start_since, world.config.patience
        # A held device keeps its ID, which since a reboot can be another device's name.
        if waited < RELEASE_LIMIT and world.supply.awaits_release(run.pod if run else new.pod):
            return "for the kubelet to free the devices of its last run"
        if waited < patience and not devices.can_all_keep(world, record, new):
            return f"for up to {patience:g} s, for each pod to get the devices that it had"
        return ""

    def _spend_run(self, *, retry_at: float) -> None:
        self._retry_at = retry_at
        if self.record.run:
            self.record.run.spent = True
