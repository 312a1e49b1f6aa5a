"""For `devwarden report`: keeps a copy of all that this process reads of the host."""

import os
import stat
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from devwarden.proto.capture import ANSWERS, Seen

T = TypeVar("T")

# Only these paths under the host root are kept. Others may be a user's own, and hold a secret.
_KEPT = ("/sys/", "/dev/", "/proc/driver/", "/proc/net/route", "/proc/net/ipv6_route")
_LEFT_OUT = ("/sys/fs/", "/dev/shm/")
# The kernel has the same limit.
_MAX_LINKS = 40


class Recorder:
    """Writes each entry at once, since the next read may be the one that hangs."""

    def __init__(self, prefix: str, folder: str) -> None:
        self._prefix = prefix
        self._file = open(os.path.join(folder, f"{os.getpid()}.seen"), "ab", buffering=0)  # noqa: SIM115
        # This maps each recorded path to where it leads, or to None if it leads nowhere.
        self._resolved: dict[str, str | None] = {"/": "/"}
        self._contents: set[str] = set()

    def note(self, path: str, data: bytes | None = None, names: Iterable[str] = ()) -> None:
        """Record the path with every link on the way, and its content or what it lists."""
        path = path.removeprefix(self._prefix) if path.startswith(self._prefix) else ""
        if not path.startswith(_KEPT) or path.startswith(_LEFT_OUT):
            return
        seen: list[Seen] = []
        if real := self._resolve(os.path.normpath(path), seen, _MAX_LINKS):
            if data is not None and real not in self._contents and real.startswith(_KEPT):
                self._contents.add(real)
                seen.append(Seen("file", os.fsencode(real), data))
            for name in names:
                self._resolve(os.path.join(real, name), seen, _MAX_LINKS)
        if seen:
            self._file.write(b"".join(map(msgspec.msgpack.encode, seen)))

    def answer(self, question: str, answer: object) -> None:
        """Record what a driver's library has said, or None just before it is asked."""
        data = None if answer is None else msgspec.json.encode(answer)
        self._file.write(msgspec.msgpack.encode(Seen("answer", question.encode(), data)))

    def _resolve(self, path: str, seen: list[Seen], links: int) -> str | None:
        if path not in self._resolved:
            parent, name = os.path.split(path)
            real = self._resolve(parent, seen, links)
            self._resolved[path] = real and self._enter(os.path.join(real, name), seen, links)
        return self._resolved[path]

    def _enter(self, path: str, seen: list[Seen], links: int) -> str | None:
        """Record a path whose folder is already resolved, and return where it leads."""
        try:
            # /proc/net leads to each process's own folder.
            mode = (os.stat if path == "/proc/net" else os.lstat)(self._prefix + path).st_mode
            target = os.readlink(self._prefix + path) if stat.S_ISLNK(mode) else ""
        except OSError:
            return None
        if not target:
            seen.append(Seen("folder" if stat.S_ISDIR(mode) else "file", os.fsencode(path)))
            return path
        folder = os.path.dirname(path)
        target = os.path.normpath(os.path.join(folder, target.removeprefix(self._prefix)))
        # The link is stored as relative, so that it cannot lead out of the unpacked archive.
        seen.append(Seen("link", *map(os.fsencode, (path, os.path.relpath(target, folder)))))
        return self._resolve(target, seen, links - 1) if links else None


# This is set only in the workers of `devwarden report`.
recorder: Recorder | None = None
# If the host root is an unpacked report, this has the answers that were recorded.
replayed: dict[str, Any] = {}


def start(prefix: str, folder: str) -> None:
    """Replay the answers that the host root has, if any, and record into `folder` if it is set."""
    global recorder, replayed
    recorder = Recorder(prefix, folder) if folder else None
    replayed = _read_answers(f"{prefix}/{ANSWERS}") if prefix else {}


def recorded(question: str, read: Callable[[], T]) -> T:
    """Read a number that a verdict depends on, and that a copy of the host's files would lack."""
    answer: T = replayed[question] if question in replayed else read()
    if recorder:
        recorder.answer(question, answer)
    return answer


def now() -> float:
    """Return the monotonic time, which in the replay of a report is the node's."""
    return recorded("clock", time.monotonic)


def _read_answers(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, Any])
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.MsgspecError) as error:
        raise ValueError(f"{path} is not as `devwarden report` wrote it: {error}") from None
