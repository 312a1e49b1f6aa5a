"""A worker is a `probe` that returns a snapshot, and the events that call for one."""

import select
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, Generic, TypeVar, get_args

import msgspec

from devwarden.proto.devices import Offer
from devwarden.proto.facts import BaseFact, Drained, Fact
from devwarden.proto.messages import Answer, Ask, Busy, Host, Message, Report
from devwarden.proto.status import Sample
from devwarden.workers.host import capture
from devwarden.workers.host.sysfs import Tree

Spec = TypeVar("Spec")
T = TypeVar("T")
F = TypeVar("F", bound=BaseFact)


class Worker(Generic[Spec]):
    """Blocking is allowed anywhere but in `__init__`, which may import and must touch no device."""

    spec_type: ClassVar[Any]
    # The worker keeps these of `process.CAPABILITIES`, and drops all others.
    capabilities: ClassVar[tuple[str, ...]] = ()
    # All workers poll at the same moment, and the supervisor must not queue behind them.
    niceness: ClassVar[int] = 10

    def __init_subclass__(cls) -> None:
        """Take the type of the spec from the base class, as in `Worker[CardSpec]`."""
        super().__init_subclass__()
        cls.spec_type = get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    def __init__(self, host: Host, spec: Spec, memo: Any) -> None:
        self.host = host
        self.spec = spec
        self.tree = Tree(host.root)
        capture.start(self.tree.prefix, host.capture)
        self.facts: tuple[Fact, ...] = ()
        # This waits up to so many seconds for newer facts, in the middle of a probe or a handler.
        self.receive_facts: Callable[[float], None] = lambda _: None
        self.send: Callable[[Message], None] = lambda _: None
        # A probe answers these questions. Its answers follow its report, which the asker may need.
        self.asks: list[Ask] = []
        self.answers: list[Answer] = []
        # The next probe is due at this time, on the monotonic clock.
        self.due = 0.0
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], bool]] = {}

    def probe(self) -> Report:
        raise NotImplementedError

    def preview(self) -> tuple[Offer, ...]:
        """Return the devices that `probe` will report, without any call that is likely to hang."""
        return ()

    def reconfigure(self, spec: Spec) -> None:
        """Take the unit's new spec. A probe follows."""
        self.spec = spec

    def samples(self) -> tuple[Sample, ...]:
        """Return measurements. This is called after each probe while metrics are on."""
        return ()

    def answer(self, ask: Ask) -> None:
        """Take a question. Its answer goes out through `send`, or through `answers`."""
        self.asks.append(ask)

    def fact(self, kind: type[F], subject: str = "") -> F | None:
        """Return the fact, or None until somebody has published it."""
        topic = kind.topic_of(subject)
        return next((f for f in self.facts if isinstance(f, kind) and f.topic == topic), None)

    def await_fact(self, kind: type[F], seconds: float) -> F | None:
        """Return a fact that the first report depends on, or None if it does not come in time."""
        if seconds and not self.fact(kind):
            until = time.monotonic() + seconds
            with self.taking_up_to(seconds, awaits_fact=True):
                while not self.fact(kind) and (left := until - time.monotonic()) > 0:
                    self.receive_facts(left)
        return self.fact(kind)

    def drained(self) -> set[str]:
        """Return the keys of the drained devices. The unit must need that topic."""
        return set((self.fact(Drained) or Drained(())).keys)

    def period(self) -> float:
        """Return the seconds between polls. More than the interval needs `Unit.patience` too."""
        return self.host.interval

    def phase(self) -> float:
        """Return the part of a period by which its polls come after everyone else's."""
        return 0.0

    def slow_period(self) -> float:
        """Return a period for what the kernel announces. Without events it must still show soon."""
        return min(self.host.interval * 2, self.host.deadline / 2, 2.0)

    @contextmanager
    def taking_up_to(self, seconds: float, *, awaits_fact: bool = False) -> Iterator[None]:
        """Let one step take this much longer than the deadline."""
        self.send(Busy(seconds, awaits_fact))
        try:
            yield
        finally:
            self.send(Busy(0, awaits_fact))

    def probe_within(self, seconds: float) -> None:
        self.due = min(self.due, time.monotonic() + seconds)

    def watch(self, fd: int, handler: Callable[[], bool]) -> None:
        """Call `handler` when `fd` is readable. It consumes the data, and returns True to probe."""
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        del self._handlers[fd]
        self._poll.unregister(fd)

    def watched(self) -> list[int]:
        return list(self._handlers)

    def handle(self, seconds: float) -> bool:
        """Handle the first events within this time. Return whether they call for a probe."""
        ready = self._poll.poll(min(max(0.0, seconds), 3600) * 1000)
        wanted = [self._handlers[fd]() for fd, _ in ready if fd in self._handlers]
        return any(wanted)

    def wait(self) -> None:
        """Handle events until a probe is called for or due."""
        while not self.handle(self.due - time.monotonic()) and time.monotonic() < self.due:
            pass


class Scanner(Worker[Spec]):
    """Says which units should exist. It reads only names and links, so it should never hang."""

    def period(self) -> float:
        return self.slow_period()


def load(name: str) -> Any:
    """Import what "module:name" names beneath `devwarden.workers`."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"devwarden.workers.{module}"), attribute)


def recall(memo: Any, kind: type[T]) -> T | None:
    """Return the memo that the unit's last worker left, if it is of this type."""
    try:
        return msgspec.convert(memo, kind)
    except msgspec.ValidationError:
        return None
