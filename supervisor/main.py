"""This is the entry point.

Every worker imports it again, so it imports nothing until it is called.
"""


def main() -> int:
    from devwarden.supervisor.cli.parser import run

    return run()
