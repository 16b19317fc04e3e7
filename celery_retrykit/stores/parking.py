"""The parking store, where long waits are spent, and the short-lived counters kept beside it."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from uuid import uuid4

from celery_retrykit.stores.index import About

PARKED_FORMAT = 1
#: The wait of a paused job: a hundred years.
FOR_GOOD = 100 * 365 * 86400.0
#: A lease takes no more than this, unless one message alone is larger.
LEASE_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Parked:
    #: One for each job and generation, so duplicates of a job merge here.
    key: str
    task_id: str
    task_name: str
    why: str
    #: Eight hex digits that stand for the job's queue. Empty for a job that the first release parked.
    lane: str = ""
    #: Empty in listings.
    message: bytes = field(default=b"", repr=False)
    #: Seconds since the epoch, set by the store.
    due: float = 0.0
    #: For a message in the outbox: when the broker should have had it.
    unsent_since: float | None = None
    #: When it was parked. The first two releases do not say.
    since: float | None = None
    #: The id of the guard in whose queue it stands.
    guard: str = ""
    #: Whose it is. The store sets it.
    environment: str = ""
    #: In listings: its guard has woken it.
    is_released: bool = False
    #: None until the job is indexed, and for a leased one.
    about: About | None = field(default=None, repr=False)
    #: Differs each time that the key is parked, so that a slow dispatcher cannot remove the next wait.
    token: str = field(default_factory=lambda: uuid4().hex, repr=False)

    @property
    def is_for_good(self) -> bool:
        return self.due > time.time() + FOR_GOOD / 2


class ParkingStore(Protocol):
    """A leased job is hidden from others until it is removed or released, or its lease ends."""

    def ping(self) -> None:
        """Return once the store answers."""

    def park(self, job: Parked, wait: float) -> None:
        """Keep `job` for `wait` seconds, in place of any with its key."""

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        """Lease up to `limit` due jobs, but none of another environment.

        The lanes take turns, and in each the longest due comes first."""

    def rest(self, poll: float) -> float:
        """After a lease that found nothing: the seconds until one may find more, and at most `poll`."""

    def paused(self, count: bool = True) -> dict[str, int]:
        """By lane, how many jobs are parked for good. Without `count`, any number but zero may stand for it."""

    def first_paused(self, lane: str, limit: int) -> list[str]:
        """Their keys, in the order of their due times."""

    def claim(self, key: str, seconds: float) -> Parked | None:
        """Lease one job, due or not, unless someone holds its lease. Its `due` is as it was before."""

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        """Give leased jobs back, due in `wait` seconds."""

    def remove(self, jobs: Sequence[Parked]) -> None: ...

    def keys(self, prefix: str) -> list[str]: ...

    def waiting(self) -> Iterator[Parked]:
        """The jobs that nobody has leased, soonest first, without their messages."""

    def count(self) -> int: ...

    def peek(self, key: str) -> Parked | None:
        """One job that nobody has leased, with its message."""

    def look_up(self, keys: Sequence[str]) -> list[Parked]:
        """As `waiting`, of these keys and in no order."""

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        """As `look_up`, a page at a time: at least the jobs that have a term with these first digits."""

    def count_with_term(self, digits: str, most: int) -> int:
        """Roughly. Counting may stop at `most`."""

    def rewrite(self, job: Parked) -> None:
        """If it is still parked, store its `about` and `why`, and its message if it has one. It keeps its place."""

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        """The keys of the jobs that have no `about`, a page at a time. A page may be empty.

        It may leave out those that were parked fewer seconds ago, as is one that passes through the outbox.
        """

    def sweep_index(self) -> Iterator[int]:
        """Remove the terms of jobs that are gone, a few at each step."""


class Outbox(Protocol):
    """Parked jobs that their sender means to publish itself, in the store that joins its transaction."""

    def hand_over(self, jobs: Sequence[Parked], publish: Callable[[], int]) -> None:
        """Remove as many of the first jobs as `publish` says it sent. It is not called if a dispatcher has any."""

    def unsent(self) -> tuple[int, float | None]:
        """How many there are, and since when the oldest is."""


class Counters(Protocol):
    """Counters that expire: of revocations, of starts, and of heartbeats."""

    def bump(self, key: str, ttl: float) -> int:
        """Add one, keep the counter for `ttl` seconds from now, and return the count."""

    def claim(self, key: str, count: int, ttl: float, force: bool) -> int | None:
        """Set a counter that is absent, or any with `force`. Otherwise return its count."""

    def put(self, keys: Sequence[str], count: int, ttl: float) -> None: ...

    def read(self, key: str) -> int | None: ...

    def present(self, keys: Sequence[str]) -> set[str]: ...

    def clear(self, *keys: str) -> None: ...
