"""One worker's life, on a made-up clock and with no process behind it."""

import asyncio
from itertools import pairwise

import pytest

from devwarden.proto.facts import KernelLog
from devwarden.proto.messages import (
    Answer,
    Ask,
    Assign,
    Beat,
    Hello,
    Host,
    Report,
    Reprobe,
    Unit,
)
from devwarden.supervisor.processes.activity import Activity
from devwarden.supervisor.processes.spawner import TooManyProcesses
from devwarden.supervisor.processes.worker import FIRST_REPORT, MAX_BACKOFF, SupervisedWorker
from devwarden.supervisor.system.clock import RunningClock
from devwarden.workers.runtime.base import Worker

HOST = Host("/", "boot", interval=1, deadline=5)
UNIT = Unit("card", "rdma.adapter:AdapterWorker")


class Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


class FakePipes:
    pid = 1

    def __init__(self, received, ended, now):
        self.say, self.end, self.started = received, ended, now
        self.sent, self.closed = [], False
        self.runnable, self.cpu_seconds = False, 0

    def activity(self):
        return Activity(self.runnable, self.cpu_seconds)

    def send(self, message):
        self.sent.append(message)

    def close(self):
        self.closed = True


class Life:
    def __init__(self, host=HOST):
        self.host = host
        self.loop, self.processes, self.spawn_error = Loop(), [], None
        self.worker = self.loop.run_until_complete(self._supervise())
        self.wait(0.01)

    async def _supervise(self):
        def spawn(_unit):
            result = self.loop.create_future()
            if self.spawn_error:
                result.set_exception(self.spawn_error)
            else:
                result.set_result(None)
            return result

        def connect(_child, received, ended):
            self.processes.append(FakePipes(received, ended, self.loop.now))
            return self.processes[-1]

        assignment, self.clock = Assign(self.host, None, None, ()), RunningClock()
        return SupervisedWorker(UNIT, assignment, self.clock, spawn, connect, lambda _: None)

    def wait(self, seconds):
        for _ in range(round(seconds * 100)):
            self.loop.now += 0.01
            self.loop.run_until_complete(asyncio.sleep(0))

    def report(self, **fields):
        for message in (Hello(), Report(**fields), Beat(0)):
            self.processes[-1].say(message)


@pytest.fixture
def life():
    life = Life()
    yield life
    life.loop.close()


def test_beats_keep_a_worker_alive_and_silence_ends_it_at_the_deadline(life):
    life.report()
    for _ in range(8):
        life.wait(1)
        life.processes[0].say(Beat(0))
    life.wait(4.9)
    assert not life.worker.fault and not life.processes[0].closed
    life.wait(0.3)
    assert "hung" in life.worker.fault and life.processes[0].closed
    life.report()
    assert (life.worker.fault, life.worker.status().hangs, len(life.processes)) == ("", 1, 2)


def test_a_crash_is_no_fault_if_a_successor_reports_in_time_and_it_gets_the_memo(life):
    life.report(memo={"seen": 1})
    life.processes[0].end("crashed")
    life.wait(1)
    assert life.processes[1].sent[0].memo == {"seen": 1} and not life.worker.fault
    life.wait(4.1)
    assert "crashed" in life.worker.fault


def test_starts_back_off_to_a_cap_and_a_steady_worker_is_forgiven(life):
    while len(life.processes) < 11:
        if not life.processes[-1].closed:
            life.processes[-1].end("crashed")
        life.wait(0.01)
    gaps = [b.started - a.started for a, b in pairwise(life.processes)]
    assert gaps == pytest.approx([min(0.05 * 2**n, MAX_BACKOFF) for n in range(10)], abs=0.04)
    life.report()
    for _ in range(11):
        life.wait(1)
        life.processes[-1].say(Beat(0))
    life.processes[-1].end("crashed")
    life.wait(0.1)
    assert len(life.processes) == 12


def test_a_first_list_waits_only_so_long_for_a_first_probe(life):
    life.processes[0].say(Hello())
    life.wait(FIRST_REPORT - 0.1)
    assert not life.worker.settled
    life.wait(0.2)
    assert life.worker.settled and life.worker.overdue


def test_the_deadline_and_a_first_list_wait_for_a_probe_that_awaits_a_fact(life):
    def wait_in_vain(_seconds):
        life.wait(8 + FIRST_REPORT - 0.1)
        assert not (life.worker.settled or life.worker.fault or life.worker.busy)
        life.wait(0.2)
        assert life.worker.overdue
        probing.facts = (KernelLog(),)

    probing = Worker(HOST, None, None)
    probing.send, probing.receive_facts = life.processes[0].say, wait_in_vain
    probing.send(Hello())
    assert probing.await_fact(KernelLog, 8)
    life.wait(HOST.deadline + 0.1)
    assert "hung" in life.worker.fault


def test_a_long_deadline_holds_for_the_first_report_too():
    life = Life(Host("/", "boot", interval=1, deadline=30))
    life.wait(29)
    assert not life.worker.fault and not life.processes[0].closed
    life.wait(2)
    assert life.worker.fault
    life.loop.close()


def test_a_report_on_the_old_assignment_does_not_settle_a_new_one(life):
    life.report()
    life.worker.assign(Unit("card", UNIT.worker, spec="new"), HOST)
    life.processes[0].say(Report(note="old"))
    assert not life.worker.settled and life.processes[0].sent[-1].spec == "new"
    life.report()
    assert life.worker.settled


def test_a_unit_is_stuck_until_a_process_can_be_started_again(life):
    life.spawn_error = TooManyProcesses()
    life.processes[0].end("crashed")
    life.wait(1)
    assert life.worker.status().state == "stuck"
    life.spawn_error = None
    life.wait(2)
    assert len(life.processes) == 2


def test_a_question_gets_its_answer_or_a_refusal_at_the_deadline(life):
    life.report()
    answered, ignored = (life.loop.create_task(life.worker.ask(Reprobe(key))) for key in "ab")
    life.wait(0.1)
    first = next(each for each in life.processes[0].sent if isinstance(each, Ask))
    life.processes[0].say(Answer(first.serial, ("a",)))
    life.wait(5.1)
    assert answered.result().keys == ("a",) and "did not answer" in ignored.result().refusal


@pytest.mark.parametrize("pause", [3.9, 4.05, 7, 3600])
def test_a_pause_of_the_supervisor_is_not_held_against_the_worker(life, pause):
    life.report()
    life.wait(0.9)
    life.loop.now += pause
    life.wait(2.5)
    assert not life.worker.fault and not life.processes[0].closed
    life.wait(2)
    assert "hung" in life.worker.fault


def test_a_worker_that_waits_for_a_cpu_is_mentioned_and_neither_failed_nor_killed(life):
    life.report()
    life.processes[0].runnable = True
    life.wait(30)
    assert not life.worker.fault and not life.processes[0].closed
    assert "starved of CPU" in life.worker.problem().message
    life.processes[0].say(Beat(0))
    assert not life.worker.problem()


def test_a_starved_worker_survives_one_long_turn_of_a_starved_supervisor(life):
    life.report()
    life.processes[0].runnable = True
    for _ in range(6):  # Each of the other workers' messages has the clock read.
        life.loop.now += 1
        life.clock.now()
    life.wait(3)
    assert not life.worker.fault and not life.processes[0].closed


def test_a_starved_worker_that_then_blocks_is_hung(life):
    life.report()
    life.processes[0].runnable = True
    life.wait(8)
    life.processes[0].runnable = False
    life.wait(3.1)
    assert "hung" in life.worker.fault


@pytest.mark.parametrize(("share", "limit"), [(1, 5.2), (0.25, 12)])
def test_a_worker_that_spins_is_hung(life, share, limit):
    life.report()
    life.processes[0].runnable = True
    for _ in range(round(limit * 100)):
        life.processes[0].cpu_seconds += share / 100
        life.wait(0.01)
    assert "hung" in life.worker.fault


def test_a_first_list_waits_longer_for_a_starved_worker_but_not_for_ever(life):
    life.processes[0].runnable = True
    life.processes[0].say(Hello())
    life.wait(20)
    assert not life.worker.settled
    life.wait(42)
    assert life.worker.settled
