"""Defines what the table of kinds holds for each kind of device.

Code under `workers/` is named as "module:name", so that the supervisor never imports it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Union

from devwarden.proto.settings import Settings, Table

# A format says what a report copies of a YAML or JSON file. It is a dict of keys, a pattern for a
# value, or `Entries`. Any value in the file may also be a list of such.
Format = Union[dict[str, "Format"], str, "Entries"]
NAME, NUMBER, FLAG = r"[\w.:/*?\[\]-]*", r"\d{1,9}(\.0)?", "true|false|yes|no"
# Each pair is a Node label's name and value. None leaves a label as it is.
NewLabels = Iterator[tuple[str, object]]


class Entries(NamedTuple):
    """The format of entries whose names the user chooses."""

    format: Format
    # This gives the name to keep, from the entry's own name, its copy and its number.
    name: Callable[[str, Any, int], str] = lambda name, copy, number: name


class ConfigFile(NamedTuple):
    """A setting that names a user's file, which a report copies in filtered form."""

    table: str
    key: str
    format: dict[str, Format]
    # If the setting is a list of globs, this is the folder in which a report puts the copies.
    folder: str = ""
    # These paths apply when the table is not written.
    default: tuple[str, ...] = ()
    # An unknown key keeps its value in the copy only if the value matches this.
    unknown_values: str = "false"
    # A report keeps these patterns of an error message about the file, and leaves out the rest.
    phrases: tuple[str, ...] = ()

    @property
    def has_node_selector(self) -> bool:
        return "nodeSelector" in self.format

    def paths(self, settings: Settings) -> tuple[str, ...]:
        value = getattr(getattr(settings, self.table), self.key, self.default)
        return tuple(filter(None, (value,) if isinstance(value, str) else value))


class Redactor(Protocol):
    """A report lends these filters to a kind, for the user's text in its scanner's memo."""

    def file(self, text: str, file: ConfigFile) -> str: ...

    def labels(self, labels: Mapping[str, str]) -> dict[str, str]: ...


class DelegateSpec(NamedTuple):
    """Names a `kube.controller.Delegate`, which decides a kind's Allocates in the kube worker."""

    name: str
    spec: Any
    # It is sent the facts on these topics.
    needs: tuple[str, ...]


class DeviceKind(NamedTuple):
    """One kind of device. CONTRIBUTING.md shows how to add one."""

    # This is the kind's field in `Settings`, and the `kind` of its resources. It is stored.
    name: str
    # This is the field's value while the config has no table of any kind. None leaves the kind off.
    default: Table | tuple[Table, ...] | None
    # This names the scanner's unit, and is stored. Calling the units beneath it "<unit>/..." keeps
    # their names apart from other kinds'.
    unit: str
    scanner: str
    # This returns the scanner's spec, or None or () for no scanner. Its second argument is False if
    # the table is only `default`, in which case finding no device is not worth showing.
    spec: Callable[[Settings, bool], Any]
    # This names a function of a worker and the spec that yields findings for `devwarden check`.
    # A report keeps them whole, so they must not quote a user's file.
    checks: str | None
    # This names a function that yields the Node's labels. `kube.labels.wanted` calls it.
    labels: str | None
    # A report keeps the text of these keys, which are listed for each table with spaces between
    # them. It always keeps numbers, flags and choices.
    text_keys: dict[type[Table], str]
    files: tuple[ConfigFile, ...]
    # This returns what a report may keep of the scanner's memo, or None.
    redact_memo: Callable[[Any, Redactor], Any] | None
    # The scanner and the labels are sent the facts on these topics.
    scanner_needs: tuple[str, ...] = ()
    labels_need: tuple[str, ...] = ()
    # Its workers need the topic of `KernelLog`, so the log is followed while the kind is on.
    uses_kernel_log: bool = False
    # A device that goes missing, and is not reported as skipped, has failed and stays listed.
    hotplug: bool = True
    # The scanner's memo outlives a reboot.
    durable: bool = False
    delegate: Callable[[Settings], DelegateSpec | None] | None = None
    # Its devices are functions of this other kind's cards, so that kind's scanner and workers serve
    # them. It then has no field in `Settings`, and its `spec` returns None.
    served_by: str = ""
    # Claims select its devices by this role, and not by the one that placement knows them by.
    dra_role: str = ""
    # The forkserver loads the scanner and these types. Set it only for a common kind that is
    # cheap to import.
    preload: tuple[str, ...] = ()
    # It loads these modules only if the kind is on when the daemon starts.
    preload_when_on: tuple[str, ...] = ()
    # This names the `Repairer` that resets and tests a device. The default only has the site's
    # commands, and "host.function_reset:FunctionReset" suits most PCI functions.
    repairer: str = "host.repairer:Repairer"
