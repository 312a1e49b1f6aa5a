"""Reads a kubeconfig's current context as kubectl does. No error quotes the file."""

import base64
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import msgspec
import yaml
from lightkube.config import models
from msgspec import Struct, field

from devwarden.proto.files.documents import NO_BREAK_SPACE, BadFile, read_bytes

T = TypeVar("T")
_EXEC_VERSIONS = [f"client.authentication.k8s.io/{v}" for v in ("v1", "v1beta1", "v1alpha1")]


class Unusable(Exception):
    """Its text says what is wrong with the kubeconfig."""


class Cluster(models.Cluster):
    """Adds the fields that lightkube's model lacks."""

    tls_server_name: str = field(name="tls-server-name", default="")
    proxy_url: str = field(name="proxy-url", default="")


class Exec(models.UserExec):
    """Adds the fields that lightkube's model of an exec plugin lacks."""

    provide_cluster_info: bool | None = field(name="provideClusterInfo", default=None)
    interactive_mode: str | None = field(name="interactiveMode", default=None)


class User(models.User):
    exec: Exec | None = None


class Kubeconfig(Struct, frozen=True):
    path: str
    cluster: Cluster
    user: User

    @property
    def server(self) -> str:
        server = self.cluster.server.rstrip("/")
        return server if "://" in server else f"https://{server}"

    def beside(self, path: str) -> str:
        return os.path.join(os.path.dirname(self.path), path)

    def files(self) -> list[str]:
        """Return the files that it names. Any may be replaced when credentials are rotated."""
        user = self.user
        named = user.token_file, user.client_cert, user.client_key
        return [self.beside(path) for path in (*named, self.cluster.certificate_auth) if path]

    def content(self, data: str | None, path: str | None) -> bytes:
        """Return something that is given either in base64 or as a file, or raise BadFile."""
        if data or not path:
            return base64.b64decode(data or "")
        return read_bytes(self.beside(path))

    def authority(self) -> bytes:
        cluster = self.cluster
        return self.content(cluster.certificate_auth_data, cluster.certificate_auth)

    def client_pem(self) -> bytes:
        """Return the certificate and its key. The kubelet keeps both in one file."""
        user = self.user
        certificate = self.content(user.client_cert_data, user.client_cert)
        key = self.content(user.client_key_data, user.client_key)
        return certificate and b"\n".join((certificate, key))

    def tls(self, client_pem: bytes) -> ssl.SSLContext:
        # From Python 3.13, create_default_context would refuse a CA which lacks extensions,
        # as those of clusters made before 2020 do, although every other client takes it.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        with ExitStack() as files, _explained("a certificate or a key cannot be loaded"):
            if authority := self.authority():
                context.load_verify_locations(_as_path(authority, files))
            elif self.cluster.insecure:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            else:
                context.load_default_certs()
            if client_pem:
                context.load_cert_chain(_as_path(client_pem, files), password="")
        return context


class _Loader(yaml.SafeLoader):
    """Refuses a no-break space outside quotes, which YAML would take for a letter of a key."""

    def scan_plain(self) -> yaml.ScalarToken:
        token: yaml.ScalarToken = super().scan_plain()
        if NO_BREAK_SPACE in token.value:
            line = token.start_mark.line + 1
            raise Unusable(f"line {line} has a no-break space; type a plain space in its place")
        return token


def _as_path(data: bytes, files: ExitStack) -> str:
    """Return a path for OpenSSL, to a file that has no name and is never left behind."""
    file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    file.write(data)
    return f"/proc/self/fd/{file.fileno()}"


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (ssl.SSLError, ValueError) as error:  # msgspec names the place, and not the value.
        raise Unusable(f"{what}: {getattr(error, 'reason', None) or error}") from None


def _entry(document: Any, table: str, name: object, kind: type[T]) -> T:
    entries = document.get(f"{table}s")
    for entry in entries if isinstance(entries, list) else ():
        if isinstance(entry, dict) and entry.get("name") == name:
            with _explained(f"its {table} {name}"):
                fields = msgspec.convert(entry.get(table) or {}, dict[str, Any])
                # To kubectl, a field that is null is left out.
                given = {key: value for key, value in fields.items() if value is not None}
                return msgspec.convert(given, kind, strict=False)
    raise Unusable(f"it has no {table} called {name}")


def load(path: str) -> Kubeconfig:
    try:
        document = yaml.load(data := read_bytes(path), _Loader)
    except BadFile as error:
        raise Unusable(error.wrong) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise Unusable(f"line {line} is not printable UTF-8 text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise Unusable("it is not YAML" + (f", at line {mark.line + 1}" if mark else "")) from None
    current = document.get("current-context") if isinstance(document, dict) else None
    if not (current and isinstance(current, str)):
        raise Unusable("it has no current-context; choose one with `kubectl config use-context`")
    context = _entry(document, "context", current, models.Context)
    user = _entry(document, "user", context.user, User) if context.user else User()
    config = Kubeconfig(path, _entry(document, "cluster", context.cluster, Cluster), user)
    if wrong := _objection(config):
        raise Unusable(wrong)
    return config


def _objection(config: Kubeconfig) -> str:
    user, proxy = config.user, config.cluster.proxy_url
    name = config.cluster.tls_server_name.removesuffix(".")
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        return "its proxy-url must start with http:// or https://; SOCKS is not supported"
    if name and not all(re.fullmatch(r"[\w:-]{1,63}", part, re.ASCII) for part in name.split(".")):
        return "its tls-server-name is not a host name"
    if user.token or user.token_file:
        return ""
    if user.exec and user.exec.apiVersion not in _EXEC_VERSIONS:
        return f"its exec plugin needs an apiVersion such as {_EXEC_VERSIONS[0]}"
    if user.exec and user.exec.interactive_mode == "Always":
        return "its exec plugin needs a terminal, and a service has none; use a token"
    if user.auth_provider and not (user.exec or user.username):
        return "auth-provider is not supported; use the provider's exec plugin, or a token"
    return ""
