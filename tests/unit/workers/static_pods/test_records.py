"""What a pod's record makes of a lost run and of a restart. tests/kubelet runs the pods."""

import shutil

import msgspec
import pytest

from devwarden.workers.host.sysfs import Tree
from devwarden.workers.static_pods import published
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.records import Record, RecordFile, Run
from tests.rigs.cache import CHECKOUT


def manifest(policy: str, image: str = "a", **container) -> Manifest:
    spec = {"restartPolicy": policy, "containers": [{"name": "main", "image": image, **container}]}
    return Manifest.of({"metadata": {"namespace": "default", "name": "app"}, "spec": spec})


def lost(current: Manifest, edit: Manifest | None = None, **run) -> Record:
    ran = edit or current
    record = Record("app.yaml", current, edit=edit, run=Run(ran.pod, ran.digest, "uid", **run))
    record.note_lost_run(has_logs=False)
    return record


@pytest.mark.parametrize(
    ("policy", "run", "ended"),
    [
        ("Never", {"began": True}, "failed"),
        ("Never", {}, ""),
        ("Never", {"began": True, "spent": True}, ""),
        ("OnFailure", {"began": True}, ""),
    ],
)
def test_only_a_never_pod_that_had_begun_stays_down_after_a_power_cut(policy, run, ended):
    assert lost(manifest(policy), **run).ended == ended


def test_a_power_cut_under_a_never_edit_brings_a_service_back_but_no_job():
    edit = manifest("Never", "b")
    service = lost(manifest("Always"), edit, began=True)
    assert service.failure and not service.ended and service.current == manifest("Always")
    job = lost(manifest("Never"), edit, began=True)
    assert job.ended == "failed" and job.current == edit


def test_an_edit_must_outlast_its_slowest_liveness_probe():
    probe = {"initialDelaySeconds": 5, "periodSeconds": 2}
    assert manifest("Always").liveness_delay == 0
    assert manifest("Always", livenessProbe=probe).liveness_delay == 11


def test_version_1_of_the_file_opens_whole(tmp_path):
    sample = CHECKOUT / "tests/daemon/state-v5/pods.json"
    file = RecordFile(shutil.copy(sample, tmp_path))
    assert not file.damage
    stored = msgspec.json.decode(sample.read_bytes())
    # Events have gained these two optional fields since.
    stored["events"] = [event | {"remedy": "", "seconds": None} for event in stored["events"]]
    assert msgspec.json.decode(msgspec.json.encode(file.stored)) == stored
    assert [pod.run.digest for pod in file.stored.pods] == [
        pod.current.digest for pod in file.stored.pods
    ]


def test_a_run_is_saved_before_the_kubelet_can_see_it(tmp_path):
    record, seen = Record("app.yaml", manifest("Never")), []
    (path := tmp_path / published.FOLDER[1:]).mkdir(parents=True)

    def save():
        seen.append((record.run.uid, list(path.glob("*.json"))))
        raise OSError("the disk is full")

    folder = published.Published(Tree(str(tmp_path)))
    folder.file.save = save
    folder.put(record, record.current)
    uid = msgspec.json.decode((path / "default_app.json").read_bytes())["metadata"]["uid"]
    assert seen == [(uid, [])]
