"""Runs the checks of each kind of device, and those that every node needs."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec

from devwarden.proto.facts import Finding, Findings
from devwarden.proto.jobs import CheckSpec
from devwarden.proto.kinds import KINDS
from devwarden.proto.messages import Report
from devwarden.workers.checks import gpudirect
from devwarden.workers.containers import worker as containers
from devwarden.workers.hooks import worker as hooks
from devwarden.workers.host import sysfs
from devwarden.workers.runtime.base import Worker, load
from devwarden.workers.static_pods import checks as static_pods
from devwarden.workers.topology import manager

# Each worker that watches a folder takes one instance; a large node has about this many.
INOTIFY_WANTED = 32


def _inotify_instances_in_use() -> int:
    count = 0
    for pid in filter(str.isdigit, sysfs.names("/proc")):
        if f"\nUid:\t{os.getuid()}\t" in sysfs.read(f"/proc/{pid}/status"):
            links = (f"/proc/{pid}/fd/{fd}" for fd in sysfs.names(f"/proc/{pid}/fd"))
            count += sum(sysfs.link_name(link) == "anon_inode:inotify" for link in links)
    return count


def _inotify() -> Finding:
    # The second file has this user namespace's own limit.
    files = ("/proc/sys/fs/inotify/max_user_instances", "/proc/sys/user/max_inotify_instances")
    limit = min((int(text) for text in map(sysfs.read, files) if text.isdigit()), default=0)
    free = max(limit - _inotify_instances_in_use(), 0)
    if free >= INOTIFY_WANTED:
        return Finding("ok", "inotify", f"{free} of {limit} instances are free")
    few = f"only {free} of {limit} instances are free, so some changes wait for a poll"
    return Finding(
        "warning", "inotify", few, f"sysctl fs.inotify.max_user_instances={limit + 1024}"
    )


class CheckWorker(Worker[CheckSpec]):
    # The kernel shows a PCI function's extended capabilities only with this. No daemon runs it.
    capabilities = ("SYS_ADMIN",)
    _report: Report | None = None

    def probe(self) -> Report:
        if not self._report:
            asks = self.spec.runtime
            runtime = containers.ask_once(asks, self.tree) if asks else None
            # A kind's checks read the runtime's setup as its scanner does.
            self.facts = (runtime.setup,) if runtime and runtime.setup else ()
            kinds = (each for kind in self.spec.kinds.items() for each in self._of_kind(*kind))
            of_node = Findings((*kinds, *gpudirect.findings(self.tree)), about_node=True)
            facts = [of_node, Findings(tuple(self._findings(runtime)))]
            if self.spec.static_pods:
                facts.append(static_pods.findings(self.tree, self.spec.static_pods))
            self._report = Report(facts=tuple(facts))
        return self._report

    def _of_kind(self, name: str, spec: Any) -> Iterator[Finding]:
        if checks := KINDS[name].checks:
            yield from load(checks)(
                self, msgspec.convert(spec, load(KINDS[name].scanner).spec_type)
            )

    def _findings(self, runtime: containers.Memo | None) -> Iterator[Finding]:
        if self.spec.runtime:
            yield containers.finding(self.spec.runtime, runtime)
        for wrong in filter(None, map(hooks.unusable, self.spec.hooks)):
            yield Finding("error", "hook", wrong, "correct its [[hooks]] command")
        yield manager.finding(self.tree, self.spec.kubelet_root)
        yield _inotify()
