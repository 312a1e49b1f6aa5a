"""The health policy: fail at once, recover only after staying good."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    """What the policy has made of a device's reports so far."""

    # The fault that keeps it Unhealthy, which may have passed already. Empty: Healthy.
    fault: str = ""
    # It has been Healthy before. A device that is only coming up has nothing to prove.
    proven: bool = False
    # When it will be Healthy again, if it stays good.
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
