"""This module passes the devices' changes to the history, the hooks and the cluster."""

import math

from msgspec import Struct

from devwarden.supervisor.config_keeper import ConfigKeeper
from devwarden.supervisor.inventory.drains import Drains
from devwarden.supervisor.observers.boot_hold import BootHold
from devwarden.supervisor.observers.events import EventLog
from devwarden.supervisor.observers.history import History
from devwarden.supervisor.observers.readiness import Readiness
from devwarden.supervisor.system.schedule import Schedule


class ChangeReporter(Struct):
    """This observer runs after `Readiness`, since no device has failed while the node boots."""

    history: History
    events: EventLog
    drains: Drains
    readiness: Readiness
    hold: BootHold
    config: ConfigKeeper
    schedule: Schedule

    def observe(self, now: float) -> float:
        if not (self.events.known and self.drains.known):
            return math.inf
        # Without the state folder, readiness has not waited for the links that are coming up.
        is_blind, ready = self.hold.is_blind and now < self.hold.until, self.readiness.ready
        news = self.history.review(self.events.add, holding=is_blind or not ready)
        self.events.store()
        if news and self.config.settings.cluster:
            self.schedule.soon()  # The census has changed.
        return self.hold.until if is_blind else self.history.due if ready else math.inf
