"""A forked child starts here, so that each side can name it without the other's code."""

from importlib import import_module
from typing import Any

PRELOAD = "devwarden.workers.runtime.preload"


def enter(*arguments: Any) -> None:
    import_module("devwarden.workers.runtime.loop").main(*arguments)
