"""Host trees with GPUs and HCAs under PCIe switches, and a judge of alignment that knows them."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations, count
from xml.etree import ElementTree

from tests.kit.host import link, put
from tests.kit.nvml import NvidiaDriver

GPU, HCA, CPU = "nvidia.com/gpu", "tencent.com/rdma", "cmss.cn/exclusive"


def switches_xml(per_node=4, gpus=1, hcas=1, nodes=2):
    """NCCL's topology file for a regular machine, with so many GPUs and HCAs to a switch."""
    buses = count(0x10)

    def pci(kind, inner=""):
        return f'<pci busid="0000:{next(buses):02x}:00.0" class="{kind}">{inner}</pci>\n'

    def switch():
        kinds = ["0x030200"] * gpus + ["0x020700"] * hcas
        return pci("0x060400", "\n" + "".join(map(pci, kinds)))

    cpus = (
        f'<cpu numaid="{n}">\n{"".join(switch() for _ in range(per_node))}</cpu>\n'
        for n in range(nodes)
    )
    return f'<system version="1">\n{"".join(cpus)}</system>\n'


@dataclass(frozen=True)
class Spot:
    numa: int
    # The outermost one.
    switch: str | None = None


class Machine:
    """Builds what a topology file describes. With `hidden`, sysfs is as flat as a cloud VM's."""

    def __init__(self, folder, host, xml, *, hidden=False, cpus=96, vfs=0, bridged=False):
        self.host, self.file = host, folder / "topology.xml"
        self.driver = NvidiaDriver(folder / "nvml", host.root)
        # By resource and ID.
        self.spots = {GPU: {}, HCA: {}, CPU: {}}
        self._hidden, self._vfs, self._bridges = hidden, vfs, count(1)
        put(self.file, xml)
        nodes = ElementTree.fromstring(xml).findall("cpu")
        for node in nodes:
            for top in node.findall("pci"):
                above = f"pci0000:{len(self.spots[GPU]):02x}", self._bridge()
                self._add(top, above, Spot(int(node.get("numaid")), top.get("busid")))
        for number in range(0, len(self.driver.cards) * bridged, 2):
            self.driver.cards[number].bridge(self.driver.cards[number + 1])
        host.add_cpus(cpus, nodes=len(nodes), caches=len(nodes))
        # The first core of each node is left to the system.
        cores = cpus // 2 // len(nodes)
        for cpu in (cpu for cpu in range(cpus) if cpu % cores):
            self.spots[CPU][str(cpu)] = Spot(cpu // cores % len(nodes))
        pools = f"default: {{cpus: 0}}, exclusive: {{cpus: '{','.join(self.spots[CPU])}'}}"
        put(folder / "pools.yaml", f"pools: {{{pools}}}")
        self.config = f'[[rdma]]\n[nvidia]\n[cpu]\npool_files = "{folder}/pools.yaml"\n[node]\n'
        self.config += f'topology_file = "{self.file}"\n' if hidden else ""

    @property
    def gpus(self):
        return list(self.spots[GPU])

    def _bridge(self):
        return f"0001:{next(self._bridges):02x}:01.0"

    def _add(self, element, above, spot):
        address, host = element.get("busid"), self.host
        if children := element.findall("pci"):
            for child in children:
                self._add(child, (*above, address, self._bridge()), spot)
            return
        host.above[address] = ["pci0000:00"] if self._hidden else above
        numa = -1 if self._hidden else spot.numa
        if element.get("class").startswith("0x02"):
            name = f"mlx5_{sum(each.startswith('mlx5') for each in self.spots[HCA])}"
            host.add_hca(name, address, numa=numa)
            self.spots[HCA][name] = spot
            for n in range(self._vfs):
                vf = f"{0x100 + n:04x}{address[4:]}"
                host.above[vf] = host.above[address]
                host.add_hca(f"vf{n}_{name}", vf, pf=address, numa=numa)
                self.spots[HCA][f"vf{n}_{name}"] = spot
        else:
            host.function(address).mkdir(parents=True)
            link(host.sys / "bus/pci/devices" / address, host.function(address))
            self.spots[GPU][self.driver.add(address=address, numa=numa).uuid] = spot

    def nodes(self, given):
        return {self.spots[resource][i].numa for resource, ids in given.items() for i in ids}

    def fewest_nodes(self, wanted):
        def needed(resource):
            sizes = sorted(Counter(s.numa for s in self.spots[resource].values()).values())
            return next(n for n in count(1) if sum(sizes[-n:]) >= wanted[resource])

        return max(map(needed, wanted))

    def is_aligned(self, given):
        """Each GPU has an HCA under its own switch, and all lie on the fewest NUMA nodes."""
        gpus, hcas = ({self.spots[r][i].switch for i in given.get(r, ())} for r in (GPU, HCA))
        fewest = self.fewest_nodes({resource: len(ids) for resource, ids in given.items()})
        return (not hcas or gpus <= hcas) and len(self.nodes(given)) == fewest

    def has_aligned_set(self, free, wanted):
        """By trying every set of free GPUs."""
        every_node = {spot.numa for spot in self.spots[CPU].values()}
        for nodes in combinations(every_node, self.fewest_nodes(wanted)):
            here = {r: [s for i in free[r] if (s := self.spots[r][i]).numa in nodes] for r in free}
            if all(len(here[resource]) >= wanted[resource] for resource in wanted):
                for gpus in combinations(here[GPU], wanted[GPU]):
                    if len(set(gpus)) <= wanted[HCA] and set(gpus) <= set(here[HCA]):
                        return True
        return False
