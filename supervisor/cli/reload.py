"""`devwarden reload` has the daemon read its config again, and waits for the outcome."""

from typing import Any

from devwarden.proto import control
from devwarden.proto.text import printable
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.dra_warnings import stranded
from devwarden.supervisor.cli.parser import OK

# The daemon's own limits, for its files and its workers, add up to fewer seconds than this.
PATIENCE = 60.0


def main(flags: dict[str, Any]) -> int:
    status = control.ask(run_dir(flags), control.Request("reload"), PATIENCE)
    print("The config is in force.")
    for problem in status.problems:
        print(printable(f"problem: {problem}"))
    for finding in stranded(status, status.allocations):
        print(printable(f"warning: {finding.message}; {finding.fix}"))
    return OK
