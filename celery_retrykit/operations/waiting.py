"""Parked jobs, for code that wants to list them, run them now or cancel them."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Self
from uuid import uuid4

from celery import Celery

from celery_retrykit.capture import ErrorText, digest
from celery_retrykit.execution import workflow
from celery_retrykit.jobs import rows, tracking
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.work import Ending
from celery_retrykit.operations import activity
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import CANCELLED, Status
from celery_retrykit.stores.index import About
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.text import count_of, one_line
from celery_retrykit.waiting.cancelling import drop
from celery_retrykit.waiting.parking import to_parked

_LEASE = 10.0
_MOST_NOTES = 10
_REVOKED = ErrorText("celery.exceptions.TaskRevokedError", "It was cancelled before it had run.")
NEVER = datetime(9999, 1, 1, tzinfo=UTC)
RUN_NOW, CANCEL = "made due", CANCELLED


@dataclass(frozen=True)
class WaitingJob:
    task_id: str
    task_name: str
    due_at: datetime
    #: "unsent", "scheduled", "retry", "snooze", "outage", "running", or the guard, pause or order that holds it.
    #: A guard's job is due when it would give up, and a paused one at NEVER.
    why: str
    key: str = field(repr=False)
    _kit: Runtime = field(repr=False, compare=False)
    #: For a job in the outbox: since when the broker should have had it.
    unsent_since: datetime | None = None
    _token: str = field(default="", repr=False, compare=False)
    #: By a guard, by a pause, or for its turn.
    is_held: bool = False

    def run_now(self, by: str = "", *, any_environment: bool = False) -> bool:
        """Make the job due. False if the wait that this stands for is over."""
        return Handler(self._kit, by, any_environment=any_environment).run_now(self.key, self._token)

    def cancel(self, by: str = "", *, any_environment: bool = False) -> bool:
        """Its result becomes REVOKED, and it gets a discarded row. False if it is no longer parked."""
        return Handler(self._kit, by, any_environment=any_environment).cancel(self.key)


def waiting_jobs(task: str | None = None, app: Celery | None = None) -> Iterator[WaitingJob]:
    """The parked jobs, soonest first. `task` is a task's name or a glob."""
    runtime = get_runtime(app)
    for job in heapq.merge(*(store.waiting() for store in runtime.parking), key=lambda job: job.due):
        if task is None or fnmatchcase(job.task_name, task):
            yield as_waiting(runtime, job)


def as_waiting(runtime: Runtime, job: Parked) -> WaitingJob:
    due, since = datetime.fromtimestamp(min(job.due, NEVER.timestamp()), UTC), job.unsent_since
    unsent_since = datetime.fromtimestamp(since, UTC) if since and since <= time.time() else None
    return WaitingJob(
        job.task_id, job.task_name, due, job.why, job.key, runtime, unsent_since, job.token, job.kind.is_hold
    )


def peek(runtime: Runtime, key: str) -> tuple[ParkingStore, Parked] | None:
    """Raises only if the job may be in a store that is down."""
    trouble = None
    for store in runtime.parking:
        try:
            if job := store.peek(key):
                return store, job
        except Exception as error:
            trouble = error
    if trouble:
        raise trouble
    return None


def job_id_in(key: str) -> str:
    return key.partition(".")[2].partition(".")[0]


@dataclass
class Handler:
    """Runs and cancels parked jobs on behalf of one person, and counts what came of it.

    As a context manager, it leaves one entry in the log of actions for all of them.
    """

    runtime: Runtime
    by: str = ""
    #: When the person looked. What others have done before that is no news to them.
    as_of: float | None = None
    #: The person has confirmed that jobs of other environments are meant too.
    any_environment: bool = False

    done: list[Parked] = field(default_factory=list)
    #: The jobs that were left alone, by why.
    skipped: Counter[str] = field(default_factory=Counter)
    #: Jobs to which this person has done the same since they looked, as with a double click.
    repeats: int = 0
    #: In a `with` block, what is still to be noted: each job that was changed, and the verb for that.
    _unnoted: list[tuple[str, Parked]] | None = None

    def __enter__(self) -> Self:
        self._unnoted = []
        return self

    def __exit__(self, *_: object) -> None:
        unnoted, self._unnoted = self._unnoted or [], None
        if len(unnoted) == 1:
            self._note(*unnoted[0])
        elif unnoted:
            tasks = ", ".join(sorted({job.task_name for _, job in unnoted}))
            subject = f"{count_of(len(unnoted))} of {tasks}"
            activity.note(self.runtime, self.by, unnoted[0][0], subject, ref=self._click)

    @property
    def _click(self) -> str:
        """The same for both requests of a double click."""
        return digest(self.by, repr(self.as_of)) if self.as_of else ""

    def _note(self, verb: str, job: Parked) -> None:
        if self._unnoted is None:
            activity.note(
                self.runtime, self.by, verb, f"{job.task_name}[{job.task_id}]", ref=job_id_in(job.key)
            )
        else:
            self._unnoted.append((verb, job))

    def run_now(self, key: str, token: str = "") -> bool:
        """`token` is that of the wait which the person saw. A later wait of the same job is left alone."""

        def is_seen(job: Parked) -> bool:
            return job.token == token if token else (job.since or 0) <= (self.as_of or math.inf)

        return self._act(RUN_NOW, key, is_seen, self._make_due)

    def cancel(self, key: str) -> bool:
        return self._act(CANCEL, key, lambda _: True, self._cancel)

    def _act(
        self,
        verb: str,
        key: str,
        is_seen: Callable[[Parked], bool],
        act: Callable[[ParkingStore, Parked, Parked], None],
    ) -> bool:
        if not (found := peek(self.runtime, key)) or not is_seen(found[1]):
            return self._came_late(
                verb, key, "waiting again, after another attempt" if found else "no longer waiting"
            )
        store, job = found
        if self.runtime.scope.is_foreign(job.environment) and not self.any_environment:
            self.skipped[f"stored by the environment {job.environment!r}"] += 1
            return False
        if verb == CANCEL and (refusal := self._why_not_cancel(job)):
            self.skipped[refusal] += 1
            return False
        if (claimed := store.claim(key, _LEASE)) is None:
            return self._came_late(verb, key, "no longer waiting")
        try:
            if is_same := claimed.token == job.token:
                act(store, claimed, job)
        finally:  # this does nothing once it has been replaced or removed
            store.release([claimed], claimed.seconds_left)
        if not is_same:
            return self._came_late(verb, key, "waiting again, after another attempt")
        self.done.append(job)
        self._note(verb, job)
        return True

    def _came_late(self, verb: str, key: str, state: str) -> bool:
        if (last := self._last_action(key)) is None:
            self.skipped[state] += 1
        elif self.as_of and last == (verb, one_line(self.by, 255)):
            self.repeats += 1
        else:
            self.skipped[f"already {last[0]} {activity.by_whom(last[1])}"] += 1
        return False

    def _last_action(self, key: str) -> tuple[str, str] | None:
        """What has been done to the job since the person looked, and by whom."""
        row = self.runtime.failures and self.runtime.failures.get(job_id_in(key))
        if row and row.state == CANCELLED:
            return CANCEL, next(
                each.get("by", "") for each in reversed(row.history) if each["event"] == CANCELLED
            )
        for ref in filter(None, [job_id_in(key), self._click]):
            for last in activity.latest(self.runtime, ref, 1):
                if last.verb in (RUN_NOW, CANCEL) and last.at >= (self.as_of or 0):
                    return last.verb, last.by
        return None

    def _why_not_cancel(self, job: Parked) -> str | None:
        try:
            work = self.runtime.codec.load(job.message).header().work
        except UnreadableMessage as error:
            return f"unreadable ({error})"
        return "over already, and only waiting to have that recorded" if work else None

    def _make_due(self, store: ParkingStore, claimed: Parked, seen: Parked) -> None:
        # Its holder's id is not read back, so it is parked with no hold. It meets its guards again on the worker.
        due = replace(seen, token=uuid4().hex, since=time.time())
        envelope = None
        with suppress(UnreadableMessage):  # a dispatcher sees to that
            envelope = _noted(self.runtime.codec.load(claimed.message), "run_now", self.by)
            due = replace(to_parked(self.runtime, envelope, claimed, is_indexed=False), about=seen.about)
        store.park(replace(due, key=claimed.key, unsent_since=claimed.unsent_since), 0)
        if envelope:
            tracking.note_parked(self.runtime, envelope, Wait(time.time(), WaitKind.SCHEDULED), claimed.key)

    def _cancel(self, store: ParkingStore, claimed: Parked, seen: Parked) -> None:
        record_cancel(self.runtime, self.runtime.codec.load(claimed.message), self.by, seen.about)
        drop(self.runtime, store, claimed)


def record_cancel(runtime: Runtime, envelope: Envelope, by: str, about: About | None) -> None:
    """Give a job that a person cancels its discarded row."""
    envelope = _noted(envelope, CANCELLED, by)
    last = next(iter(envelope.header().history[-1:]), None)
    error = ErrorText(last.error_type, last.message) if last else _REVOKED
    ending = Ending(
        status=Status.DISCARDED,
        reason=Reason.CANCELLED,
        error=replace(error, cause=Reason.CANCELLED),
        attempts=envelope.attempt - 1,
        linked_ids=workflow.linked_ids(envelope, trusted=False),
    )
    rows.record(runtime, envelope, ending, about=about)


def _noted(envelope: Envelope, name: str, by: str) -> Envelope:
    header, note = envelope.header(), rows.event(name, by=one_line(by, 255))
    return envelope.with_headers(header.but(notes=(*header.notes, note)[-_MOST_NOTES:], not_before=None))
