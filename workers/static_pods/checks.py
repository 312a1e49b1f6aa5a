"""What `devwarden check` says about the static pods' manifests."""

import os
from collections.abc import Iterator

from devwarden.proto.facts import Finding, Findings
from devwarden.proto.kinds import StaticPodsSpec
from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import kubelet, published, sources
from devwarden.workers.static_pods.supply import KubeletDevices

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
    good = {f"{folder}/{name}": each for name, each in found.manifests.items() if each}
    fix = "correct it; until then its last good manifest, if it had one, stays in force"
    lines = [Finding("error", _SUBJECT, text, fix) for text in found.errors]
    if good and not found.errors:
        lines.append(Finding("ok", _SUBJECT, f"every manifest is valid ({len(good)})"))
    lines += (Finding("warning", _SUBJECT, text, "correct or remove it") for text in found.warnings)
    devices = KubeletDevices(config.plugin_dir)
    lines += _set_up(tree, config, devices) if good else ()
    requests = ((path, request) for path, each in good.items() for request in each.requests)
    asked = {r.resource: f"{path}:{r.line}" for path, r in requests}
    return Findings(tuple(lines), asked, tuple(devices.listed()))


def _set_up(tree: Tree, config: StaticPodsSpec, devices: KubeletDevices) -> Iterator[Finding]:
    if not os.path.isdir(tree.path(published.FOLDER)):
        fix = "systemctl enable --now devwarden-static-pods"
        yield Finding("warning", _SUBJECT, f"{published.FOLDER} is missing", fix)
    if not ((port := kubelet.port(tree, config.table)) and devices.kubelet_runs()):
        return
    if kubelet.ask(port) is None:
        wrong = f"the kubelet does not answer on {port.address}, so a rejected pod would stay dead"
        yield Finding("warning", _SUBJECT, wrong, port.fix)
    read_only = kubelet.READ_ONLY_PORT if port.certificate else port
    if kubelet.ask(read_only) is not None:
        wrong = f"any local user can read every pod's env from the kubelet at {read_only.address}"
        fix = "remove its readOnlyPort"
        yield Finding("warning", _SUBJECT, wrong, fix if port.certificate else f"{port.fix}; {fix}")
