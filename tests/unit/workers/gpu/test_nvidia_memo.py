"""A card's memo keeps the field names that earlier releases stored."""

import msgspec

from devwarden.workers.gpu.nvidia.memo import Memo
from devwarden.workers.runtime.base import recall


def test_a_stored_xid_is_read_and_written_under_its_stored_name():
    stored = {"xid": 79, "at": 5.0, "confirmed": True, "instance": None, "doublings": 0}
    memo = recall({"strikes": [stored]}, Memo)
    assert [record.xid for record in memo.xid_records] == [79]
    assert stored.items() <= msgspec.to_builtins(memo)["strikes"][0].items()
