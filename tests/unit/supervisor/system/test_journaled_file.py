"""The journal of a state file, through kills, power cuts and removals."""

import asyncio
import json

import pytest

from devwarden.proto.settings import Paths
from devwarden.supervisor.system.journaled_file import JournaledFile
from devwarden.supervisor.system.problems import Problems

TABLE = {f"key{n}": "x" * 100 for n in range(100)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state/table.json"


def run(path, *tables, stop=False, between=lambda: None):
    """Open the file as a new daemon does, save each table, and return what was there before."""

    async def daemon():
        paths = Paths(state_dir=str(path.parent), run_dir=str(path.parents[1] / "run"))
        file = JournaledFile(paths, path.name, dict[str, str], Problems())
        found = await file.reading
        assert not file.was_damaged
        for table in tables:
            between()
            await file.save(table)
            assert path.read_bytes() == (path.parents[1] / "run/state" / path.name).read_bytes()
        if stop:
            await file.flushed()
        return found

    return asyncio.run(daemon())


def test_only_what_changed_is_written_and_it_outlives_a_kill(path):
    run(path, TABLE)
    whole, changed = path.read_bytes(), {k: v for k, v in TABLE.items() if k != "key0"}
    run(path, changed := changed | {"key1": "new"})
    # This is a stored format.
    assert path.read_bytes() == whole + b'\x1e{"version":1,"data":{"key0":null,"key1":"new"}}\n'
    found = run(path)
    assert found == changed and list(found)[-1] == "key1"


def test_a_stop_leaves_plain_json(path):
    run(path, TABLE, TABLE | {"key1": "new"})
    run(path, stop=True)
    assert json.loads(path.read_text()) == {"version": 1, "data": TABLE | {"key1": "new"}}


@pytest.mark.parametrize("tail", [b"\x1e", b'\x1e{"version":1,"data":{"key2":"lo', b"\0" * 40])
def test_a_power_cut_loses_only_the_change_that_was_being_written(path, tail):
    run(path, TABLE, before := TABLE | {"key1": "new"})
    path.write_bytes(path.read_bytes() + tail)
    assert run(path, after := before | {"key3": "later"}) == before
    assert run(path) == after


def test_a_removed_file_is_written_whole(path):
    run(path, TABLE, TABLE | {"key1": "new"}, between=lambda: path.unlink(missing_ok=True))
    assert run(path) == TABLE | {"key1": "new"}


def test_the_journal_does_not_grow_for_ever(path):
    run(path, *({"key": str(n) * 20_000} for n in range(10)))
    assert path.stat().st_size < 100_000 and run(path) == {"key": "9" * 20_000}
