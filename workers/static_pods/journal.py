"""Chooses the lines about static pods that are worth a place in the log."""

from collections.abc import Iterator, Sequence

from devwarden.proto.status import StaticPodStatus

# A wait is logged once it has lasted this many seconds, since every start has short ones.
LOGGED_AFTER = 15.0


class Journal:
    def __init__(self) -> None:
        # These hold each pod's present line with the time when it began, and its last logged line.
        self._shown: dict[str, tuple[str, float]] = {}
        self._logged: dict[str, str] = {}

    def changes(self, pods: Sequence[StaticPodStatus], now: float) -> Iterator[str]:
        before, self._shown = self._shown, {}
        for pod in pods:
            line = pod.describe()
            last, since = before.get(pod.name, ("", now))
            self._shown[pod.name] = line, (since := since if line == last else now)
            is_passing = (pod.state == "waiting" or pod.edit) and now < since + LOGGED_AFTER
            if line != self._logged.get(pod.name) and not is_passing:
                self._logged[pod.name] = line
                if pod.state != "rejected":  # That is logged as a problem.
                    yield line
        for name in sorted(self._logged.keys() - self._shown.keys()):
            del self._logged[name]
            yield f"{name} is withdrawn"
