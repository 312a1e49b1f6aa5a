"""The config file of NVIDIA's device plugin, laid over the [nvidia] table."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import check_resource_name
from devwarden.proto.files import yamltree
from devwarden.proto.files.yamltree import Item
from devwarden.proto.settings import Nvidia
from devwarden.workers.gpu.nvidia.selection import Slicing

_NO_EFFECT = "this key is not supported; it has no effect"
# We ignore these keys. At these values, they change nothing that a pod sees.
_HARMLESS = {
    "failoniniterror": ("true",),
    "nvidiadriverroot": ("/",),
    "nvidiadevroot": ("/",),
    "devicediscoverystrategy": ("auto", "nvml"),
    "deviceidstrategy": ("uuid",),
    "shareddevicesallocationpolicy": ("distributed",),
    "devices": ("all",),
}
# These are harmless at any value. They place files for NVIDIA's own plugin, for its labeller or
# for MPS.
_PLACES = ("mpsRoot", "useNodeFeatureAPI")
_PLUGIN_PLACES = ("cdiAnnotationPrefix", "nvidiaCTKPath", "containerDriverRoot")


class PluginConfig(Struct, frozen=True):
    table: Nvidia
    # The keys are the names that the resources would have without time-slicing.
    slicing: dict[str, Slicing] = {}
    # These name the keys that we do not support.
    problems: tuple[str, ...] = ()


def _unsupported(table: Item, *known: str) -> Iterator[str]:
    for item in table.others_in_use(known):
        if str(item.value).lower() not in _HARMLESS.get(item.name.lower(), ()):
            yield str(item.error(_NO_EFFECT))


def _unused_tables(document: Item) -> Iterator[str]:
    """Yield the tables that ask for something. NVIDIA's tools write them out even when empty."""
    resources, mps = document.get("resources"), document.get("sharing").get("mps")
    patterns = (*resources.get("gpus").items(), *resources.get("mig").items())
    names = (each.get("name").text().removeprefix("nvidia.com/") for each in patterns)
    if any(name != "gpu" and not name.startswith("mig-") for name in names):
        yield str(resources.error(_NO_EFFECT))
    if mps.get("resources").items():
        yield str(mps.error(_NO_EFFECT))
    if (imex := document.get("imex")).get("channelIDs").items():
        yield str(imex.error(_NO_EFFECT))


def _slicing(entry: Item, rename: bool) -> tuple[str, Slicing]:
    written, replicas = entry.get("name"), entry.get("replicas")
    name = written.text() if "/" in written.text() else f"nvidia.com/{written.text()}"
    with written.blamed():
        check_resource_name(served := f"{name}.shared" if rename else name)
    if not replicas.number():
        raise replicas.error("expected 1 or more")
    return name, Slicing(served, replicas.number())


def read(path: str, text: str, table: Nvidia) -> PluginConfig:
    """Apply the file to the table, or raise BadFile. An omitted key keeps the table's value."""
    document = yamltree.parse(path, text)
    document.get("version").choice("v1")
    flags, sharing = document.get("flags"), document.get("sharing")
    plugin, slices = flags.get("plugin"), sharing.get("timeSlicing")
    problems = [
        *_unsupported(document, "version", "flags", "sharing", "resources", "imex"),
        *_unused_tables(document),
        # `gfd` is for GPU Feature Discovery, which reads the same file.
        *_unsupported(flags, "migStrategy", "plugin", "gfd", *_PLACES),
        *_unsupported(plugin, "passDeviceSpecs", "deviceListStrategy", *_PLUGIN_PLACES),
        *_unsupported(sharing, "timeSlicing", "mps"),
        *_unsupported(slices, "renameByDefault", "failRequestsGreaterThanOne", "resources"),
    ]
    if (strategy := flags.get("migStrategy")).text() and table.strategy == "whole":
        table = replace(table, mig_strategy=strategy.choice("none", "single", "mixed"))
    if (nodes := plugin.get("passDeviceSpecs")).text():
        table = replace(table, device_nodes=nodes.flag())
    if (only_one := slices.get("failRequestsGreaterThanOne")).text():
        table = replace(table, one_slot_only=only_one.flag())
    if ways := plugin.get("deviceListStrategy").items():
        for way in ways:
            chosen_way = way.choice("envvar", "cdi-cri", "cdi-annotations", "volume-mounts")
            if chosen_way == "volume-mounts":
                problems.append(str(way.error("volume-mounts is not supported; envvar is used")))
        table = replace(table, cdi_names=any(way.text().lower().startswith("cdi") for way in ways))
    slicing: dict[str, Slicing] = {}
    for entry in slices.get("resources").items():
        name, how = _slicing(entry, slices.get("renameByDefault").flag())
        same_name = ("rename",) if entry.get("rename").value == how.resource else ()
        problems += _unsupported(entry, "name", "replicas", *same_name)
        if slicing.setdefault(name, how) is not how:
            raise entry.get("name").error(f"{name} is given twice")
    return PluginConfig(table, slicing, tuple(problems[:100]))
