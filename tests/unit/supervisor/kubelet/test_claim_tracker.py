"""The tracker of claims, while the kubelet's record changes under it."""

import asyncio
from queue import SimpleQueue

from devwarden.proto.claims import state_path
from devwarden.supervisor.allocations.events import ClaimPrepared
from devwarden.supervisor.allocations.record import Allocations
from devwarden.supervisor.kubelet.dra import kubelet_state
from devwarden.supervisor.kubelet.dra.tracker import ClaimTracker
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.schedule import Schedule
from tests.kit import dra
from tests.kit.host import put
from tests.unit.supervisor.allocations.test_event_orders import CLAIM


def test_a_reading_of_the_kubelets_claims_from_before_a_prepare_is_discarded(tmp_path, monkeypatch):
    root, read = tmp_path / "kubelet", kubelet_state.read
    record, may_return = Allocations((), (), "boot", 0), SimpleQueue()

    def kubelet_writes(**claims):
        put(state_path(str(root)), dra.kubelet_state(claims))

    async def run():
        loop, has_read = asyncio.get_running_loop(), asyncio.Queue()

        def slow_read(kubelet_root):
            reading = read(kubelet_root)
            loop.call_soon_threadsafe(has_read.put_nowait, reading)
            may_return.get()
            return reading

        kubelet_writes()
        tracker = ClaimTracker(record, None, Problems(), Schedule())
        tracker.configure(str(root))
        monkeypatch.setattr(kubelet_state, "read", slow_read)
        tracker.read_soon()
        try:
            claims, _ = await has_read.get()
            assert claims.content == {}
            (root / "pods/job").mkdir(parents=True)
            kubelet_writes(job=(["job"], ()))
            record.apply(ClaimPrepared(CLAIM))
            may_return.put(None)
            # The tracker starts its next reading only once it has dealt with the first.
            await has_read.get()
            assert record.claims == {CLAIM.ref.uid: CLAIM}
        finally:
            may_return.put(None)

    asyncio.run(run())
