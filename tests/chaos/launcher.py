"""Starts devwarden with a wall clock that can be stepped and, on request, with a fault built in."""

import os
import runpy
import sys
import time

CLOCK = os.path.join(os.path.dirname(__file__), "clock")


def sabotage(how):
    from devwarden.supervisor.allocations import record
    from devwarden.supervisor.inventory import inventory, ownership, records, withholding
    from devwarden.supervisor.observers.repair import guards
    from devwarden.supervisor.processes import pipes
    from devwarden.supervisor.system import clock

    close, judge, kept = pipes.Pipes.close, inventory.judge, []
    take_snapshot = records.ResourceRecord.take_snapshot
    if how == "waits for its workers":
        # It waits only for the first three, so that it can still be stopped in good time.
        waits = [1.5] * 3
        pipes.Pipes.close = lambda self: (close(self), time.sleep(waits.pop() if waits else 0))
    elif how == "books twice":
        ownership.Ownership.obstacle = lambda *_: ""
    elif how == "forgets its pods":
        withholding.AllocationIndex.obstacle = lambda *_: ""
    elif how == "forgets its claims":
        record.Allocations._set_claim = lambda *_: None
    elif how == "drops held IDs":
        records.ResourceRecord.take_snapshot = lambda self, _: take_snapshot(self, ())
    elif how == "never recovers":
        inventory.judge = lambda last, *rest: last if last.fault else judge(last, *rest)
    elif how == "leaks":
        pipes.Pipes.close = lambda self: (close(self), kept.append(os.pipe()))
    elif how == "counts its pauses":
        clock.RunningClock.now = lambda _: time.monotonic()
        pipes.Pipes.activity = lambda _: pipes.Activity(False, 0)
    elif how == "resets held cards":
        guards.in_use = lambda *_: ""


if __name__ == "__main__":
    # The forkserver is a new interpreter, and gets the clock through its path.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (CLOCK, os.environ.get("PYTHONPATH"))))
    runpy.run_path(os.path.join(CLOCK, "sitecustomize.py"))
    from devwarden.supervisor.main import main

    del sys.argv[1]  # The command that this stands in for.
    if os.environ["CHAOS_SABOTAGE"]:
        sabotage(os.environ["CHAOS_SABOTAGE"])
    main()
