"""What `devwarden check` says of the API server. Each right is tried, with dry runs for writes."""

import time
from collections.abc import Awaitable, Callable

from devwarden.proto.facts import DeviceEvent, Finding
from devwarden.proto.kinds import KubeSpec
from devwarden.workers.kube import events, slices
from devwarden.workers.kube.apiserver import ApiServer, ApiTrouble, Object

_SUBJECT = "API server"


async def findings(api: ApiServer, spec: KubeSpec) -> tuple[Finding, ...]:
    try:
        node = await api.node()
    except ApiTrouble as trouble:
        # Not an error: a node is often checked before it has joined its cluster.
        return (Finding("warning", _SUBJECT, str(trouble)),)
    refused = []
    for purpose, attempt in _attempts(api, spec, node).items():
        try:
            await attempt()
        except ApiTrouble as trouble:
            refused.append(Finding("error", _SUBJECT, f"cannot {purpose}: {trouble}"))
    return tuple(refused) or (Finding("ok", _SUBJECT, f"{api} allows all that this config needs"),)


def _attempts(
    api: ApiServer, spec: KubeSpec, node: Object
) -> dict[str, Callable[[], Awaitable[object]]]:
    attempts: dict[str, Callable[[], Awaitable[object]]] = {}
    if spec.cluster and (spec.cluster.labels or spec.cluster.condition):
        attempts["patch the Node"] = lambda: api.patch_node({}, dry_run=True)
    if spec.cluster and spec.cluster.events:
        trial = DeviceEvent("recovered", time.time(), "none", "", (), "", ())
        event = events.event(api.name, events.about_node(api.name), [(trial, 1)])
        attempts["post Events"] = lambda: api.create_event(event, dry_run=True)
    if spec.dra:
        empty = slices.new_slice(node, 0, {"generation": 1, "resourceSliceCount": 1}, [])
        attempts["list ResourceSlices"] = api.slices
        attempts["write ResourceSlices"] = lambda: api.write_slice(empty, dry_run=True)
        attempts["list the node's pods"] = api.pods
        attempts["read claims"] = lambda: _read_a_claim(api)
    return attempts


async def _read_a_claim(api: ApiServer) -> None:
    try:
        await api.claim("default", "devwarden-check")
    except ApiTrouble as trouble:
        # A kubelet may read the claims of its own pods, and so cannot be shown to.
        if trouble.code != 404 and f'"system:node:{api.name}"' not in str(trouble):
            raise
