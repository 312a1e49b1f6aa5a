"""The keeper of claims, while the kubelet's record changes under it."""

import asyncio
from queue import SimpleQueue

from devwarden.proto.claims import Choice, ClaimRef, ClaimUser, state_path
from devwarden.proto.devices import Grant
from devwarden.proto.settings import Cdi, NodeInfo, Paths, Settings
from devwarden.supervisor.inventory.allocation import Share
from devwarden.supervisor.inventory.allocations import Allocations
from devwarden.supervisor.inventory.claim import Claim, ClaimedDevice
from devwarden.supervisor.kubelet.dra import kubelet_state
from devwarden.supervisor.kubelet.dra.keeper import ClaimKeeper
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import StateFile
from tests.kit import dra
from tests.kit.host import put

DEVICE = ClaimedDevice(Choice("r", "card"), "a.io/a", "test", "card", Share("card"), Grant())
USER = ClaimUser("default/job", "job", "main")
CLAIM = Claim(ClaimRef("default", "job", "uid-job"), (DEVICE,), (USER,), ("job",), "boot")


def test_a_reading_of_the_kubelets_claims_from_before_a_prepare_is_discarded(tmp_path, monkeypatch):
    root, read = tmp_path / "kubelet", kubelet_state.read
    record, may_return = Allocations((), "boot", 0), SimpleQueue()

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
        paths = Paths(state_dir=str(tmp_path / "state"), run_dir=str(tmp_path / "run"))
        file = StateFile(paths, "claims.json", list[Claim], Problems())
        keeper = ClaimKeeper(record, file, Problems(), fetch=None, refresh=lambda: None)
        cdi = Cdi(dir=str(tmp_path / "cdi"))
        keeper.configure(Settings(node=NodeInfo(kubelet_root=str(root)), cdi=cdi))
        monkeypatch.setattr(kubelet_state, "read", slow_read)
        kubelet_writes()
        try:
            assert (await has_read.get()).claims == {}
            (root / "pods/job").mkdir(parents=True)
            kubelet_writes(job=(["job"], ()))
            await keeper.add(CLAIM)
            may_return.put(None)
            # The keeper starts its next reading only once it has dealt with the first.
            await has_read.get()
            assert record.claims == {"uid-job": CLAIM}
        finally:
            may_return.put(None)

    asyncio.run(run())
