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

    def pods(self):
        """What the kubelet is given, by the pod's name."""
        pods = (json.loads(text) for name, text in self.texts().items() if name[0] != ".")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def reboot(self):
        for path in self.published.iterdir():
            path.unlink()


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
        ((POD + '    args: ["a b"]\n').replace(" ", "\xa0"), ":9: has no-break spaces"),
        (POD + '  restartPolicy: "Never "\n', "'Never ' is unknown; did you mean 'Never'?"),
        (POD + "    env: [{name: A, value: 0x10}]\n", ":9: value: expected text"),
        (POD + "  terminationGracePeriodSeconds: 2.5\n", ":9: terminationGracePeriodSeconds: exp"),
        (POD + f"  priority: {'9' * 5000}\n", ":9: priority: expected a number"),
        (f'{{"kind": {"9" * 5000}}}', "apiVersion: is missing"),
        (POD + "".join(f"k{n}: 1\n" for n in range(24_000)), "over 100 keys that no pod has"),
        (POD + "    envFrom:\n    - secretRef: {name: a}\n", ":10: secretRef: a static pod cannot"),
        (POD + "    env: [{name: A, valueFrom: {configMapKeyRef: {key: a}}}]\n", "a ConfigMap"),
        (POD + "  serviceAccountName: default\n", ":9: serviceAccountName: a static pod cannot"),
        (POD + "  imagePullSecrets: [{name: a}]\n", "cannot use a Secret"),
        (POD + "  resourceClaims: [{name: a}]\n", "cannot use a ResourceClaim"),
        (POD + "  volumes: [{name: a, persistentVolumeClaim: {claimName: a}}]\n", "VolumeClaim"),
        (POD + "  volumes: [{name: a, projected: {sources: [{secret: {name: a}}]}}]\n", "Secret"),
        (POD + "    resources: {limits: {hugepages-2Mi: 4Mi}}\n", "also ask for cpu or memory"),
        (POD + "    resources: {limits: {cpu: 1, hugepages-2Mi: 3Mi}}\n", "whole number of such"),
        (POD + "#" * (1 << 20), "over the limit of 1 MiB"),
    ],
    ids=lambda value: value[-30:].strip(),
)
def test_a_bad_edit_fails_the_unit_and_replaces_nothing(folders, text, error):
    (folders.source / "app.yaml").write_text(POD)
    assert folders.run_unit().returncode == 0
    before = folders.pods()["app"]
    (folders.source / "app.yaml").write_text(text)
    (folders.source / "other.YML").write_text(POD.replace("app", "other"))
    result = folders.run_unit()
    (line,) = (each for each in result.stdout.splitlines() if each.startswith("<3>"))
    assert result.returncode == 1 and f"{folders.source}/app.yaml" in line and error in line
    assert folders.pods().keys() == {"app", "other"} and folders.pods()["app"] == before


def test_the_unit_alone_publishes_only_pods_without_devices(folders):
    for name, text in ("a.yaml", POD), ("b.yaml", WITH_HCA.replace("app", "b")), ("c.bak", "["):
        (folders.source / name).write_text(text)
    assert folders.run_unit().returncode == 0 and list(folders.pods()) == ["app"]
    (folders.source / "a.yaml").unlink()
    assert folders.run_unit().returncode == 0 and folders.texts() == {}


def test_json_is_published_as_a_program_wrote_it(folders):
    pod = yaml.safe_load(POD)
    pod["spec"]["containers"][0]["args"] = ["echo", "\N{ROCKET}", r"\ud83d\ude80"]
    (folders.source / "app.json").write_text(json.dumps(pod, indent="\t"))
    assert folders.run_unit().returncode == 0 and folders.pods()["app"]["spec"] == pod["spec"]


def test_what_is_published_means_what_the_file_means(folders):
    text = """\
---
# A blank document.
---
apiVersion: v1
kind: Pod
metadata:
  name: app
  uid: from-kubectl
  creationTimestamp: 2026-01-01T00:00:00Z
  labels: {blank: }
  annotations: {kubernetes.io/config.mirror: abc}
spec:
  hostNetwork: yes
  terminationGracePeriodSeconds: 2.0
  containers:
  - &main
    name: main
    image: busybox
    args: ["010", 12:30, 2001-01-01, !!binary MQ==, !!str 1]
    resources: {limits: {cpu: 0.5, memory: 1e9}}
    ports:
  - name: second
    <<: *main
  volumes: [{name: a, downwardAPI: {defaultMode: 0644}}]
status: {phase: Failed, startTime: 1}
"""
    (folders.source / "app.yaml").write_text(text)
    assert folders.run_unit().returncode == 0
    pod = folders.pods()["app"]
    assert re.fullmatch("[0-9a-f]{32}", pod["metadata"].pop("uid")) and "status" not in pod
    assert pod["metadata"] == {"name": "app", "namespace": "default", "labels": {"blank": None}}
    main = {"image": "busybox", "args": ["010", "12:30", "2001-01-01", "1", "1"]}
    main["resources"] = {"limits": {"cpu": 0.5, "memory": 10**9}}
    assert pod["spec"] == {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 2,
        "containers": [main | {"name": "main"}, main | {"name": "second"}],
        "volumes": [{"name": "a", "downwardAPI": {"defaultMode": 0o644}}],
    }
    assert "2.0" not in folders.texts()["default_app.json"]


def test_a_no_break_space_is_layout_only_where_the_kubelet_would_refuse_it(folders):
    (folders.source / "app.yaml").write_text(POD + "    args: [a\xa0b]\n")
    pasted = POD.replace("app", "pasted") + "    args: [a b]\n"
    (folders.source / "pasted.yaml").write_text(pasted.replace(" ", "\xa0"))
    assert folders.run_unit().returncode == 0
    args = {name: pod["spec"]["containers"][0]["args"] for name, pod in folders.pods().items()}
    assert args == {"app": ["a\xa0b"], "pasted": ["a b"]}


def test_stray_files_do_not_use_up_the_limits_of_the_others(folders):
    bomb = "a: &a [1, 1, 1, 1, 1, 1, 1]\n" + "".join(
        f"{new}: &{new} [{', '.join([f'*{old}'] * 8)}]\n" for old, new in ("ab", "bc", "cd", "de")
    )
    for number in range(4):
        (folders.source / f"{number}.yaml").write_text(bomb)
        (folders.source / f"{number}.json").write_text("#" * 900_000)
    (folders.source / "app.yaml").write_text(POD + "#" * 1000)
    result = folders.run_unit()
    assert result.stdout.count("<3>") == 8 and list(folders.pods()) == ["app"]


def test_a_files_name_plays_no_part(folders):
    (folders.source / "a.yaml").write_text(POD)
    folders.run_unit()
    before = folders.texts()
    for command in (
        "cp a.yaml b.yaml",
        "rm a.yaml",
        "mv b.yaml c.yml",
        "echo '[' >>c.yml",
        "mv c.yml d.yaml",
    ):
        subprocess.run(command, shell=True, check=True, cwd=folders.source)
        folders.run_unit()
        assert folders.texts() == before, command
        folders.reboot()
        folders.run_unit()
        assert folders.texts() == before, f"{command}, and a reboot"


def test_the_unit_publishes_the_last_good_manifest_and_no_edit(daemon, folders):
    put(folders.source / "app.yaml", POD)
    daemon.start(CONFIG)
    wait_for(lambda: "published" in daemon.cli("status").stdout, "the pod")
    before = folders.texts()
    daemon.stop()
    put(folders.source / "app.yaml", POD + "    ports: [{containerPort: 99999}]\n")
    assert "its edit is left to the daemon" in folders.run_unit().stdout
    assert folders.texts() == before
    folders.reboot()
    assert folders.run_unit().returncode == 0 and folders.texts() == before


def test_damaged_records_are_set_aside_and_cost_no_running_pod(daemon, folders):
    put(folders.source / "app.yaml", POD)
    folders.run_unit()
    before = folders.texts()
    (folders.root / "var/lib/devwarden-static-pods/pods.json").write_text('{"version": 1, "po')
    daemon.start(CONFIG)
    daemon.wait_problem("static_pod", "pods.json is damaged; it was set aside")
    assert folders.texts() == before


def test_what_release_0_1_0_stored_and_published_is_taken_over(daemon, folders):
    job = POD.replace("app", "job") + "  restartPolicy: Never\n"
    kept = {
        "app.yaml": {"proven": {"text": POD, "pod": "default/app"}, "serial": 1},
        "job.yaml": {"proven": {"text": job, "pod": "default/job"}, "ended": "boot/uid"},
        "old.yaml": {"proven": {"text": POD.replace("app", "old"), "pod": "default/old"}},
    }
    memos = {"static-pods/publisher": {"boot_id": "", "value": kept}}
    put(daemon.state_dir / "memos.json", json.dumps({"version": 1, "data": memos}))
    for name, text in ("app", POD), ("job", job), ("old", "["):
        put(folders.source / f"{name}.yaml", text)
    (folders.published / "app.yaml").write_text(POD)
    daemon.start(CONFIG)

    def states():
        return [pod["state"] for pod in daemon.status()["static_pods"]]

    wait_for(lambda: states() == ["published", "finished", "published"], "the pods")
    assert folders.texts().keys() == {"app.yaml", "default_old.json"}
    assert folders.texts()["app.yaml"] == POD
    daemon.stop()
    assert "default/app" not in (daemon.state_dir / "memos.json").read_text()
    folders.reboot()
    folders.run_unit()
    assert folders.pods().keys() == {"app", "old"}


def test_a_pod_gets_its_volumes_back(folders):
    text = POD + (
        "  volumes:\n"
        "  - &disk {name: data, emptyDir: {}}\n"
        "  - {<<: *disk, name: ram, emptyDir: {medium: Memory}}\n"
    )
    kubelet = KubeletFolder(folders.root / "var/lib/kubelet")
    kubelet.start(text, "uid", "data", "ram")
    stored = {"version": 1, "kubelet_root": str(kubelet.root)}
    put(folders.root / "var/lib/devwarden-static-pods/pods.json", json.dumps(stored))
    put(folders.source / "app.yaml", f"# A remark is no edit.\n{text}")
    assert folders.run_unit().returncode == 0
    published, (data, ram) = folders.texts(), folders.pods()["app"]["spec"]["volumes"]
    assert (Path(data["hostPath"]["path"]) / "file").read_text() == "uid"
    assert ram == {"name": "ram", "emptyDir": {"medium": "Memory"}}
    assert folders.run_unit().stdout == "" and folders.texts() == published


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
    put(folders.source / "c.yaml", POD.replace("app", "twin") + "    tty: true\n---\n" + POD)
    result = daemon.cli("check", "--json")
    text = "\n".join(f"{f['level']} {f['message']}" for f in json.loads(result.stdout)["findings"])
    wanted = (
        f"error {folders.source}/b.yaml: {folders.source}/c.yaml also has the pod default/twin",
        "a.yaml:10: hostNetwrok: the kubelet ignores this key; did you mean 'hostNetwork'?",
        "did you mean 'tencent.com/rdma'",
        "c.yaml:12: the kubelet ignores all but a file's first document",
    )
    assert result.returncode == 2 and [words for words in wanted if words not in text] == []


def test_check_counts_huge_pages_and_gives_a_shared_fix_once(daemon, folders):
    def pod(name, size, amount):
        limits = f"    resources: {{limits: {{cpu: 1, hugepages-{size}: {amount}}}}}\n"
        put(folders.source / f"{name}.yaml", POD.replace("app", name) + limits)

    daemon.configure(CONFIG)
    pool = folders.root / "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
    put(pool, "3")
    pod("a", "2Mi", "4Mi")
    pod("b", "2Mi", "4Mi")
    pod("c", "1Gi", "1Gi")
    put(folders.source / "x.yaml", "[")
    put(folders.source / "y.yaml", "[")
    folders.source.chmod(0o755)
    text = daemon.cli("check").stdout
    wanted = (
        "warning static pods: 4 huge pages of 2048 kB are asked for (a.yaml:9, b.yaml:9), and the",
        "fix: echo 4 >/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages, and restart the",
        "1048576 kB are asked for (c.yaml:9), but this kernel has no such size",
        "fix for these 2: correct it;",
        "fix: chmod o= /etc/devwarden/static-pods",
    )
    assert [words for words in wanted if text.count(words) != 1] == [], text
    put(pool, "4")
    folders.source.chmod(0o750)
    text = daemon.cli("check").stdout
    assert "ok      static pods: 4 huge pages" in text and "chmod" not in text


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
