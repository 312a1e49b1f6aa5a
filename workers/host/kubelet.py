"""Reads one of the kubelet's settings, from its flags and its config files."""

import os

from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import BadFile, find_files, read_text
from devwarden.workers.host import sysfs


def _flags(tree: sysfs.Tree) -> dict[str, str] | None:
    """Return the flags of the kubelet that is running, or None if none is."""
    for pid in filter(str.isdigit, sysfs.names(tree.path("/proc"))):
        command, *words = sysfs.read(tree.path(f"/proc/{pid}/cmdline")).split("\0")
        if os.path.basename(command) == "kubelet":
            pairs = zip(words, [*words[1:], ""], strict=False)
            split = ((word.partition("="), following) for word, following in pairs)
            return {name: value if equals else rest for (name, equals, value), rest in split}
    return None


def setting(tree: sysfs.Tree, kubelet_root: str, flag: str, key: str, default: str) -> str:
    """Return a setting, or "" if unknown. A flag beats drop-ins, which beat the config file."""
    flags = _flags(tree)
    value, files = "", [os.path.join(kubelet_root, "config.yaml")] if kubelet_root else []
    if flags is not None:
        if flag in flags:
            return flags[flag]
        value, files = default, [tree.path(flags["--config"])] if "--config" in flags else []
    try:
        if flags and "--config-dir" in flags:
            files += find_files(tree.path(f"{flags['--config-dir']}/*.conf"))
        for path in files:
            value = yamltree.parse(path, read_text(path)).get(key).text() or value or default
    except BadFile:
        return ""
    return value
