"""The resource, IDs, nodes and variables that a rule gives to an HCA."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from devwarden.proto.devices import (
    Bundle,
    Device,
    DeviceNode,
    Grant,
    Join,
    Marker,
    Naming,
    Offer,
    ResetScope,
    Resource,
    Scale,
    Sharing,
    Skipped,
    env_name,
)
from devwarden.proto.kinds.rdma import KIND
from devwarden.workers.adapter import pools
from devwarden.workers.adapter.rules import Rule
from devwarden.workers.host import sysfs
from devwarden.workers.rdma import gids
from devwarden.workers.rdma.condition import Condition
from devwarden.workers.rdma.hca import RDMA_CM, Hca

_MODULES = {RDMA_CM: "rdma_ucm", **pools.VHOST_MODULES}
_GID_VARIABLES = ("NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX")
_LIBRARY_JOINS: dict[str, Join] = {**dict.fromkeys(_GID_VARIABLES, "same"), "NCCL_IB_HCA": "exact"}
# The two plugins' files apply side by side, as the plugins would.
_SHARING: dict[str, Sharing] = {"own": "never", "sriov": "with_bundles", "shared": "bundle"}
# This matches the names that drivers give, such as mlx5_0, mlx5_bond_0, bnxt_re0 and irdma0. It
# does not match udev's, such as ibp59s0, or a site's, such as rdma0 and roce_rail0.
_KERNEL_NAME = re.compile(
    r"(mlx[45]|cxgb[34]|efa|erdma|hfi1|hns|ionic|manae?|usnic)_(bond_)?\d+"
    r"|(bn(xt|g)_re(_bond)?|i40iw|irdma|mthca|ocrdma|qedr|qib|rxe|siw|vmw_pvrdma)\d+"
)
_NETDEV_DOWN = "its netdev is down"
_UNNAMED = "it is in a pod, and its name cannot be read until it is back"


def _common_nodes(rule: Rule) -> tuple[str, ...]:
    """Return the device nodes that are granted with every HCA of a rule."""
    return (RDMA_CM, *pools.vhost_nodes(rule))


def missing_nodes(tree: sysfs.Tree, rules: Iterable[Rule]) -> set[str]:
    wanted = {node for rule in rules for node in _common_nodes(rule)}
    return {node for node in wanted if not tree.exists(node)}


def resource(rule: Rule) -> Resource:
    table = rule.table
    plain = Resource(table.resource, KIND.name, "spread", role="hca")
    if rule.style == "shared":
        bundle = Bundle(rule.units, needs_all=rule.needs_all)
        scale = Scale("rdmaHcaMax", rule.units)
        return replace(plain, placement="none", bundle=bundle, scale=scale)
    if rule.style == "sriov":
        return pools.resource(rule)
    joins = _LIBRARY_JOINS if table.library_env else {}
    return replace(plain, joins=joins, scale=Scale("slots", table.slots), expected=table.expected)


def _roce_netdevs(hca: Hca) -> tuple[str, ...]:
    """Return the netdevs that carry a RoCE HCA's addresses."""
    return (hca.bonds or hca.netdevs) if hca.ethernet else ()


def _env(
    rule: Rule, hca: Hca, nodes: dict[str, tuple[str, ...]], ports: tuple[int, ...]
) -> dict[str, str]:
    if rule.style == "shared":
        return {}
    if rule.style == "sriov":
        rdma = {kind: paths[-1] for kind, paths in nodes.items() if paths} | {"rdma_dev": hca.name}
        return pools.env(rule, hca, {"rdma": rdma})
    suffix = env_name(rule.table.resource)
    env = {f"RDMA_HCAS_{suffix}": hca.name}
    if own := _roce_netdevs(hca):
        env[f"RDMA_NETDEVS_{suffix}"] = ",".join(own)
    if rule.table.library_env:
        env["NCCL_IB_HCA"] = hca.name
        env["UCX_NET_DEVICES"] = ",".join(f"{hca.name}:{port}" for port in ports)
        # A CNI moves a VF's netdev into the pod after Allocate, and the GIDs are made anew there.
        # Pods that share a port mostly have a macvlan each, whose GID has an index of its own.
        wanted = rule.table.slots == 1 if rule.table.gid_index is None else rule.table.gid_index
        is_hosts = wanted and not hca.is_vf_or_sf
        index = gids.common_index(hca.gids or (), ports, own) if is_hosts else None
        env |= {} if index is None else dict.fromkeys(_GID_VARIABLES, str(index))
    return env


def _roce_warnings(rule: Rule, hca: Hca, ports: tuple[int, ...]) -> list[str]:
    if hca.gids is None or rule.style == "sriov":
        return []  # A pod brings the address for a device of an SR-IOV pool.
    fix = f"give {' or '.join(_roce_netdevs(hca))} an IP address"
    routable = {gid.port for gid in hca.gids if gid.routable}
    return [f"port {p} has no routable RoCE v2 GID: {fix}" for p in ports if p not in routable]


def _roce_details(hca: Hca) -> dict[str, str]:
    several = len(hca.ports) > 1
    listed = (f"port {gid.port} index {gid}" if several else str(gid) for gid in hca.gids or ())
    details = {"netdev": " ".join(_roce_netdevs(hca)), "roce_v2_gids": ", ".join(listed)}
    return {name: text for name, text in details.items() if text}


def _markers(hca: Hca) -> tuple[Marker, ...]:
    """Return the texts by which a stored grant shows that it includes this HCA.

    Only the shared plugin grants nodes as "rwm", and only our own tables give the HCA's name.
    """
    texts: dict[str, Sharing] = {f"={hca.key}": "with_bundles", f"={hca.name}": "never"}
    if hca.role == "sf":
        texts[f"={hca.bus_id}"] = "with_bundles"
    if hca.uverbs:
        texts |= {f"{hca.uverbs} rw": "with_bundles", f"{hca.uverbs} rwm": "bundle"}
    return tuple(Marker(text, hca.key, sharing) for text, sharing in texts.items())


def _naming(hca: Hca) -> Naming:
    provisional = hca.unnamed or bool(_KERNEL_NAME.fullmatch(hca.name))
    return Naming(hca.named_netdevs, "NCCL_IB_HCA", provisional, hca.cni_id)


def skipped(hca: Hca, reason: str) -> Skipped:
    found = hca.name, hca.key, reason, False, hca.pci, hca.nodes
    return Skipped(*found, parent=hca.parent, naming=_naming(hca))


def _device(
    rule: Rule, hca: Hca, condition: Condition, missing: Collection[str], dma_path: tuple[str, ...]
) -> Device:
    table = rule.table
    nodes = {
        "uverbs": (hca.uverbs,) if hca.uverbs and condition.has_node else (),
        "umad": hca.umads if table.umad else (),
        "issm": hca.issms if table.issm else (),
        "rdma_cm": () if RDMA_CM in missing else (RDMA_CM,),
    }
    paths = [path for paths in nodes.values() for path in paths]
    paths += [path for path in pools.vhost_nodes(rule) if path not in missing]
    lacks = [
        f"{node} does not exist: modprobe {_MODULES[node]}"
        for node in _common_nodes(rule)
        if node in missing
    ]
    faults = [condition.fault]
    if condition.idle and not hca.is_vf_or_sf and rule.style != "sriov":
        # The HCA is in an SR-IOV pool too, and only there does a CNI bring its netdev up.
        faults.append(_NETDEV_DOWN)
    warnings = [*condition.warnings, *_roce_warnings(rule, hca, condition.ports)]
    if rule.style == "own":
        # The HCA's name is its ID, and a pod holds it under the real name, which is unknown.
        faults += [_UNNAMED] if hca.unnamed else []
        warnings += lacks
    else:
        # The other plugins' pods count on these nodes, and a grant is replayed for a pod's life.
        faults += lacks
    permissions = "rwm" if rule.style == "shared" else "rw"
    device_id = hca.bus_id if rule.style == "sriov" else hca.name
    fault = next(filter(None, faults), "")
    return Device(
        name=hca.name,
        key=hca.key,
        id=f"{device_id}::" if table.slots > 1 else device_id,
        units=table.slots if table.slots > 1 else 0,
        fault=fault,
        remedy=condition.remedy if condition.fault else "inspect",
        useless=bool(condition.fault) and condition.useless,
        set_aside=fault == _UNNAMED,
        unplugged=condition.unplugged or fault == _NETDEV_DOWN,
        warnings=tuple(warnings),
        location=replace(hca.location(with_numa=rule.topology), dma_path=dma_path),
        attributes=hca.attributes(condition.rate),
        hardware=(hca.key,),
        sharing=_SHARING[rule.style],
        markers=_markers(hca),
        grant=Grant(
            nodes=tuple(DeviceNode(path, permissions) for path in paths),
            env=_env(rule, hca, nodes, condition.ports or hca.ports),
        ),
        own_nodes=hca.nodes,
        naming=_naming(hca),
        reset=ResetScope(hca.pf_pci, serial=hca.pf_serial) if hca.device else ResetScope(),
        details=condition.details | _roce_details(hca),
    )


def offers(
    served: Iterable[tuple[Hca, Sequence[Rule], Condition]],
    missing: Collection[str],
    dma_paths: Mapping[str, tuple[str, ...]],
) -> tuple[Offer, ...]:
    """Group the HCAs' devices into one offer per resource. `missing` is from `missing_nodes`."""
    return pools.joined(
        Offer(resource(rule), (_device(rule, hca, found, missing, dma_paths.get(hca.pf_pci, ())),))
        for hca, rules, found in served
        for rule in rules
    )
