"""`devwarden report` writes one archive for a bug report. Unpacked, it is a host root."""

import io
import json
import os
import platform
import socket
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from devwarden.proto import control
from devwarden.proto.capture import ANSWERS, Seen
from devwarden.proto.kinds import KINDS
from devwarden.proto.settings import Settings
from devwarden.proto.text import printable
from devwarden.supervisor.cli import check, replay
from devwarden.supervisor.cli import status as status_command
from devwarden.supervisor.cli.parser import OK, CommandError
from devwarden.supervisor.cli.screen import Screen
from devwarden.supervisor.cli.shareable import config, journal
from devwarden.supervisor.cli.shareable import status as shareable
from devwarden.supervisor.cli.shareable.texts import Messages
from devwarden.supervisor.cli.survey import survey
from devwarden.supervisor.config.load import ConfigError, load, main_path, salvage_paths
from devwarden.supervisor.config_keeper import last_good

# Each other program, and reading the files that the config names, may take this many seconds.
LIMIT = 20.0
_PACKAGES = (
    "rdma-core python3-pyverbs containerd containerd.io cri-o runc kubelet systemd irqbalance"
)
_README = """\
A report of `devwarden report`. To see the node as devwarden saw it:

    devwarden discover --host-root <this folder>

versions.txt, log.txt   of the node; the last lines of devwarden's units in the journal
status.txt, .json       the running daemon's, or why it did not answer
check.txt, .json        as `devwarden check`
discover.json           as `devwarden discover`
history.json            each device's failures and drains
config/                 the settings that differ from the defaults, and what is read of their files
state/                  drains, and what the devices' workers remember
sys/, dev/, proc/       the files that devwarden read. One that it only listed is empty
answers.json            what NVIDIA's driver answered. A call that never returned has null

It has host names, addresses, serial numbers, files' and pods' names, and the reasons for drains.
<left out> stands for text that could have held a secret. On the node, `devwarden status`,
`devwarden check` and the journal have that text.
"""


def _settings(flags: dict[str, Any]) -> tuple[Settings, str]:
    """Return the settings and, if the files as they are now are refused, the reason."""
    try:
        return load(flags), ""
    except ConfigError as error:
        with suppress(ConfigError):
            return last_good(flags, error).settings, str(error)
        return Settings(paths=salvage_paths(flags)), str(error)


def _output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, timeout=LIMIT, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{error}\n"
    return (done.stdout or done.stderr).decode(errors="replace")


def _versions() -> str:
    lines = [f"{name} {metadata.version(name)}" for name in ("devwarden", "grpcio", "msgspec")]
    lines += [f"Python {platform.python_version()}", " ".join(os.uname())]
    with suppress(OSError):
        lines.append(platform.freedesktop_os_release()["PRETTY_NAME"])
    return "\n".join([*lines, _output_of("dpkg-query", "--show", *_PACKAGES.split())])


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2) + "\n"


def _printed(show: Callable[[Screen], None]) -> str:
    with redirect_stdout(io.StringIO()) as text:
        show(Screen())
    return text.getvalue()


def _users_files(flags: dict[str, Any], settings: Settings) -> list[str]:
    """Return globs for the files whose paths a shortened message may keep."""
    main, node = main_path(flags), settings.node
    return [
        *(main, os.path.join(os.path.dirname(main), "conf.d/*.toml")),
        *(path for kind in KINDS.values() for file in kind.files for path in file.paths(settings)),
        *(node.topology_file, node.kubeconfig, "/etc/devwarden/static-pods/*"),
    ]


def _collect(flags: dict[str, Any], scratch: str) -> Iterator[tuple[str, str]]:
    """Yield each text, after its name in the archive."""
    settings, refusal = _settings(flags)
    messages = Messages(_users_files(flags, settings))
    # The daemon is asked first, since it shows the node before our own workers have touched it.
    try:
        answer = control.ask(settings.paths.run_dir, control.Request("report"))
    except control.ControlError as error:
        live = None
        yield "status.txt", printable(str(error)) + "\n"
    else:
        live = shareable.status(answer, messages)
        yield "status.txt", _printed(lambda s: status_command.show(s, live, unfolded=True))
        yield "status.json", _json(live)
    found, facts = survey(settings, checking=True, capture=scratch)
    found = shareable.status(found, messages)
    latest = live or found
    findings = [*check.refused(refusal), *check.findings(settings, found, facts)]
    findings = list(shareable.findings(findings, found, facts, messages))
    devices = {(device.resource, device.name) for device in (*found.devices, *latest.devices)}
    yield "README.txt", _README
    yield "versions.txt", _versions()
    yield "log.txt", "".join(journal.lines(_output_of(*journal.COMMAND), devices, messages))
    yield "check.txt", _printed(lambda screen: check.show(screen, findings))
    yield "check.json", _json({"findings": findings})
    yield "discover.json", _json(found)
    yield "history.json", _json(latest.histories)
    reading = ThreadPoolExecutor().submit(config.texts, settings, facts, scratch)
    try:
        yield from reading.result(LIMIT).items()
    except TimeoutError:
        yield replay.CONFIG, "# The files that the config names could not be read in time.\n"


def _host_entries(scratch: str) -> list[Seen]:
    """Return what all workers have read: each path once, and every folder before its content."""
    by_path: dict[bytes, Seen] = {}
    for path in Path(scratch).glob("*.seen"):
        with path.open("rb") as file:
            for seen in (msgspec.convert(each, Seen) for each in msgpack.Unpacker(file)):
                if seen.data is not None or seen.path not in by_path:
                    by_path[seen.path] = seen
    return [by_path[path] for path in sorted(by_path)]


def _with_answers_in_one_file(entries: list[Seen]) -> Iterator[Seen]:
    yield from (seen for seen in entries if seen.kind != "answer")
    lines = [
        b"%s: %s" % (msgspec.json.encode(seen.path.decode()), seen.data or b"null")
        for seen in entries
        if seen.kind == "answer"
    ]
    if lines:
        yield Seen("file", ANSWERS.encode(), b"{\n%s\n}\n" % b",\n".join(lines))


def _add(archive: tarfile.TarFile, seen: Seen) -> None:
    entry, data = tarfile.TarInfo(os.fsdecode(seen.path).lstrip("/")), seen.data or b""
    entry.mtime = int(time.time())
    if seen.kind == "folder":
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
    elif seen.kind == "link":
        entry.type, entry.linkname = tarfile.SYMTYPE, os.fsdecode(data)
    else:
        entry.size = len(data)
    archive.addfile(entry, io.BytesIO(data))


def main(flags: dict[str, Any]) -> int:
    usual = f"devwarden-report-{socket.gethostname()}-{time.strftime('%Y%m%d-%H%M%S')}.tar.gz"
    path = flags["output"] or usual
    try:
        # The file is created before the work starts, and only its owner can read it.
        file = open(path, "xb", opener=lambda name, mode: os.open(name, mode, 0o600))  # noqa: SIM115
    except OSError as error:
        raise CommandError(
            f"cannot write {path}: {error.strerror}; name another --output"
        ) from None
    try:
        scratch_folder = tempfile.TemporaryDirectory(
            prefix="devwarden-", ignore_cleanup_errors=True
        )
        with file, scratch_folder as scratch, tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, text in _collect(flags, scratch):
                _add(archive, Seen("file", os.fsencode(name), text.encode(errors="replace")))
            for seen in _with_answers_in_one_file(_host_entries(scratch)):
                _add(archive, seen)
    except BaseException as error:
        os.unlink(path)
        if isinstance(error, OSError):
            raise CommandError(f"no report was written to {path}: {error}") from None
        raise
    print(printable(path))
    return OK
