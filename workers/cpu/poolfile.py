"""The pool file format of CPU-Pooler and cpusets-controller."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from devwarden.proto import cpulist, yamltree
from devwarden.proto.documents import BadFile, closest
from devwarden.proto.yamltree import Item


class Pool(Struct, frozen=True):
    """One entry under `pools`."""

    name: str
    line: int
    cpus: tuple[int, ...] = ()
    multi_threaded: bool = False
    # What is wrong with its own entry.
    error: str = ""

    @property
    def role(self) -> Literal["exclusive", "shared", "default", "other"]:
        for role in ("exclusive", "shared", "default"):
            if self.name.startswith(role):
                return role
        return "other"


class PoolFile(Struct, frozen=True):
    """One file's pools, and the labels of the nodes that it is for."""

    path: str
    selector: dict[str, str]
    pools: tuple[Pool, ...]


def _refuse_misspelt(table: Item, known: Collection[str]) -> None:
    """Other keys are passed over, as the replaced plugins do, unless they look like a slip."""
    for item in table.others(known):
        if meant := closest(item.name, known, cutoff=0.7):
            raise item.error(f"unknown key; did you mean {meant!r}?")


def _pool(entry: Item) -> Pool:
    try:
        _refuse_misspelt(entry, ("cpus", "hyperThreadingPolicy"))
        for item in entry.others(("hyperThreadingPolicy",)):
            if "threaded" in str(item.value).lower() and isinstance(item.value, str):
                raise item.error("unknown key; did you mean 'hyperThreadingPolicy'?")
        policy = entry.get("hyperThreadingPolicy").choice("singleThreaded", "multiThreaded")
        written = entry.get("cpus")
        try:
            cpus = cpulist.parse(",".join(written.texts()))
        except ValueError as error:
            raise written.error(str(error)) from None
        if not cpus:
            raise entry.error("has no CPUs; give it a line such as cpus: 2-5")
    except BadFile as error:
        return Pool(entry.name, entry.line, error=str(error))
    return Pool(entry.name, entry.line, tuple(sorted(cpus)), policy == "multiThreaded")


def parse(path: str, text: str) -> PoolFile:
    document = yamltree.parse(path, text)
    _refuse_misspelt(document, ("pools", "nodeSelector"))
    pools = document.get("pools")
    if pools.value is None:
        raise pools.error("missing or empty; for no pools at all, write pools: {}")
    selector = {key: item.text() for key, item in document.get("nodeSelector").table().items()}
    return PoolFile(path, selector, tuple(map(_pool, pools.table().values())))
