"""The forkserver imports this, so that all workers share these pages and start at once.

Only light modules that most nodes use belong here: never gRPC, pyverbs or a vendor's library.
"""

import gc
import signal
from importlib import import_module

gc.disable()
signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _load() -> None:
    import msgspec

    from devwarden.proto.kinds import KINDS
    from devwarden.proto.messages import Assign, Facts
    from devwarden.workers.runtime import process
    from devwarden.workers.runtime.base import load

    process.become_forkserver()
    types = [load(name) for kind in KINDS.values() for name in kind.preload]
    scanners = (kind.scanner for kind in KINDS.values() if kind.preload)
    for name in ("runtime.loop:main", "kernel_log.worker:KernelLogWorker", *scanners):
        load(name)
    # multiprocessing imports these in every child.
    for name in ("multiprocessing.popen_forkserver", "devwarden.proto.launch"):
        import_module(name)
    # msgspec studies a type when it first meets it, and keeps what it learns.
    for each in (Assign, Facts, *types):
        msgspec.msgpack.Decoder(each)


_load()
# A collection in a child would otherwise write to, and so copy, every shared page.
gc.freeze()
gc.enable()
