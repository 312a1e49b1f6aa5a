import pytest

from devwarden.workers.cpu.pinning.grants import CHECKPOINT, Checkpoint, Entitlement, parse
from tests.kit.runtime import checkpoint

CORE = ("pod", "main", "cmss.cn/exclusive_a", ["4"], {"EXCLUSIVE_CPUS": "4,44"})


def test_a_containers_grants_add_up_with_their_siblings():
    data = checkpoint(
        CORE,
        ("pod", "main", "cmss.cn/exclusive_b", ["6", "7"], {"EXCLUSIVE_CPUS": "6-7"}),
        ("pod", "main", "cmss.cn/shared", ["0", "1", "2"], {"SHARED_CPUS": "2-3"}),
        ("pod", "init", *CORE[2:]),
    )
    assert parse(data, "cmss.cn") == {
        ("pod", "main"): Entitlement(frozenset({4, 44, 6, 7}), 3),
        ("pod", "init"): Entitlement(frozenset({4, 44})),
    }


def test_other_resources_grant_no_cpus():
    data = checkpoint(
        ("pod", "main", "example.com/exclusive", ["4"], {"EXCLUSIVE_CPUS": "4"}),
        ("pod", "main", "cmss.cn/shared_rdma", ["0"], {}),
    )
    assert parse(data, "cmss.cn") == parse(checkpoint(), "cmss.cn") == {}


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        checkpoint(CORE)[:-20],
        checkpoint((*CORE[:4], {"EXCLUSIVE_CPUS": "four"})),
        checkpoint(CORE).replace(b'"AllocResp": "', b'"AllocResp": "////'),
    ],
)
def test_a_broken_checkpoint_is_reported_and_the_last_good_one_stands(tmp_path, data):
    file, reader = tmp_path / CHECKPOINT, Checkpoint(str(tmp_path), "cmss.cn")
    assert reader.grants() == {}
    file.write_bytes(checkpoint(CORE))
    good = reader.grants()
    assert good and not reader.problem

    file.write_bytes(data)
    assert reader.grants() == reader.grants() == good
    assert str(file) in reader.problem
    assert Checkpoint(str(tmp_path), "cmss.cn").grants() is None

    file.unlink()
    assert (reader.grants(), reader.problem) == (good, "")
