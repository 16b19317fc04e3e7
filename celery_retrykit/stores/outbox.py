"""The outbox: parked jobs that their sender means to publish itself, in the store that joins its transaction."""

from collections.abc import Callable, Sequence
from typing import Protocol

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.turns import NewTurn

#: As `Outbox.take_out`.
TakeOut = Callable[[Sequence[Parked], Callable[[], int]], None]


class TransactionCannotWrite(Exception):
    """The sender's transaction is read-only, or SQLite is locked. The transaction is unharmed."""


class Outbox(Protocol):
    def add(self, job: Parked, wait: float, turn: NewTurn | None = None) -> None:
        """Park the job in the caller's transaction, with its turn. May raise TransactionCannotWrite."""

    def take_out(self, jobs: Sequence[Parked], send: Callable[[], int]) -> None:
        """Remove as many of the first jobs as `send` says it has sent. It is not called if a dispatcher has any."""

    def unsent(self) -> tuple[int, float | None]:
        """How many there are, and since when the oldest is."""

    def unsent_among(self, task_ids: Sequence[str]) -> set[str]:
        """Those that are still in the outbox, leased or not."""
