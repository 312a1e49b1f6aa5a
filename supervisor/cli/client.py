"""What the commands that talk to a running daemon share."""

import os
import sys
from typing import Any

import msgspec

from devwarden.proto.settings import Paths
from devwarden.supervisor.config import load as config
from devwarden.supervisor.system.log import printable


def run_dir(flags: dict[str, Any]) -> str:
    if given := config.given(flags, "run_dir"):
        return given.value
    try:
        return config.load(flags).paths.run_dir
    except config.ConfigError as error:
        # A broken config is just when one wants to ask the daemon, which keeps its last good one.
        usual = Paths().run_dir
        if not os.path.isdir(usual):
            print(f"devwarden: trying {usual}, since {printable(str(error))}", file=sys.stderr)
        return usual


def print_json(value: object, *, one_line: bool = False) -> None:
    text = msgspec.json.encode(value).decode()
    print(text if one_line else msgspec.json.format(text), flush=True)
