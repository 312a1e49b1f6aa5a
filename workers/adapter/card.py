"""The worker of one physical adapter, whatever its functions are used for."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict, replace

from devwarden.proto.devices import Offer
from devwarden.proto.messages import Host, Report
from devwarden.workers.adapter import pools
from devwarden.workers.adapter.function import Function
from devwarden.workers.net.functions import NetFunctions, NetMemo
from devwarden.workers.net.selection import Selection
from devwarden.workers.rdma.adapter import AdapterSpec, AdapterWorker, Memo
from devwarden.workers.runtime.base import recall


class CardMemo(Memo, frozen=True):
    """Adds the network functions to what the card's next worker must know. It is stored."""

    net: NetMemo = NetMemo()


class CardWorker(AdapterWorker):
    """Serves the card's HCAs first, and then as network functions what those have left."""

    def __init__(self, host: Host, spec: AdapterSpec, memo: Any) -> None:
        super().__init__(host, spec, memo)
        last = recall(memo, CardMemo) or CardMemo()
        self._net = NetFunctions(self.tree, self._kernel, last.net)
        self._selection = Selection()
        self._of_hcas = self._of_card = Report()
        self.reconfigure(spec)

    def reconfigure(self, spec: AdapterSpec) -> None:
        super().reconfigure(spec)
        self._of_hcas = Report()
        self._net.set_card([self.tree.path(pf) for pf in spec.functions if spec.with_net])

    def preview(self) -> tuple[Offer, ...]:
        of_hcas, now = super().preview(), time.monotonic()
        of_net = self._net.preview(self._net_selection(), now, self.host.deadline)
        return pools.joined(of_hcas + of_net)

    def probe(self) -> Report:
        of_hcas, now, net = super().probe(), time.monotonic(), self._net
        if not self.spec.with_net:
            return of_hcas
        if hcas_changed := of_hcas is not self._of_hcas:
            self._of_hcas, self._selection = of_hcas, self._net_selection()
        changed = net.probe(self._selection, now, self.host.deadline, takes_turn=self._is_turn)
        self.due = min(self.due, net.next_change)
        if changed or hcas_changed:
            self._of_card = replace(
                of_hcas,
                offers=pools.joined(of_hcas.offers + net.offers),
                skipped=of_hcas.skipped + net.skipped,
                note=of_hcas.note if self._tracker.known else "",
                memo=CardMemo(**asdict(of_hcas.memo), net=net.memo),
            )
        return self._of_card

    def _net_selection(self) -> Selection:
        hcas = {key: rules[0].table.resource for key, (_, rules) in self._served.items()}
        return Selection(self.spec.rules, self.spec.host_use, hcas, any(self._marks.values()))

    def _known(self) -> Iterator[Function]:
        yield from super()._known()
        yield from self._net.known.values()

    def _on_uevent(self, event: dict[str, str]) -> bool:
        return super()._on_uevent(event) | (self.spec.with_net and self._net.on_uevent(event))

    def _on_netdev(self, ifindex: int) -> bool:
        return super()._on_netdev(ifindex) | self._net.on_netdev(ifindex)

    def _on_lost_events(self) -> None:
        super()._on_lost_events()
        self._net.touch_all()
