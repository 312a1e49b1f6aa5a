"""Kubeconfigs as kubeadm, k3s and the clouds write them, against a server with real TLS."""

import asyncio
import base64
import json
import os
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager

import pytest
import yaml

from devwarden.proto.settings import NodeInfo
from devwarden.workers.kube import apiserver, credentials
from tests.kit.apiserver import NODE, ApiServer
from tests.kit.host import link, put
from tests.rigs.waiting import wait_for

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")

EXEC = "client.authentication.k8s.io/"
PLUGIN = """#!/bin/sh
cd "$(dirname "$0")"
echo "$1 $REGION $KUBERNETES_EXEC_INFO" >>calls
cat answer
"""


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """The CA has neither key usage nor key IDs, like those of old clusters."""
    folder = tmp_path_factory.mktemp("pki")
    new = "openssl req -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    sign = "openssl x509 -req -days 2 -extfile"
    script = f"""
        printf '%s\\n' subjectKeyIdentifier=none authorityKeyIdentifier=none >none
        (cat none; echo basicConstraints=CA:TRUE) >ca.ext
        (cat none; echo subjectAltName=DNS:kubernetes) >leaf.ext
        {new} -subj /CN=ca -keyout ca.key | {sign} ca.ext -key ca.key -out ca.crt
        for name in server first second; do
            {new} -subj /CN=$name -keyout $name.key |
                {sign} leaf.ext -CA ca.crt -CAkey ca.key -out $name.crt
            cat $name.crt $name.key >$name.pem
        done
    """
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def api(folder, pki):
    """Its certificate has the name "kubernetes", and not the address that it is reached at."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "server.pem")
    tls.load_verify_locations(pki / "ca.crt")
    tls.verify_mode = ssl.CERT_OPTIONAL
    with ApiServer(folder, tls) as api:
        api.cluster = {"server": api.url, "tls-server-name": "kubernetes"}
        api.cluster["certificate-authority-data"] = data(pki / "ca.crt")
        yield api


def data(path):
    return base64.b64encode(path.read_bytes()).decode()


def outcomes(api, *between):
    """Of a request, and of one more after each of these steps, all by one client."""

    async def run():
        client, found = apiserver.ApiServer(NodeInfo(NODE, kubeconfig=str(api.kubeconfig))), []
        for step in (*between, lambda: None):
            try:
                await client.node()
                found.append(api.authorizations[-1])
            except apiserver.ApiTrouble as trouble:
                found.append(str(trouble))
            step()
        return found

    return asyncio.run(run())


def outcome(api, user, **cluster):
    api.write_kubeconfig(api.cluster | {k.replace("_", "-"): v for k, v in cluster.items()}, user)
    return outcomes(api)[0]


def plugin(folder, status, version="v1", **more):
    put(folder / "bin/plugin", PLUGIN)
    (folder / "bin/plugin").chmod(0o755)
    put(folder / "bin/answer", json.dumps({"kind": "ExecCredential", "status": status}))
    return {"exec": {"apiVersion": EXEC + version, "command": "bin/plugin", "env": None, **more}}


def test_kubeadms_rotated_certificate_is_followed(daemon, api, folder, host, pki):
    current = folder / "kubelet-client-current.pem"
    link(current, pki / "first.pem")
    api.write_kubeconfig(
        api.cluster, dict.fromkeys(("client-certificate", "client-key"), str(current))
    )
    api.kubeconfig.write_text(yaml.safe_dump(json.loads(api.kubeconfig.read_text())))
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.start(f"{api.table}[cluster]")
    wait_for(lambda: "first" in api.authorizations and api.node["status"], "the first certificate")
    link(folder / "next", pki / "second.pem")
    (folder / "next").replace(current)
    host.set_state("mlx5_0", "DOWN")
    wait_for(lambda: api.events and api.authorizations[-1] == "second", "the second certificate")
    assert not daemon.problems("api_server")


def test_certificates_and_tokens_in_files_or_inline(api, folder, pki):
    shutil.copytree(pki, folder / "agent")
    k3s = {"client-certificate": "agent/first.crt", "client-key": "agent/first.key"}
    beside = {"certificate_authority": "agent/ca.crt", "certificate_authority_data": None}
    assert outcome(api, k3s, **beside) == "first"
    inline = {"client-certificate-data": data(pki / "second.crt")}
    assert outcome(api, inline | {"client-key-data": data(pki / "second.key")}) == "second"
    assert outcome(api, {"username": "a", "password": "b"}) == "Basic YTpi"
    blind = {"certificate_authority_data": None, "tls_server_name": None}
    assert outcome(api, {"token": "t"}, insecure_skip_tls_verify=True, **blind) == "Bearer t"

    put(folder / "token", "one")
    api.write_kubeconfig(
        api.cluster | {"server": f"{api.url}/k8s/clusters/c-1/"}, {"tokenFile": "token"}
    )
    assert outcomes(api, lambda: put(folder / "token", "two")) == ["Bearer one", "Bearer two"]


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_an_exec_plugin_is_run_again_only_when_its_token_is_no_good(api, folder, version):
    def answer(**status):
        return lambda: put(folder / "bin/answer", json.dumps({"status": status}))

    def refuse(code):
        return lambda: setattr(api, "failure", code)

    more = {"args": ["get-token"], "env": [{"name": "REGION", "value": "north"}]}
    expired = {"token": "old", "expirationTimestamp": "2020-01-01T00:00:00Z"}
    api.write_kubeconfig(
        api.cluster, plugin(folder, expired, version, provideClusterInfo=True, **more)
    )
    found = outcomes(api, answer(token="new"), answer(token="last"), refuse(401), refuse(0))
    assert found[:3] == ["Bearer old", "Bearer new", "Bearer new"] and found[4] == "Bearer last"
    assert "renew the credentials" in found[3]
    calls = (folder / "bin/calls").read_text().splitlines()
    argument, variable, request = calls[0].split(" ", 2)
    assert (len(calls), argument, variable) == (3, "get-token", "north")
    assert json.loads(request)["spec"] == {"interactive": False, "cluster": api.cluster}


def test_an_exec_plugin_does_not_get_the_daemons_own_variables(api, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/usr/lib/devwarden")
    monkeypatch.setenv("AWS_PROFILE", "north")
    script = 'echo "$AWS_PROFILE:$PYTHONPATH:" >&2; exit 1'
    assert outcome(api, plugin(folder, {}, command="sh", args=["-c", script])).endswith("north::")


def test_an_exec_plugin_can_give_a_certificate(api, folder, pki):
    files = {"clientCertificateData": "first.crt", "clientKeyData": "first.key"}
    status = {field: (pki / name).read_text() for field, name in files.items()}
    assert outcome(api, plugin(folder, status)) == "first"


@contextmanager
def proxy(to_port):
    """It leads to that port, whatever it is asked for."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            with socket.create_connection(("127.0.0.1", to_port)) as far:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.request, self.request: far}
                while chunk := (end := select.select(other, [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(chunk)

    asked = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_address[1], asked
        server.shutdown()


def test_a_proxy_is_used(api):
    with proxy(api.server_port) as (port, asked):
        through = {"server": "api.invalid:6443", "proxy_url": f"http://a:b@127.0.0.1:{port}"}
        assert outcome(api, {"token": "t"}, **through) == "Bearer t"
    assert asked[0].startswith("CONNECT api.invalid:6443") and "Basic YTpi" in asked[0]


SECRET = "hunter2"
TOKEN = {"token": SECRET}


@pytest.mark.parametrize(
    ("user", "cluster", "words"),
    [
        (TOKEN, {"tls_server_name": None}, "check the kubeconfig's certificate-authority and tls-"),
        (TOKEN, {"proxy_url": f"socks5://a:{SECRET}@127.0.0.1:1"}, "SOCKS is not supported"),
        (TOKEN, {"proxy_url": f"http://a:{SECRET}@127.0.0.1:x"}, "is not a URL"),
        (TOKEN, {"certificate_authority_data": "AAAA"}, "a certificate or a key cannot be loaded"),
        (TOKEN, {"server": "127.0.0.1:65536"}, "a port that is out of range"),
        (TOKEN, {"tls_server_name": ".a"}, "tls-server-name is not a host name"),
        (TOKEN, {"server": ["a"]}, "its cluster c: Expected `str`, got `array` - at `$.server`"),
        ({"token": f"{SECRET}\nx"}, {}, "its token has a line break"),
        ({"client-certificate-data": SECRET[:5]}, {}, "is not base64"),
        ({"client-certificate": "gone.pem"}, {}, "gone.pem: cannot be read: No such file"),
        (
            {"auth-provider": {"name": "oidc", "config": TOKEN}},
            {},
            "auth-provider is not supported",
        ),
        ({"exec": {"apiVersion": "v9", "command": "x"}}, {}, "needs an apiVersion such as"),
    ],
)
def test_what_cannot_work_is_named_and_no_secret_is_quoted(api, user, cluster, words):
    found = outcome(api, user, **cluster)
    assert words in found and SECRET not in found


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"interactiveMode": "Always"}, "needs a terminal"),
        ({"command": "no-such-plugin", "installHint": "Install\n it"}, "directory; Install it"),
        ({"command": "sh", "args": ["-c", "echo no role >&2; exit 3"]}, "status 3: no role"),
        ({"command": "echo", "args": [SECRET]}, "printed no ExecCredential"),
        ({"command": "sleep", "args": ["100"]}, "did not end within"),
    ],
)
def test_an_exec_plugin_that_fails_is_named(api, folder, monkeypatch, more, words):
    monkeypatch.setattr(credentials, "EXEC_LIMIT", 0.2 if "within" in words else 10)
    found = outcome(api, plugin(folder, {}, **more))
    assert words in found and SECRET not in found


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no current-context"),
        ("- a", "no current-context"),
        ("current-context: x\ncontexts: 3", "no context called x"),
        ("[" * 5000, "not YAML"),
    ],
    ids=["empty", "list", "no contexts", "deep"],
)
def test_a_file_that_is_no_kubeconfig(api, text, words):
    api.kubeconfig.write_text(text)
    assert words in outcomes(api)[0]


def as_yaml(api, user):
    api.write_kubeconfig(api.cluster, user)
    return yaml.safe_dump(json.loads(api.kubeconfig.read_text()), allow_unicode=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_kubeconfig_from_windows_keeps_its_quoted_values(api, encoding):
    text = as_yaml(api, {"username": "a", "password": "b #\xa0c"})
    api.kubeconfig.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert outcomes(api) == ["Basic " + base64.b64encode("a:b #\xa0c".encode()).decode()]


@pytest.mark.parametrize("pasted", ["\xa0\xa0\xa0\xa0token: ", "    token:\xa0"])
def test_a_no_break_space_in_a_kubeconfigs_layout_is_named_with_its_line(api, pasted):
    """To YAML it is a letter, so the user would have no token, and nothing would say why."""
    before, _, after = as_yaml(api, TOKEN).partition("    token: ")
    api.kubeconfig.write_text(before + pasted + after)
    (found,) = outcomes(api)
    assert f"line {len(before.splitlines()) + 1} has a no-break space" in found
    assert SECRET not in found


def test_a_kubeconfig_in_another_encoding_is_named_with_its_line(api):
    api.kubeconfig.write_bytes("kind: Config\n# café\n".encode("cp1252"))
    assert "line 2 is not printable UTF-8 text" in outcomes(api)[0]


def test_tokens_and_certificates_from_windows(api, folder, pki):
    def saved(name, text, encoding):
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
        return name

    assert outcome(api, {"tokenFile": saved("t", "one\n", "utf-8-sig")}) == "Bearer one"
    pem = saved("pem", (pki / "first.pem").read_text(), "utf-8-sig")
    assert outcome(api, {"client-certificate": pem, "client-key": pem}) == "first"
    for text, encoding in (SECRET, "utf-16"), (f"{SECRET}\xa0x", "utf-8"):
        found = outcome(api, {"tokenFile": saved("t", text, encoding)})
        assert "write it as one line of ASCII" in found and SECRET not in found


def test_a_file_that_would_never_end_is_refused(api, folder):
    os.mkfifo(folder / "fifo")
    put(folder / "large", "x" * (1 << 20))
    assert "fifo: is not a regular file" in outcome(api, {"tokenFile": "fifo"})
    assert "large: is over the limit of 1 MiB" in outcome(api, {"tokenFile": "large"})


def test_null_counts_as_left_out(api, folder):
    user = plugin(folder, {"token": "t"}, args=None, installHint=None, provideClusterInfo=None)
    nulls = {"proxy_url": None, "insecure_skip_tls_verify": None}
    assert outcome(api, user | {"token": None}, **nulls) == "Bearer t"
