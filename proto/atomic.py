"""Replaces a file so that no reader, and no power cut, ever finds a part of it."""

import os


class NotSynced(OSError):
    """The new file is in place, but a loss of power may bring the old one back."""


def replace_file(path: str, data: bytes | None, mode: int, *, sync: bool = True) -> None:
    """Write the file, or remove it if `data` is None. Only with `sync` does it outlast a crash."""
    folder, name = os.path.split(path)
    if data is None:
        if os.path.lexists(path):
            os.unlink(path)
        return
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.tmp")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        file.write(data)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    if not sync:
        return os.replace(draft, path)
    entry = os.open(folder, os.O_RDONLY)
    try:
        os.replace(draft, path)
        try:
            os.fsync(entry)
        except OSError as error:
            raise NotSynced(error.errno, error.strerror) from None
    finally:
        os.close(entry)
