"""Finds the kubelet's checkpoint, and tells whether it has been rewritten."""

import os

NAME = "kubelet_internal_checkpoint"


def path(plugin_dir: str) -> str:
    return os.path.join(plugin_dir, NAME)


def stamp(plugin_dir: str) -> tuple[int, ...]:
    return file_stamp(path(plugin_dir))


def file_stamp(file: str) -> tuple[int, ...]:
    """Return a value that changes whenever the file does. It is empty while there is no file."""
    try:
        info = os.stat(file)
    except OSError:
        return ()
    return info.st_ino, info.st_ctime_ns, info.st_size
