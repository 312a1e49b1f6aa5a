"""Reading the kubelet's checkpoint, and what our grants have left in it."""

import base64
import json

import pytest

from devwarden.proto.files.checkpoint import NAME
from devwarden.proto.settings import RUN_DIR
from devwarden.proto.stubs.deviceplugin_pb2 import ContainerGrant
from devwarden.supervisor.allocations.allocation import Share
from devwarden.supervisor.kubelet import checkpoint as reader
from devwarden.supervisor.kubelet import files
from tests.kit.runtime import checkpoint

CORE = ("pod", "main", "cmss.cn/exclusive_a", ["4"], {"EXCLUSIVE_CPUS": "4,44"})
# As it stands in the checkpoints of running pods. Never edit it.
VERSION_1 = (
    '{"version":1,"kind":"cpu","boot_id":"b","shares":[{"key":"cpu4","id":"4","size":1.0,"numa":1,'
    '"hardware":["cpu4","cpu44"]},{"key":"k","numbered":true,"sharing":"bundle"}]}'
)


def with_annotation(text):
    file = json.loads(checkpoint(CORE))
    grant = ContainerGrant(annotations={reader.ANNOTATION: text}).SerializeToString()
    entry = {"AllocResp": base64.b64encode(grant).decode(), "DeviceIDs": {"1": ["4"]}}
    file["Data"]["PodDeviceEntries"][0] |= entry
    (allocation,) = reader.parse(json.dumps(file).encode(), RUN_DIR)
    return allocation


def test_version_1_of_the_annotation_opens_whole():
    allocation = with_annotation(VERSION_1)
    assert (allocation.kind, allocation.boot_id, allocation.inferred) == ("cpu", "b", False)
    assert allocation.shares == (
        Share("cpu4", "4", False, 1, 1, ("cpu4", "cpu44")),
        Share("k", numbered=True, sharing="bundle"),
    )


@pytest.mark.parametrize("text", ["", "{", VERSION_1.replace(":1,", ":2,", 1)])
def test_any_other_grant_is_left_to_be_worked_out(text):
    allocation = with_annotation(text)
    assert (allocation.inferred, allocation.shares, allocation.numa_nodes) == (True, (), {"4": 1})


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        checkpoint(CORE)[:-20],
        checkpoint(CORE).replace(b'"AllocResp": "', b'"AllocResp": "////'),
    ],
)
def test_a_broken_or_missing_checkpoint_says_nothing_of_any_pod(tmp_path, data):
    def read():
        return files.read(str(tmp_path / NAME), lambda content: reader.parse(content, RUN_DIR))

    assert read() == ((), None, "")
    (tmp_path / NAME).write_bytes(checkpoint(CORE))
    assert [each.ids for each in read().content] == [("4",)]
    (tmp_path / NAME).write_bytes(data)
    assert read().content is None and str(tmp_path / NAME) in read().problem
