"""The API server, as one node sees it. It is heavy: import it only in workers that need it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from lightkube import ApiError, Client, ConfigError, KubeConfig
from lightkube.resources.core_v1 import Node, Pod
from lightkube.types import PatchType

from devwarden.proto.settings import NodeInfo

# Seconds that a request may stall.
TIMEOUT = 5.0
_ADVICE = {
    401: "; renew the credentials in {node.kubeconfig}",
    403: "; give the user in {node.kubeconfig} the role in examples/rbac.yaml",
    404: "; check that this node's name is {node.name}",
}


class ApiTrouble(Exception):
    """The same trouble has the same text, so that it is logged once."""


class ApiServer:
    """Objects come back as the JSON data that the server sent."""

    def __init__(self, client: Client, node: str) -> None:
        self._client = client
        self._node = node

    def node(self) -> dict[str, Any]:
        return self._client.get(Node, self._node).to_dict()

    def patch_node(self, patch: Mapping[str, Any]) -> None:
        """Through `status`, which takes annotations too and gives no right to taint or cordon."""
        self._client.patch(Node.Status, self._node, dict(patch), patch_type=PatchType.MERGE)

    def pending_pods(self) -> list[dict[str, Any]]:
        fields = {"spec.nodeName": self._node, "status.phase": "Pending"}
        return [pod.to_dict() for pod in self._client.list(Pod, namespace="*", fields={**fields})]

    def annotate_pod(
        self, namespace: str, name: str, uid: str, annotations: Mapping[str, str | None]
    ) -> None:
        # A UID cannot change, so the patch fails on another pod that has taken the name.
        patch = {"metadata": {"uid": uid, "annotations": dict(annotations)}}
        self._client.patch(Pod, name, patch, namespace=namespace, patch_type=PatchType.MERGE)


@contextmanager
def connect(node: NodeInfo, timeout: float = TIMEOUT) -> Iterator[ApiServer]:
    """Reads the kubeconfig anew, so rotated credentials count. Failures become ApiTrouble."""
    try:
        config = KubeConfig.from_file(node.kubeconfig)
        client = Client(
            config, timeout=httpx2.Timeout(timeout), field_manager="devwarden", trust_env=False
        )
    except Exception as error:  # lightkube lets the errors of YAML, TLS and its own lookups out.
        # A parser's message would quote the file, and with it a credential.
        why = error if isinstance(error, OSError | ConfigError) else type(error).__name__
        raise ApiTrouble(f"{node.kubeconfig} is not a usable kubeconfig: {why}") from error
    server = f"the API server at {client.config.cluster.server}"
    try:
        with client:
            yield ApiServer(client, node.name)
    except ApiError as error:
        advice = _ADVICE.get(error.response.status_code, "").format(node=node)
        raise ApiTrouble(f"{server} says: {error.status.message}{advice}") from error
    except httpx2.TimeoutException as error:
        raise ApiTrouble(f"{server} does not answer") from error
    except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
        raise ApiTrouble(f"cannot use {server}: {error}") from error
