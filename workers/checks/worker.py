"""The checks of `devwarden check` that look at the node, and so might hang."""

import os
from collections.abc import Iterator
from contextlib import suppress

from devwarden.proto.documents import BadFile, read_text
from devwarden.proto.facts import Finding, Findings
from devwarden.proto.kinds import CheckSpec
from devwarden.proto.messages import Report
from devwarden.workers.containers import worker as containers
from devwarden.workers.cpu.isolation import checks as isolation
from devwarden.workers.cpu.pinning import checks as pinning
from devwarden.workers.cpu.source import PoolSource
from devwarden.workers.gpu.nvidia import compat, toolkit
from devwarden.workers.hooks import worker as hooks
from devwarden.workers.host import sysfs
from devwarden.workers.rdma import checks as rdma_checks
from devwarden.workers.rdma.layout import CLASS
from devwarden.workers.runtime.base import Worker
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
    # The second is this user namespace's own limit.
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
    """Looks at the node once, and publishes what it finds."""

    spec_type = CheckSpec
    _report: Report | None = None

    def probe(self) -> Report:
        if not self._report:
            facts = [Findings(tuple(self._findings()))]
            if self.spec.static_pods:
                facts.append(static_pods.findings(self.tree, self.spec.static_pods))
            self._report = Report(facts=tuple(facts))
        return self._report

    def _findings(self) -> Iterator[Finding]:
        rdma, cpu = self.spec.rdma, self.spec.cpu
        if rdma and (rdma.configured or sysfs.names(self.tree.path(CLASS))):
            yield from rdma_checks.findings(self.tree)
        if cpu:
            source = PoolSource(self)
            source.refresh(cpu.table.pool_files, cpu.node.labels)
            if cpu.configured or source.accepted or source.problems:
                yield from pinning.findings(cpu, self.tree.real)
            pools = source.pools, source.topology
            yield from isolation.findings(self.tree, cpu, self.spec.run_dir, *pools)
        if nvidia := self.spec.nvidia:
            table = nvidia.table
            with suppress(BadFile):  # The scanner reports it.
                if path := nvidia.compat_file:
                    table = compat.read(path, read_text(path), table).table
            yield toolkit.finding(self.tree, table)
        if self.spec.runtime:
            yield containers.finding(self.spec.runtime, self.tree)
        for wrong in filter(None, map(hooks.unusable, self.spec.hooks)):
            yield Finding("error", "hook", wrong, "correct its [[hooks]] command")
        yield manager.finding(self.tree, self.spec.kubelet_root)
        yield _inotify()
