"""Passes the commands about static pods on to their workers."""

from devwarden.proto.control import ControlError
from devwarden.proto.jobs import STATIC_POD_PUBLISHER, STATIC_POD_SCANNER
from devwarden.proto.messages import CatchUp, Restart
from devwarden.supervisor.processes.unit_tree import UnitTree


async def catch_up(units: UnitTree, restart: Restart | None) -> None:
    """Return once the status is of the manifests as they are now, and any restart has begun.

    The scanner reads the files and hands them to the publisher, so they are asked in that order.
    """
    for name in (STATIC_POD_SCANNER, STATIC_POD_PUBLISHER):
        if worker := units.workers.get(name):
            answer = await worker.ask(restart or CatchUp())
            if answer.refusal:
                raise ControlError(answer.refusal)
        elif restart:
            raise ControlError("this node has no static pods that devwarden publishes")
