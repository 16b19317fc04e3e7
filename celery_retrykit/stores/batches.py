"""The batch store: requeues of many rows, which a dispatcher carries out over time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Protocol

from celery_retrykit.stores.failures import CANCELLED, Row, Status

#: Format 1 is the same without `queue`.
BATCH_FORMAT = 2


class BatchStatus(StrEnum):
    #: The first few jobs are out, and their reports are awaited.
    TRYING = "trying"
    RUNNING = "running"
    PAUSED = "paused"
    #: Every job is sent.
    DONE = "done"
    CANCELLED = "cancelled"


MOVING = (BatchStatus.TRYING, BatchStatus.RUNNING)
UNFINISHED = (*MOVING, BatchStatus.PAUSED)
#: The states of the rows that a batch sends.
SENDABLE = (Status.FAILED, CANCELLED)
#: Starts the note of a batch that a person has paused.
PAUSED_BY = "Paused by "


class Reports(NamedTuple):
    """How a batch's jobs have fared. Each reports once, as `jobs/feedback.py` says."""

    ok: int = 0
    failed: int = 0
    throttled: int = 0

    def since(self, earlier: Sequence[int]) -> "Reports":
        return Reports(*(now - then for now, then in zip(self, earlier, strict=True)))


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    id: str
    revision: int = 0
    status: str
    #: Why it is paused, or waits.
    note: str = ""
    title: str
    by: str
    created: float
    #: In jobs a second. With None, the jobs are sent as fast as possible, and their outcomes are not watched.
    rate: float | None
    total: int = 0
    #: Where its jobs go, in place of their own queues.
    queue: str | None = None

    #: The rate now: lower than `rate` after a 429.
    pace: float = 0.0
    #: The position of the last member that was dealt with.
    cursor: int = 0
    sent: int = 0
    #: When the next step is due or, during one, when its lease ends.
    next_at: float = 0.0
    #: The value of `heard` when the share of failures was last checked, and when the pace was last changed.
    judged: tuple[int, int, int] = (0, 0, 0)
    paced: tuple[int, int, int] = (0, 0, 0)
    paced_at: float = 0.0
    #: `sent` and the sum of `heard` when the batch was started or resumed.
    sent_before: int = 0
    heard_before: int = 0
    #: When it began to wait for its jobs.
    stalled_since: float | None = None
    #: How many members had each fate at the last count.
    tally: dict[str, int] = field(default_factory=dict)
    #: The batch has ended, and so have all its jobs.
    is_settled: bool = False
    #: The environment that started it, if that has a name.
    environment: str = ""
    format_version: int = BATCH_FORMAT

    # Workers write these two with `count_report`; `save` leaves them alone.
    heard: Reports = field(default_factory=Reports)
    last_error: str = ""

    @property
    def has_paused_itself(self) -> bool:
        return self.status == BatchStatus.PAUSED and not self.note.startswith(PAUSED_BY)

    def with_texts(self, change: Callable[[str], str]) -> "Batch":
        """Apply `change` to the texts that may quote a job."""
        return replace(
            self, title=change(self.title), note=change(self.note), last_error=change(self.last_error)
        )


class Member(NamedTuple):
    position: int
    job_id: str
    #: The row's generation when it was chosen.
    generation: int


class Fate(StrEnum):
    """What has come of a batch's send of one job. All but the first two are final."""

    PENDING = ""
    #: The broker has taken it, and it is queued, running or between attempts.
    OUT = "out"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    #: Discarded, cancelled or recovered after it was sent, or sent once more by someone else.
    OTHERWISE = "otherwise"
    #: Someone else has dealt with it, or it could not be sent.
    SKIPPED = "skipped"


class Share(NamedTuple):
    """How many members of a batch have the same fate and the same error class."""

    fate: str
    exception_type: str
    jobs: int


class BatchStore(Protocol):
    def create(self, batch: Batch, members: Iterable[tuple[str, int]]) -> int:
        """Store a batch of these job ids and generations, and return how many they are.

        It leaves out those that `owners` names, even if two are created at once. If the id is taken, it does nothing.
        """

    def owners(self, members: Sequence[tuple[str, int]]) -> dict[str, str]:
        """By job id, the id of the unfinished batch that is going to send that job at this generation."""

    def get(self, batch_id: str) -> Batch | None: ...

    def save(self, batch: Batch) -> bool:
        """Store it as the next revision, if the stored one is still `batch.revision`."""

    def count_report(self, batch_id: str, outcome: str, error: str) -> None:
        """`outcome` is a field of Reports."""

    def set_last_error(self, batch_id: str, error: str) -> None: ...

    def moving(self) -> list[Batch]: ...

    def latest(self, limit: int) -> list[Batch]:
        """The unfinished batches first, and then the newest of the others."""

    def members(self, batch_id: str, after: int, limit: int) -> list[Member]: ...

    def unsettled(self, batch_id: str, after: int) -> tuple[list[tuple[Member, Row | None]], int | None]:
        """The next members whose fate may have changed, and the position to go on from, or None at the end."""

    def settle(self, batch_id: str, fates: Mapping[int, tuple[str, str]]) -> None:
        """Store the fates of the members at these positions. A member that failed also has its error's class."""

    def shares(self, batch_id: str) -> list[Share]: ...

    def prune(self, before: float) -> None:
        """Delete some of the batches that were created before then, and are over."""
