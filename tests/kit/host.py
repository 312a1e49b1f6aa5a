"""Builds a host tree: `sys/` and `dev/` laid out as the kernel lays them out."""

import ipaddress
import os
import shutil
from pathlib import Path

from devwarden.proto import cpulist

STATES = {"DOWN": "1: DOWN", "INIT": "2: INIT", "ARMED": "3: ARMED", "ACTIVE": "4: ACTIVE"}
NETDEV_TYPES = {"Ethernet": 1, "InfiniBand": 32}
COUNTERS = (
    "link_downed",
    "symbol_error",
    "excessive_buffer_overrun_errors",
    "local_link_integrity_errors",
    "port_xmit_data",
    "port_rcv_data",
)
# A new InfiniBand VF has the first. ib-sriov-cni leaves the second behind.
NO_GUID, RELEASED_GUID = "0000:0000:0000:0000", "ffff:ffff:ffff:ffff"
GUID = "a088:c203:00ab:cdef"


def put(path, text):
    """Replace a file atomically, as a sysfs attribute changes."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_text(f"{text}\n")
    draft.replace(path)


def block(path):
    """Make every read of the file hang, until it is `put` again."""
    draft = Path(path).with_name(".fifo")
    os.mkfifo(draft)
    draft.replace(path)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


class HostTree:
    def __init__(self, root):
        self.root = Path(root)
        self.sys = self.root / "sys"
        self.nodes = self.root / "dev/infiniband"
        self.nodes.mkdir(parents=True, exist_ok=True)
        (self.nodes / "rdma_cm").touch()
        (self.sys / "class/infiniband").mkdir(parents=True, exist_ok=True)
        self._next_node = 0
        # By PCI address: the root complex and the bridges above a function that is to be added.
        self.above = {}

    def reboot(self, boot_id):
        put(self.root / "proc/sys/kernel/random/boot_id", boot_id)

    # RDMA

    def function(self, pci):
        return self.sys.joinpath("devices", *self.above.get(pci, ["pci0000:00"]), pci)

    def add_function(self, pci, numa=0, vendor="15b3", device="1021", driver="mlx5_core", pf=None):
        folder = self.function(pci)
        put(folder / "vendor", f"0x{vendor}")
        put(folder / "device", f"0x{device}")
        put(folder / "numa_node", numa)
        for attribute, default in (("class", "0x020000"), ("driver_override", "(null)")):
            if not (folder / attribute).exists():
                put(folder / attribute, default)
        # The kernel lists a VF on the bus before it links it to its PF.
        if not (listed := self.sys / "bus/pci/devices" / pci).is_symlink():
            link(listed, folder)
        (self.sys / "bus/pci/drivers" / driver).mkdir(parents=True, exist_ok=True)
        link(folder / "driver", self.sys / "bus/pci/drivers" / driver)
        if pf and not (folder / "physfn").exists():
            index = len(list(self.function(pf).glob("virtfn*")))
            link(folder / "physfn", self.function(pf))
            link(self.function(pf) / f"virtfn{index}", folder)
        return folder

    def netdev(self, name):
        return self.sys / "class/net" / name

    def add_netdev(self, name, device, up=True, **attributes):
        folder = device / "net" / name
        draft = device / f".{name}"
        attributes = {"flags": "0x1003" if up else "0x1002", **attributes}
        for attribute, value in {"operstate": "up" if up else "down", **attributes}.items():
            put(draft / attribute, value)
        (draft / "device").symlink_to(f"../../../{device.name}")
        folder.parent.mkdir(exist_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        link(self.netdev(name), folder)

    def add_bond(self, name, *members):
        self.add_netdev(name, self.sys / "devices/virtual")
        (self.netdev(name) / "device").unlink()
        put(self.netdev(name) / "bonding/slaves", " ".join(members))
        for member in members:
            link(self.netdev(member).resolve() / "master", self.netdev(name).resolve())

    def set_netdev(self, hca, netdev, up):
        """`ip link set`, which a RoCE port follows."""
        put(self.netdev(netdev) / "flags", "0x1003" if up else "0x1002")
        put(self.netdev(netdev) / "operstate", "up" if up else "down")
        self.set_state(hca, "ACTIVE" if up else "DOWN")

    def set_gids(self, hca, *addresses):
        """Each is (netdev, IP address), and takes two entries: RoCE v1, then v2."""
        entries = [(*each, kind) for each in addresses for kind in ("IB/RoCE v1", "RoCE v2")]
        port = self.port(hca)
        for index in range(8):
            attributes = port / f"gid_attrs/ndevs/{index}", port / f"gid_attrs/types/{index}"
            netdev, address, kind = entries[index] if index < len(entries) else ("", "::", "")
            gid = ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")
            for attribute, value in zip(attributes, (netdev, kind), strict=True):
                put(attribute, value)
            put(port / f"gids/{index}", gid.packed.hex(":", 2))

    def add_hca(
        self,
        name,
        pci=None,
        *,
        states=("ACTIVE",),
        netdevs=(),
        link_layer="InfiniBand",
        mad=("umad", "issm"),
        uverbs=None,
        sf=None,
        parent=None,
        guid=GUID,
        up=True,
        **function,
    ):
        """With no `pci` it is virtual, on the netdev `parent`. Returns its uverbs node's path."""
        device = self.sys / "devices/virtual"
        if sf is not None:
            device = self.function(pci) / f"mlx5_core.sf.{sf}"
            put(device / "sfnum", sf)
        elif pci:
            device = self.add_function(pci, **function)
        folder = device / "infiniband" / name
        put(folder / "node_guid", guid)
        put(folder / "node_type", "1: CA")
        for number, state in enumerate(states, 1):
            port = folder / f"ports/{number}"
            put(port / "state", STATES[state])
            put(port / "phys_state", "2: Polling" if state == "DOWN" else "5: LinkUp")
            put(port / "rate", "400 Gb/sec (4X NDR)")
            put(port / "link_layer", link_layer)
            put(port / "pkeys/0", "0xffff")
            for counter in COUNTERS if pci and not function.get("pf") else ():
                put(port / "counters" / counter, 0)
        if pci:
            link(folder / "device", device)
        elif parent:
            put(folder / "parent", parent)
        for netdev in netdevs:
            self.add_netdev(netdev, device, up, type=NETDEV_TYPES.get(link_layer, 0))
        node = self.add_nodes(name, device, mad, uverbs)
        link(self.sys / "class/infiniband" / name, folder)
        return node

    def add_idle_vf(self, name, pci, pf, netdev, link_layer="Ethernet", **more):
        """A VF as `sriov_numvfs` leaves it, and as it waits for its first pod."""
        guid = NO_GUID if link_layer == "InfiniBand" else GUID
        idle = {"states": ["DOWN"], "netdevs": [netdev], "up": False, "guid": guid}
        return self.add_hca(name, pci, pf=pf, device="101e", link_layer=link_layer, **idle | more)

    def add_smi(self, name, pci):
        """ConnectX-8's device for subnet management, which has no uverbs."""
        device = self.function(pci)
        folder = device / "infiniband" / name
        for attribute, value in (("state", STATES["ACTIVE"]), ("link_layer", "InfiniBand")):
            put(folder / "ports/1" / attribute, value)
        link(folder / "device", device)
        self.add_nodes(name, device, ("umad", "issm"), verbs=())
        link(self.sys / "class/infiniband" / name, folder)

    def add_nodes(self, name, device, mad=(), number=None, verbs=("uverbs",)):
        number = self._next_node if number is None else number
        self._next_node = max(self._next_node, number + 1)
        for kind in (*verbs, *mad):
            group = "infiniband_verbs" if kind == "uverbs" else "infiniband_mad"
            put(device / group / f"{kind}{number}/ibdev", name)
            link(self.sys / "class" / group / f"{kind}{number}", device / group / f"{kind}{number}")
            (self.nodes / f"{kind}{number}").touch()
        return f"/dev/infiniband/uverbs{number}"

    def hca(self, name):
        return self.sys / "class/infiniband" / name

    def port(self, name, number=1):
        return self.hca(name) / f"ports/{number}"

    def set_state(self, name, state, port=1):
        physical = "2: Polling" if state == "DOWN" else "5: LinkUp"
        files = [("phys_state", physical), ("state", STATES[state])]
        # A real port changes both at once. Only a port that is not ACTIVE has both read.
        for file, text in reversed(files) if state == "ACTIVE" else files:
            put(self.port(name, port) / file, text)

    def _node_folders(self, name):
        device = self.hca(name).resolve().parents[1]
        found = device.glob("infiniband_*/*/ibdev")
        return [path.parent for path in found if path.read_text().strip() == name]

    def rename_hca(self, old, new):
        folder = self.hca(old).resolve()
        shutil.copytree(folder, folder.with_name(new), symlinks=True)
        nodes = self._node_folders(old)
        link(self.sys / "class/.renamed/hca", folder.with_name(new))
        (self.sys / "class/.renamed/hca").replace(self.hca(old))
        self.hca(old).rename(self.hca(new))
        for node in nodes:
            put(node / "ibdev", new)
        shutil.rmtree(folder)

    def remove_hca(self, name, *, into_pod=False):
        """As unloading its driver does, or moving it into another network namespace."""
        folder, nodes = self.hca(name).resolve(), self._node_folders(name)
        gone = folder.parent if not into_pod and len(os.listdir(folder.parent)) == 1 else folder
        self.hca(name).unlink()
        shutil.rmtree(gone)
        # The classes of the nodes know no network namespaces, so a move leaves them in sight.
        for node in () if into_pod else nodes:
            (self.sys / "class" / node.parent.name / node.name).unlink()
            shutil.rmtree(node)
            (self.nodes / node.name).unlink()

    def remove_netdev(self, name):
        """As moving it into a pod does: the function's `net` folder stays, and looks empty."""
        shutil.rmtree((self.sys / "class/net" / name).resolve())
        (self.sys / "class/net" / name).unlink()

    # CPUs

    def add_cpus(self, count=16, *, threads=2, nodes=2, caches=2):
        """Numbered as on x86: the second threads follow all the first ones. `caches` is in all."""
        self._cores, self._threads = count // threads, threads
        self._node_count, self._caches = nodes, caches
        self._online = set(range(count))
        put(self.sys / "devices/system/cpu/present", cpulist.render(self._online))
        self._write_cpus()

    def set_online(self, cpu, online):
        self._online = self._online | {cpu} if online else self._online - {cpu}
        if not online:
            shutil.rmtree(self.sys / f"devices/system/cpu/cpu{cpu}/topology")
        self._write_cpus()

    def _write_cpus(self):
        system = self.sys / "devices/system"

        def group(cpu, groups):
            return cpu % self._cores * groups // self._cores

        def peers(groups):
            members = {}
            for cpu in self._online:
                members.setdefault(group(cpu, groups), []).append(cpu)
            return {number: cpulist.render(cpus) for number, cpus in members.items()}

        cores, caches = peers(self._cores), peers(self._caches)
        for cpu in self._online:
            folder = system / f"cpu/cpu{cpu}"
            put(folder / "topology/thread_siblings_list", cores[group(cpu, self._cores)])
            put(folder / "cache/index3/level", 3)
            put(folder / "cache/index3/shared_cpu_list", caches[group(cpu, self._caches)])
        for node, cpus in peers(self._node_count).items():
            put(system / f"node/node{node}/cpulist", cpus)
        put(system / "node/has_memory", cpulist.render(range(self._node_count)))
        put(system / "cpu/online", cpulist.render(self._online))
