"""Gathers what `devwarden check` says about the CPU pools."""

from collections.abc import Iterator

from devwarden.proto.facts import Finding
from devwarden.proto.jobs import CheckSpec
from devwarden.proto.kinds.cpu import CpuSpec
from devwarden.workers.cpu.isolation import checks as isolation
from devwarden.workers.cpu.pinning import checks as pinning
from devwarden.workers.cpu.source import PoolSource
from devwarden.workers.runtime.base import Worker


def findings(worker: Worker[CheckSpec], spec: CpuSpec) -> Iterator[Finding]:
    source, tree = PoolSource(worker), worker.tree
    source.refresh(spec.table.pool_files, spec.node.labels)
    if spec.configured or source.accepted or source.problems:
        yield from pinning.findings(spec, tree.real)
    yield from isolation.findings(tree, spec, worker.spec.run_dir, source.pools, source.topology)
