"""Which volumes are kept and which are given up. tests/kubelet has the kubelet's side of it."""

import itertools
import os
from contextlib import suppress

import pytest

from devwarden.workers.static_pods import empty_dirs
from tests.kit.kubelet_folder import KubeletFolder

APP = "metadata: {name: app}\nspec: {hostname: a}"
EDITED = "metadata: {name: app}\nspec: {hostname: b}"


@pytest.fixture
def kubelet(tmp_path):
    return KubeletFolder(tmp_path)


def test_a_volume_stays_where_it_is_until_it_is_set_up(kubelet):
    kubelet.volume("early", "data").mkdir(parents=True)
    kubelet.look(APP, "early")
    assert os.listdir(kubelet.root) == ["pods"]


def test_an_edit_gives_up_the_old_volumes_once_the_old_pod_has_gone(kubelet):
    kubelet.start(APP, "first", "data")
    kubelet.end("first")
    kubelet.set_up("second")
    kubelet.look(APP, "second", kubelet.store(APP))
    kubelet.start(EDITED, "third", "data")
    assert kubelet.kept(APP) == {} and kubelet.to_delete() == []
    kubelet.end("second")
    kubelet.look(EDITED, "third")
    assert kubelet.kept(EDITED) == {"data": "third"} and kubelet.to_delete() == ["first"]


def test_a_manifest_that_returns_under_its_old_uid_starts_empty(kubelet):
    kubelet.start(APP, "same", "old")
    kubelet.empty_dirs.give_up(lambda _: False)
    kubelet.empty_dirs.delete_unused()
    assert (kubelet.volume("same", "old") / "file").exists(), "its pod is still ending"
    kubelet.end("same")
    kubelet.start(APP, "same", "new")
    assert kubelet.kept(APP) == {"new": "same"} and kubelet.to_delete() == ["same"]


def test_a_store_of_a_later_release_is_left_alone(kubelet):
    kubelet.start(APP, "first", "data")
    (record,) = kubelet.root.glob("*/*/record.json")
    record.write_text(record.read_text().replace('"version":1', '"version":2'))
    kubelet.end("first")
    kubelet.start(EDITED, "second", "data")
    assert (record.parent / "data/data/file").read_text() == "first"


def test_a_move_that_is_cut_short_at_any_step_loses_nothing_and_goes_on(tmp_path, monkeypatch):
    def cut_short(call):
        def counted(*arguments):
            call(*arguments)
            if next(steps) == last_step:
                raise OSError

        return counted

    for name in ("mkdir", "fsync", "replace", "symlink"):
        monkeypatch.setattr(empty_dirs.os, name, cut_short(getattr(os, name)))
    for step in itertools.count():
        steps, last_step = itertools.count(), None
        kubelet = KubeletFolder(tmp_path / str(step))
        kubelet.set_up("uid", "a", "b")
        steps, last_step = itertools.count(), step
        with suppress(OSError):
            kubelet.look(APP, "uid")
        if next(steps) <= step:
            break
        assert all((kubelet.volume("uid", name) / "file").exists() for name in "ab")
        kubelet.look(APP, "uid")
        assert len(kubelet.empty_dirs.owners()) == 1 and kubelet.to_delete() == []
        kubelet.end("uid")
        assert kubelet.kept(APP) == {"a": "uid", "b": "uid"}
    assert step > 8
