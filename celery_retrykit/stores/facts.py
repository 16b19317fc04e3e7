"""Small facts that processes share, such as "this job was revoked". Each expires by its store's clock.

A fact's class says what it means, under which key it is stored, and for how long. Its base class says what can be
done with it. The keys are a stored format, so a changed meaning needs a new prefix.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from celery_retrykit.capture import digest

_DAY = 86400.0


@dataclass(frozen=True)
class Fact:
    subject: str
    prefix: ClassVar[str]
    #: In seconds, from the last time that it was written.
    kept_for: ClassVar[float]

    @property
    def key(self) -> str:
        return f"{self.prefix}:{self.subject}"


class Flag(Fact):
    """Something that is either known to be so, or not."""


class Count(Fact):
    """How often something has happened."""


class Moment(Fact):
    """When something last happened."""


class Lock(Fact):
    """Work that one process does at a time. If that process dies, the lock expires."""


class Revoked(Flag):
    """The jobs with this task id are revoked. Celery's workers forget that when they restart."""

    prefix, kept_for = "revoked", 3 * 3600.0

    @property
    def key(self) -> str:
        return f"{self.prefix}:{digest(self.subject)[:16]}"


class Erased(Flag):
    """This job was erased, so no copy of it that is still on its way may be stored."""

    prefix, kept_for = "erased", 30 * _DAY


class SentByDispatcher(Flag):
    """A dispatcher has sent this task id from the outbox. Its sender may have published it too."""

    prefix, kept_for = "dispatched", _DAY

    @property
    def key(self) -> str:
        return f"{self.prefix}:{digest(self.subject)}"


class RedeliveredStarts(Count):
    """The runs that this redelivered message has begun."""

    prefix, kept_for = "starts", 7 * _DAY


class RedeliveryEnded(Flag):
    """A run of this redelivered message has ended."""

    prefix, kept_for = "done", _DAY


class LastSuccess(Moment):
    """When a job of this task and part last succeeded."""

    prefix, kept_for = "succeeded", 3600.0


class ExpectedSuccess(Moment):
    """When a task that EXPECT gives an `every` last succeeded. It is kept for that period, and then for this long."""

    prefix, kept_for = "expected", 7 * _DAY


class OwnDeployment(Flag):
    """This token in Redis was left there by the deployment that has this database."""

    prefix, kept_for = "deployment", 1200.0


class ClearingUp(Lock):
    """A process is giving rows to the jobs of this dead worker."""

    prefix, kept_for = "clearing-up", 15.0


class FactStore(Protocol):
    """Whole numbers under keys. One that has expired is the same as one that was never written."""

    def put(self, keys: Sequence[str], value: int, seconds: float) -> None: ...

    def put_if_absent(self, key: str, seconds: float) -> bool: ...

    def add_one(self, key: str, seconds: float) -> int:
        """Returns the new value."""

    def read(self, keys: Sequence[str]) -> dict[str, int]:
        """The values of those keys that have one."""

    def remove(self, keys: Sequence[str]) -> None: ...


F = TypeVar("F", bound=Flag)


class Facts:
    """Each call is one round trip. In a project that has no store, nothing is remembered."""

    def __init__(self, store: FactStore | None) -> None:
        self.store = store

    def note(self, *flags: Flag, seconds: float | None = None) -> None:
        """The flags are all of one class."""
        if self.store and flags:
            self.store.put(list({flag.key for flag in flags}), 1, seconds or flags[0].kept_for)

    def known(self, flags: Iterable[F]) -> set[F]:
        """Those of the flags that have been noted."""
        by_key = {flag.key: flag for flag in flags}
        found = self._read(list(by_key))
        return {flag for key, flag in by_key.items() if key in found}

    def forget(self, *facts: Fact) -> None:
        if self.store and facts:
            self.store.remove([fact.key for fact in facts])

    def add_one(self, count: Count) -> int:
        return self.store.add_one(count.key, count.kept_for) if self.store else 0

    def note_time(self, moment: Moment, at: float, seconds: float | None = None) -> None:
        if self.store:
            self.store.put([moment.key], int(at * 1000), seconds or moment.kept_for)

    def time_of(self, moment: Moment) -> float:
        """In seconds since the epoch, or 0 if it is not known."""
        return self.times_of([moment])[0]

    def times_of(self, moments: Sequence[Moment]) -> list[float]:
        found = self._read([moment.key for moment in moments])
        return [found.get(moment.key, 0) / 1000 for moment in moments]

    @contextmanager
    def holding(self, lock: Lock) -> Iterator[bool]:
        """Gives False at once if another process has the lock."""
        is_held = self.store is None or self.store.put_if_absent(lock.key, lock.kept_for)
        try:
            yield is_held
        finally:
            if is_held:
                self.forget(lock)

    def old_start_mark(self, key: str) -> int | None:
        """Version 0.2 kept start marks here. One is the number of the job's worker, or 0 once the job has ended."""
        return self._read([key]).get(key)

    def _read(self, keys: Sequence[str]) -> dict[str, int]:
        return self.store.read(keys) if self.store and keys else {}
