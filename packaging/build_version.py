"""The version of this source tree, which is valid for both pip and dpkg.

It goes by the commits' time, since a shallow clone cannot count commits and may have no tag.
"""

import shutil
import subprocess
import time
from pathlib import Path

RELEASE = "0.2.0"
CHECKOUT = Path(__file__).resolve().parents[1]
_SOURCES = ("proto", "supervisor", "workers", "systemd", "packaging", "docs", "examples")


def _git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, text=True).splitlines()


def _stamp(seconds: float) -> str:
    return time.strftime("%Y%m%d%H%M%S", time.gmtime(seconds))


def _last_edit() -> str:
    """Unlike the time of the build, this stays the same while pip asks for the version twice."""
    paths = [*CHECKOUT.iterdir(), *(p for name in _SOURCES for p in (CHECKOUT / name).rglob("*"))]
    return _stamp(max(p.stat().st_mtime for p in paths if p.is_file() and p.suffix != ".pyc"))


def _build() -> str:
    if not ((CHECKOUT / ".git").exists() and shutil.which("git")):
        # `git archive` gives every file the time of its commit.
        return f"{_last_edit()}.0.nogit"
    # The newest time and the count both grow along a branch, even if a committer's clock is wrong.
    times = _git("rev-list", "--no-commit-header", "--format=%ct", "HEAD")
    commit = f"{_stamp(max(map(int, times)))}.{len(times)}.g{_git('rev-parse', 'HEAD')[0][:7]}"
    return f"{commit}.dirty{_last_edit()}" if _git("status", "--porcelain") else commit


VERSION = f"{RELEASE}+{_build()}"
