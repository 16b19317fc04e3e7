"""The parking store, where long waits are spent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from uuid import uuid4

from celery_retrykit.stores.index import About
from celery_retrykit.stores.waits import Wait

#: Format 2 has the kind of the wait, and lists each held job under its holder.
PARKED_FORMAT = 2
#: A lease takes no more than this, unless one message alone is larger.
LEASE_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True, kw_only=True)
class Parked(Wait):
    """A job and its wait. The store sets `due` by its own clock."""

    #: One for each job and generation, so duplicates of a job merge here.
    key: str
    task_id: str
    task_name: str
    #: Eight hex digits that stand for the job's queue. A job that version 0.1 parked has none.
    lane: str = ""
    #: The store sets it.
    environment: str = ""
    #: Empty in listings.
    message: bytes = field(default=b"", repr=False)
    #: For a message in the outbox: when the broker should have had it.
    unsent_since: float | None = None
    #: When it was parked. Version 0.1 did not store that.
    since: float | None = None
    #: In listings: its guard or its pause has woken it.
    is_released: bool = False
    #: None until the job is indexed, and for a leased one.
    about: About | None = field(default=None, repr=False)
    #: Differs each time that the key is parked, so that a slow dispatcher cannot remove the next wait.
    token: str = field(default_factory=lambda: uuid4().hex, repr=False)


class ParkingQueue(Protocol):
    """Keeping jobs until they are due. A leased job is hidden until it is removed or released, or its lease ends."""

    def ping(self) -> None:
        """Return once the store answers."""

    def park(self, job: Parked, wait: float) -> None:
        """Keep `job` for `wait` seconds, in place of any with its key."""

    def park_all(self, jobs: Sequence[Parked]) -> None:
        """Keep each until its own `due`."""

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        """Lease up to `limit` due jobs, but none of another environment.

        The lanes take turns, and in each the longest due comes first."""

    def rest(self, poll: float) -> float:
        """After a lease that found nothing: the seconds until one may find more, and at most `poll`."""

    def claim(self, key: str, seconds: float) -> Parked | None:
        """Lease one job, due or not, unless someone holds its lease. Its `due` is as it was before."""

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        """Give leased jobs back, due in `wait` seconds. One that was held keeps its place."""

    def remove(self, jobs: Sequence[Parked]) -> None: ...

    def holders(self, prefix: str) -> list[str]:
        """The ids with this prefix of the guards and pauses that hold a job."""

    def first_held(self, holder: str, limit: int) -> dict[str, float]:
        """The keys of its first jobs, in order, with their places."""

    def wake(self, waits: Mapping[str, float]) -> None:
        """End the holds of the jobs with these keys, and make each due in so many seconds."""

    def convert_format_1(self, pause_holder: Callable[[str, str], str]) -> bool:
        """Convert some of those jobs, or return False. `pause_holder` takes a paused job's lane and environment."""


class ParkedSearch(Protocol):
    """Listing and finding parked jobs."""

    def keys(self, prefix: str) -> list[str]: ...

    def waiting(self) -> Iterator[Parked]:
        """The jobs that nobody has leased, soonest first, without their messages."""

    def count(self) -> int: ...

    def intact(self, keys: Sequence[str]) -> set[str]:
        """Those of which the store has all that it needs, leased or not."""

    def count_held(self, holder: str | None = None) -> int: ...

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


class ParkingStore(ParkingQueue, ParkedSearch, Protocol):
    """Redis, or the database."""


class ParkingTable(ParkingStore, Protocol):
    """The database's, which may be a copy."""

    def hold_back(self, before: float) -> None:
        """From now on, this process leases no job that was parked before this time. Zero ends that."""

    def has_more_than(self, count: int) -> bool:
        """Unlike `count`, it takes no longer for a larger table."""

    def count_older(self, before: float) -> int: ...

    def lease_older(self, before: float, limit: int, seconds: float) -> list[Parked]:
        """Those that are held back, due or not."""
