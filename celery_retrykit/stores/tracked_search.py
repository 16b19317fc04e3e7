"""The tracked jobs as people see them: finding them, cancelling them, and erasing their data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from celery_retrykit.stores.index import About, Wanted
from celery_retrykit.stores.outlines import Tally
from celery_retrykit.stores.tracked import State

#: The version of a record whose data was erased. No write is newer, so none brings the data back.
ERASED_VERSION = 2**62
#: A write that is older than this many seconds is checked against the recent erasures. An erasure waits for the others.
LATE_WRITE = 0.4


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    key: str
    task_id: str
    task_name: str
    parent_id: str | None
    environment: str
    version: int
    state: State
    since: float
    queue: str
    due: float | None
    #: These two are as `jobs/updates.py` writes them.
    wait: str
    story: str
    unconfirmed_wait: str | None
    about: About | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class SummaryFilter:
    #: A job has at least one of each group.
    terms: tuple[tuple[Wanted, ...], ...] = ()
    states: tuple[State, ...] = tuple(State)
    #: A task's name, or a glob.
    task: str | None = None
    #: Leave out the jobs that succeeded longer ago than this many seconds.
    history: float | None = None
    #: Only the jobs that have no `about`, and so no terms.
    is_unindexed: bool = False
    #: Stop after looking at about so many of the jobs that have a term.
    most: int | None = None

    def admits(self, job: Summary) -> bool:
        """This does not look at `history`, for which the store's clock is needed."""
        terms = job.about.terms if job.about else ()
        return (
            job.state in self.states
            and (self.task is None or self.task == job.task_name or fnmatchcase(job.task_name, self.task))
            and all(any(wanted.is_among(terms) for wanted in group) for group in self.terms)
        )


#: The seconds for which a cancellation is kept, and by which the commit of one may be late.
CANCELLED_FOR, LATEST_COMMIT = 30 * 86400, 60.0


class TrackedSearch(Protocol):
    """It reads the records of every environment, but none that was erased."""

    def find(self, where: SummaryFilter) -> Iterator[Summary]:
        """Newest first. Records may be changed while this runs."""

    def look_up(self, keys: Sequence[str]) -> list[Summary]: ...

    def tally(self, workflow: str) -> list[Tally]: ...

    def in_workflow(self, workflow: str, groups: Sequence[str], limit: int) -> list[Summary]:
        """Any of the workflow's jobs that are in these groups."""

    def message(self, key: str) -> bytes:
        """Empty if the job has ended."""

    def rewrite(self, job: Summary, message: bytes | None = None) -> bool:
        """Store its `about`, its waits and that message. False if the job has moved on since it was read."""

    def erase(self, keys: Sequence[str]) -> None: ...

    def note_erasure(self, arguments: Sequence[Wanted]) -> None:
        """If a job with these arguments was sent before now, and is written late, it is erased and cancelled."""

    def cancel(self, key: str, sequence: int) -> None:
        """No worker is to run the job's messages up to this sequence number."""

    def recent_cancellations(self) -> str:
        """A text that changes when a job is cancelled."""

    def cancelled_since(self, moment: float) -> list[tuple[str, int, float]]:
        """The key, the sequence number and the time of each, oldest first."""
