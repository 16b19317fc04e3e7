"""A job as `find_jobs` gives it, whether it is made of a tracked record, a row or a parked job."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from celery_retrykit.jobs.describing import preview_text
from celery_retrykit.jobs.signatures import own_secret_names
from celery_retrykit.jobs.updates import Event, story_from
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations import cancelling, waiting
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.stores.index import About
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked import State
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.stores.waits import WaitKind

STATES = ("unsent", "queued", "running", "waiting", "held", "succeeded", "failed", "discarded")
#: How people see each state of a record.
TRACKED_STATES = {state: state.value for state in State} | {State.RECEIVED: "queued", State.MISSING: "queued"}
#: The states that a job can be in while its row has each status.
ROW_STATUSES = {
    Status.FAILED: ("failed",),
    Status.DISCARDED: ("discarded",),
    Status.RESOLVED: ("succeeded",),
    Status.RECOVERED: ("succeeded",),
    Status.REQUEUED: ("queued", "running", "unsent"),
}


@dataclass(frozen=True)
class FoundJob:
    task_id: str
    task_name: str
    #: One of STATES.
    state: str
    #: None if only the job's parked message has it.
    _queue: str | None = field(repr=False)
    #: When it came to this state.
    since: datetime
    #: What it is made of.
    source: Summary | Row | Parked = field(repr=False, compare=False)
    _runtime: Runtime = field(repr=False, compare=False)
    #: For a job that has failed or was discarded, the id of its row. Several such jobs can have had one task id.
    row_id: str | None = field(default=None, repr=False)

    @property
    def identity(self) -> str:
        return self.row_id or self.task_id

    @cached_property
    def queue(self) -> str:
        if self._queue is None and isinstance(self.source, Parked):
            return _queue_of(self._runtime, self.source)
        return self._queue or ""

    @property
    def about(self) -> About:
        if isinstance(row := self.source, Row):
            return About(preview=row.preview or "", part=row.part or "")
        return row.about or About()

    @property
    def redactor(self) -> Redactor:
        redactor = self._runtime.settings.redactor(own_secret_names(self._runtime, self.task_name))
        with suppress(ValueError):  # it could not be decrypted
            redactor.learn(json.loads(self.about.preview or "{}"))
        return redactor

    @property
    def preview(self) -> str:
        """Its first arguments, masked, as in `order_id=4711, token='********'`."""
        return preview_text(self.about.preview, self.redactor, 600)

    @property
    def story(self) -> list[Event]:
        """What has happened to it. It is empty for a job that is not tracked."""
        record = cancelling.current_record(self._runtime, self.task_id)
        return story_from(record.story) if record else []

    def cancel(self, by: str = "") -> bool:
        """Give a job that has not begun a discarded row, from which it can be requeued. False if it is too late."""
        return cancelling.cancel(self._runtime, self.task_id, by)

    def stop(self, by: str = "") -> bool:
        """Tell its worker to end the job where it stands. False if it is not running."""
        return cancelling.stop(self._runtime, self.task_id, by)


def from_record(runtime: Runtime, record: Summary) -> FoundJob:
    state, since = TRACKED_STATES[record.state], datetime.fromtimestamp(record.since, UTC)
    return FoundJob(record.task_id, record.task_name, state, record.queue, since, record, runtime)


def from_row(runtime: Runtime, row: Row) -> FoundJob:
    state = ROW_STATUSES[Status(row.status)][0]
    if row.status == Status.REQUEUED:
        state = "running" if row.running_since else "unsent" if row.send_at is not None else "queued"
    row_id = row.job_id if row.status in (Status.FAILED, Status.DISCARDED) else None
    return FoundJob(row.task_id, row.task_name, state, row.queue, row.changed_at, row, runtime, row_id)


def from_parked(runtime: Runtime, job: Parked, record: Summary | None) -> FoundJob:
    is_unsent = job.kind == WaitKind.UNSENT
    state = "unsent" if is_unsent else "held" if job.kind.is_hold else "waiting"
    since = datetime.fromtimestamp(job.since or 0, UTC)
    queue = record.queue if record else None
    return FoundJob(job.task_id, job.task_name, state, queue, since, job, runtime)


def _queue_of(runtime: Runtime, job: Parked) -> str:
    with suppress(UnreadableMessage):
        if found := waiting.peek(runtime, job.key):
            return runtime.codec.load(found[1].message).route.queue
    return ""
