"""`devwarden try` runs the real daemon beside a stand-in kubelet. It needs no root."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from devwarden.proto import control, cpulist
from devwarden.proto.files.documents import BadFile, find_files
from devwarden.proto.settings import Cpu
from devwarden.proto.status import DeviceStatus, Status
from devwarden.supervisor.cli.fake_kubelet import FakeKubelet
from devwarden.supervisor.cli.parser import OK, CommandError
from devwarden.supervisor.cli.screen import Screen
from devwarden.supervisor.cli.status import show
from devwarden.supervisor.config.overrides import given

DEADLINE = 2
PATIENCE = 60
_CONFIG = """\
[health]
interval = 0.2
deadline = {deadline}
recover_after = 1
[cpu]
pool_files = "{pools}"
pinning = "off"
[static_pods]
enabled = false
"""


def _write_config(folder: str, root: str, own_pools: bool) -> None:
    pools = Cpu().pool_files[0] if own_pools else f"{folder}/pools.yaml"
    with open(f"{root}/sys/devices/system/cpu/online") as file:
        try:
            cpus = sorted(cpulist.parse(file.read()))
        except ValueError as error:
            raise CommandError(f"{file.name}: {error}") from None
    half = len(cpus) // 2
    with open(f"{folder}/pools.yaml", "w") as file:
        file.write("pools:\n")
        for name, part in (("shared", cpus[:half]), ("exclusive", cpus[half:])):
            file.write(f"  {name}: {{cpus: '{cpulist.render(part)}'}}\n" if part else "")
    with open(f"{folder}/devwarden.toml", "w") as file:
        file.write(_CONFIG.format(deadline=DEADLINE, pools=pools))
        if find_files(f"{root}/sys/class/infiniband/*/ports/*/state"):
            file.write("[[rdma]]\n")


class Trial:
    def __init__(self, folder: str, kubelet: FakeKubelet, daemon: subprocess.Popen[bytes]) -> None:
        self._folder = folder
        self._kubelet = kubelet
        self._daemon = daemon
        self._screen = Screen()

    def until(self, condition: Callable[[Status], bool]) -> Status:
        end = time.monotonic() + PATIENCE
        while time.monotonic() < end and self._daemon.poll() is None:
            with suppress(control.ControlError):
                status = control.ask(self._folder, control.Request("status"))
                if condition(status):
                    return status
            time.sleep(0.05)
        with open(f"{self._folder}/log") as log:
            sys.stderr.write(log.read())
        raise CommandError("the trial did not get on; the daemon's log is above")

    def listed(self, status: Status) -> bool:
        plugins = self._kubelet.plugins
        known = all(
            r.registered and r.name in plugins and plugins[r.name].lists for r in status.resources
        )
        return status.ready and known

    def run(self, status: Status) -> None:
        say = self._screen.line
        say()
        show(self._screen, status)
        device = next((d for d in status.devices if d.healthy and d.id), None)
        if not device:
            raise CommandError("no device is Healthy, so there is nothing more to show")
        say(f"2. The kubelet allocates {device.name}, and its container would get:", "bold")
        self._allocate(device.resource, device.id)
        say()
        self._freeze(status, device)
        say()
        say("Done. Nothing on this machine was changed.", "bold")

    def _freeze(self, status: Status, device: DeviceStatus) -> None:
        say, plugin = self._screen.line, self._kubelet.plugins[device.resource]
        pid = next(worker.pid for worker in status.workers if worker.name == device.worker)
        assert pid
        say(f"3. Freezing its worker, PID {pid}, as a hung driver would.", "bold")
        seen, frozen = len(plugin.lists), time.monotonic()
        os.kill(pid, signal.SIGSTOP)
        others = (d for d in status.devices if d.healthy and d.worker != device.worker)
        for other in {d.resource: d for d in others}.values():
            say(f"Meanwhile {other.resource} still answers:", indent=2)
            self._allocate(other.resource, other.id or "0")
        for wanted in ("Unhealthy", "Healthy"):
            while True:
                self.until(lambda _: len(plugin.lists) > seen)  # noqa: B023
                (arrived, message), seen = plugin.lists[seen], seen + 1
                if any((d.id, d.health) == (device.id, wanted) for d in message.devices):
                    break
            say(
                f"After {arrived - frozen:.1f} s the kubelet sees {device.name} {wanted}.", indent=2
            )
        (now,) = control.ask(self._folder, control.Request("status", (device.key,))).devices
        say(f"The reason was: {now.history[-2].reason}.", indent=2)

    def _allocate(self, resource: str, device_id: str) -> None:
        grant = self._kubelet.plugins[resource].allocate([device_id])
        lines = [f"{name}={value}" for name, value in sorted(grant.envs.items())]
        for line in (*lines, *(node.host_path for node in grant.devices)):
            self._screen.line(line, indent=4)


def _has_pool_files() -> bool:
    """A user who is not root may be unable to list their folder."""
    with suppress(BadFile):
        return bool(find_files(Cpu().pool_files[0]))
    return False


def _attempt(root: str, own_pools: bool) -> bool:
    """Run the trial. Return False if this machine's own pool files give no pool to show."""
    with tempfile.TemporaryDirectory(prefix="dw-") as folder:
        _write_config(folder, root, own_pools)
        kubelet = FakeKubelet(f"{folder}/plugins")
        kubelet.start()
        places = {"config": f"{folder}/devwarden.toml", "plugin-dir": kubelet.folder}
        places |= {"run-dir": folder, "state-dir": folder, "host-root": root}
        command = [sys.executable, sys.argv[0], "run", *(f"--{k}={v}" for k, v in places.items())]
        # None of the caller's variables may point the trial at the real node or cluster.
        env = {k: v for k, v in os.environ.items() if k.startswith(("PYTHON", "LD_", "PATH"))}
        with open(f"{folder}/log", "w") as log:
            daemon = subprocess.Popen(command, stderr=log, env=env)
        try:
            trial = Trial(folder, kubelet, daemon)
            status = trial.until(trial.listed)
            if own_pools and not any(resource.kind == "cpu" for resource in status.resources):
                return False
            pools = "this machine's pool files" if own_pools else "a temporary pool file"
            Screen().line(f"1. devwarden runs with {pools}, beside a stand-in kubelet.", "bold")
            trial.run(status)
            return True
        finally:
            daemon.terminate()
            daemon.wait()
            kubelet.stop()


def main(flags: dict[str, Any]) -> int:
    flag = given(flags, "host_root")
    root = os.path.abspath(flag.value) if flag else "/"
    try:
        if not (_has_pool_files() and _attempt(root, own_pools=True)):
            _attempt(root, own_pools=False)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise CommandError(f"{error.filename}: {error.strerror}") from None
    return OK
