"""Whether a job is still to run, for the duties that delete what was kept for it."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from celery_retrykit.jobs import rows
from celery_retrykit.messages.header import task_digest
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import CANCELLED, Row, RowFilter, Status
from celery_retrykit.stores.tracked import record_key
from celery_retrykit.stores.tracked_search import Summary


class Where(Enum):
    UNDER_WAY = auto()
    FAILED = auto()
    #: It was recovered or cancelled. Nothing waits for it, but a person can still requeue it.
    SET_ASIDE = auto()
    ENDED = auto()
    #: It has no row, is not parked and is not tracked. It may be on the broker.
    UNKNOWN = auto()


class Sighting(NamedTuple):
    """A job, and a time at which it had not ended. What is older belongs to another job with that task id."""

    job: str
    task_id: str
    at: float


def where_are(runtime: Runtime, jobs: Sequence[Sighting]) -> list[Where]:
    if not jobs:
        return []
    keys = [record_key(job.task_id, runtime.scope.environment) for job in jobs]
    records = (
        {each.key: each for each in runtime.database.tracked_search.look_up(keys)} if runtime.database else {}
    )
    ids = tuple({id_ for job in jobs for id_ in (job.job, job.task_id)})
    found = list(runtime.need_failures().find(RowFilter(ids=ids)))
    return [
        _where(runtime, job, [row for row in found if _is_of(row, job)], records.get(key))
        for job, key in zip(jobs, keys, strict=True)
    ]


def _is_of(row: Row, job: Sighting) -> bool:
    return row.job_id == job.job or (row.task_id == job.task_id and row.changed_at.timestamp() >= job.at)


def _where(runtime: Runtime, job: Sighting, own_rows: list[Row], record: Summary | None) -> Where:
    if any(row.status == Status.FAILED for row in own_rows):
        return Where.FAILED
    if (
        any(row.status == Status.REQUEUED or row.running_since for row in own_rows)
        or (record and not record.state.has_ended)
        or any(store.keys(f"{task_digest(job.task_id)}.") for store in runtime.parking)
    ):
        return Where.UNDER_WAY
    if any(row.state in (Status.RECOVERED, CANCELLED) for row in own_rows):
        return Where.SET_ASIDE
    has_a_closed_row = any(not rows.is_crash_withdrawn(row) for row in own_rows)
    return Where.ENDED if has_a_closed_row or (record and record.since >= job.at) else Where.UNKNOWN
