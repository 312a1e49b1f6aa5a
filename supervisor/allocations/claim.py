"""This module describes a claim's devices, its users, and what each user holds."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct, field
from msgspec.structs import replace

from devwarden.proto.claims import Choice, ClaimRef, ClaimUser
from devwarden.proto.devices import Device, Grant, Join, Resource, ResourceId, numbered
from devwarden.proto.grouping import grouped
from devwarden.supervisor.allocations import grants
from devwarden.supervisor.allocations.allocation import Allocation, Key, Share, id_share


class ClaimedDevice(Struct, frozen=True, omit_defaults=True):
    """This is one device of a claim, as it was when it was given. This is a stored format.

    Each CPU of an amount or a block is one, and all of those have the same choice.
    """

    choice: Choice
    stored_resource: str = field(name="resource")
    kind: str
    # An operator calls the device this.
    name: str
    share: Share
    grant: Grant
    joins: dict[str, Join] = {}
    # The grant is that of an earlier boot, or of a card that has gone. It may lead to another card.
    stale: bool = False
    # Its card had these nodes earlier in this boot, and a running container may still have them.
    former_nodes: tuple[str, ...] = ()
    # It had this driver when it was given.
    driver: str = ""
    # If the grant has no numbered nodes, NVIDIA's toolkit may still give a container these.
    own_nodes: tuple[str, ...] = ()

    @property
    def nodes(self) -> set[str]:
        """Return the numbered nodes that a container may get if it starts now."""
        return numbered(self.grant.nodes) or set(self.own_nodes)

    @property
    def resource(self) -> ResourceId:
        return ResourceId.parse(self.stored_resource)


class Claim(Struct, frozen=True, omit_defaults=True, dict=True):
    """The kubelet has this claim, or a pod still runs on it. This is a stored format."""

    ref: ClaimRef
    # They are empty until it is prepared.
    devices: tuple[ClaimedDevice, ...] = ()
    users: tuple[ClaimUser, ...] = ()
    # The kubelet has the claim for these pods.
    pod_uids: tuple[str, ...] = ()
    # It was last prepared in this boot.
    boot_id: str = ""
    # The kubelet has asked us to unprepare it. That alone does not end it: see claim_lifetime.py.
    unprepared: bool = False

    @property
    def held(self) -> list[ClaimedDevice]:
        """Return the devices that it holds, which are not those that it has with admin access."""
        return [device for device in self.devices if not device.choice.admin]

    @cached_property
    def grant(self) -> Grant:
        """Return what a container receives if it has the whole claim."""
        return joined(self.devices)

    @cached_property
    def request_grants(self) -> dict[str, Grant]:
        """Return, for each request, what a container receives if it has only that one."""
        by_request = grouped(self.devices, lambda device: device.choice.request)
        return {request: joined(own) for request, own in by_request.items()}

    @property
    def undecided_pods(self) -> set[str]:
        """Return the pods of which it is not known which containers have its devices."""
        known = {user.pod_uid for user in self.users}
        return set(self.pod_uids) - known if self.devices else set()

    def repeats(self, earlier: "Claim | None") -> bool:
        """Return whether `earlier` is still prepared, and has the same devices."""
        had = earlier.devices if earlier and not earlier.unprepared else ()
        return [(d.choice, d.share) for d in had] == [(d.choice, d.share) for d in self.devices]

    def in_boot(self, boot_id: str) -> "Claim":
        """Return it as it is to be read in this boot."""
        stale = tuple(replace(d, stale=True, former_nodes=(), own_nodes=()) for d in self.devices)
        return self if self.boot_id == boot_id else replace(self, devices=stale)

    def with_devices(self, devices: Iterable[ClaimedDevice], boot_id: str) -> "Claim":
        """Return it with newer grants for its devices, and a note of the nodes that they lose."""
        renewed = []
        for old, new in zip(self.devices, devices, strict=True):
            had = old.nodes if self.boot_id == boot_id else set()
            former = had.union(old.former_nodes) - new.nodes
            renewed.append(replace(new, former_nodes=tuple(sorted(former))))
        return replace(self, devices=tuple(renewed))

    def with_only_nodes(self, by_pod: Mapping[str, Mapping[str, Collection[str]]]) -> "Claim":
        """Return it with only the former nodes that a device's own containers still have.

        `by_pod` has the nodes of all its pods, by UID and container name.
        """
        devices = []
        for device in self.devices:
            users = [user for user in self.users if given_to(user, [device])]
            lists = [by_pod.get(user.pod_uid, {}).get(user.container, ()) for user in users]
            unknown = self.undecided_pods if users else self.pod_uids
            seen = set[str]().union(*lists, *(n for pod in unknown for n in by_pod[pod].values()))
            # The runtime shows the nodes that came through CDI, but not those that a hook added.
            is_shown = numbered(device.grant.nodes) or (device.grant.cdi and self.grant.cdi)
            former = tuple(node for node in device.former_nodes if node in seen or not is_shown)
            devices.append(replace(device, former_nodes=former))
        return replace(self, devices=tuple(devices))

    def for_pods(self, pod_uids: Collection[str]) -> "Claim":
        users = tuple(user for user in self.users if user.pod_uid in pod_uids)
        return replace(self, users=users, pod_uids=tuple(sorted(pod_uids)))

    def with_users(self, users: Iterable[ClaimUser]) -> "Claim":
        """Return it with those of the users whose pods were undecided."""
        new = (user for user in users if user.pod_uid in self.undecided_pods)
        return replace(self, users=(*self.users, *new))

    def allocations(self, boot_id: str) -> dict[Key, Allocation]:
        """Return one for each container and resource. The pods hold what no container asks for."""
        held, found = self.held, list[Allocation]()
        for user in self.users:
            found += self._allocations(user, given_to(user, held), boot_id)
        taken = {each.choice for user in self.users for each in given_to(user, held)}
        rest = [each for each in held if each.choice not in taken]
        for uid, pod in ({user.pod_uid: user.pod for user in self.users} or {"": ""}).items():
            found += self._allocations(ClaimUser(pod, uid), rest, boot_id)
        return {(a.resource, a.pod_uid, f"{a.container}/{self.ref.uid}"): a for a in found}

    def _allocations(
        self, user: ClaimUser, devices: Iterable[ClaimedDevice], boot_id: str
    ) -> Iterator[Allocation]:
        for resource, own in grouped(devices, lambda device: device.resource).items():
            nodes = {n for each in own for n in (*each.nodes, *each.former_nodes)}
            yield Allocation(
                resource.name,
                tuple(sorted(d.choice.device if d.share.numbered else d.share.id for d in own)),
                tuple(dict.fromkeys(each.share for each in own)),
                joined(own),
                pod_uid=user.pod_uid,
                container=user.container,
                pod=user.pod,
                api="dra",
                kind=own[0].kind,
                claim=str(self.ref),
                # No container runs on a claim until it has been prepared in this boot.
                started_with=tuple(sorted(nodes)) if self.boot_id == boot_id else (),
            )


def by_choice(devices: Iterable[ClaimedDevice]) -> dict[Choice, list[ClaimedDevice]]:
    return grouped(devices, lambda device: device.choice)


def given_to(user: ClaimUser, devices: Iterable[ClaimedDevice]) -> list[ClaimedDevice]:
    asked = (each for each in devices if each.choice.request in user.requests or not user.requests)
    return list(asked) if user.container else []


def joined(devices: Iterable[ClaimedDevice]) -> Grant:
    """Return what a container receives if it has all these devices."""
    devices = list(devices)
    joins = {name: how for each in devices for name, how in each.joins.items()}
    by_resource = grouped(devices, lambda each: each.resource).values()
    # Each resource is joined first, since a variable that all HCAs must agree on is not a GPU's to
    # give.
    each_resource = [grants.join(((d.name, d.grant, 1) for d in own), joins) for own in by_resource]
    return grants.join_resources(each_resource, joins)


def claimed(choice: Choice, resource: Resource, device: Device) -> ClaimedDevice:
    share = id_share(device, device.hardware)
    parts = device.kind_in(resource), device.name, share, device.grant, resource.joins
    own = () if numbered(device.grant.nodes) else device.own_nodes
    driver = device.attributes.driver
    return ClaimedDevice(choice, str(resource.id), *parts, driver=driver, own_nodes=own)
