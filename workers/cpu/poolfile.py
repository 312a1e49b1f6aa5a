"""The pool file format of CPU-Pooler and cpusets-controller."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import Allowance, BadFile, closest
from devwarden.proto.files.yamltree import Item
from devwarden.proto.kinds.cpu import GOVERNOR

# These limits apply to each file. A CPU counts once for each pool that lists it.
MAX_POOLS = 1024
MAX_CPUS = 32_768
MAX_NAME = 1024
# An unknown key that has one of these words in it is taken to mean that option.
_OPTIONS = {"balanc": "loadBalancing", "latency": "idleLatencyUs", "governor": "governor"}
_POOL_KEYS = "cpus", "hyperThreadingPolicy", *_OPTIONS.values()


class Pool(Struct, frozen=True):
    name: str
    line: int
    cpus: tuple[int, ...] = ()
    multi_threaded: bool = False
    # This says what is wrong with the pool's own entry.
    error: str = ""
    load_balancing: bool = True
    idle_latency_us: int | None = None
    governor: str = ""

    @property
    def role(self) -> Literal["exclusive", "shared", "default", "other"]:
        for role in ("exclusive", "shared", "default"):
            if self.name.startswith(role):
                return role
        return "other"


class PoolFile(Struct, frozen=True):
    path: str
    selector: dict[str, str]
    pools: tuple[Pool, ...]


def _refuse_misspelt(table: Item, known: Collection[str]) -> None:
    """Refuse keys that look like typos. Ignore other unknown keys, as the replaced plugins do."""
    for item in table.others(known):
        if (meant := closest(item.name, known, cutoff=0.7) or _pool_key_meant(item)) in known:
            raise item.error(f"unknown key; did you mean {meant!r}?")


def _pool_key_meant(item: Item) -> str:
    """Recognise a pool's key under quite another name, by its value or by a word in it."""
    if isinstance(item.value, str) and "threaded" in item.value.lower():
        return "hyperThreadingPolicy"
    return next((key for word, key in _OPTIONS.items() if word in item.name.lower()), "")


def _with_options(pool: Pool, entry: Item) -> Pool:
    balancing, latency, governor = map(entry.get, _OPTIONS.values())
    balanced = not balancing.text() or balancing.flag()
    if not balanced and pool.role != "exclusive":
        raise balancing.error("only an exclusive pool can turn it off")
    if governor.text() and not re.fullmatch(GOVERNOR, governor.text()):
        raise governor.error(f"expected a name such as performance, not {governor.text()[:40]!r}")
    return replace(
        pool,
        load_balancing=balanced,
        idle_latency_us=latency.number() if latency.text() else None,
        governor=governor.text().lower(),
    )


def _pool(entry: Item) -> Pool:
    try:
        _refuse_misspelt(entry, _POOL_KEYS)
        policy = entry.get("hyperThreadingPolicy").choice("singleThreaded", "multiThreaded")
        written = entry.get("cpus")
        with written.blamed():
            cpus = cpulist.parse(",".join(written.texts()))
        if not cpus:
            raise entry.error("has no CPUs; give it a line such as cpus: 2-5")
        pool = Pool(entry.name, entry.line, tuple(sorted(cpus)), policy == "multiThreaded")
        return _with_options(pool, entry)
    except BadFile as error:
        return Pool(entry.name, entry.line, error=str(error))


def parse(path: str, text: str, values: Allowance | None = None) -> PoolFile:
    document = yamltree.parse(path, text, values)
    _refuse_misspelt(document, ("pools", "nodeSelector"))
    for key in _OPTIONS.values():
        if (item := document.get(key)).value is not None:
            raise item.error("this option has no effect here; put it in each pool that needs it")
    entries = document.get("pools")
    if entries.value is None:
        raise entries.error("missing or empty; for no pools at all, write pools: {}")
    selector = {key: item.text() for key, item in document.get("nodeSelector").table().items()}
    count = Allowance(MAX_POOLS, "has over {} pools")
    cpus = Allowance(MAX_CPUS, "lists over {} CPUs in its pools; keep each CPU in one pool")
    pools = []
    for entry in entries.table().values():
        count.spend(1, path, entry.line)
        if len(entry.name) > MAX_NAME:
            raise BadFile(path, f"a pool's name has over {MAX_NAME} characters", entry.line)
        pools.append(_pool(entry))
        cpus.spend(len(pools[-1].cpus), path, entry.line)
    return PoolFile(path, selector, tuple(pools))


def parse_all(texts: Mapping[str, str | BadFile]) -> dict[str, PoolFile | BadFile]:
    """Parse the files. The one that passes a combined limit is refused, as are all after it."""
    wrong = "takes the pool files over {{}} {} in all; narrow [cpu] pool_files"
    characters = Allowance(4 << 20, wrong.format("characters"))
    values = Allowance(200_000, wrong.format("values"))
    cpus = Allowance(4 << 20, wrong.format("CPUs"))
    files: dict[str, PoolFile | BadFile] = {}
    for path, text in texts.items():
        try:
            if isinstance(text, BadFile):
                files[path] = text
                continue
            characters.spend(len(text), path)
            files[path] = file = parse(path, text, values)
            cpus.spend(sum(len(pool.cpus) for pool in file.pools), path)
        except BadFile as error:
            files[path] = error
            if characters.exceeded or values.exceeded or cpus.exceeded:
                return dict.fromkeys(texts, error) | files
    return files
