"""Gives a child process its name, ties it to its parent, and drops its privileges."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress

from setproctitle import setproctitle

CAPABILITIES = {
    "DAC_OVERRIDE": 1,
    "DAC_READ_SEARCH": 2,
    "NET_BIND_SERVICE": 10,
    "SYS_ADMIN": 21,
    "LEASE": 28,
    "SYSLOG": 34,
}

_PR_SET_PDEATHSIG = 1
_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
# The first two reach the whole process group from a terminal; a broken lease sends the third.
_IGNORED = signal.SIGINT, signal.SIGHUP, signal.SIGIO
# These are meant for the daemon itself.
_OWN_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_", "JOURNAL_STREAM", "PYTHONPATH", "GRPC_")
_libc = ctypes.CDLL(None, use_errno=True)
_forkserver = 0


def _prctl(option: int, value: int) -> None:
    _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def become_forkserver() -> None:
    global _forkserver
    _forkserver = os.getpid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    setproctitle("devwarden: forkserver")
    # A supervisor that is out of descriptors breaks off its request, and says so itself.
    sys.excepthook = lambda kind, *rest: (
        None if kind is EOFError else sys.__excepthook__(kind, *rest)
    )


def become_worker(name: str, output: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if _forkserver and os.getppid() != _forkserver:
        os._exit(1)  # It died before the tie was made, and nothing would ever kill this process.
    setproctitle(f"devwarden: {name}")
    # Vendors' libraries print warnings, and must not wait for a stalled journal.
    for stream in (1, 2):
        os.dup2(output, stream)
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    # An adapter's worker holds two descriptors for each of its VFs.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def command_environment() -> dict[str, str]:
    """Return the environment for a user's program."""
    return {k: v for k, v in os.environ.items() if not k.startswith(_OWN_VARIABLES)}


def become_command() -> None:
    """Prepare a worker's child to execute another program."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    # The service is shielded from the OOM killer, and a program of the user's should not be.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("0")


def keep_capabilities(names: Iterable[str]) -> None:
    """Drop every capability but these and the one to read files that root does not own."""
    keep = sum({1 << CAPABILITIES[name] for name in (*names, "DAC_READ_SEARCH")})
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    for number in range(64):
        if not keep >> number & 1:
            _prctl(_PR_CAPBSET_DROP, number)  # Without CAP_SETPCAP, no_new_privs does.
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # It has effective, permitted and inheritable, low then high.
    _libc.capget(header, held)
    masks = (keep, keep, 0, keep >> 32, keep >> 32, 0)
    kept = (word & mask for word, mask in zip(held, masks, strict=True))
    if _libc.capset(header, (ctypes.c_uint32 * 6)(*kept)):
        raise OSError(ctypes.get_errno(), "cannot drop capabilities")
