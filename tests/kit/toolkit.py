"""What NVIDIA's Container Toolkit leaves on a node: its CDI spec, and a handler in the runtime."""

import yaml

LIBRARY = "/run/driver/libcuda.so.570.86"


def spec(nodes, version="0.5.0", library=LIBRARY):
    """Return a spec as `nvidia-ctk cdi generate` lays it out. `nodes` has each UUID's node."""

    def device(name, *paths):
        return {"name": name, "containerEdits": {"deviceNodes": [{"path": p} for p in paths]}}

    devices = [device(str(index), node) for index, node in enumerate(nodes.values())]
    devices += [device(uuid, node) for uuid, node in nodes.items()]
    common = {
        "env": ["NVIDIA_VISIBLE_DEVICES=void"],
        "deviceNodes": [{"path": "/dev/nvidiactl"}],
        "mounts": [{"hostPath": library, "containerPath": library, "options": ["ro", "bind"]}],
    }
    whole = {"cdiVersion": version, "kind": "nvidia.com/gpu", "containerEdits": common}
    return "---\n" + yaml.safe_dump(whole | {"devices": [*devices, device("all", *nodes.values())]})


def nodes_of(*cards):
    return {card.uuid: f"/dev/nvidia{card.minor}" for card in cards}


def containerd_config(default="runc", *, nvidia=False, cdi=True):
    """Return the config as containerd's Status has it, with or without NVIDIA's handler."""
    programs = {"runc": ""}
    if nvidia or default == "nvidia":
        programs["nvidia"] = "/usr/bin/nvidia-container-runtime"
    runtimes = {
        name: {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": program}}
        for name, program in programs.items()
    }
    return {"enableCDI": cdi, "containerd": {"defaultRuntimeName": default, "runtimes": runtimes}}
