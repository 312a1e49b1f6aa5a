"""The rules for a degraded card, judged from its readings, its neighbours' and a clock."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from devwarden.proto.facts import GpuCard
from devwarden.proto.settings import GpuRules
from devwarden.workers.gpu.nvidia.vitals import Fabric, Vitals
from devwarden.workers.host import counters
from devwarden.workers.runtime.health import HealthFinding

_NOT_STARTED, _IN_PROGRESS, _COMPLETED = 1, 2, 3
_UNHEALTHY, _LIMITED = 2, 3
_DRAIN_P2P, _RECOVER_IMEX = 3, 5
_LOOK_AT_FABRIC = "see the log of nvidia-fabricmanager"
_CHECK_LINK_ERRORS = "see `nvidia-smi nvlink -e`, and reseat it"
_CHECK_LINKS = "see `nvidia-smi nvlink -s`, and reset it"


def of_fabric(fabric: Fabric, rules: GpuRules) -> Iterator[HealthFinding]:
    def holds(shift: int) -> bool:
        return fabric.mask >> shift & 3 == 1

    action = rules.fabric.action
    if fabric.state in (_NOT_STARTED, _IN_PROGRESS):
        yield HealthFinding(action, "the NVLink fabric is not ready; start nvidia-fabricmanager")
    elif fabric.state != _COMPLETED:
        return
    elif fabric.status:
        yield HealthFinding(action, f"it could not join the NVLink fabric; {_LOOK_AT_FABRIC}")
    elif fabric.summary == _UNHEALTHY or (not fabric.summary and holds(4)):
        yield HealthFinding(action, f"the NVLink fabric is unhealthy; {_LOOK_AT_FABRIC}")
    elif action != "off" and (fabric.summary == _LIMITED or holds(0)):
        limited = "the NVLink fabric has less than its full bandwidth"
        yield HealthFinding("warn", f"{limited}; {_LOOK_AT_FABRIC}")


def of_recovery_action(action: int | None, rules: GpuRules) -> Iterator[HealthFinding]:
    if action == _DRAIN_P2P:
        wrong = "the driver asks for peer-to-peer traffic to be drained; end its multi-GPU jobs"
        yield HealthFinding(rules.drain_p2p.action, wrong)
    elif action == _RECOVER_IMEX:
        wrong = "the driver asks for its IMEX domain to be recovered"
        yield HealthFinding(rules.drain_p2p.action, wrong)


def links_of_peers(own: GpuCard, others: Sequence[GpuCard], addresses: Collection[str]) -> int:
    """Return how many NVLinks comparable cards of this model have, or 0 if there are none."""
    gpus = {"", *addresses, *(card.address for card in (own, *others))}
    alike = [card for card in others if card.model == own.model and card.links is not None]
    # A PCIe card without a bridge has no links, even beside bridged ones. Behind an NVSwitch, every
    # card has some.
    linked = [
        links for card in alike if (links := card.links) and (own.links or gpus.isdisjoint(links))
    ]
    counts = sorted(map(len, linked))
    return counts[(len(counts) - 1) // 2] if counts else 0


class CardHistory:
    def __init__(self, links: Mapping[int, str], short: bool = False) -> None:
        # This has every link that has been up, as in `Vitals`. It is stored in the card's memo.
        self.links = dict(links)
        self.expected_links = 0
        # This counts the readings in a row that have found links down.
        self.readings_with_links_down = int(short)
        self._slowed_since: float | None = None
        self._errors: counters.Tally | None = None
        self._counted: set[int] = set()

    def judge(
        self, now: float, vitals: Vitals, of_peers: int, away: Collection[str], rules: GpuRules
    ) -> Iterator[HealthFinding]:
        """Yield findings. `away` lists drained or MIG cards, to which links may be down."""
        yield from self._links(vitals, of_peers, away, rules)
        if vitals.sram_worn:
            worn = "its SRAM ECC errors are past the threshold; replace it"
            yield HealthFinding(rules.sram_ecc.action, worn)
        if vitals.remap_failed:
            yield HealthFinding("fail", "a bad memory row could not be remapped; replace the card")
        if vitals.remap_pending:
            yield HealthFinding("warn", "a memory row will be remapped at the next reset")
        rule = counters.Threshold(rules.nvlink_errors.rise, rules.nvlink_errors.window)
        # The sum is over the links that are up, so it also jumps when one returns.
        last = self._errors if vitals.links.keys() == self._counted else None
        self._errors = counters.tally(last, vitals.link_errors, rule, now)
        self._counted = set(vitals.links)
        if counters.tripped_until(self._errors, rule) > now:
            rose = f"NVLink errors rose by {rule.rise} or more within {rule.window:g} s"
            yield HealthFinding(rules.nvlink_errors.action, f"{rose}; {_CHECK_LINK_ERRORS}")
        yield from self._slowdown(now, vitals, rules)
        if 0 < vitals.width < (expected := rules.pcie_width.expected or vitals.max_width):
            narrow = f"its PCIe link has {vitals.width} lanes, not {expected}; reseat it"
            yield HealthFinding(rules.pcie_width.action, narrow)
        if vitals.ecc_off:
            off = "ECC is off; run `nvidia-smi -e 1`, then reset it"
            yield HealthFinding(rules.ecc_off.action, off)

    def _links(
        self, vitals: Vitals, of_peers: int, away: Collection[str], rules: GpuRules
    ) -> Iterator[HealthFinding]:
        self.links |= vitals.links
        self.expected_links = max(len(self.links), of_peers)
        expected_down = sum(peer in away for n, peer in self.links.items() if n not in vitals.links)
        down = self.expected_links - len(vitals.links) - expected_down
        # Cards that come up together train their links one after another, so it takes two looks.
        self.readings_with_links_down = self.readings_with_links_down + 1 if down > 0 else 0
        if self.readings_with_links_down > 1:
            wrong = f"{down} of its {self.expected_links} NVLinks are down"
            yield HealthFinding(rules.nvlink_down.action, f"{wrong}; {_CHECK_LINKS}")

    def _slowdown(self, now: float, vitals: Vitals, rules: GpuRules) -> Iterator[HealthFinding]:
        if not (vitals.too_hot or vitals.power_brake):
            self._slowed_since = None
            return
        self._slowed_since = now if self._slowed_since is None else self._slowed_since
        if now >= self._slowed_since + rules.slowdown.lasting:
            why = (
                "heat; check its cooling" if vitals.too_hot else "the power brake; check its supply"
            )
            yield HealthFinding(rules.slowdown.action, f"its hardware is slowed down by {why}")
