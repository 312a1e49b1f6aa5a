"""Tells irqbalance which CPUs to leave alone, or it would move IRQs back within seconds."""

import glob
import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from devwarden.proto import cpulist
from devwarden.workers.cpu.isolation.masks import Mask, from_hex
from devwarden.workers.cpu.isolation.plan import Cpus
from devwarden.workers.host import sysfs
from devwarden.workers.host.sysfs import Tree


def masks(tree: Tree) -> Iterator[Mask]:
    """Yield irqbalance's mask. The name has its PID, so a restarted one is configured again."""
    every = cpulist.parse(sysfs.read(tree.path("/sys/devices/system/cpu/possible")))
    for path in glob.glob("irqbalance*.sock", root_dir=(folder := tree.path("/run/irqbalance"))):
        with suppress(OSError):
            if banned := re.search(r"BANNED ([0-9a-f,]+)", _ask(f"{folder}/{path}", "setup")):
                allow = partial(_allow, f"{folder}/{path}", every)
                yield Mask(path.removesuffix(".sock"), every - from_hex(banned[1]), allow)


def _allow(path: str, every: Cpus, cpus: Cpus) -> None:
    _ask(path, f"settings cpus {cpulist.render(every - cpus) or 'NULL'}")


def _ask(path: str, command: str) -> str:
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(5)
        link.connect(path)
        # irqbalance answers only root, and only with credentials attached.
        who = struct.pack("iII", os.getpid(), os.geteuid(), os.getegid())
        link.sendmsg([command.encode()], [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, who)])
        with link.makefile(errors="replace") as answer:
            return answer.read()
