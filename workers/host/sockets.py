"""Other programs' Unix sockets."""

import socket


def dial(path: str) -> socket.socket | None:
    link = socket.socket(socket.AF_UNIX)
    link.settimeout(1.0)
    try:
        link.connect(path)
    except OSError:
        link.close()
        return None
    return link


def first_listening(paths: tuple[str, ...]) -> str:
    for path in paths:
        if link := dial(path):
            link.close()
            return path
    return ""
