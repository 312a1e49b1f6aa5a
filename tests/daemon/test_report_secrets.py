"""A secret is planted wherever a user can put one, and none may reach the archive of a report."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.daemon.test_report import PF, RDMA, essentials, replay
from tests.kit.host import put
from tests.rigs.waiting import wait_for

# No shape tells a secret from other text: the last two are a number and a plain word.
SECRET = re.compile(rb"(?i)secret_\w*|4815162342|swordfish")
POOLS = """
# SECRET_pool_comment
token: SECRET_pool_value
SECRET_pool_key: 1
nodeSelector: {rack: a}
pools:
  exclusive: {cpus: 2-3, note: SECRET_in_a_pool}
  exclusive_b: {cpus: SECRET_cpus}
  exclusive_c: {cpus: 1, hyperThreadingPolicy: SECRET_policy}
  SECRET_pool_name: SECRET_pool_entry
"""
SHARED = """
# SECRET_compat_comment
SECRET_compat_key: SECRET_compat_value
configList:
  - {resourceName: a, rdmaHcaMax: 3, selectors: {ifNames: [ib0]}, token: SECRET_entry}
  - {resourceName: b, rdmaHcaMax: 3, selectors: {ifNames: [ib1], SECRET_selector: swordfish}}
  - {resourceName: c, rdmaHcaMax: SECRET_number, devices: [ib0]}
"""
SRIOV = """
resourceList:
  - {resourceName: d, selectors: {pfNames: [ib2], SECRET_sriov_key: 4815162342}}
  - {resourceName: e, deviceType: SECRET_device_type, additionalInfo: {token: SECRET_info}}
"""
NVIDIA = "{version: v1, token: SECRET_nvidia, flags: {gfd: {key: SECRET_gfd}}} # SECRET_nvidia_note"
TOPOLOGY = f"""<system token="SECRET_attribute"><!-- SECRET_xml_comment -->SECRET_xml_text
<cpu numaid="1"><SECRET_element/><pci busid="0000:0f:00.0"><pci busid="{PF}"/></pci></cpu></system>
"""
POD = "apiVersion: v1\nkind: Pod\nmetadata: {{name: {}}}\nspec:\n  containers:\n  - name: a\n{}"
MANIFESTS = {
    "a": "    image: b\n    args: [SECRET_pod_argument]\n    env: [{name: A, value: SECRET_env}]",
    "alias": "    image: b\n    env: [{name: A, value: *SECRET_alias}]",
    "number": "    image: b\n    env: [{name: A, value: 4815162342}]",
    "amount": "    image: b\n    resources: {limits: {a.com/b: SECRET_amount}}",
}


@pytest.fixture
def journal(folder):
    """A list of entries, which a stand-in for `journalctl` prints once `env` has been called."""

    class Journal(list):
        def add(self, message, priority=4, source="devwarden", **fields):
            own = {"MESSAGE": message, "PRIORITY": str(priority), "SYSLOG_IDENTIFIER": source}
            self.append({"__REALTIME_TIMESTAMP": "1790000000000000", "_PID": "7"} | own | fields)

        def add_log(self, log, kinds):
            """`kinds` has those of the problems, by message. Release 0.1.0 logged none."""
            for _, _, level, message in (line.split(None, 3) for line in log.splitlines()):
                fields = {"DEVWARDEN_PROBLEM": kinds[message]} if message in kinds else {}
                self.add(message, {"error": 3, "warning": 4, "info": 6}[level], **fields)

        def env(self):
            put(folder / "journal", "\n".join(map(json.dumps, self)))
            script(folder / "bin/journalctl", f"cat {folder}/journal")
            return {"PATH": f"{folder}/bin:{os.environ['PATH']}"}

    return Journal()


def script(path, body):
    put(path, f"#!/bin/sh\n{body}")
    path.chmod(0o755)


def secrets(*texts):
    found = (SECRET.findall(text if isinstance(text, bytes) else text.encode()) for text in texts)
    return {secret.decode() for each in found for secret in each}


def leaked(archive):
    """Searches every name, link and content."""
    with tarfile.open(archive) as tar:
        contents = [tar.extractfile(entry).read() for entry in tar if entry.isfile()]
        return secrets(*contents, *tar.getnames(), *(entry.linkname for entry in tar))


@pytest.fixture
def report(daemon, folder, journal):
    def report():
        """Its unpacked folder, once it has been searched."""
        number = len(list(folder.glob("*.tar.gz")))
        archive, unpacked = folder / f"{number}.tar.gz", folder / f"unpacked{number}"
        env = journal.env() | {"HTTPS_PROXY": "http://a:SECRET_variable@127.0.0.1:1"}
        result = daemon.cli("report", "--output", archive, env=env)
        assert result.returncode == 0, result.stderr
        assert leaked(archive) == set()
        unpacked.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", unpacked], check=True)
        return unpacked

    return report


def test_the_search_finds_a_secret_in_a_name_a_link_and_a_content(folder):
    put(folder / "tree/SECRET_name", "a swordfish")
    (folder / "tree/link").symlink_to("secret_link")
    subprocess.run(["tar", "-czf", "a.tar.gz", "tree"], cwd=folder, check=True)
    assert leaked(folder / "a.tar.gz") == {"SECRET_name", "secret_link", "swordfish"}


def test_hooks_and_static_pods(daemon, kubelet, host, folder, journal, report):
    host.add_hca("mlx5_0", PF)
    for name, rest in MANIFESTS.items():
        put(host.root / f"etc/devwarden/static-pods/{name}.yaml", POD.format(name, rest))
    put(host.root / "etc/devwarden/kubelet.pem", "SECRET_client_key")
    (host.root / "run/devwarden-static-pods").mkdir(parents=True)
    script(folder / "page", "echo the password is swordfish 4815162342; exit 3")
    daemon.start(f"""
        static_pods = {{ enabled = true, kubelet_address = "" }}
        metrics.listen = "a:SECRET_address@127.0.0.1:1"
        [[rdma]]
        [[hooks]]
        command = ["/bin/sh", "-c", "echo $0 >&2; exit 1", "SECRET_argument"]
        [[hooks]]
        command = "/usr/bin/curl -u a:SECRET_string https://example.com/SECRET_basename"
        [[hooks]]
        command = ["{folder}/page"]
    """)
    kubelet.expect(RDMA, ["mlx5_0"])
    daemon.wait_status("static_pods", "default/a", lambda row: row["state"] == "published")
    host.set_state("mlx5_0", "DOWN")
    for words in ("SECRET_argument", "swordfish"):
        daemon.wait_problem("hook", words)
    daemon.wait_log("swordfish")
    status = daemon.status()
    assert secrets(str(status)) >= {"SECRET_alias", "SECRET_amount", "4815162342"}
    assert "SECRET_env" in (host.root / "var/lib/devwarden-static-pods/pods.json").read_text()
    journal.add_log(daemon.log, {})
    journal.add_log(daemon.log, {p["message"]: p["kind"] for p in status["problem_details"]})

    unpacked = report()
    for name in ("status.json", "log.txt"):
        text = (unpacked / name).read_text()
        assert "static-pods/alias.yaml:8: static_pod" in text and "hook: exited with 3" in text
        assert "is Unhealthy: port 1 DOWN" in text and "default/a" in text
    assert f"{folder}/page" in (unpacked / "config/devwarden-report.toml").read_text()
    daemon.stop()
    assert "static-pods/amount.yaml:8" in (report() / "check.txt").read_text()


def test_a_hook_written_as_one_string_is_in_no_name_and_no_metric(daemon, folder):
    daemon.start(f"""
        metrics = {{ textfile = "{folder}/metrics.prom", textfile_interval = 0.05 }}
        [[hooks]]
        command = "/usr/bin/curl -u a:SECRET_string https://example.com/SECRET_basename"
    """)
    daemon.wait_problem("hook", "SECRET_string")
    (worker,) = (each for each in daemon.status()["workers"] if each["name"].startswith("hook"))
    metrics = folder / "metrics.prom"
    wait_for(lambda: metrics.exists() and 'worker="hook' in metrics.read_text(), "the metrics")
    title = Path(f"/proc/{worker['pid']}/cmdline").read_bytes()
    locks = map(str, daemon.run_dir.rglob("*"))
    assert secrets(worker["name"], metrics.read_text(), title, *locks) == set()


def test_the_files_that_the_config_names(daemon, kubelet, host, folder, api, journal, report):
    for number in range(3):
        host.add_hca(f"mlx5_{number}", f"0000:1{number}:00.0", netdevs=[f"ib{number}"])
    host.add_idle_vf("mlx5_3", "0000:12:00.2", "0000:12:00.0", "ib2v0")
    host.add_cpus()
    api.node["metadata"]["labels"] = {"rack": "a", "owner": "SECRET_label", "SECRET_name": "a"}
    files = {"pools/a.yaml": POOLS, "shared": SHARED, "sriov": SRIOV, "nvidia": NVIDIA}
    files |= {"topology": TOPOLOGY, "pools/b.yaml": "password: SECRET_other_file"}
    for name, text in files.items():
        put(folder / "etc" / name, text)
    daemon.start(f"""
        # SECRET_toml_comment
        cpu.pool_files = "pools/*"
        compat = {{rdma_shared_config = "shared", sriov_config = "sriov", nvidia_config = "nvidia"}}
        {api.table}
        topology_file = "topology"
        labels.mine = "SECRET_own_label"
    """)
    daemon.wait_status("devices", "cpu2")
    daemon.wait_status("devices", "mlx5_0")

    def same_node():
        journal.add_log(daemon.log, {})
        original, unpacked = essentials(daemon.cli("discover", "--json").stdout), report()
        replayed = replay(unpacked)
        assert replayed[:2] == original[:2] and len(replayed[2]) == len(original[2])
        assert {"cpu2", "mlx5_0"} <= {device["name"] for device in replayed[0]}
        return original, (unpacked / "check.txt").read_text()

    original, check = same_node()
    assert secrets(str(original)) >= {"SECRET_pool_name", "SECRET_sriov_key"}
    assert "pools/a.yaml:8: pool_file" in check and "etc/shared:7: compat_file" in check

    # Each is now some other file, so the last good texts are in force.
    for name in files:
        put(folder / "etc" / name, f"[default]\nkey = SECRET_instead_of_{name[:5]}\n: *SECRET_x")
    for kind in ("pool_file", "compat_file"):
        daemon.wait_problem(kind, "last good")
    assert secrets((daemon.state_dir / "memos.json").read_text()) >= {"SECRET_entry", "SECRET_cpus"}
    same_node()
    daemon.stop()
    same_node()


def test_labels_that_no_selector_matches(daemon, host, folder, report):
    host.add_cpus()
    put(folder / "etc/a.yaml", "nodeSelector: {rack: a}\npools: {exclusive: {cpus: 2-3}}")
    daemon.configure('cpu.pool_files = "a.yaml"\nnode.labels.owner = "SECRET_label"')
    assert "SECRET_label" in daemon.cli("check").stdout
    unpacked = report()
    assert replay(unpacked)[0] == []
    assert "matches this node's labels" in (unpacked / "check.txt").read_text()


@pytest.mark.parametrize("fault", ["stderr", "hint", "server", "proxy"])
def test_a_kubeconfig(daemon, host, folder, api, journal, report, fault):
    script(folder / "login", 'echo "$1 $A SECRET_stderr" >&2; exit 1')
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": f"{folder}/login" + " --token=SECRET_command" * (fault == "hint"),
        "args": ["SECRET_argument"],
        "env": [{"name": "A", "value": "SECRET_env"}],
        "installHint": "SECRET_hint",
    }
    cluster = {"server": api.url.replace("//", "//a:SECRET_password@") + "/SECRET_path"}
    if fault == "proxy":
        cluster["proxy-url"] = api.url.replace("//", "//a:SECRET_proxy@")
    user = {"exec": plugin} if fault in ("stderr", "hint") else {"token": "SECRET_token"}
    api.write_kubeconfig(cluster, user)
    api.failure = 500
    daemon.expected_crashes.append("its exec plugin")
    daemon.start(f"[cluster]\n{api.table}")
    problem = daemon.wait_problem("api_server", "SECRET")
    daemon.wait_log("SECRET")
    journal.add_log(daemon.log, {})
    journal.add_log(daemon.log, {problem: "api_server"})
    assert "api_server: cannot read node" in (report() / "status.txt").read_text()


@pytest.mark.parametrize(
    ("config", "shown"),
    [
        ("SECRET_key = 1", "unknown key"),
        ("[[hooks]]\ncommand = '/bin/true'\ntimeout = 'SECRET_value'", "hooks.timeout"),
        ("[SECRET_table]\n[SECRET_table]", "devwarden.toml:2: config: "),
    ],
)
def test_a_refused_config(daemon, kubelet, host, journal, report, config, shown):
    host.add_hca("mlx5_0", PF)
    daemon.configure(config)
    journal.add(daemon.cli("run").stderr.strip(), 6)
    assert secrets(str(journal)) and shown in (report() / "check.txt").read_text()
    daemon.start("[[rdma]]")
    kubelet.expect(RDMA, ["mlx5_0"])
    daemon.reload(config)
    daemon.wait_log("SECRET")
    journal.add_log(daemon.log, {})
    assert shown in (report() / "status.json").read_text()


def test_a_worker_that_prints_and_crashes(daemon, kubelet, host, folder, journal, report):
    host.add_hca("mlx5_0", PF)
    patch = f"""
import os, sys
from devwarden.workers.host import sysfs
def read(path, real=sysfs.read):
    if os.path.exists("{folder}/crash") and "/ports/" in path:
        print("SECRET_printed", file=sys.stderr, flush=True)
        raise LookupError("SECRET_raised\\nSECRET_second_line")
    return real(path)
sysfs.read = read
"""
    put(folder / "site/sitecustomize.py", patch)
    daemon.expected_crashes.append("SECRET_raised")
    path = os.pathsep.join([f"{folder}/site", *filter(None, sys.path[1:])])
    daemon.start("[[rdma]]", env={"PYTHONPATH": path}, deadline=2)
    kubelet.expect(RDMA, ["mlx5_0"])
    (folder / "crash").touch()
    daemon.wait_reason("mlx5_0", "SECRET_raised")
    daemon.wait_log("SECRET_printed")
    journal.add_log(daemon.log, {})
    unpacked = report()
    for name in ("status.json", "history.json", "log.txt"):
        assert "crashed: LookupError <left out> (sitecustomize.py:7)" in (
            (unpacked / name).read_text()
        )


def test_the_journal(daemon, journal, report):
    kept = [
        ("tencent.com/rdma: rxe1 is Unhealthy: port 1 DOWN (held by ml/a)", 4, "devwarden"),
        ("dra:a.com/b: gpu0 is Healthy", 6, "devwarden"),
        ("a.yaml: published", 6, "devwarden-static-pods"),
        ("the host keeps off CPUs: 4-7", 6, "devwarden-isolation"),
        ("devwarden.service: Main process exited, code=killed, status=9/KILL", 4, "systemd"),
    ]
    for line in kept:
        journal.add(*line)
    journal.add("/run/cdi cannot be written", 3, DEVWARDEN_PROBLEM="cdi")
    journal.add("SECRET_new_kind", 3, DEVWARDEN_PROBLEM="unheard_of")
    journal.add("worker hook/x -u SECRET_name hung: no report within the 5 s deadline")
    journal.add("a.com/b: token: SECRET_like_a_warning")
    journal.add("a.com/b: SECRET_hook is Healthy", 6, "SECRET_tag")
    journal.add("refused Allocate: a.com/b: its exec plugin said SECRET_refusal")
    journal.add("static-pods/publisher: default/a is rejected: Invalid: SECRET_rejection", 6)
    journal.add("/etc/devwarden/static-pods/a.yaml:3: SECRET_yaml", 3, "devwarden-static-pods")
    journal.add("devwarden.service: Found left-over process 9 (SECRET_title)", 4, "systemd")
    journal.add("devwarden.service: Invalid environment assignment: A=SECRET_unit", 4, "systemd")
    journal.add("ValueError: SECRET_traceback", 3)
    journal.add(list(b"SECRET_bytes\xff"))
    journal.add(None)
    daemon.configure()
    log = (report() / "log.txt").read_text()
    assert len(log.splitlines()) == len(journal)
    assert [line for line, _, _ in kept if f": {line}\n" not in log] == []
    assert "/run/cdi cannot be written" in log and "worker hook/<left out> hung" in log
