"""`devwarden try` needs no root, so it may be unable to list the machine's pool files."""

from devwarden.proto.settings import Cpu
from devwarden.supervisor.cli import trial


def test_a_pool_folder_that_cannot_be_listed_gives_a_temporary_pool_file(tmp_path, monkeypatch):
    # Not even root can list a link to itself.
    (folder := tmp_path / "pools").symlink_to(folder)
    attempts = []
    monkeypatch.setattr(trial, "Cpu", lambda: Cpu(pool_files=(f"{folder}/*.yaml",)))
    monkeypatch.setattr(trial, "_attempt", lambda root, own_pools: attempts.append(own_pools))
    assert trial.main({"host_root": str(tmp_path)}) == 0
    assert attempts == [False]
