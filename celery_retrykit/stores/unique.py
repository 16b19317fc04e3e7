"""The keys of unique jobs. Each is written with its job's message, so no kill leaves one without the other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from celery_retrykit.stores.parking import Parked

#: Format 2 says which job is running.
UNIQUE_FORMAT = 2


class Holder(NamedTuple):
    job: str
    task_id: str
    #: Of the job's first message as it was parked, if a later send may replace that.
    token: str = ""
    #: The job that is in an attempt: this one, or the one that had the key before it. The store keeps track of it.
    running: str | None = None

    @property
    def is_running(self) -> bool:
        return self.running == self.job


class UniqueKeys(Protocol):
    def holder(self, key: str) -> Holder | None: ...

    def take(
        self, key: str, old: Holder | None, new: Holder, ttl: float, job: Parked | None, wait: float
    ) -> bool:
        """Pass the key on and park `job`, or do neither if the job of `old` is not the one that has it.

        If both are the same job, its first message is replaced, and so must still be parked and not leased.
        """

    def take_out(self, jobs: Sequence[Parked], send: Callable[[], int]) -> None:
        """As `Outbox.take_out`, for a job that `take` has parked."""

    def begin_attempt(self, key: str, job: str) -> bool:
        """Note that this job is running, or return False if another is."""

    def end_attempt(self, key: str, job: str) -> None: ...

    def free(self, key: str, job: str) -> None:
        """If another job has the key by now, this only ends the attempt."""


class Merge(NamedTuple):
    """Sends that wait for the result of the job that they were merged with."""

    into: str
    task_name: str
    task_ids: list[str]
    since: float


class MergedSends(Protocol):
    """The sends that turned out to be duplicates only at their commit, when their task ids were known already."""

    def add(self, task_id: str, into: str, task_name: str, replaces: bool, wants_result: bool) -> None: ...

    def due(self) -> list[Merge]:
        """Some of those whose job is to be looked at again."""

    def put_off(self, merge: Merge, seconds: float) -> None: ...

    def remove(self, merge: Merge) -> None: ...
