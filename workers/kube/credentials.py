"""Gets the credentials for the API server from the kubeconfig, or from its exec plugin."""

import asyncio
import base64
import json
import math
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct

from devwarden.workers.kube.kubeconfig import Exec, Kubeconfig, Unusable
from devwarden.workers.runtime import process

# A plugin may take this many seconds.
EXEC_LIMIT = 30.0


class Credentials(Struct, frozen=True):
    # Either or both of these may be empty.
    authorization: str
    client_pem: bytes
    # This is Unix time.
    expires: float = math.inf


class _Status(Struct, frozen=True, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(Struct, frozen=True):
    status: _Status


async def obtain(config: Kubeconfig) -> Credentials:
    user, pem = config.user, config.client_pem()
    if user.token_file or user.token:
        token = config.content(None, user.token_file).decode("utf-8-sig", "replace")
        return Credentials(_bearer(token or user.token or ""), pem)
    if user.exec:
        given = await _run(config, user.exec)
        own_pem = f"{given.client_certificate_data}\n{given.client_key_data}".strip().encode()
        expiry = given.expiration_timestamp
        return Credentials(
            _bearer(given.token), own_pem or pem, expiry.timestamp() if expiry else math.inf
        )
    basic = base64.b64encode(f"{user.username}:{user.password or ''}".encode()).decode()
    return Credentials(f"Basic {basic}" if user.username else "", pem)


def _bearer(token: str) -> str:
    # The HTTP library's own error would quote it.
    if not ((token := token.strip()).isascii() and token.isprintable()):
        wrong = "its token has a line break or another character that no token has"
        raise Unusable(f"{wrong}; write it as one line of ASCII")
    return token and f"Bearer {token}"


async def _run(config: Kubeconfig, plugin: Exec) -> _Status:
    who = f"its exec plugin {plugin.command}"
    try:
        child = await asyncio.create_subprocess_exec(
            config.beside(plugin.command) if "/" in plugin.command else plugin.command,
            *plugin.args or (),
            env=_environment(config, plugin),
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,
            preexec_fn=process.become_command,
        )
    except OSError as error:
        hint = " ".join((plugin.installHint or "").split())[:300] or "give its whole path"
        raise Unusable(f"{who} cannot be run: {error.strerror}; {hint}") from None
    try:
        output, errors = await asyncio.wait_for(child.communicate(), EXEC_LIMIT)
    except TimeoutError:
        raise Unusable(f"{who} did not end within {EXEC_LIMIT:g} s") from None
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.communicate(), 1)
    if child.returncode:
        said = errors.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise Unusable(f"{who} exited with status {child.returncode}: {said}")
    with suppress(msgspec.MsgspecError):
        status = msgspec.json.decode(output, type=_ExecCredential).status
        if status.token or status.client_certificate_data:
            return status
    raise Unusable(f"{who} printed no ExecCredential with a token or a certificate")


def _environment(config: Kubeconfig, plugin: Exec) -> dict[str, str]:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        authority = base64.b64encode(config.authority()).decode()
        cluster = msgspec.structs.replace(
            config.cluster, certificate_auth=None, certificate_auth_data=authority or None
        )
        spec["cluster"] = msgspec.to_builtins(cluster)
    request = {"kind": "ExecCredential", "apiVersion": plugin.apiVersion, "spec": spec}
    own = {variable.name: variable.value for variable in plugin.env or ()}
    return process.command_environment() | own | {"KUBERNETES_EXEC_INFO": json.dumps(request)}
