"""The folder of manifests that the operator writes."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from devwarden.proto.documents import Allowance, BadFile, read_verbatim
from devwarden.workers.static_pods import manifest
from devwarden.workers.static_pods.manifest import Manifest
from devwarden.workers.static_pods.validation import validate

FOLDER = "/etc/devwarden/static-pods"
# Of all manifests together.
MAX_CHARACTERS, MAX_VALUES = 2 << 20, 100_000
_SUFFIXES = (".yaml", ".yml", ".json")


class Sources(NamedTuple):
    """What the folder holds at one moment."""

    # By file name. None: the file is refused.
    manifests: dict[str, Manifest | None]
    errors: list[str]
    warnings: list[str]


def paths(folder: str) -> list[str]:
    """Raise OSError: a folder that cannot be read must not pass for an empty one."""
    names = (n for n in os.listdir(folder) if n.lower().endswith(_SUFFIXES) and n[0] != ".")
    return [os.path.join(folder, name) for name in sorted(names)]


def read(folder: str) -> Sources:
    """For a single look. It raises OSError as `paths` does."""
    texts: dict[str, str | BadFile] = {}
    for path in paths(folder):
        try:
            texts[path] = read_verbatim(path)
        except BadFile as error:
            texts[path] = error
    return parse_all(texts)


def parse_all(texts: Mapping[str, str | BadFile]) -> Sources:
    found = Sources({}, [], [])
    size = Allowance(MAX_CHARACTERS, "takes the manifests over {} bytes in all")
    values = Allowance(MAX_VALUES, "takes the manifests over {} values in all")
    good: dict[str, Manifest] = {}
    for path, text in texts.items():
        if not path.isprintable():
            found.errors.append(f"{path!a}: rename it; its name is not printable text")
            continue
        found.manifests[os.path.basename(path)] = None
        try:
            if isinstance(text, BadFile):
                raise text
            size.spend(len(text.encode()), path)
            good[path] = _parse(path, text, values, found.warnings)
        except BadFile as error:
            found.errors.append(str(error))
    uses = Counter(each.pod for each in good.values())
    for path, each in good.items():
        if uses[each.pod] == 1:
            found.manifests[os.path.basename(path)] = each
        else:
            twin = next(p for p, other in good.items() if other.pod == each.pod and p != path)
            found.errors.append(f"{path}: {twin} also has the pod {each.pod}; rename one")
    return found


def _parse(path: str, text: str, values: Allowance, warnings: list[str]) -> Manifest:
    try:
        root = manifest.parse(path, text, values)
        warnings += validate(root, text)
        return manifest.summarize(root, text)
    except BadFile:
        # A no-break space in a value is the pod's own. In the layout it came from a web page.
        if "\xa0" not in text:
            raise
        return _parse(path, text.replace("\xa0", " "), values, warnings)
