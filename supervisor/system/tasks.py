"""Tasks that the daemon is of no use without."""

import asyncio
import os
import traceback
from collections.abc import Coroutine
from typing import Any


def start(job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """If it fails, the process ends and systemd starts a sound one. asyncio would say nothing."""
    task = asyncio.create_task(job)
    task.add_done_callback(_ended)
    return task


def _ended(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        try:
            traceback.print_exception(error)
        finally:
            os._exit(1)
