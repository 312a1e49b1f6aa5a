"""This is the entry point. It imports only the module of the command that it runs."""

import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from devwarden.supervisor.cli.parser import CRITICAL, UNKNOWN, CommandError, build_parser


def _keep_stdout_for_ourselves() -> None:
    """What a library prints, here or in a worker, goes to stderr and cannot spoil our output."""
    if sys.stdout and sys.stderr:
        ours, encoding = os.dup(1), sys.stdout.encoding
        os.dup2(2, 1)
        sys.stdout = open(ours, "w", encoding=encoding, errors="backslashreplace")  # noqa: SIM115


def main() -> NoReturn:
    flags = vars(build_parser().parse_args())
    module, _, function = flags["entry"].partition(":")
    # gRPC reads these as it loads. It needs no fork handlers, since nothing forks under it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    gc.disable()  # Loading code makes no garbage worth looking for.
    _keep_stdout_for_ourselves()
    if flags["command"] == "run":
        from multiprocessing import resource_tracker

        # The forkserver would start it later, when no core is idle.
        with suppress(OSError):
            resource_tracker.ensure_running()
    from devwarden.proto.control import ControlError
    from devwarden.proto.text import printable
    from devwarden.supervisor.config.load import ConfigError

    try:
        command = getattr(import_module(f"devwarden.supervisor.cli.{module}"), function)
        gc.freeze()
        gc.enable()
        code = command(flags)
        sys.stdout.flush()
    except (CommandError, ConfigError, ControlError) as error:
        print(f"devwarden: {printable(str(error))}", file=sys.stderr, flush=True)
        code = UNKNOWN if flags["command"] == "status" else CRITICAL
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    except Exception:
        sys.excepthook(*sys.exc_info())
        code = UNKNOWN
    # An orderly exit would wait for every worker, and one in state D never ends.
    os._exit(code)
