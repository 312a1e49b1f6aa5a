"""The worker that keeps the kubelet's folder of static pods in step with their manifests."""

import math
import os
import time
from collections.abc import Iterator
from typing import Any

from devwarden.proto.evictions import Eviction
from devwarden.proto.facts import (
    Capacity,
    DevicePreference,
    DevicePreferences,
    PodEventsTaken,
    PodsWanted,
    StaticPods,
)
from devwarden.proto.messages import Answer, Evict, Host, Report, Restart
from devwarden.proto.problems import of_kind
from devwarden.proto.status import StaticPodStatus, find_static_pod
from devwarden.workers.runtime.base import Worker, recall
from devwarden.workers.static_pods import devices, published, records, sources, volumes
from devwarden.workers.static_pods.journal import Journal
from devwarden.workers.static_pods.pod import StaticPod
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.records import Ending, Record, ReleasedRecord
from devwarden.workers.static_pods.scanner import PublisherSpec
from devwarden.workers.static_pods.sources import Refused
from devwarden.workers.static_pods.world import World

# A manifest may be missing for this many seconds, as during a copy, before its pod is ended.
REMOVAL_GRACE = 3.0
# The kubelet is asked once in so many intervals while every pod runs.
AT_REST = 5
# Probes are this many seconds apart while a pod is being admitted.
HURRIED = 0.2
# The kubelet may take this many seconds beyond a pod's grace period to end it.
END_LIMIT = 30.0
_NOTHING_KNOWN = Capacity(False, {}, ())


class Publisher(Worker[PublisherSpec]):
    """Gives pods to the kubelet one at a time, so that it is known whom each grant is for."""

    # It moves emptyDir volumes that their pods have given to other users.
    capabilities = ("DAC_OVERRIDE",)

    def __init__(self, host: Host, spec: PublisherSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # Release 0.1.0 kept its records here. It is dropped once they are in their own file.
        self._memo = memo
        self._folder: Published | None = None
        self._world = World(self.tree, self._displaced, self._take_turn)
        self._pods: list[StaticPod] = []
        # These files are refused, and are no known pod's.
        self._strays: list[Refused] = []
        # These say whose turn it is, whether this probe has asked for it, and for which devices.
        self._turn: Record | None = None
        self._turn_wanted = False
        self._preferences = DevicePreferences(0, (), {})
        self._journal = Journal()
        self._note, self._at_rest = "", False

    def period(self) -> float:
        return self.host.interval * (AT_REST if self._at_rest else 1)

    def probe(self) -> Report:
        problems: list[str] = []
        world, has_looked = self._world, False
        try:
            folder = self._open_folder()
            world.look(self.spec.config, folder, self.fact(Capacity) or _NOTHING_KNOWN)
            has_looked = True
            runs_before = self._runs(world)
            self._match_sources(world)
            # No pod is replaced before its volumes are safe.
            problems += volumes.keep(folder)
            self._take_asks(world)
            self._step(world)
            still = {r.run.uid for r in folder.records if r.run and folder.live(r)}
            folder.stored.ending += (run for run in runs_before if run.uid not in still)
            problems += self._save(folder)
            problems += self._problems(world)
            problems += volumes.delete(folder, self._strays)
        except BlockingIOError:
            self.probe_within(HURRIED)  # The unit is publishing what needs no devices.
        except OSError as error:
            problems.append(self._describe(error))
            self.answers += (Answer(ask.serial, refusal=problems[-1]) for ask in self.asks)
            self.asks = []
        shown = self._statuses() if has_looked else ()
        if has_looked:
            world.lines += self._journal.changes([s for s in shown if s.name], world.now)
        self._note, world.lines = "; ".join(world.lines) or self._note, []
        all_have_files = all(pod.source for pod in self._pods)
        self._at_rest = not problems and all_have_files and all(map(_is_at_rest, shown))
        self.probe_within(HURRIED if self._turn else self.period())
        events = tuple(world.folder.stored.events) if has_looked else ()
        contended = has_looked and world.supply.contended
        return Report(
            problems=of_kind("static_pod", problems),
            note=self._note,
            facts=(StaticPods(shown, events), self._preferences, PodsWanted(for_release=contended)),
            memo=self._memo,
        )

    def _describe(self, error: OSError) -> str:
        if not os.path.isdir(self.tree.path(published.FOLDER)):
            fix = "systemctl enable --now devwarden-static-pods"
            return f"no static pod is published, as {published.FOLDER} is missing: {fix}"
        path = error.filename or published.FOLDER
        return f"static pods cannot be published: {path}: {error.strerror}"

    def _open_folder(self) -> Published:
        if self._folder and not self._folder.is_current():
            self._folder.close()
            self._folder = None
        if not self._folder:
            self._folder, self._turn = Published(self.tree), None
            known = self._folder.records
            for file, old in (recall(self._memo, dict[str, ReleasedRecord]) or {}).items():
                if record := old.convert(file):
                    known[:] = [*(r for r in known if r.current.pod != record.current.pod), record]
            self._folder.adopt()
        return self._folder

    def _runs(self, world: World) -> list[Ending]:
        """Return each published run as it would be if it were withdrawn now."""
        runs = []
        for record in world.folder.records:
            if (run := record.run) and (live := world.folder.live(record)) and not record.ended:
                ids: dict[str, list[str]] = {}
                for held in world.supply.held_by(run.pod, run.uid):
                    ids.setdefault(held.resource, []).extend(held.ids)
                deadline = time.time() + live.grace_period + END_LIMIT
                runs.append(Ending(run.pod, run.uid, record.file, deadline, ids))
        return runs

    def _match_sources(self, world: World) -> None:
        known = world.folder.records
        files = records.match(known, self.spec.sources)
        taken = {source.file for source in files.values()}
        self._strays = [each for each in self.spec.sources.refused if each.file not in taken]
        pods = {pod.record: pod for pod in self._pods}
        self._pods = [pods.get(record) or StaticPod(record) for record in known]
        for pod in list(self._pods):
            pod.source = files.get(pod.record)
            pod.missing_since = math.inf if pod.source else min(pod.missing_since, world.now)
            if pod.source:
                pod.record.file = pod.source.file
            elif not pod.record.run or world.now > pod.missing_since + REMOVAL_GRACE:
                pod.withdraw(world.folder)
                self._pods.remove(pod)
        # A pod that has run before comes first, so that a new one cannot hold it up.
        self._pods.sort(key=lambda pod: (not pod.record.started, pod.record.file))
        known[:] = (pod.record for pod in self._pods)

    def _take_asks(self, world: World) -> None:
        """Each answer goes out after this probe's report, which then shows what it has led to."""
        for ask in self.asks:
            refusal, eviction = "", None
            if isinstance(ask.question, Restart) and world.now < ask.expires:
                refusal = self._restart(world, ask.question)
            elif isinstance(ask.question, Evict) and world.now < ask.expires:
                eviction = self._evict(world, ask.question)
            self.answers.append(Answer(ask.serial, refusal=refusal, eviction=eviction))
        self.asks = []

    def _evict(self, world: World, wanted: Evict) -> Eviction | None:
        """Return None if it is no pod of ours."""
        for pod in self._pods:
            if pod.record.run and pod.record.run.uid == wanted.uid:
                if not pod.source:
                    return Eviction("ending")
                if self._turn:
                    return Eviction("try_again", "a static pod is being given its devices")
                return pod.evict(world, dry_run=wanted.dry_run)
        if any(run.uid == wanted.uid for run in world.ending):
            return Eviction("ending")
        is_earlier_run = wanted.pod in {f"{pod.name}-{world.supply.node}" for pod in self._pods}
        return Eviction("gone", "it has ended") if is_earlier_run else None

    def _restart(self, world: World, wanted: Restart) -> str:
        try:
            found = find_static_pod(self._statuses(), wanted.pod)
        except LookupError as error:
            return str(error.args[0])
        pod = next((each for each in self._pods if each.record.file == found.file), None)
        refusal = pod.restart(world, wanted) if pod else found.error
        if not (refusal or wanted.retry_edit):
            world.lines.append(f"{found.name} is restarted on request")
        return refusal

    def _step(self, world: World) -> None:
        self._turn_wanted = False
        for pod in self._pods:
            if pod.source:
                pod.step(world)
        admitted = (pod for pod in self._pods if pod.record is self._turn)
        if self._turn and not (
            self._turn_wanted or any(p.is_being_admitted(world) for p in admitted)
        ):
            self._turn = None
            self.probe_within(0)
        if not self._turn:
            self._preferences = DevicePreferences(0, (), devices.total(self._displaced()))

    def _displaced(self) -> list[Record]:
        return [pod.record for pod in self._pods if pod.is_displaced(self._world.folder)]

    def _take_turn(self, record: Record, preferences: tuple[DevicePreference, ...]) -> bool:
        if not self._turn or (
            self._turn is record and preferences != self._preferences.preferences
        ):
            displaced = (each for each in self._displaced() if each is not record)
            last = record.run.pod if record.run else ""
            others = devices.total(displaced, self._world.supply.in_use_by_ending(other_than=last))
            self._turn = record
            self._preferences = DevicePreferences(time.monotonic_ns(), preferences, others)
        self._turn_wanted |= self._turn is record
        # Our own fact comes back once the supervisor has it.
        return self._turn is record and self.fact(DevicePreferences) == self._preferences

    def _save(self, folder: Published) -> Iterator[str]:
        """Yield what went wrong. Pods are still published if their records cannot be written."""
        taken = self.fact(PodEventsTaken) or PodEventsTaken(())
        folder.stored.events = [each for each in folder.stored.events if each.id not in taken.ids]
        yield folder.file.damage
        try:
            folder.file.save()
            self._memo = None
        except OSError as error:
            yield f"{records.FILE} cannot be written: {error.strerror}; a reboot would lose it"

    def _statuses(self) -> tuple[StaticPodStatus, ...]:
        found = [pod.status() for pod in self._pods]
        found += (
            StaticPodStatus(
                "",
                each.file,
                "waiting",
                "its manifest has an error",
                "",
                error=each.error,
                aliases=each.names[:1],
            )
            for each in self._strays
        )
        return tuple(sorted(found, key=lambda each: each.file))

    def _problems(self, world: World) -> Iterator[str]:
        if world.port and world.blind and self._pods:
            yield (
                "static pods are not supervised, as the kubelet does not answer on "
                f"{world.port.address}; {world.port.fix}"
            )
        for pod in self._pods:
            path = f"{sources.FOLDER}/{pod.record.file}"
            if pod.state == "rejected":
                yield f"{path}: pod {pod.name} was rejected: {pod.reason}"
            if pod.problem:
                yield f"{path}: pod {pod.name} waits: {pod.problem}"
            if pod.objection and pod.objection.is_problem:
                yield f"{path}: {pod.objection.text}. The last good manifest stays in force"
        settled = {record.current for record in world.folder.records if record.started}
        for source in self.spec.sources.valid:
            for resource in () if source.manifest in settled else source.manifest.needs:
                if unknown := world.supply.unknown(resource):
                    yield f"{sources.FOLDER}/{source.file}:{source.lines[resource]}: {unknown}"


def _is_at_rest(pod: StaticPodStatus) -> bool:
    return pod.settled or (pod.state in ("failed", "published") and not pod.edit)
