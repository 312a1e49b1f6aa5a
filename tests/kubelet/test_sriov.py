"""An SR-IOV node on the SR-IOV plugin's own config file, with a real kubelet."""

from tests.kit.host import HostTree
from tests.rigs.jail import Jail
from tests.rigs.node import pod

POOL = "mellanox.com/roce"
PF = "0000:3b:00.0"
VFS = ["0000:3b:00.2", "0000:3b:00.3"]
CONFIG_JSON = """{
    "resourceList": [{
        "resourceName": "roce",
        "resourcePrefix": "mellanox.com",
        "selectors": {"vendors": ["15b3"], "pfNames": ["ens1f0"], "isRdma": true}
    }]
}"""


def test_a_pod_starts_on_an_idle_vf_and_the_pool_goes_with_the_pfs_link(jail: Jail):
    host = HostTree(jail.dir / "host")
    host.add_hca("mlx5_0", PF, netdevs=["ens1f0"], link_layer="Ethernet")
    for number, pci in enumerate(VFS):
        host.add_idle_vf(f"mlx5_{number + 2}", pci, PF, f"ens1f0v{number}")
    jail.lend_nodes(host.nodes)
    jail.write("/run/pcidp/config.json", CONFIG_JSON)
    config = '[health]\nrecover_after = 0\n[compat]\nsriov_config = "/run/pcidp/config.json"\n'
    jail.devwarden(config, "--host-root", host.root)
    jail.wait_healthy(POOL, VFS)

    jail.publish(pod("job", "env; ls /dev/infiniband; exec sleep 1d", {POOL: 1}))
    log = jail.wait_for_log("job", "\nuverbs")
    assert f"PCIDEVICE_MELLANOX_COM_ROCE={VFS[0]}\n" in log and "\nuverbs1\n" in log

    host.set_state("mlx5_0", "DOWN")
    jail.wait_healthy(POOL, [])
    host.set_state("mlx5_0", "ACTIVE")
    jail.wait_healthy(POOL, VFS)
    jail.wait_running("job")
