"""What a kind of device tells the repair service: how one of its devices is reset and tested."""

import os
import select
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any, ClassVar, NamedTuple

from devwarden.proto.repair_orders import State, Target
from devwarden.proto.text import printable
from devwarden.workers.host import pci, sysfs
from devwarden.workers.runtime import process

# This many bytes at the end of a command's output are kept, and that many characters quoted.
_OUTPUT_TAIL, _QUOTED = 4096, 400


class RepairError(Exception):
    """A step has failed. Its text becomes the order's result."""

    state: ClassVar[State] = "failed"


class Refused(RepairError):
    """Nothing was done, and a later order may succeed."""

    state = "refused"


class Unsupported(RepairError):
    """There is no safe way to reset this device."""

    state = "unsupported"


class Untested(RepairError):
    """The test cannot be run on this device, which says nothing against the device."""

    state = "untested"


class Ran(NamedTuple):
    status: int
    output: str

    @property
    def quoted(self) -> str:
        """Return the end of the output as one line."""
        return printable(" ".join(self.output.split()))[-_QUOTED:]

    def check(self, what: str) -> str:
        """Return the output, or raise RepairError if the command has failed."""
        if not self.status:
            return self.output
        how = f"exited with {self.status}" if self.status > 0 else f"died of signal {-self.status}"
        raise RepairError(f"{what} {how}: {self.quoted}".removesuffix(": "))


def run(
    command: Sequence[str], env: Mapping[str, str] | None = None, keep: int = _OUTPUT_TAIL
) -> Ran:
    """Run a command. It inherits the step's locks, and is killed with the step at its timeout."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={**process.command_environment(), **(env or {})},
            close_fds=False,
        )
    except OSError as error:
        raise Refused(f"{command[0]} cannot be started: {error.strerror}") from None
    return Ran(*_collect(child, keep))


def _collect(child: subprocess.Popen[bytes], keep: int) -> tuple[int, str]:
    """Read until the command ends. A process that it leaves behind may keep the pipe open."""
    assert child.stdout
    pipe, tail = child.stdout.fileno(), b""
    while True:
        has_ended = child.poll() is not None
        is_ready = bool(select.select([pipe], [], [], 0 if has_ended else 0.1)[0])
        data = os.read(pipe, 1 << 20) if is_ready else b""
        tail = (tail + data)[-keep:]
        if has_ended or (is_ready and not data):
            return child.wait(), tail.decode(errors="replace")


class Repairer:
    """A kind's entry in the table of kinds names a subclass of this.

    Each method runs in a process of its own under a timeout, so it may block, and it can pass on
    nothing but what it returns.
    """

    # These programs, as /proc/PID/comm names them, may have the device open during a reset.
    bystanders: ClassVar[tuple[str, ...]] = ()

    def __init__(self, tree: sysfs.Tree, device: Target) -> None:
        self.tree, self.device = tree, device
        self.address = device.scope.pci_address

    def function(self, address: str = "") -> str:
        """Return the folder of the device's PCI function, or of another."""
        return self.tree.path(f"{pci.DEVICES}/{address or self.address}")

    def tool(self, name: str, *more_folders: str) -> str:
        """Find a vendor's tool beneath the host root, so a made-up host resets no real card."""
        folders = map(self.tree.path, (*os.get_exec_path(), *os.defpath.split(":"), *more_folders))
        if path := shutil.which(name, path=os.pathsep.join(folders)):
            return path
        raise self.unsupported(f"{name} is not installed")

    def unsupported(self, why: str) -> Unsupported:
        table = f"[repair.commands.{self.device.kind}]"
        by_hand = "reset it by hand between `devwarden drain` and `undrain --clear`"
        return Unsupported(f"{why}; {by_hand}, or give a reset command in {table}")

    def addresses(self) -> tuple[str, ...]:
        """Return the PCI functions that are reset together, without their VFs."""
        return self.address, *self.device.scope.peers

    def vfs(self, address: str) -> list[str]:
        """Return the addresses of a function's VFs, in the order of their numbers."""
        links = (f"{self.function(address)}/virtfn{number}" for number in count())
        return list(takewhile(bool, map(sysfs.link_name, links)))

    def aliases(self, address: str) -> tuple[str, ...]:
        """Return a function's keys and device nodes that its folder in sysfs does not show."""
        return ()

    def check_identity(self) -> None:
        """Raise Refused if the function at the address is not the device that the order names."""

    def check_support(self) -> None:
        """Raise Unsupported if there is no safe way to reset it.

        Pods may still have the device, and it may hang, so this must not call on its firmware.
        """
        raise self.unsupported("this kind of device has no reset of its own")

    def plan(self) -> Any:
        """Return what `restore` must know. This changes nothing.

        The plan is stored as JSON, and comes back to the next two methods as plain data.
        """

    def reset(self, plan: Any) -> str:
        """Reset the device, and return how."""
        raise NotImplementedError

    def restore(self, plan: Any) -> None:
        """Put back what `reset` has changed. This runs even if that failed or was killed."""

    def test(self) -> str:
        """Test the device, and return what it has passed."""
        raise Untested("this kind of device has no test of its own")
