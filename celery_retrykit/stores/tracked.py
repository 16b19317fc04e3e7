"""Tracked jobs: one record for each task id, which says where the job is and keeps its message until it ends.

Senders, dispatchers and workers all write to a record, in batches and in any order. Each write has a *version*, made
of the message's sequence number and of how far that message has come. A write with a lower version only adds to the
job's story.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from celery_retrykit.capture import digest

TRACKED_FORMAT = 1
#: A record that has ended stays for at least this many seconds, so that no late write brings its job back to life.
SHORTEST_HISTORY = 900.0


class State(StrEnum):
    WAITING = "waiting"
    HELD = "held"
    QUEUED = "queued"
    #: A worker has the message, and has not begun. People see it as queued.
    RECEIVED = "received"
    RUNNING = "running"
    #: The leader has found it gone, and is about to put it back or to give it a row.
    MISSING = "missing"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    DISCARDED = "discarded"

    @property
    def has_ended(self) -> bool:
        return self in ENDED


PARKED, ON_A_WORKER = (State.WAITING, State.HELD), (State.RECEIVED, State.RUNNING)
ENDED = (State.SUCCEEDED, State.FAILED, State.DISCARDED)
#: A version is a sequence number times this, plus the stage of its state.
STAGES = 8
_STAGE = dict.fromkeys(PARKED, 1) | {State.QUEUED: 2, State.RECEIVED: 3, State.RUNNING: 4, State.MISSING: 5}


def version_of(sequence: int, state: State) -> int:
    return sequence * STAGES + _STAGE.get(state, 6)


def record_key(task_id: str, environment: str) -> str:
    return digest(task_id, environment)


class Write(NamedTuple):
    """A change to one record. Where a field from `about` on is None, the record keeps what it has."""

    key: str
    task_id: str
    task_name: str
    version: int
    state: State
    #: How many seconds ago the job came to this state. The store works out the time by its own clock.
    age: float
    queue: str
    #: None if it is not certain which queue has the message. Then no look at a queue can prove that it is missing.
    priority: int | None
    #: The message's ETA, or the end of its wait.
    due: float | None
    #: For a parked job: its wait, as `jobs/updates.py` writes it.
    wait: str
    #: Empty once the job has ended.
    message: bytes
    #: The name of the worker that has it.
    worker: str
    #: Lines to add to the job's story.
    story: str
    #: A stores.index.About.
    about: str | None
    parent_id: str | None
    #: The sequence number of the last message that a worker has received.
    arrived: int | None
    #: The keys that its outline gives (stores/outlines.py).
    workflow: str | None = None
    workflow_group: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    key: str
    task_id: str
    task_name: str
    version: int
    state: State
    #: By the store's clock.
    since: float
    queue: str
    priority: int | None
    wait: str
    arrived: int | None
    #: Set once the job was taken for lost. Its messages up to this sequence number must ask before they run.
    replaced: int | None
    #: The id of the row that it got then.
    lost_job: str | None
    #: A worker had begun to run this message.
    has_begun: bool
    #: It got its row only because nobody could be sure of the loss, and is put back if a person confirms that.
    unconfirmed_wait: str | None
    message: bytes = field(default=b"", repr=False)

    @property
    def sequence(self) -> int:
        return self.version // STAGES

    @property
    def sent_at(self) -> float:
        """When its message was made or sent. `since` starts again when a worker lets go of the job."""
        return min(self.since, self.sequence / 1e6)


class Reporter(NamedTuple):
    """A worker or a dispatcher, and how far its writes have come. The times are the store's."""

    name: str
    hostname: str
    queues: list[str]
    #: It has written all that it did before this time.
    written_until: float
    #: And it has written of every message that the broker had sent it before this one.
    received_until: float
    #: The last `check_before` that it has read.
    check_before: int
    #: When the leader took it for dead.
    gone_at: float | None


class Flow(NamedTuple):
    """A queue's jobs in the last minute: those that were sent to it, and those that began or ended."""

    jobs_in: int
    jobs_out: int


class TrackedJobs(Protocol):
    """Of one environment."""

    def ping(self) -> None: ...

    def now(self) -> float: ...

    def is_in_a_test_case(self) -> bool:
        """Whether the caller is a test whose database no other thread may use."""

    def write(self, writes: Sequence[Write]) -> None:
        """Each has another key."""

    def give_back(self, worker: str, keys: Sequence[str] | None = None) -> None:
        """The worker no longer has these jobs, or any at all, and has not ended them. They are queued again."""

    def look_up(self, keys: Sequence[str], with_messages: bool = False) -> list[Record]: ...

    def queues(self) -> list[str]:
        """Those that have a queued job."""

    def queued_since(self, queue: str) -> float | None:
        """When the oldest of its queued jobs came."""

    def flow(self, queue: str, now: float) -> Flow: ...

    def newest_queued(self, queue: str) -> Record | None:
        """Among those that have no ETA, and that no worker has had."""

    def queued_before(self, queue: str, priority: int | None, moment: float, limit: int) -> list[Record]:
        """Those that should have been in this queue by then, with this priority or with any. Oldest first."""

    def postpone(self, keys: Sequence[str]) -> None:
        """These queued jobs have just been seen, so no earlier evidence counts against them."""

    def parked_after(self, last: Record | None, limit: int) -> list[Record]:
        """The next page of the waiting and held jobs."""

    def mark_missing(self, records: Sequence[Record]) -> None:
        """Those that have not changed since they were read."""

    def missing(self, limit: int) -> list[Record]:
        """With their messages."""

    def note_row(self, key: str, job_id: str, unconfirmed_wait: str | None) -> None: ...

    def unconfirmed(self, limit: int) -> list[Record]: ...

    def claim(self, write: Write, has_turned_up: bool = False) -> Record | None:
        """A worker is about to run this message. Returns the job's record if the message has been replaced.

        With `has_turned_up`, it is the job's message again whatever the record says."""

    def forget(self, keys: Sequence[str], worker: str = "") -> None:
        """With `worker`, only those that it has."""


class Reporters(Protocol):
    """The processes of one environment that write to the tracked jobs, other than senders."""

    def ping(self) -> None: ...

    def report(
        self, name: str, hostname: str, queues: Sequence[str], ages: tuple[float, float], check_before: int
    ) -> None:
        """`ages` are of `written_until` and `received_until`."""

    def check_before(self) -> int:
        """The last that `ask_to_check` was given."""

    def all(self) -> list[Reporter]: ...

    def ask_to_check(self, check_before: int) -> None:
        """A message with a lower sequence number may have been taken for lost, so its worker must ask first."""

    def mark_gone(self, name: str) -> None: ...

    def remove(self, name: str) -> None: ...
