"""Lists the flags that feed the settings, and the variables that stand in for them."""

from typing import NamedTuple

DEFAULT_CONFIG = "/etc/devwarden/devwarden.toml"


class Flag(NamedTuple):
    metavar: str
    help: str
    # The flag overrides this "table.key". If the [[table]] repeats, the first one is meant.
    key: str = ""
    # The plugin that it comes from takes it with one dash, or reads a variable of the same name.
    one_dash: bool = False
    bare_variable: bool = False


class FlagFile(NamedTuple):
    """Describes a flag's file, which has a `version` and, under `flags`, one table's settings."""

    table: str
    versions: tuple[str, ...]
    # This maps the file's keys to ours.
    keys: dict[str, str]


FLAGS = {
    "config": Flag(
        "FILE", f"the config file, read with conf.d/*.toml beside it ({DEFAULT_CONFIG})"
    ),
    "plugin_dir": Flag(
        "DIR", "the kubelet's plugin folder (/var/lib/kubelet/device-plugins)", "paths.plugin_dir"
    ),
    "run_dir": Flag("DIR", "the folder of the control socket (/run/devwarden)", "paths.run_dir"),
    "state_dir": Flag(
        "DIR", "the folder for drains and other state (/var/lib/devwarden)", "paths.state_dir"
    ),
    "host_root": Flag("DIR", "where sys/ and dev/ are read (/)", "paths.host_root"),
    "master": Flag("NETDEV", "serve only the VFs of this PF", "rdma.master", one_dash=True),
    "resource_name": Flag(
        "NAME", "the RDMA resource's name (tencent.com/rdma)", "rdma.resource", one_dash=True
    ),
    "gpu_strategy": Flag(
        "NAME",
        "how to serve NVIDIA GPUs: whole, share or number",
        "nvidia.strategy",
        bare_variable=True,
    ),
    "gpu_memory_factor": Flag(
        "MIB", "MiB of GPU memory in one unit (1)", "nvidia.memory_factor", bare_variable=True
    ),
    "config_file": Flag("FILE", "the config file of Volcano's device plugin", bare_variable=True),
    "kubeconfig": Flag(
        "FILE", "how to reach the API server (none)", "node.kubeconfig", bare_variable=True
    ),
    "node_name": Flag(
        "NAME",
        "this node's name in the API server (the host name)",
        "node.name",
        bare_variable=True,
    ),
}
FLAG_FILES = {
    "config_file": FlagFile(
        "nvidia", ("v1beta1", "v1"), {"GPUStrategy": "strategy", "GPUMemoryFactor": "memory_factor"}
    )
}
# These variables have no flag. They change their table, but never create it.
VARIABLES = {"dp_disable_healthchecks": "nvidia.disable_healthchecks"}
# A table that only flags ask for starts from these values, instead of its own defaults.
FLAG_DEFAULTS = {"nvidia": {"strategy": "share"}}


def variables_of(name: str) -> tuple[str, ...]:
    """Return our variable for a flag, and then the one that the replaced plugin reads."""
    ours = f"DEVWARDEN_{name.upper()}"
    return (ours, name.upper()) if name in VARIABLES or FLAGS[name].bare_variable else (ours,)
