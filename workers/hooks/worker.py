"""Runs the command of one [[hooks]] table for one event at a time, in order."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from devwarden.proto.facts import DeviceEvent, DeviceEvents, EventsDone
from devwarden.proto.jobs import HookSpec
from devwarden.proto.messages import Host, Report
from devwarden.proto.problems import of_kind
from devwarden.proto.settings import Hook
from devwarden.workers.runtime import process
from devwarden.workers.runtime.base import Worker

# A running command is checked on once in this many seconds.
POLL = 0.05
# A command that calls a hung driver cannot be killed. With this many, no more are started.
MAX_STUCK = 4
# This many bytes at the end of a command's output are kept, to say why it failed.
OUTPUT_TAIL = 300


def unusable(hook: Hook) -> str:
    """Return why its command cannot be run, or ""."""
    program = hook.command[0]
    if os.path.isfile(program):
        return "" if os.access(program, os.X_OK) else f"{program} is not executable; chmod +x it"
    hint = '; no shell is used, so write ["/a/program", "an argument"]' if " " in program else ""
    return f"there is no program {program}{hint}"


class _Run:
    """Runs the command once, in a process group of its own."""

    def __init__(self, worker: Worker[HookSpec], serial: int, event: DeviceEvent) -> None:
        self.serial, self.event = serial, event
        spec = worker.spec
        self._worker, self._timeout = worker, spec.table.timeout
        # A run outlives its worker. The next worker's waits for it, so that the order holds.
        in_turn = "flock", "--close", os.path.join(spec.run_dir, quote(spec.name, "") + ".lock")
        self._started, self._output = time.monotonic(), b""
        # The event goes into a file, since a pipe would fill if the command did not read it.
        with open(os.memfd_create("event"), "w+b") as stdin:
            stdin.write(msgspec.json.encode(event) + b"\n")
            stdin.seek(0)
            # `timeout` kills the whole group, even if this worker has gone by then.
            self._process = subprocess.Popen(
                (*in_turn, "timeout", "-s", "KILL", f"{self._timeout:f}", *spec.table.command),
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd="/",
                env=process.command_environment(),
                start_new_session=True,
                preexec_fn=process.become_command,
            )
        assert self._process.stdout
        # It stays open for as long as any process of the run is left.
        self.pipe = self._process.stdout
        os.set_blocking(self.pipe.fileno(), False)
        worker.watch(self.pipe.fileno(), self._read)

    @property
    def timed_out(self) -> bool:
        killed = self._process.returncode == 128 + signal.SIGKILL
        return killed and time.monotonic() >= self._started + self._timeout

    def outcome(self) -> str | None:
        """Return what went wrong, or "", or None while it runs."""
        if not (status := self._process.poll()):
            return None if status is None else ""
        wrong = f"exited with {status}" if status > 0 else f"died of signal {-status}"
        if self.timed_out:
            wrong = f"was killed at its timeout of {self._timeout:g} s"
        if not self.pipe.closed:
            self._read()
        last_line = self._output.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{wrong}: {last_line}" if last_line else wrong

    def close(self) -> None:
        if not self.pipe.closed:
            self._worker.unwatch(self.pipe.fileno())
            self.pipe.close()

    def _read(self) -> bool:
        """Read some output, and return whether it has ended."""
        with suppress(BlockingIOError):
            data = os.read(self.pipe.fileno(), 1 << 20)
            self._output = (self._output + data)[-OUTPUT_TAIL:]
            if not data:
                self.close()
        return self.pipe.closed


class HookWorker(Worker[HookSpec]):
    """It never waits for the command, so it stays alive to the supervisor whatever that does."""

    def __init__(self, host: Host, spec: HookSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        # The command has been run for the events up to this serial.
        self._done = 0
        self._run: _Run | None = None
        self._killed: list[_Run] = []
        self._failure = ""

    def reconfigure(self, spec: HookSpec) -> None:
        self.spec, self._failure = spec, ""

    @property
    def _program(self) -> str:
        return self.spec.table.command[0]

    def probe(self) -> Report:
        if (run := self._run) and (outcome := run.outcome()) is not None:
            if run.timed_out:
                self._killed.append(run)
            else:
                run.close()
            self._finish(run.serial, run.event, outcome)
        self._killed = [each for each in self._killed if not each.pipe.closed]
        stuck = len(self._killed) >= MAX_STUCK
        # Events wait for a program that cannot be started, since it has not had them.
        missing = unusable(self.spec.table)
        if not (self._run or stuck or missing):
            self._start_next()
        if self._run:
            self.probe_within(POLL)
        held_up = f"{self._program} waits, as {MAX_STUCK} killed runs of it have not ended"
        wrong = missing or (held_up if stuck else self._failure)
        problems = of_kind("hook", [wrong and f"hook: {wrong}"])
        return Report(problems=problems, facts=(EventsDone(self._done),))

    def _start_next(self) -> None:
        waiting = self.fact(DeviceEvents, self.spec.name)
        for serial, event in waiting.events if waiting else ():
            if serial > self._done:
                try:
                    self._run = _Run(self, serial, event)
                except OSError as error:
                    self._finish(self._done, event, f"could not be started: {error.strerror}")
                return

    def _finish(self, serial: int, event: DeviceEvent, wrong: str) -> None:
        self._run, self._done = None, serial
        subject = event.device or " ".join(holder.pod for holder in event.pods)
        about = f"{self._program}, run for {subject} {event.event},"
        self._failure = wrong and f"{about} {wrong}"
