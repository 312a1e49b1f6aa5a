"""Runs the installed `devwarden` command as a user would, on folders of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from devwarden.proto import control
from tests.kit.host import put
from tests.rigs.crashes import crashes
from tests.rigs.waiting import wait_for

COMMAND = str(Path(sys.executable).with_name("devwarden"))
# Quick polls, and a deadline that a busy machine does not pass by accident.
HEALTH = {"interval": 0.05, "deadline": 5, "recover_after": 0}
_FOREIGN = ("DEVWARDEN_", "KUBECONFIG", "NODE_NAME", "CONFIG_FILE", "GPU_", "DP_", "NOTIFY_")


def environment(extra=None):
    return {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN)} | (extra or {})


def stat(pid):
    """The fields of /proc/PID/stat from the state on, or [] once the process is gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return []


def alive(pid):
    return stat(pid)[:1] not in ([], ["Z"])


def descendants(pid):
    parents = {int(p): stat(p)[1:2] for p in os.listdir("/proc") if p.isdigit()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == [str(ancestor)]]
    return [child for child in found[1:] if alive(child)]


def samples(metrics):
    """By name and the sorted values of its labels."""
    found = (s for family in text_string_to_metric_families(metrics) for s in family.samples)
    return {(s.name.removeprefix("devwarden_"), *sorted(s.labels.values())): s.value for s in found}


class Daemon:
    def __init__(self, folder, host_root, plugin_dir, command=(COMMAND,)):
        self._command = command
        self.config = folder / "etc/devwarden.toml"
        self.run_dir, self.state_dir = folder / "run", folder / "state"
        self.log_file = folder / "daemon.log"
        self.process = None
        # `discover` and `check` keep their locks there until a daemon has run.
        self._temporary = {"TMPDIR": str(folder)}
        # Words of the crashes that a test brings about on purpose.
        self.expected_crashes = []
        # This is called once a stopped daemon has gone.
        self.after_stop = lambda: None
        self._log_start = 0
        self._command_output = []
        self.flags = [
            *("--config", str(self.config), "--run-dir", str(self.run_dir)),
            *("--state-dir", str(self.state_dir), "--plugin-dir", str(plugin_dir)),
            *("--host-root", str(host_root)),
        ]

    def configure(self, toml="", **health):
        """Write the config. Keywords are keys of [health]."""
        keys = "".join(f"{key} = {value}\n" for key, value in (HEALTH | health).items())
        put(self.config, f"{toml}\n[health]\n{keys}")

    def start(self, toml=None, *flags, env=None, prefix=(), stderr=None, **health):
        """With no `toml`, the config stays as it is."""
        if toml is not None or not (self.process or self.config.exists()):
            self.configure(toml or "", **health)
        with open(self.log_file, "a") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                [*prefix, *self._command, "run", *self.flags, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=stderr or log,
                env=environment(env),
            )
        return self

    def report(self, *flags, env=None):
        """Run `devwarden report`, and return the folder into which it is unpacked."""
        archive, unpacked = map(self.log_file.with_name, ("report.tar.gz", "unpacked"))
        result = self.cli("report", "--output", archive, *flags, env=env)
        assert (result.returncode, result.stdout) == (0, f"{archive}\n"), result.stderr
        assert archive.stat().st_mode & 0o777 == 0o600
        unpacked.mkdir()
        subprocess.run(["tar", "-xf", archive, "-C", unpacked], check=True)
        return unpacked

    def reload(self, toml, **health):
        self.configure(toml, **health)
        self.process.send_signal(signal.SIGHUP)

    def stop(self, how=signal.SIGTERM):
        """Return the exit status."""
        self.process.send_signal(how)
        status = self.process.wait(30)
        self.after_stop()
        return status

    def close(self):
        if self.process and self.process.poll() is None:
            try:
                self.stop()
            finally:
                self.process.kill()

    def cli(self, command, *arguments, env=None):
        own = command in ("run", "discover", "check", "topology", "report")
        flags = self.flags if own else self.flags[:4]
        result = subprocess.run(
            [*self._command, command, *flags, *arguments],
            capture_output=True,
            text=True,
            timeout=90,
            env=environment(self._temporary | (env or {})),
        )
        self._command_output += [result.stdout, result.stderr]
        return result

    @property
    def log(self):
        """Since the last start."""
        return self.log_file.read_bytes()[self._log_start :].decode()

    @property
    def whole_log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def unexpected_crashes(self):
        lines = crashes("\n".join([self.whole_log, *self._command_output]))
        return [x for x in lines if not any(words in x for words in self.expected_crashes)]

    def wait_log(self, *words):
        """The first line that holds all the words."""

        def line():
            return next((x for x in self.log.splitlines() if all(w in x for w in words)), None)

        return wait_for(line, f"a log line with {words}")

    def status(self):
        """As `status --json` gives it, without the cost of starting a command."""

        def ask():
            with suppress(control.ControlError):
                return control.ask(str(self.run_dir), control.Request("status"))

        return json.loads(msgspec.json.encode(wait_for(ask, "the control socket")))

    def wait_status(self, table, name, condition=lambda row: True):
        """Wait for a row of "devices", "resources", "workers" or "skipped" that meets it."""

        def row():
            rows = (row for row in self.status()[table] if row["name"] == name)
            return next(filter(condition, rows), None)

        return wait_for(row, f"{name} among the {table} to meet a condition")

    def wait_probed(self):
        """Wait until it is ready and every worker has reported, so that no fault goes unheard.

        A Healthy list does not show that. It does not wait for the reader of the kernel's log, and
        after a quick restart it does not wait for the cards' own workers either.
        """

        def has_all():
            status = self.status()
            return status["ready"] and all(row["state"] == "running" for row in status["workers"])

        wait_for(has_all, "every worker's first report")

    def problems(self, kind):
        return [p["message"] for p in self.status()["problem_details"] if p["kind"] == kind]

    def wait_problem(self, kind, words=""):
        def found():
            return next((message for message in self.problems(kind) if words in message), None)

        return wait_for(found, f"a problem of kind {kind} with {words!r}")

    def wait_reason(self, name, text):
        return self.wait_status("devices", name, lambda row: text in row["reason"])

    def worker_pid(self, name):
        return self.wait_status("workers", name, lambda row: row["state"] == "running")["pid"]


def write_as_worker(daemon_pid, worker_pid, data):
    """Put bytes into the pipe on which a worker reports."""

    def pipes(pid, mode):
        found = {}
        for fd in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if os.readlink(fd).startswith("pipe:") and fd.lstat().st_mode & mode:
                    found[os.readlink(fd)] = fd
        return found

    writes = pipes(worker_pid, 0o200)
    with suppress(OSError):
        writes.pop(os.readlink(f"/proc/{worker_pid}/fd/2"), None)  # That one leads to the log.
    for name in writes.keys() & pipes(daemon_pid, 0o400).keys():
        fd = os.open(writes[name], os.O_WRONLY | os.O_NONBLOCK)
        try:
            return os.write(fd, data)
        finally:
            os.close(fd)
    raise ProcessLookupError(worker_pid)
