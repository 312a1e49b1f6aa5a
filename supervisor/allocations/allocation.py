"""An allocation says who was given which IDs, and what they stood for at the time."""

from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from devwarden.proto.devices import Api, Device, Grant, Resource, ResourceId, Sharing, numbered
from devwarden.proto.grouping import grouped

DIGITS = "0123456789"
# Our CDI names start with it.
VENDOR = "devwarden.local"
# The record finds an allocation by its resource, pod UID and container. While the UID is not known,
# the last part lists the IDs.
Key = tuple[str, str, str]


def split_id(device_id: str) -> tuple[str, int | None]:
    """Return the stem and the number of an ID.

    It has a number only if that is spelt as we spell them.
    """
    stem = device_id.rstrip(DIGITS)
    digits = device_id[len(stem) :]
    plain = 0 < len(digits) < 20 and (digits[0] != "0" or digits == "0")
    return stem, int(digits) if plain else None


class Share(Struct, frozen=True, omit_defaults=True):
    """A share is one device's part in an allocation: IDs, hardware, or both.

    This is a stored format.

    In a bundle, and under a delegate, the IDs do not say which hardware a pod has. There the IDs
    and the hardware are separate shares.
    """

    key: str = ""
    # This is the ID or, with `numbered`, the stem that its IDs start with.
    id: str = ""
    numbered: bool = False
    # This was the device's `unit_size` at the time. It is 0 if that is not known.
    size: float = 0.0
    numa: int | None = None
    # No other resource may offer this hardware meanwhile, unless `sharing` allows it.
    hardware: tuple[str, ...] = ()
    sharing: Sharing = "never"
    part_of: str = ""
    # A VF or SF has its PF's key here, so that a drain of the PF waits for the holder.
    parent: str = ""

    @property
    def cards(self) -> set[str]:
        """Return the keys of the hardware whose nodes it is meant to have."""
        return {self.key, self.part_of, *self.hardware} - {""}

    @property
    def has_ids(self) -> bool:
        return self.numbered or bool(self.id)

    def covers(self, device_id: str) -> bool:
        if not self.numbered:
            return device_id == self.id
        stem, number = split_id(device_id)
        return stem == self.id and number is not None


class HeldIds(Struct, frozen=True, dict=True):
    """This class has the IDs of one share, and who holds them."""

    share: Share
    ids: tuple[str, ...]
    # Messages call the holder this, as in "pod ml/train".
    holder: str
    # A kubelet that has restarted in this boot has yet to admit the holder again.
    readmitting: bool = False
    # The holder's grant has come to mean another card.
    misdirected: bool = False
    # It says why the kubelet must reject the holder after a reboot, and is otherwise empty.
    void: str = ""

    @cached_property
    def numbers(self) -> frozenset[int]:
        start = len(self.share.id)
        return frozenset(map(int, [each[start:] for each in self.ids] if start else self.ids))

    @cached_property
    def highest(self) -> int:
        return max(self.numbers, default=-1)


class Allocation(Struct, frozen=True, omit_defaults=True, dict=True):
    """An allocation is what one container holds of one resource. This is a stored format."""

    resource: str
    # They are sorted.
    ids: tuple[str, ...]
    shares: tuple[Share, ...] = ()
    # The kubelet replays this grant for as long as the pod lasts.
    grant: Grant = Grant()
    cdi_names: tuple[str, ...] = ()
    # These come from the kubelet's checkpoint, and are empty until that has the allocation.
    pod_uid: str = ""
    container: str = ""
    # It is "namespace/name", once that is known.
    pod: str = ""
    api: Api = "deviceplugin"
    # It is empty if the resource has never been ours.
    kind: str = ""
    # Its grant did not carry its shares, so they are worked out from the devices that we see.
    inferred: bool = False
    # For an inferred allocation, it has the NUMA node that the kubelet has for each ID.
    numa_nodes: dict[str, int] = {}
    # The holder was last admitted in the boot `boot_id`, by the kubelet `admitted_by`. `listed_by`
    # is the last kubelet whose PodResources API listed these IDs.
    boot_id: str = ""
    admitted_by: str = ""
    listed_by: str = ""
    # If it is a part of a claim, this is that claim's "namespace/name".
    claim: str = ""
    # The runtime looks up a CDI name's nodes as a container starts, and may have found any of these
    # in the boot `started_in`. A running container keeps them when its card gets others.
    started_with: tuple[str, ...] = ()
    started_in: str = ""
    # Its container may have started before those were noted, and the runtime has yet to be asked.
    start_unseen: bool = False
    # It was granted in an earlier boot, and has not been admitted and found right in this one.
    rebooted: bool = False

    @property
    def key(self) -> Key:
        if self.pod_uid:
            return self.resource, self.pod_uid, self.container
        return self.resource, "", ",".join(self.ids)

    @cached_property
    def resource_id(self) -> ResourceId:
        return ResourceId(self.resource, self.api)

    @cached_property
    def id_set(self) -> frozenset[str]:
        return frozenset(self.ids)

    @property
    def holder(self) -> str:
        if self.pod or self.pod_uid:
            return f"pod {self.pod or self.pod_uid}"
        return f"claim {self.claim}" if self.claim else "a recent grant"

    @property
    def hardware(self) -> set[str]:
        return {key for share in self.shares for key in share.hardware}

    @cached_property
    def cards(self) -> set[str]:
        """Return the keys of the hardware that it was meant to have.

        A card that only its nodes point to may have got those nodes since, so the IDs come first.
        """
        shares = [share for share in self.shares if share.hardware]
        by_id = [share for share in shares if share.has_ids]
        return {key for share in by_id or shares for key in share.cards}

    @cached_property
    def fixed_nodes(self) -> set[str]:
        """Return the numbered nodes that the kubelet replays by their paths."""
        return numbered(self.grant.nodes) if self.api == "deviceplugin" else set()

    def is_grant_of(self, entry: "Allocation") -> bool:
        """Return whether it was made from the same grant as this entry of the checkpoint."""
        same = (self.ids, self.grant, self.cdi_names) == (entry.ids, entry.grant, entry.cdi_names)
        return same and {s.key for s in entry.shares} <= {s.key for s in self.shares}

    def in_boot(self, boot_id: str) -> "Allocation":
        """Return it as it is to be read in this boot."""
        nodes = self.started_with if self.started_in == boot_id else ()
        return replace(self, started_with=nodes, rebooted=self.rebooted or self.boot_id != boot_id)

    @cached_property
    def held_ids(self) -> tuple[HeldIds, ...]:
        """An ID that no share explains gets one that says only where the kubelet has it."""
        return tuple(
            HeldIds(share or Share(id=name, numa=self.numa_nodes.get(name)), ids, self.holder)
            for name, share, ids in _ids_by_share(self.ids, self.shares)
        )

    def shares_ids_with(self, other: "Allocation") -> bool:
        # Most allocations of a large pool lie in ranges of their own, which is quick to tell.
        apart = self.ids[-1:] < other.ids[:1] or other.ids[-1:] < self.ids[:1]
        return self.resource == other.resource and not (apart or self.id_set.isdisjoint(other.ids))

    @cached_property
    def encoded(self) -> msgspec.Raw:
        """Return its stored form, which is kept so that a change encodes no other allocation."""
        return msgspec.Raw(msgspec.json.encode(self))

    def with_shares_of(self, other: "Allocation") -> "Allocation":
        """Return it with what another allocation of some of the same IDs knows of them."""
        shares = list(self.shares)
        for share in other.shares:
            ids = list(filter(share.covers, self.ids)) if share.has_ids else []
            if ids and share.numa is None:
                share = replace(share, numa=self.numa_nodes.get(ids[0]))
            if (ids or not share.has_ids) and share not in shares:
                shares.append(share)
        return replace(self, shares=tuple(shares), kind=other.kind)

    def without(self, ids: Collection[str]) -> "Allocation | None":
        """Return what is left once the kubelet has given these IDs out again."""
        left = tuple(device_id for device_id in self.ids if device_id not in ids)
        shares = (s for s in self.shares if not s.has_ids or any(map(s.covers, left)))
        # The grant was for all of its IDs, and would now seem to lead to cards that it lacks.
        rest = replace(self, ids=left, shares=tuple(shares), grant=Grant(), started_with=())
        return rest if left else None


@lru_cache(8)
def _ids_by_share(
    ids: tuple[str, ...], shares: tuple[Share, ...]
) -> list[tuple[str, Share | None, tuple[str, ...]]]:
    """Return each stem or whole ID, with its share and its IDs.

    It is cached because an admission remakes its allocation three times, with the same IDs.
    """
    by_name = {(share.id, share.numbered): share for share in shares if share.has_ids}

    def name_of(device_id: str) -> tuple[str, bool]:
        stem, number = split_id(device_id)
        is_unit = number is not None and (stem, True) in by_name
        return (stem, True) if is_unit and (device_id, False) not in by_name else (device_id, False)

    return [(key[0], by_name.get(key), tuple(own)) for key, own in grouped(ids, name_of).items()]


def id_share(device: Device, hardware: tuple[str, ...]) -> Share:
    ids = device.id, device.units > 0, device.unit_size, device.location.numa
    occupied = hardware, device.sharing, device.part_of, device.location.parent
    return Share(device.key, *ids, *occupied)


def hardware_share(device: Device, size: float = 0.0) -> Share:
    occupied = device.hardware, device.sharing, device.part_of, device.location.parent
    return Share(device.key, "", False, size, None, *occupied)


def bundle_share(resource: Resource) -> Share:
    assert resource.bundle
    return Share(numbered=True, size=resource.bundle.unit_size)


def shares_of(
    resource: Resource, picked: Mapping[str, Device], granted: Mapping[str, Device]
) -> tuple[Share, ...]:
    """`picked` are the devices whose IDs the kubelet gave, `granted` those that the pod gets."""
    if resource.ids_name_devices:
        return tuple(id_share(device, device.hardware) for device in granted.values())
    if not resource.bundle:
        chosen = (hardware_share(device, device.unit_size) for device in granted.values())
        return (*(id_share(device, ()) for device in picked.values()), *chosen)
    # The holders of a pool's units are moved when the pool changes, and so pin no member.
    members = () if resource.bundle.per_device else granted.values()
    return (bundle_share(resource), *map(hardware_share, members))


def nodes_at_start(
    allocation: Allocation, beside: Collection[Allocation], seen: set[str]
) -> tuple[str, ...]:
    """Return those of a container's nodes, `seen`, that it has through the allocation.

    `beside` has all of the container's allocations. Where the start was not seen, a node that none
    of them explains counts if it stands in for one that the container lacks.
    """
    own = set(allocation.started_with)
    found = own & seen
    if allocation.start_unseen:
        explained = {node for each in beside for node in (*each.started_with, *each.fixed_nodes)}
        cards = sum(len(each.cards) for each in beside)
        for stem in {node.rstrip(DIGITS) for node in (own - seen if own else seen)}:
            alike = {node for node in seen if node != stem and node.rstrip(DIGITS) == stem}
            # A container with more than its cards account for is privileged, and has every node.
            if len(alike) <= max(cards, sum(node.rstrip(DIGITS) == stem for node in explained)):
                found |= alike - explained
    return tuple(sorted(found))
