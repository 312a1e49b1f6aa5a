"""This module keeps one unit supplied with a worker: the deadline, the kill and the back-off."""

import asyncio
import math
from collections.abc import Callable
from itertools import count
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Offer
from devwarden.proto.facts import Fact
from devwarden.proto.framing import FrameError
from devwarden.proto.messages import (
    Answer,
    Ask,
    Assign,
    Beat,
    Busy,
    Crash,
    Facts,
    Hello,
    Host,
    Message,
    Preview,
    Question,
    Report,
    Samples,
    Unit,
)
from devwarden.proto.problems import Problem
from devwarden.proto.status import Sample, WorkerStatus
from devwarden.supervisor.processes.activity import Activity, time_starved
from devwarden.supervisor.processes.pipes import Pipes
from devwarden.supervisor.processes.spawner import (
    MAX_PROCESSES,
    START_LIMIT,
    TooManyProcesses,
)
from devwarden.supervisor.system.clock import RunningClock
from devwarden.supervisor.system.log import log

FIRST_BACKOFF = 0.05
MAX_BACKOFF = 10.0
# A worker that keeps reporting for this long has its failures forgiven.
STABLE_AFTER = 10.0
# A first list waits this long for a worker that has started to probe.
FIRST_REPORT = 0.9
# It waits only this long if the worker's devices were Healthy a moment ago.
FIRST_REPORT_HURRIED = 0.05
# It waits at most this much longer for a worker that is still at work or waiting for a CPU.
FIRST_REPORT_STARVED = 3 * START_LIMIT
# A worker that has waited for a CPU for this many deadlines is reported.
STARVED_AFTER = 2
# A worker whose time is nearly up is looked at this often, to see whether it is getting a CPU.
LOOKS_PER_DEADLINE = 5

# A worker goes from starting to running, and after a hang or a crash to waiting and starting again.
# It is stuck while two old processes live.
State = Literal["starting", "running", "waiting", "stuck", "stopped"]
Connect = Callable[[Any, Callable[[Message], None], Callable[[str], None]], Pipes]


class SupervisedWorker(Struct, dict=True):
    """This class keeps a unit's process and last report, and knows whether to believe that."""

    unit: Unit
    _assignment: Assign
    _clock: RunningClock
    # The first starts a process, and the second opens the pipes to what that returns.
    _spawn: Callable[[Unit], asyncio.Future[Any]]
    _connect: Connect
    _changed: Callable[["SupervisedWorker"], None]

    def __post_init__(self) -> None:
        self.report: Report | None = None
        self.preview: tuple[Offer, ...] = ()
        self.samples: tuple[Sample, ...] = ()
        # It says why the last report can no longer be believed.
        self.fault = ""
        # It has reported on its present assignment, or has been waited for long enough.
        self.settled = False
        # It has been waited for in vain, so its preview has to do.
        self.overdue = False
        # This process has announced a slow step, such as opening a driver.
        self.busy = False
        self._loop = asyncio.get_running_loop()
        self._state: State = "starting"
        self._pipes: Pipes | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._asks: dict[int, tuple[Ask, asyncio.Future[Answer]]] = {}
        self._serials = count()
        self._unacknowledged = 0
        self._backoff = FIRST_BACKOFF
        self._last_end = ""
        self._restarts = self._hangs = 0
        self._probe_seconds = self._started = self._tried = 0.0
        # At these times we stop waiting for it, fail its devices, kill it, and start the next.
        self._settle_at = self._clock.now() + START_LIMIT + self.unit.patience
        self._fault_at = self._clock.now() + self._start_limit()
        self._kill_at = self._start_at = math.inf
        self._settle_limit = self._settle_at + FIRST_REPORT_STARVED
        # These are the last look at it in its present silence, and how much of that was excused.
        self._look: tuple[float, Activity] | None = None
        self._excused = 0.0
        self._spawning = self._hurried = False
        self._start()
        self._arm()

    @property
    def pid(self) -> int | None:
        return self._pipes.pid if self._pipes else None

    def status(self) -> WorkerStatus:
        note = self.fault or (self.report.note if self.report else "")
        counts = (self._restarts, self._hangs, self._probe_seconds)
        return WorkerStatus(self.unit.name, self._state, self.pid, *counts, note)

    def problem(self) -> Problem | None:
        wrong, subject = self.fault, self.unit.subject
        if not wrong and self._excused > STARVED_AFTER * self._deadline():
            wrong = (
                f"worker {self.unit.name} is starved of CPU, so its last report may be stale; "
                "see what else runs on devwarden's CPUs"
            )
        if not wrong:
            return None
        message = f"{wrong} (it looks after {subject})" if subject else wrong
        return Problem("worker", message, subject or self.unit.name)

    def assign(self, unit: Unit, host: Host) -> None:
        if (unit, host) == (self.unit, self._assignment.host):
            return
        self.unit = unit
        self._assignment = replace(self._assignment, host=host, spec=unit.spec)
        self.settled = False
        self._settle_at = self._clock.now() + FIRST_REPORT
        self._settle_limit = self._settle_at + FIRST_REPORT_STARVED
        if self._pipes:
            self._unacknowledged += 1
            self._pipes.send(self._assignment)
        self._arm()

    def hurry(self) -> None:
        """Wait only a moment for its first report, and not at all while it opens a driver."""
        self._hurried = True
        wait = 0 if self.busy else FIRST_REPORT_HURRIED
        self._settle_at = min(self._settle_at, self._clock.now() + wait)
        self._arm()

    def restart(self, memo: Any) -> None:
        """Replace the process with one that starts from this memo."""
        self._assignment = replace(self._assignment, memo=memo)
        if self._pipes:
            self._end("started without its memo")

    def tell(self, facts: tuple[Fact, ...]) -> None:
        if facts != self._assignment.facts:
            self._assignment = replace(self._assignment, facts=facts)
            if self._pipes:
                self._pipes.send(Facts(facts))

    async def ask(self, question: Question, patience: float = 0.0) -> Answer:
        """A worker that is away or late gives a refusal, never a wait without end."""
        limit, answer = self._deadline() + patience, asyncio.Future[Answer]()
        ask = Ask(next(self._serials), self._loop.time() + limit, question)
        self._asks[ask.serial] = ask, answer
        # A replacement is usually moments away, and gets every question that is still open.
        if self._pipes and self._state == "running":
            self._pipes.send(ask)
        try:
            async with asyncio.timeout_at(ask.expires):
                return await answer
        except TimeoutError:
            refusal = f"worker {self.unit.name} did not answer in {limit:g} s"
            return Answer(ask.serial, refusal=refusal)
        finally:
            del self._asks[ask.serial]

    def stop(self) -> None:
        self._state = "stopped"
        self._drop_pipes()
        if self._timer:
            self._timer.cancel()

    def _deadline(self) -> float:
        return self._assignment.host.deadline + self.unit.patience

    def _start_limit(self) -> float:
        """Return the time for a start, which is never less than that for a probe."""
        return max(START_LIMIT + self.unit.patience, self._deadline())

    def _silence(self) -> float:
        """Return the deadline, stretched where the poll interval would use up most of it."""
        host = self._assignment.host
        return max(host.deadline, host.interval + host.deadline / 2) + self.unit.patience

    def _start(self) -> None:
        self._start_at, self._tried = math.inf, self._clock.now()
        self._spawning = True
        self._spawn(self.unit).add_done_callback(self._spawned)

    def _spawned(self, result: asyncio.Future[Any]) -> None:
        error, self._spawning = result.exception(), False
        if not error:
            self._pipes = self._connect(result.result(), self._receive, self._end)
        if self._state == "stopped":
            self._drop_pipes()
        elif self._pipes:
            self._restarts += self._started > 0
            self._state, self._started = "starting", self._clock.now()
            self._kill_at = self._started + self._start_limit()
            self._unacknowledged = 1
            self._pipes.send(self._assignment)
            self._arm()
        elif isinstance(error, TooManyProcesses):
            self._end(
                f"cannot start while {MAX_PROCESSES} earlier ones are stuck in the kernel", "stuck"
            )
        else:
            self._end(f"could not be started: {error}")

    def _receive(self, message: Message) -> None:
        now = self._clock.now()
        match message:
            case Beat():
                self._probe_seconds = message.seconds
                self._alive(now)
            case Hello():
                self._unacknowledged -= 1
                self._kill_at = now + self._deadline()
                if not self.report:
                    self._fault_at = min(self._fault_at, self._kill_at)
                self._settle_at = min(self._settle_at, now + FIRST_REPORT)
                self._arm()
            case Report():
                self.report = message
                self._assignment = replace(self._assignment, memo=message.memo)
                if self._pipes and self._state != "running":
                    for ask, _ in self._asks.values():
                        self._pipes.send(ask)
                self._state, self.fault = "running", ""
                self.settled |= not self._unacknowledged
                self._alive(now)
                self._arm()
                self._changed(self)
            case Busy():
                self._look = None
                self._kill_at = now + self._deadline() + message.seconds
                # Workers that keep dying must not put the fault off for ever.
                self._fault_at = self._fault_at if self._last_end else self._kill_at
                if not message.awaits_fact:
                    self.busy = True
                elif not self._hurried:
                    self._settle_at = now + message.seconds + FIRST_REPORT
                self._arm()
                self._changed(self)
            case Preview():
                self.preview = message.offers
                self._changed(self)
            case Samples():
                self.samples = message.samples
            case Answer():
                if (asked := self._asks.get(message.serial)) and not asked[1].done():
                    asked[1].set_result(message)
            case Crash():
                self._end(f"crashed: {message.reason}")
            case _:
                raise FrameError(f"only the supervisor sends {type(message).__name__}")

    def _alive(self, now: float) -> None:
        # The timer is left to fire early and set itself again, which is cheaper than moving it.
        self._kill_at = self._fault_at = now + self._silence()
        self._look, self._excused = None, 0.0
        if now - self._started > STABLE_AFTER:
            self._backoff, self._last_end = FIRST_BACKOFF, ""

    def _end(self, how: str, state: State = "waiting") -> None:
        now = self._clock.now()
        self._drop_pipes()
        if how != self._last_end:
            log.warning("worker %s %s; replacing it", self.unit.name, how)
        self._state, self._last_end, self._kill_at = state, how, math.inf
        self._fault_at = min(self._fault_at, now + self._deadline())
        self._settle_at = min(self._settle_at, now + FIRST_REPORT)
        # The wait is counted between starts, so a worker that ran or hung for a while has served
        # it.
        self._start_at = max(now + FIRST_BACKOFF, self._tried + self._backoff)
        self._backoff = min(self._backoff * 2, MAX_BACKOFF)
        if self.fault:
            self._set_fault()
        self._arm()

    def _set_fault(self) -> None:
        self.fault = f"worker {self.unit.name} {self._last_end or 'has not reported in time'}"
        self._changed(self)

    def _drop_pipes(self) -> None:
        if self._pipes:
            self._pipes.close()
        self._pipes, self.samples, self._look, self.busy = None, (), None, False

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        due = min(
            self._look_at(),
            self._time_up_at(),
            self._start_at,
            math.inf if self.settled else self._settle_at,
        )
        left = due - self._clock.now()
        self._timer = self._loop.call_later(left, self._tick) if due < math.inf else None

    def _time_up_at(self) -> float:
        return min(self._kill_at, math.inf if self.fault else self._fault_at)

    def _look_at(self) -> float:
        step = self._assignment.host.deadline / LOOKS_PER_DEADLINE
        return max(self._time_up_at() - 2 * step, self._look[0] + step if self._look else -math.inf)

    def _activity(self) -> Activity:
        """The time that we take to start a process is ours, and not the worker's."""
        return self._pipes.activity() if self._pipes else Activity(self._spawning, 0)

    def _excuse_starvation(self, now: float) -> None:
        """Time in the queue for a CPU is no silence. Time that it blocks or spins for is."""
        seen = self._activity()
        if self._look:
            starved = time_starved(self._look[1], seen, now - self._look[0])
            self._excused += starved
            self._kill_at += starved
            self._fault_at += starved
        elif seen.runnable:
            # A starved supervisor can come to its first look late, and it takes two to tell.
            second_look = now + self._assignment.host.deadline / LOOKS_PER_DEADLINE
            self._kill_at = max(self._kill_at, second_look)
            self._fault_at = max(self._fault_at, second_look)
        self._look = now, seen

    def _tick(self) -> None:
        now = self._clock.now()
        if now >= min(self._look_at(), self._time_up_at()):
            self._excuse_starvation(now)
        if now >= self._kill_at:
            self._hangs += 1
            self._end(f"hung: no report within the {self._deadline():g} s deadline")
        if now >= self._fault_at and not self.fault:
            self._set_fault()
        if now >= self._settle_at and not self.settled:
            hurried = self._hurried and not self.report
            worth_it = not (self.fault or (hurried and self.busy)) and now < self._settle_limit
            if worth_it and self._activity().runnable:
                self._settle_at = now + (FIRST_REPORT_HURRIED if hurried else FIRST_REPORT)
            else:
                self.settled = self.overdue = True
                self._changed(self)
        if now >= self._start_at:
            self._start()
        self._arm()
