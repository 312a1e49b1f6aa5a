"""The worker that keeps the kubelet's folder of static pods in step with their manifests."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from devwarden.proto.facts import Capacity, StaticPods, Wish, Wishes
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import Problem
from devwarden.proto.status import StaticPodStatus
from devwarden.workers.runtime.base import Worker, recall
from devwarden.workers.static_pods import kubelet, published, sources
from devwarden.workers.static_pods.empty_dirs import EmptyDirs
from devwarden.workers.static_pods.pod import NOT_TAKEN, Kept, StaticPod, World
from devwarden.workers.static_pods.published import Published
from devwarden.workers.static_pods.scanner import PublisherSpec
from devwarden.workers.static_pods.supply import Devices, KubeletDevices, Supply

# Seconds for which a manifest may be missing, as in a copy or a checkout, before its pod is ended.
REMOVAL_GRACE = 3.0
# Seconds for which a kubelet that is starting may leave its port closed.
PORT_GRACE = 30.0
# In intervals: how often the kubelet is asked while every pod runs.
AT_REST = 5
# Seconds between looks while a pod is being admitted.
HURRIED = 0.2
# Seconds for which a pod must wait for one thing to get a line in the log. Each start has waits.
LOGGED_AFTER = 15.0
_NOTHING_KNOWN = Capacity(False, {}, ())


class Publisher(Worker[PublisherSpec]):
    """Gives pods to the kubelet one at a time, so that it is known whom each grant is for."""

    spec_type = PublisherSpec
    # To move an emptyDir volume that its pod has given to another user.
    capabilities = ("DAC_OVERRIDE",)

    def __init__(self, host: Host, spec: PublisherSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        kept = recall(memo, dict[str, Kept]) or {}
        # By the name of their source.
        self._pods = {source: StaticPod(source, each) for source, each in kept.items()}
        self._missing_since: dict[str, float] = {}
        self._folder: Published | None = None
        self._devices = KubeletDevices(spec.config.plugin_dir)
        self._node = ""
        self._port: kubelet.Port | None = None
        self._answering_since = self._closed_since = math.inf
        # Whose turn it is, whether it has been asked for in this probe, and what it wishes.
        self._turn: StaticPod | None = None
        self._turn_wanted = False
        self._wishes = Wishes(0, (), {})
        # By source: its status with the time that it began, and the last that was logged.
        self._shown: dict[str, tuple[StaticPodStatus, float]] = {}
        self._logged: dict[str, StaticPodStatus] = {}
        self._note, self._at_rest = "", False

    def period(self) -> float:
        return self.host.interval * (AT_REST if self._at_rest else 1)

    def probe(self) -> Report:
        problems: list[str] = []
        world = None
        try:
            world = self._look(self._open_folder())
            self._match_sources(world)
            self._step(world)
            problems += self._problems(world)
            problems += self._keep_empty_dirs(world)
        except BlockingIOError:
            self.probe_within(HURRIED)  # The unit is publishing what needs no devices.
        except FileNotFoundError:
            fix = "systemctl enable --now devwarden-static-pods"
            problems.append(f"no static pod is published, as {published.FOLDER} is missing: {fix}")
        except OSError as error:
            path = error.filename or published.FOLDER
            problems.append(f"static pods cannot be published: {path}: {error.strerror}")
        shown = {source: pod.status() for source, pod in sorted(self._pods.items()) if world}
        self._note = "; ".join(self._changes(shown) if world else ()) or self._note
        busy = (s.edit or s.state in ("waiting", "rejected") for s in shown.values())
        self._at_rest = not (problems or self._missing_since or any(busy))
        self.probe_within(HURRIED if self._turn else self.period())
        return Report(
            problems=tuple(Problem("static_pod", message) for message in problems),
            note=self._note,
            facts=(StaticPods(tuple(shown.values())), self._wishes),
            memo={source: pod.kept for source, pod in self._pods.items()},
            awaits_release=bool(world and world.supply.contended),
        )

    def _open_folder(self) -> Published:
        if self._folder and not self._folder.is_current():
            self._folder.close()
            self._folder = None
        empty_dirs = EmptyDirs(self.spec.config.kubelet_root)
        if not self._folder:
            self._folder = folder = Published(self.tree.path(published.FOLDER), empty_dirs)
            self._pods = {source: StaticPod(source, p.kept) for source, p in self._pods.items()}
            self._turn = None
            self._follow_renames()
            for source, file in folder.by_source(self.spec.sources).items():
                pod = self._pods.setdefault(source, StaticPod(source, Kept()))
                if manifest := self.spec.sources.get(source):
                    pod.take_source(manifest)
                pod.adopt(file, folder.manifests[file])
        self._folder.empty_dirs = empty_dirs  # A reload can change the kubelet's folder.
        return self._folder

    def _look(self, folder: Published) -> World:
        config, now = self.spec.config, time.monotonic()
        self._port = kubelet.port(self.tree, config.table)
        pods = kubelet.ask(self._port) if self._port else None
        self._answering_since = math.inf if pods is None else min(self._answering_since, now)
        closed = pods is None and self._devices.kubelet_runs()
        self._closed_since = min(self._closed_since, now) if closed else math.inf
        self._node = next((pod.node for pod in (pods or {}).values()), self._node)
        capacity = self.fact(Capacity) or _NOTHING_KNOWN
        return World(
            now,
            self.host.boot_id,
            folder,
            pods,
            self._answering_since,
            blind=not self._port or now > self._closed_since + PORT_GRACE,
            supply=Supply(capacity, self._devices, self._node or config.node_name),
            patience=config.patience,
            kept_for_others=self._kept_for_others,
            take_turn=self._take_turn,
        )

    def _follow_renames(self) -> None:
        """A pod goes on running when only its file has got another name."""
        found = self.spec.sources
        orphans = {pod.name: source for source, pod in self._pods.items() if source not in found}
        for source, manifest in found.items():
            if manifest and manifest.pod in orphans and source not in self._pods:
                self._pods[source] = pod = self._pods.pop(orphans.pop(manifest.pod))
                pod.source = source

    def _match_sources(self, world: World) -> None:
        self._follow_renames()
        for source, manifest in self.spec.sources.items():
            pod = self._pods.setdefault(source, StaticPod(source, Kept()))
            if manifest:
                pod.take_source(manifest)
        missing = self._pods.keys() - self.spec.sources.keys()
        self._missing_since = {s: self._missing_since.get(s, world.now) for s in missing}
        for source, since in self._missing_since.items():
            pod = self._pods[source]
            if not (pod.file or pod.kept.proven) or world.now > since + REMOVAL_GRACE:
                pod.withdraw(world.folder)
                del self._pods[source]

    def _step(self, world: World) -> None:
        self._turn_wanted = False
        for source, pod in sorted(self._pods.items()):
            if source not in self._missing_since:
                pod.step(world)
        if self._turn and not (self._turn_wanted or self._turn.is_being_admitted(world)):
            self._turn = None
            self.probe_within(0)
        if not self._turn:
            self._wishes = Wishes(0, (), self._kept_for_others(None))

    def _keep_empty_dirs(self, world: World) -> Iterator[str]:
        """Yield what went wrong."""
        empty_dirs = world.folder.empty_dirs
        try:
            records = empty_dirs.records()
            for source, pod in self._pods.items():
                try:
                    if run := pod.run(world, self.spec.sources.get(source)):
                        empty_dirs.keep(run, records)
                except OSError as error:
                    yield (
                        f"pod {pod.name} would lose its emptyDir volumes in a reboot: "
                        f"{error.strerror}; {empty_dirs.kubelet_root} must be one file system, "
                        "and among the ReadWritePaths of devwarden.service"
                    )
            names = {pod.name for pod in self._pods.values()}
            manifests = *self.spec.sources.values(), *world.folder.manifests.values()
            names |= {each.pod for each in manifests if each}
            # A file that has never been valid can be any pod's.
            if "" not in names:
                empty_dirs.give_up_others(names, records)
            empty_dirs.delete_unused()
        except OSError as error:
            yield f"emptyDir volumes cannot be looked after: {error.filename}: {error.strerror}"

    def _take_turn(self, pod: StaticPod, wishes: tuple[Wish, ...]) -> bool:
        if not self._turn or (self._turn is pod and wishes != self._wishes.wishes):
            self._turn = pod
            self._wishes = Wishes(time.monotonic_ns(), wishes, self._kept_for_others(pod))
        self._turn_wanted |= self._turn is pod
        # Our own fact comes back once the supervisor has it.
        return self._turn is pod and self.fact(Wishes) == self._wishes

    def _kept_for_others(self, pod: StaticPod | None) -> Devices:
        kept: dict[str, Counter[str]] = {}
        for other in self._pods.values():
            if other is not pod and (not other.file or other.state == "rejected"):
                for resource, keys in other.kept.devices.items():
                    kept.setdefault(resource, Counter()).update(keys)
        return {resource: dict(keys) for resource, keys in kept.items()}

    def _problems(self, world: World) -> Iterator[str]:
        if self._port and world.blind and self._pods:
            yield (
                "static pods are not supervised, as the kubelet does not answer on "
                f"{self._port.address}; {self._port.fix}"
            )
        for source, pod in self._pods.items():
            path, edit = f"{sources.FOLDER}/{source}", pod.kept.edit
            if pod.state == "rejected":
                yield f"{path}: pod {pod.name} was rejected: {pod.reason}"
            elif edit and pod.kept.refused:
                yield f"{path}: {NOT_TAKEN}. The last good manifest stays in force"
            for request in edit.requests if edit else ():
                if unknown := world.supply.unknown(request.resource):
                    yield f"{path}:{request.line}: {unknown}"

    def _changes(self, shown: dict[str, StaticPodStatus]) -> Iterator[str]:
        now, before, self._shown = time.monotonic(), self._shown, {}
        for source, status in shown.items():
            last, since = before.get(source, (None, now))
            self._shown[source] = status, (since := since if status == last else now)
            is_passing = (status.state == "waiting" or status.edit) and now < since + LOGGED_AFTER
            if status != self._logged.get(source) and not is_passing:
                self._logged[source] = status
                if status.state != "rejected":  # That is logged as a problem.
                    yield status.describe()
        names = {status.name for status in shown.values()}
        for source in sorted(self._logged.keys() - shown.keys()):
            if (name := self._logged.pop(source).name) not in names and name:
                yield f"{name} is withdrawn"
