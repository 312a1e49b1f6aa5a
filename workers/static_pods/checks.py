"""What `devwarden check` says about the static pods' manifests, and about the kubelet's set-up."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from devwarden.proto.facts import Finding, Findings
from devwarden.proto.jobs import StaticPodsSpec
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import kubelet, published, sources, supply
from devwarden.workers.static_pods.manifest import page_size
from devwarden.workers.static_pods.sources import Source

_SUBJECT = "static pods"


def findings(tree: Tree, config: StaticPodsSpec) -> Findings:
    folder = tree.path(sources.FOLDER)
    try:
        found = sources.read(folder)
    except FileNotFoundError:
        return Findings(())
    except OSError as error:
        wrong = f"{folder} cannot be read: {error.strerror}"
        return Findings((Finding("warning", _SUBJECT, wrong, "run as root"),))
    fix = "correct it; until then its last good manifest, if it had one, stays in force"
    lines = [Finding("error", _SUBJECT, text, fix) for text in found.errors]
    if found.valid and not found.errors:
        lines.append(Finding("ok", _SUBJECT, f"every manifest is valid ({len(found.valid)})"))
    lines += (Finding("warning", _SUBJECT, text, "correct or remove it") for text in found.warnings)
    if found.valid:
        lines += (*_huge_pages(tree, found.valid), *_secrets(tree), *_set_up(tree, config))
    asked = {
        resource: f"{folder}/{source.file}:{source.lines[resource]}"
        for source in found.valid
        for resource in source.manifest.needs
    }
    return Findings(tuple(lines), asked, tuple(supply.listed(config.plugin_dir)))


def _huge_pages(tree: Tree, valid: tuple[Source, ...]) -> Iterator[Finding]:
    wanted, places = Counter[int](), dict[int, list[str]]()
    for source in valid:
        for resource, amount in source.manifest.peaks.items():
            if size := page_size(resource):
                wanted[size] += amount // size
                places.setdefault(size, []).append(f"{source.file}:{source.lines[resource]}")
    for size, count in sorted(wanted.items()):
        path = f"/sys/kernel/mm/hugepages/hugepages-{size >> 10}kB/nr_hugepages"
        asked = f"{count} huge pages of {size >> 10} kB are asked for ({', '.join(places[size])})"
        if not (there := sysfs.read(tree.path(path))).isdigit():
            fix = "ask for a size that /sys/kernel/mm/hugepages lists"
            yield Finding("error", _SUBJECT, f"{asked}, but this kernel has no such size", fix)
        elif int(there) < count:
            for_good = f"hugepagesz={size >> 10}K hugepages={count} on the kernel's command line"
            fix = f"echo {count} >{path}, and restart the kubelet; {for_good} makes that last"
            yield Finding("warning", _SUBJECT, f"{asked}, and the node has {there}", fix)
        else:
            yield Finding("ok", _SUBJECT, f"{asked}, and the node has {there}")


def _secrets(tree: Tree) -> Iterator[Finding]:
    for path, what in (sources.FOLDER, "the manifests"), (kubelet.CERTIFICATE, "the kubelet's key"):
        with suppress(OSError):
            if os.stat(tree.path(path)).st_mode & (stat.S_IROTH | stat.S_IXOTH):
                wrong = f"any local user can read {what} in {path}"
                yield Finding("warning", _SUBJECT, wrong, f"chmod o= {path}")


def _set_up(tree: Tree, config: StaticPodsSpec) -> Iterator[Finding]:
    if not os.path.isdir(tree.path(published.FOLDER)):
        fix = "systemctl enable --now devwarden-static-pods"
        yield Finding("warning", _SUBJECT, f"{published.FOLDER} is missing", fix)
    if not ((port := kubelet.port(tree, config.table)) and supply.kubelet_runs(config.plugin_dir)):
        return
    if kubelet.ask(port) is None:
        outcome = "edits wait and a rejected pod would stay dead"
        wrong = f"the kubelet does not answer on {port.address}, so {outcome}"
        yield Finding("warning", _SUBJECT, wrong, port.fix)
    read_only = kubelet.READ_ONLY_PORT if port.certificate else port
    if kubelet.ask(read_only) is not None:
        wrong = f"any local user can read every pod's env from the kubelet at {read_only.address}"
        fix = "remove its readOnlyPort and restart it"
        yield Finding("warning", _SUBJECT, wrong, fix if port.certificate else f"{port.fix}; {fix}")
