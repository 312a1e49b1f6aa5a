"""Finds the config of an unpacked report."""

import os
from typing import Any

from devwarden.supervisor.config.overrides import given

CONFIG = "config/devwarden-report.toml"


def with_its_config(flags: dict[str, Any]) -> dict[str, Any]:
    """If the host root is an unpacked report, its config is used unless another is named."""
    root = given(flags, "host_root")
    if root and not given(flags, "config") and os.path.isfile(config := f"{root.value}/{CONFIG}"):
        return flags | {"config": config}
    return flags
