"""`devwarden verify` and `devwarden repair`."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from devwarden.proto import control
from devwarden.proto.status import Status
from devwarden.proto.text import encodable, printable
from devwarden.supervisor.cli.client import WaitReporter, print_json, run_dir
from devwarden.supervisor.cli.drain import print_states, words_of, work_in_hand
from devwarden.supervisor.cli.parser import CRITICAL, OK, WARNING, CommandError

# Seconds between questions about what the tests wait for.
POLL = 1.0
# The daemon may wait this many seconds for its disk.
_STORE_LIMIT = 30.0
_EXIT_CODES = {"passed": OK, "untested": WARNING, "failed": CRITICAL, "refused": CRITICAL}
_VERDICTS = {
    "passed": "passed",
    "untested": "probes clean, but has no test",
    "failed": "FAILED",
    "refused": "was not tested",
}


def _run_tests(folder: str, request: control.Request) -> Status:
    """Return the daemon's answer. Until it comes, say what the next of the tests waits for."""
    began, waiting = time.time(), WaitReporter()
    # The daemon limits the time of each test.
    answer = ThreadPoolExecutor().submit(control.ask, folder, request, None)
    while wait([answer], POLL).not_done:
        with suppress(control.ControlError):
            repair = control.ask(folder, control.Request("status")).repair
            cards = repair.cards if repair else ()
            # An entry with a fault is a repair, and an older one is another command's test.
            tests = [card for card in cards if not card.fault and card.started >= began]
            if tests and tests[0].waits_for:
                waiting.goes_on(f"{tests[0].name}: {tests[0].waits_for}")
    return answer.result()


def verify(flags: dict[str, Any]) -> int:
    request = control.Request("verify", words_of(flags), flags["all"])
    repair = _run_tests(run_dir(flags), request).repair
    results = repair.tests if repair else ()
    if flags["json"]:
        print_json({"tests": results})
    for each in () if flags["json"] else results:
        took = f" in {each.seconds:.1f} s" if each.outcome == "passed" else ""
        line = f"{each.name} {_VERDICTS[each.outcome]}{took}{each.message and ': '}{each.message}"
        print(printable(line))
    return max(_EXIT_CODES[each.outcome] for each in results)


def repair(flags: dict[str, Any]) -> int:
    action, words = flags["action"], tuple(map(encodable, flags["devices"]))
    if bool(words) != (action == "release"):
        wrong = "applies to the whole node, and takes no" if words else "needs the name of a"
        raise CommandError(f"{action} {wrong} device")
    status = control.ask(run_dir(flags), control.Request(action, words), _STORE_LIMIT)
    if action == "release":
        print(printable(f"Released {' '.join(words)}."))
        print_states(status, "is not quarantined")
    elif action == "resume":
        print("Repair is resumed." if status.changed else "Repair was not paused.")
    else:
        print("Repair is paused." if status.changed else "Repair is already paused.")
        for line in work_in_hand(status):
            print(printable(line))
    return OK
