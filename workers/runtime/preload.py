"""Imported once by the forkserver, so that all workers share these pages and start at once.

Only light modules that most nodes use belong here: never gRPC, pyverbs or NVML.
"""

import gc
import signal
from importlib import import_module

gc.disable()
signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _load() -> None:
    import msgspec

    from devwarden.proto.messages import Assign, Facts
    from devwarden.workers.cpu.pool import PoolSpec
    from devwarden.workers.rdma.adapter import AdapterSpec, Memo
    from devwarden.workers.runtime import process

    process.become_forkserver()
    for name in ("runtime.loop", "cpu.scanner", "rdma.scanner"):
        import_module(f"devwarden.workers.{name}")
    # What multiprocessing imports in every child.
    for name in ("multiprocessing.popen_forkserver", "pkgutil"):
        import_module(name)
    # msgspec studies a type when it first meets it, and keeps what it learns.
    for kind in (Assign, Facts, PoolSpec, AdapterSpec, Memo):
        msgspec.msgpack.Decoder(kind)


_load()
# A collection in a child would otherwise write to, and so copy, every shared page.
gc.freeze()
gc.enable()
