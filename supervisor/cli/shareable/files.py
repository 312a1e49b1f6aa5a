"""The files that the config names, written anew from the keys and values that devwarden reads.

What was wrong with a file stays wrong in its copy, so that a replay serves the same devices.
"""

import re
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from devwarden.proto import yamltree
from devwarden.proto.documents import BadFile, closest
from devwarden.supervisor.cli.shareable.texts import LEFT_OUT

# No reader takes this, as none took the file that it stands for.
UNREADABLE = f"# {LEFT_OUT}: the file could not be read, or has another format.\n"

# A format is a dict of keys, or a pattern for a value. Any value may also be a list of such.
Format = dict[str, "Format"] | str
# Under this key is the format of entries whose names are the user's to choose.
_ANY = "*"
_NAME, _NUMBER, _FLAG = r"[\w.:/*?\[\]-]*", r"\d{1,9}(\.0)?", "true|false|yes|no"
_HEX, _PARENT = r"(0x)?[0-9a-f]{1,4}", rf"{_NAME} *(#[\d, -]*)?"
_POLICY = "singleThreaded|multiThreaded"
_POOL: Format = {"cpus": r"(\d{1,5}\b|[\s,-])*", "hyperThreadingPolicy": _POLICY}
POOLS: Format = {"nodeSelector": {_ANY: _NAME}, "pools": {_ANY: _POOL}}
_NAMING = {"resourceName": _NAME, "resourcePrefix": _NAME}
_LAYER = r"infiniband|ether(net)?|unknown|[a-z]{0,10}\*"
_SELECTORS = {"vendors": _HEX, "drivers": _NAME, "linkTypes": _LAYER}
# By their keys in [compat].
COMPAT: dict[str, Format] = {
    "rdma_shared_config": {
        "periodicUpdateInterval": _NUMBER,
        "configList": {
            **_NAMING,
            "rdmaHcaMax": _NUMBER,
            "devices": _NAME,
            "selectors": {**_SELECTORS, "deviceIDs": _HEX, "ifNames": _NAME},
        },
    },
    "sriov_config": {
        "resourceList": {
            **_NAMING,
            "deviceType": "netDevice|auxNetDevice|accelerator",
            "excludeTopology": _FLAG,
            "selectors": {
                **_SELECTORS,
                **dict.fromkeys(("devices", "pKeys"), _HEX),
                **dict.fromkeys(("pfNames", "rootDevices"), _PARENT),
                **dict.fromkeys(("isRdma", "needVhostNet"), _FLAG),
                "pciAddresses": _NAME,
            },
        }
    },
    "nvidia_config": {
        "version": r"v\d",
        "flags": {
            "migStrategy": "none|single|mixed",
            "plugin": {
                "passDeviceSpecs": _FLAG,
                "deviceListStrategy": "envvar|cdi-cri|cdi-annotations|volume-mounts",
            },
        },
        "sharing": {
            "timeSlicing": {
                **dict.fromkeys(("renameByDefault", "failRequestsGreaterThanOne"), _FLAG),
                "resources": {"name": _NAME, "replicas": _NUMBER},
            }
        },
    },
}
_XML = {"numaid": r"-1|\d{1,4}", "busid": r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"}


def _value(text: str, pattern: str) -> str:
    return text if re.fullmatch(f"{pattern}|", text.strip(), re.I) else LEFT_OUT


def pool_name(name: str, is_valid: bool, number: int) -> str:
    """Any key under `pools` is taken for a pool, but only some can be told to be meant as one."""
    is_meant = is_valid or name.startswith(("exclusive", "shared", "default"))
    return name if is_meant else f"{LEFT_OUT} {number}"


def _pruned(value: object, form: Format) -> Any:
    if isinstance(value, list):
        return [_pruned(each, form) for each in value]
    if isinstance(value, str) and isinstance(form, str):
        return _value(value, form)
    if not (isinstance(value, dict) and isinstance(form, dict)):
        return value and LEFT_OUT
    known, kept = {key.lower(): key for key in form}, {}
    for number, (key, each) in enumerate(value.items(), 1):
        if _ANY in form:
            entry = _pruned(each, form[_ANY])
            has_cpus = isinstance(entry, dict) and entry.get("cpus") not in (None, LEFT_OUT)
            kept[pool_name(key, has_cpus, number) if form[_ANY] is _POOL else key] = entry
        elif own := known.get(key.lower()):
            kept.setdefault(own, _pruned(each, form[own]))
        else:
            # The readers pass over an unknown key unless it is set, or looks like a slip.
            slip = closest(key, form, cutoff=0.7)
            unknown = f"{slip}?" if slip else f"{LEFT_OUT} {number}"
            kept[unknown] = _pruned(each, f"false|{_POLICY}")
    return kept


def _document(text: str, form: Format) -> dict[str, Any]:
    with suppress(BadFile):
        document = _pruned(yamltree.parse("", text).plain(), form)
        if isinstance(document, dict) and not document.keys().isdisjoint(form):
            return document
    return {}


def yaml(text: str, form: Format) -> str:
    document = _document(text, form)
    return yamltree.render(document) if document else UNREADABLE


def selector_keys(pool_file: str) -> set[str]:
    selector = _document(pool_file, POOLS).get("nodeSelector")
    return set(selector) if isinstance(selector, dict) else set()


def topology(text: str) -> str:
    """Keep the elements that place devices, and their two attributes."""
    if "<!DOCTYPE" in text:
        return UNREADABLE
    try:
        root = ElementTree.fromstring(text.lstrip())
        for element in root.iter():
            written = element.attrib
            element.attrib = {k: _value(written[k], _XML[k]) for k in _XML if k in written}
            tag = element.tag.rpartition("}")[2]
            element.tag = tag if tag in ("system", "cpu", "pci") else "left-out"
            element.text = element.tail = None
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"
    except (ElementTree.ParseError, RecursionError):
        return UNREADABLE
