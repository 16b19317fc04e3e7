"""The batch store: requeues of many rows, which a dispatcher carries out over time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple, Protocol

from celery_retrykit.stores.failures import Row

#: Format 2 has a `queue`. A batch without one is stored as format 1, which the first release can run too.
BATCH_FORMAT = 2


class BatchStatus(StrEnum):
    #: The first few jobs are out, and their first attempt is awaited.
    TRYING = "trying"
    RUNNING = "running"
    PAUSED = "paused"
    #: Every job is sent.
    DONE = "done"
    CANCELLED = "cancelled"


MOVING = (BatchStatus.TRYING, BatchStatus.RUNNING)
UNFINISHED = (*MOVING, BatchStatus.PAUSED)


class FirstAttempts(NamedTuple):
    """How the first attempts of a batch's jobs went."""

    ok: int = 0
    failed: int = 0
    throttled: int = 0

    def since(self, earlier: Sequence[int]) -> "FirstAttempts":
        return FirstAttempts(*(now - then for now, then in zip(self, earlier, strict=True)))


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
    #: Jobs a second. None sends them as fast as it can, and watches nothing.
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
    #: `heard` when the jobs' health was last judged, and when the pace was last changed.
    judged: tuple[int, int, int] = (0, 0, 0)
    paced: tuple[int, int, int] = (0, 0, 0)
    paced_at: float = 0.0
    #: `sent` and the sum of `heard` when the batch was started or resumed.
    sent_before: int = 0
    heard_before: int = 0
    #: When it began to wait for its jobs.
    stalled_since: float | None = None
    #: Its members by their fate, when they were last counted.
    tally: dict[str, int] = field(default_factory=dict)
    #: It is over, and so are its jobs.
    is_settled: bool = False
    #: Whose it is, if that has a name.
    environment: str = ""
    format_version: int = 1

    # Workers write these two with `count_first_attempt`; `save` leaves them alone.
    heard: FirstAttempts = field(default_factory=FirstAttempts)
    last_error: str = ""

    def with_texts(self, change: Callable[[str], str]) -> "Batch":
        """Those that may quote a job."""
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
    """The members of a batch that have fared alike."""

    fate: str
    exception_type: str
    jobs: int


class BatchStore(Protocol):
    def create(self, batch: Batch, members: Iterable[tuple[str, int]]) -> int:
        """Store a batch of these job ids and generations, and return how many they are.

        It leaves out those that `owners` names, even if two are created at once. If the id is taken, it does nothing.
        """

    def owners(self, members: Sequence[tuple[str, int]]) -> dict[str, str]:
        """By job id, the unfinished batch that has each at this generation."""

    def get(self, batch_id: str) -> Batch | None: ...

    def save(self, batch: Batch) -> bool:
        """Store it as the next revision, if the stored one is still `batch.revision`."""

    def count_first_attempt(self, batch_id: str, outcome: str, error: str) -> None:
        """Count one first attempt. `outcome` is a field of FirstAttempts."""

    def set_last_error(self, batch_id: str, error: str) -> None: ...

    def moving(self) -> list[Batch]: ...

    def latest(self, limit: int) -> list[Batch]:
        """Those that are not over, and then the newest."""

    def members(self, batch_id: str, after: int, limit: int) -> list[Member]: ...

    def unsettled(self, batch_id: str, after: int) -> tuple[list[tuple[Member, Row | None]], int | None]:
        """Of the next members, those whose fate may have changed; and where to go on, if there are more."""

    def settle(self, batch_id: str, fates: Mapping[int, tuple[str, str]]) -> None:
        """By position: each one's fate, and the class of the error with which it failed."""

    def shares(self, batch_id: str) -> list[Share]: ...

    def prune(self, before: float) -> None:
        """Delete some of the batches that were created before then, and are over."""
