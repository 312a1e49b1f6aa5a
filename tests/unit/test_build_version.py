"""A later build sorts later, for dpkg and for pip."""

import os
import runpy
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from packaging.version import Version

SCRIPT = "packaging/build_version.py"
NOON = 1_790_000_000


def git(tree, *arguments, at=NOON):
    env = os.environ | {"GIT_COMMITTER_DATE": f"{at} +0000", "GIT_CONFIG_GLOBAL": os.devnull}
    identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
    subprocess.run(["git", *identity, *arguments], cwd=tree, env=env, check=True)


def version(tree):
    return runpy.run_path(str(tree / SCRIPT))["VERSION"]


def commit(tree, at):
    git(tree, "add", ".")
    git(tree, "commit", "--allow-empty", "--message", "a change", at=at)
    return version(tree)


def edit(tree, at):
    (tree / "README.md").write_text(str(at))
    os.utime(tree / "README.md", (at, at))
    return version(tree)


def assert_ascending(*versions):
    for old, new in pairwise(versions):
        comparison = ["dpkg", "--compare-versions", f"{old}-1", "lt", f"{new}-1"]
        assert subprocess.run(comparison).returncode == 0, (old, new)
        assert Version(old) < Version(new) and str(Version(new)) == new


@pytest.fixture
def tree(tmp_path):
    tree = tmp_path / "tree"
    (tree / SCRIPT).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / SCRIPT, tree / SCRIPT)
    os.utime(tree / SCRIPT, (NOON, NOON))
    git(tree, "init")
    return tree


def test_each_commit_sorts_later_even_in_the_same_second_or_with_a_wrong_clock(tree):
    times = [*[NOON] * 11, NOON + 1, NOON - 86400, NOON + 86400]
    assert_ascending("0.1.0", *(commit(tree, at) for at in times))


def test_edits_sort_between_their_commit_and_the_next(tree):
    first, edits = commit(tree, NOON), [edit(tree, NOON + 10), edit(tree, NOON + 20)]
    assert version(tree) == edits[-1]
    assert_ascending(first, *edits, commit(tree, NOON + 5))


def test_a_shallow_clone_sorts_by_its_commit(tree, tmp_path):
    earlier = [commit(tree, NOON + second) for second in range(4)][:-1]
    git(tmp_path, "clone", "--depth=1", f"file://{tree}", "shallow")
    assert_ascending(*earlier, version(tmp_path / "shallow"), commit(tree, NOON + 4))


def test_an_archive_sorts_by_its_commit_even_inside_another_repository(tree, tmp_path):
    earlier, _ = commit(tree, NOON), commit(tree, NOON + 1)
    git(tree, "archive", "--prefix=unpacked/", "--output", tmp_path / "source.tar", "HEAD")
    subprocess.run(["tar", "-xf", tmp_path / "source.tar", "-C", tree], check=True)
    later = commit(tree, NOON + 2)
    assert_ascending(earlier, version(tree / "unpacked"), later)
