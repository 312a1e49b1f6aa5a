"""Static pods' manifests, their unit's program and their metrics. tests/kubelet runs the pods."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.kit.daemon import samples
from tests.kit.host import put
from tests.kit.kubelet_folder import KubeletFolder
from tests.rigs.waiting import wait_for

POD = """\
apiVersion: v1
kind: Pod
metadata:
  name: app
spec:
  containers:
  - name: main
    image: busybox
"""
WITH_HCA = POD + "    resources: {limits: {tencent.com/rdma: 1}}\n"
CONFIG = 'static_pods = { enabled = true, kubelet_address = "" }\n'


class Folders:
    def __init__(self, root):
        self.root, self.source = root, root / "etc/devwarden/static-pods"
        self.published = root / "run/devwarden-static-pods"
        self.source.mkdir(parents=True)
        self.published.mkdir(parents=True)

    def run_unit(self):
        command = [sys.executable, "-m", "devwarden.workers.static_pods", self.root]
        return subprocess.run(command, capture_output=True, text=True)

    def texts(self):
        return {path.name: path.read_text() for path in self.published.iterdir()}


@pytest.fixture
def folders(host):
    return Folders(host.root)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (POD + "    args: [\n", ":10: is not valid YAML"),
        (POD.replace("main", "Main_1"), ":7: name: 'Main_1' is not a name"),
        (POD.replace("Pod", "Deployment"), ":2: kind: 'Deployment' is unknown"),
        (POD.replace("image", "imgae"), "image: is missing; is 'imgae' meant?"),
        (POD + "    env: [{name: A, value: 8080}]\n", ":9: value: expected text"),
        (POD + "    ports: [{containerPort: '80'}]\n", ":9: containerPort: expected a number"),
        (POD + "    volumeMounts: [{name: a, mountPath: /a}]\n", "there is no volume 'a'"),
        (POD + "  - {name: main, image: b}\n", ":9: name: 'main' is used twice, first on line 7"),
        (POD + "    resources: {limits: {memory: 1GB}}\n", "'1GB' is not an amount"),
        (WITH_HCA.replace(": 1}", ": 0.5}"), "expected a whole number of devices"),
        (WITH_HCA.replace("limits", "requests"), "devices are asked for under `limits`"),
        ("", "is empty"),
        (POD + "#" * (1 << 20), "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[-30:].strip(),
)
def test_a_bad_edit_fails_the_unit_and_replaces_nothing(folders, text, error):
    (folders.source / "app.yaml").write_text(POD)
    assert folders.run_unit().returncode == 0
    (folders.source / "app.yaml").write_text(text)
    (folders.source / "other.YML").write_text(other := POD.replace("app", "other"))
    result = folders.run_unit()
    (line,) = (each for each in result.stdout.splitlines() if each.startswith("<3>"))
    assert result.returncode == 1 and f"{folders.source}/app.yaml" in line and error in line
    assert folders.texts() == {"app.yaml": POD, "other.YML": other}


def test_the_unit_alone_publishes_only_pods_without_devices(folders):
    for name, text in ("a.yaml", POD), ("b.yaml", WITH_HCA.replace("app", "b")), ("c.bak", "["):
        (folders.source / name).write_text(text)
    assert folders.run_unit().returncode == 0 and folders.texts() == {"a.yaml": POD}
    (folders.source / "a.yaml").unlink()
    assert folders.run_unit().returncode == 0 and folders.texts() == {}


def test_json_is_published_as_a_program_wrote_it(folders):
    pod = yaml.safe_load(POD)
    pod["spec"]["containers"][0]["args"] = ["echo", "\N{ROCKET}", r"\ud83d\ude80"]
    (folders.source / "app.json").write_text(text := json.dumps(pod, indent="\t"))
    assert folders.run_unit().returncode == 0 and folders.texts() == {"app.json": text}


def test_a_pod_gets_its_volumes_back_unless_its_manifest_is_edited(folders):
    text = POD + (
        "    ports: [{containerPort: 80, hostPort: }]\n"
        "    env: [{name: A, value: '010', <<: {value: !!binary MQ==}}]\n"
        "  volumes:\n"
        "  - &disk {name: data, emptyDir: {}}\n"
        "  - {<<: *disk, name: ram, emptyDir: {medium: Memory}}\n"
    )
    kubelet = KubeletFolder(folders.root / "var/lib/kubelet")
    kubelet.start(text, "uid", "data", "ram")
    put(folders.source / "app.yaml", f"# A remark is no edit.\n{text}")
    assert folders.run_unit().returncode == 0
    published = folders.texts()
    found, wanted = yaml.safe_load(published["app.yaml"]), yaml.safe_load(text)
    path = Path(found["spec"]["volumes"][0].pop("hostPath")["path"])
    del wanted["spec"]["volumes"][0]["emptyDir"]
    assert found == wanted and (path / "file").read_text() == "uid"
    # The kubelet lets a merge win over a key that comes before it, so the order must stay.
    assert re.search(r"\n +value: '010'\n +<<:", published["app.yaml"])
    assert folders.run_unit().stdout == "" and folders.texts() == published

    (folders.source / "app.yaml").write_text(edited := text.replace("busybox", "alpine"))
    assert folders.run_unit().returncode == 0 and folders.texts() == {"app.yaml": edited}


def test_volumes_are_deleted_only_when_no_file_can_be_their_pods(daemon, host, folder, folders):
    kubelet = KubeletFolder(folder / "kubelet-root")
    kubelet.start(POD, "uid", "data")
    kubelet.end("uid")
    put(folders.source / "broken.yaml", "[")
    daemon.start(f'{CONFIG}node = {{kubelet_root = "{kubelet.root}"}}')
    wait_for(lambda: daemon.status()["static_pods"], "the publisher's first look")
    assert kubelet.kept(POD) == {"data": "uid"}
    (folders.source / "broken.yaml").unlink()
    wait_for(kubelet.to_delete, "the volumes to be given up")
    assert kubelet.kept(POD) == {}


def test_check_validates_the_manifests(daemon, host, folders):
    host.add_hca("mlx5_0", "0000:10:00.0")
    daemon.configure(CONFIG)
    put(folders.source / "a.yaml", WITH_HCA)
    assert "every manifest is valid (1)" in daemon.cli("check").stdout
    put(folders.source / "a.yaml", WITH_HCA.replace("rdma", "rmda") + "  hostNetwrok: true")
    put(folders.source / "b.yaml", POD.replace("app", "twin"))
    put(folders.source / "c.yaml", POD.replace("app", "twin") + "---\n" + POD)
    result = daemon.cli("check", "--json")
    text = "\n".join(f"{f['level']} {f['message']}" for f in json.loads(result.stdout)["findings"])
    wanted = (
        f"error {folders.source}/b.yaml: {folders.source}/c.yaml also has the pod default/twin",
        "a.yaml:10: hostNetwrok: the kubelet ignores this key; did you mean 'hostNetwork'?",
        "did you mean 'tencent.com/rdma'",
        "c.yaml:11: the kubelet ignores all but a file's first document",
    )
    assert result.returncode == 2 and [words for words in wanted if words not in text] == []


def test_status_and_metrics_show_a_pod_that_waits(daemon, kubelet, host, folder, folders):
    host.add_hca("mlx5_0", "0000:10:00.0")
    put(folders.source / "app.yaml", WITH_HCA.replace("rdma", "rmda"))
    metrics = folder / "devwarden.prom"
    daemon.start(f'{CONFIG}metrics = {{textfile = "{metrics}", textfile_interval = 0.2}}')
    daemon.wait_problem("static_pod", "app.yaml:9: no plugin offers tencent.com/rmda; did you")
    assert "default/app" in daemon.cli("status").stdout and folders.texts() == {}

    def is_in(state):
        found = samples(metrics.read_text()) if metrics.exists() else {}
        return found.get(("static_pod_state", "app", "app.yaml", "default", state))

    wait_for(lambda: is_in("waiting"), "the metric")
    put(folders.source / "app.yaml", POD)
    wait_for(lambda: is_in("published"), "the metric to follow")
    assert daemon.cli("status").returncode == 0
