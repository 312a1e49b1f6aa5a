"""The folder of manifests that the operator writes. A bad file costs no other file anything."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.files import yamltree
from devwarden.proto.files.documents import NO_BREAK_SPACE, Allowance, BadFile, text_or_error
from devwarden.workers.static_pods import reading, validation
from devwarden.workers.static_pods.manifest import Manifest

FOLDER = "/etc/devwarden/static-pods"
# These limits are for all manifests together.
MAX_CHARACTERS, MAX_EXPANDED, MAX_VALUES = 2 << 20, 4 << 20, 100_000
_SUFFIXES = (".yaml", ".yml", ".json")
_NAME = re.compile(r"""\bname["']?[ \t]*:[ \t]*["']?([a-z0-9][a-z0-9.-]{0,252})""")


class Source(Struct, frozen=True):
    file: str
    manifest: Manifest
    # This has the line on which the file asks for each resource.
    lines: dict[str, int]
    # These other files say the same.
    copies: tuple[str, ...] = ()


class Refused(Struct, frozen=True):
    file: str
    error: str
    # These words follow "name:" in its text. It may be the file of any pod with such a name.
    names: tuple[str, ...] = ()

    def may_hold(self, pod: str) -> bool:
        return pod.partition("/")[2] in self.names


class Sources(Struct, frozen=True):
    """Lists what the folder holds at one moment, in the order of the files' names."""

    # Each pod is in at most one of these.
    valid: tuple[Source, ...] = ()
    refused: tuple[Refused, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def errors(self) -> list[str]:
        return [each.error for each in self.refused]


def paths(folder: str) -> list[str]:
    """Raise OSError: a folder that cannot be read must not pass for an empty one."""
    names = (n for n in os.listdir(folder) if n.lower().endswith(_SUFFIXES) and n[0] != ".")
    return [os.path.join(folder, name) for name in sorted(names)]


def read(folder: str) -> Sources:
    """Take a single look at the folder. It raises OSError as `paths` does."""
    return parse_all({path: text_or_error(path) for path in paths(folder)})


def parse_all(texts: Mapping[str, str | BadFile]) -> Sources:
    parser, refused = _Parser(), list[Refused]()
    by_pod: dict[str, dict[str, Source]] = {}
    # The smallest files come first, so that a limit on all of them refuses the largest.
    for path, text in sorted(texts.items(), key=lambda pair: (len(str(pair[1])), pair[0])):
        try:
            source = parser.parse(path, text)
        except BadFile as error:
            names = islice(_NAME.finditer(text), 200) if isinstance(text, str) else ()
            file = ascii(os.path.basename(path))[1:-1] if not path.isprintable() else path
            refused.append(Refused(os.path.basename(file), str(error), tuple(m[1] for m in names)))
        else:
            by_pod.setdefault(source.manifest.pod, {})[path] = source
    valid = []
    for pod, by_path in by_pod.items():
        first, *copies = sorted(by_path)
        if len({each.manifest for each in by_path.values()}) > 1:
            refused += _rivals(pod, by_path)
            continue
        valid.append(replace(by_path[first], copies=tuple(map(os.path.basename, copies))))
        parser.warnings += (f"{path}: {first} has the same pod, which runs once" for path in copies)
    return Sources(
        tuple(sorted(valid, key=lambda each: each.file)),
        tuple(sorted(refused, key=lambda each: each.file)),
        tuple(parser.warnings),
    )


def _rivals(pod: str, by_path: Mapping[str, Source]) -> Iterator[Refused]:
    """Refuse all the files that say different things of one pod."""
    for path, source in by_path.items():
        other = next(p for p, each in by_path.items() if each.manifest != source.manifest)
        wrong = f"{path}: {other} also has the pod {pod}; rename one"
        yield Refused(source.file, wrong, (pod.partition("/")[2],))


class _Parser:
    """Reads files within the limits that they share."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        too_much = "takes the manifests over {} "
        self._size = Allowance(MAX_CHARACTERS, f"{too_much}bytes in all")
        self._expanded = Allowance(MAX_EXPANDED, f"{too_much}characters with aliases expanded")
        self._values = Allowance(MAX_VALUES, f"{too_much}values in all")

    def parse(self, path: str, text: str | BadFile) -> Source:
        if not path.isprintable():
            raise BadFile(ascii(path), "rename it; its name is not printable text")
        if isinstance(text, BadFile):
            raise text
        self._size.spend(len(text.encode()), path)
        try:
            # A file that the kubelet would take keeps every no-break space, as its pod's data.
            return self._parse(path, text)
        except BadFile:
            if NO_BREAK_SPACE not in text:
                raise
        # It may be copied from a web page. As in the config, one outside quotes counts as a space.
        plain = yamltree.with_plain_layout(path, text)
        if 0 < plain.count(NO_BREAK_SPACE) < text.count(NO_BREAK_SPACE):
            # A wrong guess would pass for an edit, and replace the pod with its volumes.
            wrong = "has no-break spaces both inside and outside quotes; type plain spaces"
            raise BadFile(path, wrong, plain.count("\n", 0, plain.index(NO_BREAK_SPACE)) + 1)
        return self._parse(path, plain)

    def _parse(self, path: str, text: str) -> Source:
        before = self._values.spent, self._expanded.spent
        try:
            root = yamltree.parse(path, text, self._values, like_kubelet=True)
            warnings = validation.validate(root, text)
            manifest = reading.manifest(root)
            self._expanded.spend(len(manifest.body), path)
        except BadFile:
            self._values.spent, self._expanded.spent = before
            raise
        self.warnings += warnings
        return Source(os.path.basename(path), manifest, validation.lines_of_limits(root))
