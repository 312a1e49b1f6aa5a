"""Races between the record's sources, as events in every order and on a made-up clock."""

from itertools import permutations

import pytest
from msgspec.structs import replace

from devwarden.proto.claims import Choice, ClaimRef, ClaimUser
from devwarden.proto.devices import Grant
from devwarden.supervisor.allocations.allocation import Allocation, Share
from devwarden.supervisor.allocations.claim import Claim, ClaimedDevice
from devwarden.supervisor.allocations.events import (
    Allocated,
    CheckpointRead,
    ClaimPrepared,
    ClaimUnprepared,
    ClaimUsersFound,
    KubeletClaimsRead,
    KubeletSeen,
    PodList,
    PodsListed,
    TimePassed,
)
from devwarden.supervisor.allocations.record import ADMISSION_TIME, GRACE, Allocations

RESOURCE = "a.io/a"
SHARE = Share("card", "card", hardware=("card",))
GRANT = Allocation(RESOURCE, ("card",), (SHARE,), kind="test")
DEVICE = ClaimedDevice(Choice("r", "card"), f"dra:{RESOURCE}", "test", "card", SHARE, Grant())
REF = ClaimRef("ml", "job", "uid-job")
CLAIM = Claim(REF, (DEVICE,), (ClaimUser("ml/job", "job", "main"),), ("job",), "boot")


def checkpoint(*pod_uids):
    entries = (replace(GRANT, pod_uid=uid, container="main", boot_id="boot") for uid in pod_uids)
    return CheckpointRead(list(entries))


def listed(pod, asked):
    return PodsListed(PodList(frozenset({pod}), {RESOURCE: {pod: frozenset({"card"})}}), asked)


def no_pods(asked):
    return PodsListed(PodList(), asked)


def after(*events, record=None, now=0, in_use=()):
    """Apply the events, with a refresh after each."""
    record = record or Allocations((), (), "boot", 0)
    for event in KubeletSeen("first", 0), *events:
        record.apply(event)
        record.apply(TimePassed(now, in_use))
    return record


def holders(record):
    return sorted(each.holder for each in record.everything().values() if each.hardware)


RUNNING = Allocated(GRANT, 1), checkpoint("old"), listed("ml/old", 2)


@pytest.mark.parametrize("order", list(permutations([checkpoint("uid"), listed("ml/job", 2)])))
def test_a_grant_finds_its_pod_whichever_source_comes_first(order):
    (held,) = after(Allocated(GRANT, 1), *order).everything().values()
    assert (held.pod, held.pod_uid, held.hardware) == ("ml/job", "uid", {"card"})


@pytest.mark.parametrize(
    "order", list(permutations([no_pods(3), Allocated(GRANT, 4), checkpoint("new")]))
)
def test_a_card_that_passes_straight_to_another_pod_is_that_pods(order):
    if order.index(checkpoint("new")) < order.index(Allocated(GRANT, 4)):
        order = *order, checkpoint("new")  # The kubelet writes its file after each Allocate.
    assert holders(after(*RUNNING, *order, listed("ml/new", 5))) == ["pod ml/new"]


def test_an_answer_that_is_older_than_a_grant_says_nothing_of_it():
    """If the grant were taken for the former holder's, that pod's end would free the card."""
    record = after(Allocated(GRANT, 5), listed("ml/former", 4), no_pods(6))
    assert holders(record) == ["a recent grant"]
    assert holders(after(listed("ml/new", 7), record=record)) == ["pod ml/new"]
    assert holders(after(no_pods(8), record=record)) == []


def test_a_grant_that_reaches_no_pod_ends_after_the_grace():
    record = after(Allocated(GRANT, 1), no_pods(GRACE))
    assert holders(record) and not holders(after(no_pods(GRACE + 1), record=record))


def test_a_stale_checkpoint_brings_no_ended_pod_back_but_a_listing_does():
    record = after(*RUNNING, no_pods(3), checkpoint("old"))
    assert holders(record) == []
    assert holders(after(listed("ml/old", 4), record=record)) == ["pod ml/old"]


@pytest.mark.parametrize("order", list(permutations([no_pods(3), checkpoint()])))
def test_hardware_stays_held_while_a_container_runs_on_it(order):
    record = after(*RUNNING, *order, in_use={"card"})
    assert holders(record) == ["pod ml/old"] and not record.live()
    assert holders(after(record=record)) == []


@pytest.mark.parametrize("order", list(permutations([no_pods(1000), checkpoint("old")])))
def test_a_restarted_kubelet_ends_nothing_until_it_has_reached_the_api_server(order):
    record = after(*RUNNING, KubeletSeen("second", 10), *order, now=1000)
    assert holders(record) == ["pod ml/old"] and record.readmitting
    record.apply(listed("ml/old", 1001))
    record.apply(TimePassed(1001))
    assert record.due == 1001 + ADMISSION_TIME
    record.apply(TimePassed(record.due))
    assert holders(record) == ["pod ml/old"] and not record.readmitting


def test_the_sources_of_grants_say_nothing_of_a_claim():
    record = after(ClaimPrepared(CLAIM), checkpoint(), no_pods(1000))
    assert holders(record) == ["pod ml/job"] and not record.grants()


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_claim_ends_only_once_all_three_sources_agree(order):
    record, seen = after(ClaimPrepared(CLAIM)), set()
    for step in (("unprepared", "dropped", "pod ended")[number] for number in order):
        assert holders(record) == ["pod ml/job"]
        seen.add(step)
        if step == "unprepared":
            record.apply(ClaimUnprepared(REF.uid))
        theirs = {} if "dropped" in seen else {REF.uid: CLAIM}
        ended = frozenset({"job"} if "pod ended" in seen else ())
        record.apply(KubeletClaimsRead(theirs, frozenset({"job"}), ended))
    assert not (record.claims or record.everything())


def test_users_that_are_found_after_a_claim_has_ended_do_not_bring_it_back():
    record = after(
        ClaimPrepared(CLAIM), KubeletClaimsRead({}), ClaimUsersFound(REF.uid, CLAIM.users)
    )
    assert not record.claims
