"""Parked jobs, for code that wants to list them, run them now or cancel them."""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from celery import Celery

from celery_retrykit.jobs.sending import drop
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.parking import Parked, ParkingStore

_LEASE = 10.0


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

    @property
    def is_held(self) -> bool:
        return self.why.startswith(GUARDS)

    def run_now(self) -> bool:
        """Make the job due. False if it is no longer parked."""
        return run_now(self._kit, self.key) is not None

    def cancel(self, by: str = "") -> bool:
        """Drop the job for good; its result becomes REVOKED. False if it is no longer parked."""
        return cancel(self._kit, self.key, by) is not None


def waiting_jobs(task: str | None = None, app: Celery | None = None) -> Iterator[WaitingJob]:
    """The parked jobs, soonest first. `task` is a task's name or a glob."""
    runtime = get_runtime(app)
    for job in heapq.merge(*(store.waiting() for store in runtime.parking), key=lambda job: job.due):
        if task is None or fnmatchcase(job.task_name, task):
            due, since = datetime.fromtimestamp(job.due, UTC), job.unsent_since
            unsent_since = datetime.fromtimestamp(since, UTC) if since and since <= time.time() else None
            yield WaitingJob(job.task_id, job.task_name, due, job.why, job.key, runtime, unsent_since)


def run_now(runtime: Runtime, key: str) -> Parked | None:
    claimed = _claim(runtime, key)
    for store, job in claimed:
        store.release([job], 0)
    return claimed[0][1] if claimed else None


def cancel(runtime: Runtime, key: str, by: str = "") -> Parked | None:
    claimed = _claim(runtime, key)
    for store, job in claimed:
        drop(runtime, store, job, by)
    return claimed[0][1] if claimed else None


def _claim(runtime: Runtime, key: str) -> list[tuple[ParkingStore, Parked]]:
    return [(store, job) for store in runtime.parking if (job := store.claim(key, _LEASE))]
