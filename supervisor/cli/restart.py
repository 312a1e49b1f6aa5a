"""`devwarden restart` runs a static pod anew, if it can be given its devices."""

from typing import Any

from devwarden.proto import control
from devwarden.proto.messages import Restart
from devwarden.proto.text import encodable, printable
from devwarden.supervisor.cli.client import run_dir
from devwarden.supervisor.cli.parser import OK


def main(flags: dict[str, Any]) -> int:
    pod = encodable(flags["pod"])
    request = control.Request("restart", restart=Restart(pod, flags["move"], flags["retry_edit"]))
    control.ask(run_dir(flags), request, control.STATIC_PODS_LIMIT)
    what = (
        f"The edit of {pod} is tried again" if flags["retry_edit"] else f"{pod} is being restarted"
    )
    print(printable(f"{what}; `devwarden wait {pod}` returns once it is ready."))
    return OK
