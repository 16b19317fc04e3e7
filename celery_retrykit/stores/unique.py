"""The keys of unique jobs. Each is written with its job's message, so no kill leaves one without the other."""

from typing import NamedTuple, Protocol

from celery_retrykit.stores.parking import Parked

UNIQUE_FORMAT = 1


class Holder(NamedTuple):
    job: str
    task_id: str
    #: Of the job's first message, as it was parked.
    token: str = ""


class UniqueKeys(Protocol):
    def holder(self, key: str) -> Holder | None: ...

    def take(
        self, key: str, old: Holder | None, new: Holder, ttl: float, job: Parked | None, wait: float
    ) -> bool:
        """Pass the key on and park `job`, or do neither if `old` is not who has it.

        If both are the same job, its first message is replaced, and so must still be parked and not leased.
        """

    def free(self, key: str, job: str) -> None:
        """Unless another job has it by now."""
