"""The flags that feed the settings, and the variables that stand in for them."""

DEFAULT_CONFIG = "/etc/devwarden/devwarden.toml"

# Name: (metavar, help).
PATHS = {
    "config": ("FILE", f"the config file, read with conf.d/*.toml beside it ({DEFAULT_CONFIG})"),
    "plugin_dir": ("DIR", "the kubelet's plugin folder (/var/lib/kubelet/device-plugins)"),
    "run_dir": ("DIR", "the folder of the control socket (/run/devwarden)"),
    "state_dir": ("DIR", "the folder for drains and other state (/var/lib/devwarden)"),
    "host_root": ("DIR", "where sys/ and dev/ are read (/)"),
}
OLD_RDMA = {
    "master": ("NETDEV", "serve only the VFs of this PF"),
    "resource_name": ("NAME", "the RDMA resource's name (tencent.com/rdma)"),
}
VOLCANO = {
    "gpu_strategy": ("NAME", "how to serve NVIDIA GPUs: whole, share or number"),
    "gpu_memory_factor": ("MIB", "MiB of GPU memory in one unit (1)"),
    "config_file": ("FILE", "the config file of Volcano's device plugin"),
    "kubeconfig": ("FILE", "how to reach the API server (none)"),
    "node_name": ("NAME", "this node's name in the API server (the host name)"),
}


def variables_of(name: str) -> tuple[str, ...]:
    """Ours first, then the one that the replaced plugin reads."""
    ours = f"DEVWARDEN_{name.upper()}"
    return (ours,) if name in PATHS or name in OLD_RDMA else (ours, name.upper())
