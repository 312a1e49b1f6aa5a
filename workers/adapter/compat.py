"""The config files of Mellanox's shared plugin and of the SR-IOV plugin, read as rules."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto import cpulist
from devwarden.proto.devices import check_resource_name
from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import Allowance, BadFile, OverLimit
from devwarden.proto.files.yamltree import Item
from devwarden.proto.kinds import net, rdma
from devwarden.proto.settings import Compat, Rdma, Selector, pci_id
from devwarden.workers.adapter.function import DeviceType
from devwarden.workers.adapter.rules import SHARED_KEYS, SRIOV_KEYS, Parent, Rule

_NAMING = ("resourceName", "resourcePrefix", "selectors")
_ENTRY_KEYS = (*_NAMING, "deviceType", "excludeTopology", "additionalInfo")
_CARD, _PARENTS = ("vendors", "devices", "drivers"), ("pfNames", "rootDevices")
_OF_PCI, _OF_NET = ("pciAddresses", "acpiIndexes"), ("linkTypes", "isRdma", "needVhostNet")
# These are the selectors that are supported for each type of device.
_SUPPORTED: dict[DeviceType, tuple[str, ...]] = {
    "netDevice": (*_CARD, *_OF_PCI, *_PARENTS, *_OF_NET, "pKeys"),
    "accelerator": (*_CARD, *_OF_PCI),
    "auxNetDevice": (*_CARD, *_PARENTS, *_OF_NET, "auxTypes"),
}
_THEIRS = "and is left to the SR-IOV plugin"
SERVE_ALL = 'stop that plugin and set [compat] sriov_pools = "all"'
# These limits apply to each file.
MAX_ENTRIES = 1024
MAX_SELECTORS = 4096
MAX_VF_NUMBERS = 1 << 18
# Each device's grant repeats its `additionalInfo`, and a card's worker reports them all at once.
MAX_EXTRA = 2048


# A name is a resource's prefix and the rest of its name.
_Name = tuple[str, str]


class RuleSet(Struct, frozen=True):
    rules: tuple[Rule, ...]
    # These name bad entries and unsupported keys, each with its consequence.
    problems: tuple[str, ...]
    # This says, by resource, why a pool is left to the SR-IOV plugin.
    left_out: dict[str, str] = {}
    # This is the text of a file with the entries in force, to fall back on after a bad edit.
    last_good: str = ""


def _unsupported(table: Item, known: tuple[str, ...], consequence: str) -> list[str]:
    used = table.others_in_use(known)
    return [str(item.error(f"this key is not supported; {consequence}")) for item in used]


def _values(item: Item, ours: str) -> tuple[str, ...]:
    with item.blamed():
        return tuple(map(pci_id if ours in ("vendors", "device_ids") else str, item.texts()))


def _selector(written: Item, keys: Mapping[str, str]) -> Selector:
    values = {ours: _values(written.get(theirs), ours) for theirs, ours in keys.items()}
    with written.blamed():
        return Selector(**values)


def _table(entry: Item, default_prefix: str, select: Selector, compat: Compat) -> Rdma:
    name = entry.get("resourceName")
    resource = f"{entry.get('resourcePrefix').text() or default_prefix}/{name.text()}"
    with name.blamed():
        return Rdma(resource, select=select, umad=True, issm=True, link=compat.link)


def _shared_entry(entry: Item, compat: Compat) -> RuleSet:
    problems = _unsupported(entry, (*_NAMING, "rdmaHcaMax", "devices"), "it has no effect")
    unknown = _unsupported(entry.get("selectors"), (*SHARED_KEYS,), "its resource is not served")
    select, devices = _selector(entry.get("selectors"), SHARED_KEYS), entry.get("devices").texts()
    if not unknown and (select == Selector()) == (not devices):
        raise entry.error('each entry needs either "selectors" or "devices", and not both')
    if devices and all(":" in name for name in devices):
        raise entry.get("devices").error(f"{devices[0][:40]!r} is not a netdev, such as ib0")
    rule = Rule(
        _table(entry, "rdma", Selector(netdevs=devices) if devices else select, compat),
        "shared",
        units=entry.get("rdmaHcaMax").number(),
        needs_all=compat.rdma_shared_health == "all",
        unserved="has a selector that is not supported" if unknown else "",
    )
    return RuleSet((rule,), (*problems, *unknown))


def _parents(item: Item, numbers: Allowance) -> tuple[Parent, ...]:
    parents = []
    for text in item.texts():
        name, _, indexes = text.partition("#")
        try:
            parents.append(Parent(name.strip(), tuple(sorted(cpulist.parse(indexes)))))
        except ValueError:
            raise item.error(
                f"{text[:60]!r} is not a name with VF numbers, like eth0#0,2-7"
            ) from None
        numbers.spend(len(parents[-1].indexes), item.path, item.line)
    return tuple(parents)


def _pkeys(item: Item, ours: bool) -> tuple[int, ...]:
    """Parse partition keys. Bad ones are ignored in another plugin's pool, which keeps its HCAs."""
    texts = list(filter(None, item.texts()))
    bad = [text for text in texts if not re.fullmatch(r"(0x)?[0-9a-f]{1,4}", text.lower())]
    if bad and ours:
        raise item.error(f"{bad[0][:40]!r} is not a partition key, such as 0x8001")
    return () if bad else tuple(int(text, 16) for text in texts)


def _extra(item: Item) -> dict[str, dict[str, str]] | None:
    """Read `additionalInfo`, which the plugin passes on even when it is empty."""
    if item.value is None:
        return None
    found = {}
    for address, pairs in item.table().items():
        found[address] = {key: value.text(strip=False) for key, value in pairs.table().items()}
        if len(json.dumps(found[address])) > MAX_EXTRA:
            raise pairs.error(f"additionalInfo can have at most {MAX_EXTRA} characters here")
    return found


def _left_out(entry: Item, compat: Compat, why: str) -> dict[str, str]:
    prefix = entry.get("resourcePrefix").text() or compat.sriov_prefix
    resource = f"{prefix}/{entry.get('resourceName').text()}"
    with suppress(ValueError):
        check_resource_name(resource)
        return {resource: f"{why}, {_THEIRS}"}
    return {}


def _sriov_rule(
    entry: Item, written: Item, device_type: DeviceType, compat: Compat, numbers: Allowance
) -> tuple[Rule, list[str]]:
    """Read one selector of an entry. Return its rule and its problems."""
    known, is_rdma = _SUPPORTED[device_type], written.get("isRdma").flag()
    if ours := is_rdma or compat.sriov_pools == "all":
        problems = _unsupported(written, known, "what it selects is not served")
        unserved = "has a selector that is not supported" if problems else ""
    else:
        problems, unserved = [], f"is not an isRdma pool, {_THEIRS}"
        # A rule that matched too little could let us offer one of the other plugin's devices.
        if keys := ", ".join(item.name for item in written.others_in_use(known)):
            unserved += f" with all that it would select without {keys} (not supported)"
    aux_types = written.get("auxTypes").texts() if device_type == "auxNetDevice" else ["sf"]
    if set(map(str.lower, aux_types)) != {"sf"}:
        raise written.get("auxTypes").error('an auxNetDevice selector needs ["sf"] here')
    rule = Rule(
        _table(entry, compat.sriov_prefix, _selector(written, SRIOV_KEYS), compat),
        "sriov",
        pf_names=_parents(written.get("pfNames"), numbers),
        root_devices=_parents(written.get("rootDevices"), numbers),
        pkeys=_pkeys(written.get("pKeys"), ours),
        acpi_indexes=written.get("acpiIndexes").texts(),
        device_type=device_type,
        rdma=is_rdma,
        vhost=ours and written.get("needVhostNet").flag(),
        topology=not entry.get("excludeTopology").flag(),
        unserved=unserved,
    )
    return rule, problems


def _sriov_entry(entry: Item, compat: Compat, count: Allowance, numbers: Allowance) -> RuleSet:
    serves_all, written_type = compat.sriov_pools == "all", entry.get("deviceType")
    if not serves_all and written_type.text().lower() not in ("", "netdevice"):
        return RuleSet((), (), _left_out(entry, compat, "is not a netDevice pool"))
    device_type = cast(DeviceType, written_type.choice(*_SUPPORTED))
    selectors = entry.get("selectors").items()
    count.spend(len(selectors), entry.path, entry.line)
    if serves_all and not selectors:
        raise entry.get("selectors").error("missing or empty; write {} to select every device")
    read = [_sriov_rule(entry, each, device_type, compat, numbers) for each in selectors]
    rules, problems = [rule for rule, _ in read], [text for _, texts in read for text in texts]
    has_rdma, left_out = any(rule.rdma for rule in rules), {}
    if serves_all or has_rdma or not selectors:
        problems += _unsupported(entry, _ENTRY_KEYS, "it has no effect")
        kind = rdma.KIND.name if has_rdma else net.KIND.name
        extra = _extra(entry.get("additionalInfo"))
        rules = [replace(rule, kind=kind, extra=extra) for rule in rules]
    if not serves_all and not all(rule.rdma for rule in rules):
        why = "has a selector without isRdma" if has_rdma else "is not an isRdma pool"
        left_out = _left_out(entry, compat, why)
    return RuleSet(tuple(rules), tuple(problems), left_out)


class _Format(Struct, frozen=True):
    list_key: str
    other_keys: tuple[str, ...]
    default_prefix: str
    read_entry: Callable[[Item], RuleSet]

    def entries(self, document: Item) -> list[Item]:
        entries = document.get(self.list_key)
        # For a node with no pools, the SR-IOV operator writes `null` here.
        if entries.value is None and not entries.is_bare:
            raise entries.error("missing; is this the other plugin's file?")
        if len(found := entries.items()) > MAX_ENTRIES:
            raise OverLimit(
                document.path, f"has over {MAX_ENTRIES} entries", found[MAX_ENTRIES].line
            )
        return found

    def resource(self, entry: Item) -> _Name:
        """Return the entry's prefix and name, or empty strings if they cannot be read."""
        try:
            prefix = entry.get("resourcePrefix").text() or self.default_prefix
            return prefix, entry.get("resourceName").text()
        except BadFile:
            return "", ""


def _earlier_form(
    position: int, names: list[_Name], earlier: list[tuple[_Name, Item]]
) -> Item | None:
    """Return the last good form of a bad entry, even if the entry's name is what is wrong."""
    own, others = names[position], {*names[:position], *names[position + 1 :]}
    orphans = [(name, old) for name, old in earlier if name not in others]
    matches = [old for name, old in orphans if name == own]
    matches += [old for name, old in orphans if name[1] == own[1]]
    if len(earlier) == len(names):
        matches += [old for _, old in orphans if old is earlier[position][1]]
    return matches[0] if matches else None


def _read(form: _Format, path: str, text: str, last_good: str) -> RuleSet:
    """Read a file's entries. Raise BadFile only past a limit, or if they cannot be told apart."""
    document = yamltree.parse(path, text)
    entries = form.entries(document)
    problems = _unsupported(document, (form.list_key, *form.other_keys), "it has no effect")
    rule_sets: list[RuleSet] = []
    in_force: dict[_Name, Item] = {}
    names = list(map(form.resource, entries))
    earlier: list[tuple[_Name, Item]] | None = None
    for position, entry in enumerate(entries):
        try:
            rule_set = form.read_entry(entry)
            if form.resource(entry) in in_force:
                name = "/".join(form.resource(entry))
                raise entry.get("resourceName").error(f"{name} is defined twice")
        except OverLimit:
            raise
        except BadFile as error:
            if earlier is None:
                before = form.entries(yamltree.parse(path, last_good)) if last_good else []
                earlier = [(form.resource(each), each) for each in before]
            old, kept = _earlier_form(position, names, earlier), None
            if old and form.resource(old) not in in_force:
                with suppress(BadFile):  # An earlier release or other settings may have allowed it.
                    kept = form.read_entry(old)
            if not (old and kept):
                problems.append(f"{error}; this entry is not served")
                continue
            problems.append(f"{error}; this entry's last good form stays in force")
            entry, rule_set = old, replace(kept, problems=())
        in_force[form.resource(entry)] = entry
        rule_sets.append(rule_set)
    if earlier is not None:
        text = yamltree.render({form.list_key: [entry.plain() for entry in in_force.values()]})
    return RuleSet(
        tuple(rule for rule_set in rule_sets for rule in rule_set.rules),
        (*problems, *(problem for rule_set in rule_sets for problem in rule_set.problems)),
        {name: why for rule_set in rule_sets for name, why in rule_set.left_out.items()},
        text,
    )


def read_shared(path: str, text: str, compat: Compat, last_good: str = "") -> RuleSet:
    # Changes apply live here, so there is nothing for the update interval to do.
    others = ("periodicUpdateInterval",)
    form = _Format("configList", others, "rdma", lambda entry: _shared_entry(entry, compat))
    return _read(form, path, text, last_good)


def read_sriov(path: str, text: str, compat: Compat, last_good: str = "") -> RuleSet:
    count = Allowance(MAX_SELECTORS, "has over {} selectors")
    numbers = Allowance(MAX_VF_NUMBERS, "lists over {} VF numbers in pfNames and rootDevices")
    prefix = compat.sriov_prefix
    form = _Format("resourceList", (), prefix, lambda e: _sriov_entry(e, compat, count, numbers))
    return _read(form, path, text, last_good)
