"""A device fails at once, and recovers only after it has stayed good for a while."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    """A verdict is what the policy has made of a device's reports so far."""

    # This fault keeps it Unhealthy, though it may have passed already. Without one it is Healthy.
    fault: str = ""
    # It has been Healthy before. A device that is only coming up has nothing to prove.
    proven: bool = False
    # It will be Healthy again at this time, if it stays good.
    recovers_at: float | None = None

    @property
    def reason(self) -> str:
        return self.fault if self.recovers_at is None else f"recovering from: {self.fault}"


_GOOD = Verdict(proven=True)


def judge(last: Verdict, fault: str, now: float, recover_after: float) -> Verdict:
    if fault:
        return Verdict(fault, last.proven)
    if last.fault and last.proven:
        due = now + recover_after if last.recovers_at is None else last.recovers_at
        if now < due:
            return Verdict(last.fault, True, due)
    return _GOOD
