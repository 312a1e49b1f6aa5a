"""This module filters messages, which are either about the node or may quote a user."""

import errno
import os
import re
from collections.abc import Iterable
from typing import get_args

import msgspec

from devwarden.proto.kinds import KINDS
from devwarden.proto.problems import Kind, KindAboutNode
from devwarden.proto.settings import Settings
from devwarden.proto.text import LEFT_OUT

_SCANNERS = "|".join(re.escape(kind.unit) for kind in KINDS.values())
DEVICE_WORKER = rf"(?:{_SCANNERS})/\S+"
_WORKER = re.compile(
    rf"{DEVICE_WORKER}|{_SCANNERS}|topology|kube|runtime-cdi|metrics|check"
    r"|kernel-log|static-pods|static-pods/publisher"
)
# This matches how a worker has failed. Only an exception's type is kept, and not its text.
_WORKER_FAULT = re.compile(
    r"(?P<name>.+?) (?P<how>hung: no report within the [\d.]+ s deadline|has not reported in time"
    r"|exited with status \d+|was ended by signal \d+|ended with the forkserver|broke its pipe"
    r"|cannot start while \d+ earlier ones are stuck in the kernel|could not be started"
    r"|is starved of CPU|started without its memo|crashed: \w+)(?P<detail>.*?)"
    r"(?P<tail>(?: \(\w+\.py:\d+\))?(?:; replacing it| \((?:held by|it looks after) [^()]+\))?)",
    re.S,
)
# This matches the two reasons for skipping a device that quote an unknown key.
_UNKNOWN_KEYS = re.compile(
    r"(?<=would select without ).*|(?<=^pool )(?!exclusive|shared|default).*(?= has an error$)",
    re.S,
)
# Only these phrases are kept of a message that may quote a user.
_PHRASES = (
    # These describe any file. Each kind of device adds those for its own files.
    r"is not valid (?:TOML|YAML or JSON|XML)|is not UTF-8 text|is not a regular file|is empty",
    r"cannot be (?:read|written|run)|is (?:given|defined) twice|is still open for writing",
    r"unknown key|is unknown|is not supported|missing or empty|is not a resource name",
    r"expected (?:a whole number|a number|true or false|text in quotes|a single value|one table)",
    r"reload refused|started on the last good config|stays? in force|is not served",
    r"needs the API server|changes only with a restart",
    *(phrase for kind in KINDS.values() for file in kind.files for phrase in file.phrases),
    # These describe hooks and exec plugins.
    r"exited with (?:status )?\d{1,3}|died of signal \d\d?|was killed at its timeout",
    r"there is no program|is not executable|its exec plugin",
    # These describe the API server.
    r"cannot (?:read node|fetch the labels|label the Node|set the Node's condition|post Events)",
    r"cannot publish the ResourceSlices|is not a usable kubeconfig|its certificate is refused",
    r"does not answer|forbidden|Unauthorized|allows all that this config needs",
    # These describe static pods.
    r"every manifest is valid|was rejected|UnexpectedAdmissionError|TopologyAffinityError",
    r"OutOf(?:cpu|memory|pods)|CrashLoopBackOff|ImagePullBackOff|ErrImagePull",
    r"the kubelet (?:does not take it|starts it)|is not registered with the kubelet",
    r"it did not start|its image cannot be had|ErrImageNeverPull|its own adapter|is damaged",
    r"a static pod cannot use|it was interrupted|no container was seen running|has yet to start",
    r"which has \d+ Healthy, \d+ free|no plugin offers",
    *(re.escape(os.strerror(number)) for number in errno.errorcode),
)

# The schema describes every table of the config, and so has every key.
_TABLES = msgspec.json.schema(Settings)["$defs"].values()
_KEYS = {key for table in _TABLES for key in table["properties"]}
_KEY = rf"(?:{'|'.join(_KEYS)})(?:\[\d{{1,3}}\])?"
_PHRASE = re.compile(
    rf"(?<=\.toml: ){_KEY}(?:\.{_KEY})*(?=[.:])|did you mean '{_KEY}'|\b(?:{'|'.join(_PHRASES)})\b"
)


def worker_name(name: str) -> str:
    """Return the name if it is safe. A hook's is not, since it is named after its command."""
    if _WORKER.fullmatch(name):
        return name
    return f"hook/{LEFT_OUT}" if name.startswith("hook/") else name and LEFT_OUT


def about_the_node(text: str) -> str:
    """Keep the text, except where it passes on a worker's fault or names an unknown key."""
    if not (start := re.search(r"(?:^|(?<!drained)[:;] )worker ", text)):
        return _UNKNOWN_KEYS.sub(LEFT_OUT, text)
    before = text[: start.end()]
    if not (fault := _WORKER_FAULT.fullmatch(text, start.end())):
        return before + LEFT_OUT
    detail = fault["detail"] and f" {LEFT_OUT}"
    return f"{before}{worker_name(fault['name'])} {fault['how']}{detail}{fault['tail']}"


def repairs_own_words(text: str) -> str:
    """Keep the start of the text. Repair quotes a command or the API server only after a colon."""
    ours, colon, _ = text.partition(": ")
    return ours + colon + LEFT_OUT if colon else ours


class Messages:
    """This shortens the messages that may quote a user. It knows which files they may name."""

    def __init__(self, globs: Iterable[str]) -> None:
        paths = (
            r"[^/:\s]*".join(map(re.escape, re.split(r"(?:[*?]|\[.*?\])+", each)))
            for each in globs
            if each
        )
        self._place = re.compile(rf"({'|'.join(paths)})(?::(\d+))?(?=: | is | matches )")

    def gist(self, text: str, kind: str = "") -> str:
        """Return the file and line, the kind, and the known phrases that the text has."""
        parts = []
        if place := self._place.search(text):
            in_toml = re.search(r"is not valid TOML: .*\(at line (\d+), column \d+\)$", text)
            line = place[2] or (in_toml and in_toml[1])
            parts.append(f"{place[1]}:{line}" if line else place[1])
        phrases = "; ".join(dict.fromkeys(_PHRASE.findall(text)))
        if phrases != text:
            phrases = f"{phrases} {LEFT_OUT}".lstrip()
        return ": ".join(filter(None, (*parts, kind, phrases)))

    def problem(self, kind: str, text: str) -> str:
        if kind in get_args(KindAboutNode):
            return about_the_node(text)
        return self.gist(text, kind if kind in get_args(Kind) else "")

    def note(self, worker: str, text: str) -> str:
        if re.fullmatch(DEVICE_WORKER, worker) or text.startswith("worker "):
            return about_the_node(text)
        return self.gist(text)
