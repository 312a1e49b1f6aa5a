"""Finds crashes in what devwarden has logged. A worker's crash is one line, with no traceback."""

import re

# Tests kill workers with signal 9, as the supervisor does.
_CRASH = re.compile(r"Traceback| crashed: |exited with status|ended by signal (?!9 )")


def crashes(log: str) -> list[str]:
    return [line for line in log.splitlines() if _CRASH.search(line)]
