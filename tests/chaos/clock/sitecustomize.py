"""Gives each interpreter that has this folder on its path a wall clock that can be stepped."""

import os
import time
from contextlib import suppress

_true_time, _offset = time.time, [0.0]


def _stepped_time():
    with suppress(OSError), open(os.environ["CHAOS_CLOCK"]) as file:
        _offset[0] = float(file.read())
    return _true_time() + _offset[0]


time.time = _stepped_time
time.time_ns = lambda: int(_stepped_time() * 1e9)
