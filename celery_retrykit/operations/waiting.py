"""Parked jobs, for code that wants to list them, run them now or cancel them."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from uuid import uuid4

from celery import Celery

from celery_retrykit.capture import ErrorText
from celery_retrykit.execution import workflow
from celery_retrykit.jobs import rows
from celery_retrykit.jobs.sending import Outgoing, drop
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.work import Ending
from celery_retrykit.operations import activity
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.guards import HOLDERS
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import CANCELLED, Status
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.text import one_line

_LEASE = 10.0
_MOST_NOTES = 10
_REVOKED = ErrorText("celery.exceptions.TaskRevokedError", "It was cancelled before it had run.")
RUN_NOW, CANCEL = "made due", CANCELLED


@dataclass(frozen=True)
class WaitingJob:
    task_id: str
    task_name: str
    due_at: datetime
    #: "unsent", "scheduled", "retry", "snooze", "outage", "running", or the guard that holds it;
    #: then `due_at` is when it would give up.
    why: str
    key: str = field(repr=False)
    _kit: Runtime = field(repr=False, compare=False)
    #: For a job in the outbox: since when the broker should have had it.
    unsent_since: datetime | None = None
    _token: str = field(default="", repr=False, compare=False)

    @property
    def is_held(self) -> bool:
        return self.why.startswith(HOLDERS)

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
    due, since = datetime.fromtimestamp(job.due, UTC), job.unsent_since
    unsent_since = datetime.fromtimestamp(since, UTC) if since and since <= time.time() else None
    return WaitingJob(job.task_id, job.task_name, due, job.why, job.key, runtime, unsent_since, job.token)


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
    """Runs and cancels parked jobs on behalf of one person, and counts what came of it."""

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
            store.release([claimed], max(claimed.due - time.time(), 0))
        if not is_same:
            return self._came_late(verb, key, "waiting again, after another attempt")
        self.done.append(job)
        activity.note(self.runtime, self.by, verb, f"{job.task_name}[{job.task_id}]", ref=job_id_in(key))
        return True

    def _came_late(self, verb: str, key: str, state: str) -> bool:
        last = next(iter(activity.latest(self.runtime, job_id_in(key), 1)), None)
        if last is None or last.verb not in (RUN_NOW, CANCEL) or last.at < (self.as_of or 0):
            self.skipped[state] += 1
        elif self.as_of and (last.verb, last.by) == (verb, one_line(self.by, 255)):
            self.repeats += 1
        else:
            self.skipped[f"already {last.verb} {activity.by_whom(last.by)}"] += 1
        return False

    def _why_not_cancel(self, job: Parked) -> str | None:
        try:
            work = self.runtime.codec.load(job.message).header().work
        except UnreadableMessage as error:
            return f"unreadable ({error})"
        return "over already, and only waiting to have that recorded" if work else None

    def _noted(self, job: Parked, name: str) -> Envelope:
        envelope = self.runtime.codec.load(job.message)
        header, note = envelope.header(), rows.event(name, by=one_line(self.by, 255))
        return envelope.with_headers(header.but(notes=(*header.notes, note)[-_MOST_NOTES:], not_before=None))

    def _make_due(self, store: ParkingStore, claimed: Parked, seen: Parked) -> None:
        if self.runtime.redis_guards:
            self.runtime.redis_guards.withdraw(claimed)
        try:
            due = Outgoing(self._noted(claimed, "run_now"), 0, claimed.why).parked(
                self.runtime.codec, seen.about
            )
        except UnreadableMessage:  # a dispatcher sees to it
            due = replace(seen, token=uuid4().hex)
        store.park(replace(due, key=claimed.key, unsent_since=claimed.unsent_since), 0)

    def _cancel(self, store: ParkingStore, claimed: Parked, seen: Parked) -> None:
        envelope = self._noted(claimed, CANCELLED)
        last = next(iter(envelope.header().history[-1:]), None)
        error = ErrorText(last.error_type, last.message) if last else _REVOKED
        ending = Ending(
            status=Status.DISCARDED,
            reason=Reason.CANCELLED,
            error=replace(error, cause=Reason.CANCELLED),
            attempts=envelope.attempt - 1,
            linked_ids=workflow.linked_ids(envelope, trusted=False),
        )
        rows.record(self.runtime, envelope, ending, about=seen.about)
        drop(self.runtime, store, claimed)
