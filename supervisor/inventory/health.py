"""A device fails at once, and recovers only after it has stayed good for a while."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    """A verdict is what the policy has made of a device's reports so far."""

    # This fault keeps it Unhealthy, though it may have passed already. Without one it is Healthy.
    fault: str = ""
    # It has been Healthy before. A device that is only coming up has nothing to prove.
    proven: bool = False
    # It has been good since the first time, and will be Healthy again at the second if it stays so.
    good_since: float | None = None
    recovers_at: float | None = None

    @property
    def reason(self) -> str:
        return self.fault if self.recovers_at is None else f"recovering from: {self.fault}"


_GOOD = Verdict(proven=True)


def judge(last: Verdict, fault: str, now: float, recover_after: float) -> Verdict:
    if fault:
        return Verdict(fault, last.proven)
    if last.fault and last.proven:
        since = now if last.good_since is None else last.good_since
        if now < since + recover_after:
            return Verdict(last.fault, True, since, since + recover_after)
    return _GOOD
