"""Tracked jobs as a table: the writes, and what the leader asks in order to find the lost ones."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from django.db import connections, transaction
from django.db.models import Exists, F, OuterRef, Q, QuerySet

from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.tracked import (
    ENDED,
    ON_A_WORKER,
    PARKED,
    SHORTEST_HISTORY,
    STAGES,
    TRACKED_FORMAT,
    Flow,
    Record,
    State,
    Write,
    version_of,
)
from django_retrykit.models import FailedJob, TrackedJob
from django_retrykit.stores import unobtrusive
from django_retrykit.stores.clock import DatabaseNow, database_time
from django_retrykit.stores.queue_figures import flow_of
from django_retrykit.stores.tracked_search import DatabaseTrackedSearch
from django_retrykit.stores.tracked_writes import upsert

_MAY_TURN_UP_FOR = 7 * 86400
_ABANDONED_AFTER = 30 * 86400
_COLUMNS = [each.name for each in fields(Record) if each.name not in ("has_begun", "message")] + ["begun"]


def _at_stage(old: State, new: State) -> Any:
    """The version of the same message in another state."""
    return F("version") + (version_of(0, new) - version_of(0, old))


def _sequence_in(state: State) -> Any:
    return (F("version") - version_of(0, state)) / STAGES


class DatabaseTrackedJobs:
    def __init__(self, alias: str, scope: Scope, keeps_successes: bool = True) -> None:
        self.alias, self.environment, self.keeps_successes = alias, scope.environment, keeps_successes
        self._search = DatabaseTrackedSearch(alias, scope)

    @property
    def _jobs(self) -> QuerySet[TrackedJob]:
        return TrackedJob.objects.using(self.alias).filter(
            environment=self.environment, format_version__lte=TRACKED_FORMAT
        )

    def ping(self) -> None:
        self._jobs.filter(key="").exists()

    def now(self) -> float:
        return database_time(self.alias)

    def is_in_a_test_case(self) -> bool:
        return unobtrusive.is_in_a_test_case(self.alias)

    def write(self, writes: Sequence[Write]) -> None:
        if not unobtrusive.is_forbidden_by_a_test(self.alias):
            with unobtrusive.unobtrusively(self.alias):
                writes = self._search.without_erased_data(writes)
                if not self.keeps_successes:
                    writes = self._search.without_successes(writes)
                upsert(connections[self.alias], self.environment, writes)

    def give_back(self, worker: str, keys: Sequence[str] | None = None) -> None:
        jobs = self._jobs.filter(Q() if keys is None else Q(key__in=keys), worker=worker)
        with unobtrusive.unobtrusively(self.alias):
            for state in ON_A_WORKER:
                jobs.filter(state=state).update(
                    **{"begun": _sequence_in(state)} if state == State.RUNNING else {},  # first, for MySQL
                    version=_at_stage(state, State.QUEUED),
                    state=State.QUEUED,
                    since=DatabaseNow(),
                )

    def look_up(self, keys: Sequence[str], with_messages: bool = False) -> list[Record]:
        return _records(self._jobs.filter(key__in=keys), with_messages)

    def queues(self) -> list[str]:
        """The index leads from one queue straight to the next."""
        found, queues = list[str](), self._queued.order_by("queue").values_list("queue", flat=True)
        while queue := queues.filter(queue__gt=found[-1] if found else "").first():
            found.append(queue)
        return found

    def queued_since(self, queue: str) -> float | None:
        return self._queued.filter(queue=queue).order_by("since").values_list("since", flat=True).first()

    def flow(self, queue: str, now: float) -> Flow:
        return flow_of(self._jobs.filter(queue=queue), now)

    def newest_queued(self, queue: str) -> Record | None:
        plain = self._queued.filter(queue=queue, due=None, worker="", priority__isnull=False)
        return next(iter(_records(plain.order_by("-since")[:1])), None)

    def queued_before(self, queue: str, priority: int | None, moment: float, limit: int) -> list[Record]:
        jobs = self._queued.filter(Q(due=None) | Q(due__lt=moment), queue=queue, since__lt=moment)
        jobs = jobs.filter(priority__isnull=False) if priority is None else jobs.filter(priority=priority)
        return _records(jobs.order_by("since")[:limit])

    def postpone(self, keys: Sequence[str]) -> None:
        with unobtrusive.unobtrusively(self.alias):
            self._queued.filter(key__in=keys).update(since=DatabaseNow())

    def parked_after(self, last: Record | None, limit: int) -> list[Record]:
        page: list[Record] = []
        for state in PARKED[
            PARKED.index(last.state) if last else 0 :
        ]:  # one at a time, as the index has them
            jobs = self._jobs.filter(state=state).order_by("since", "key")
            if last and last.state == state:
                jobs = jobs.filter(since__gte=last.since).exclude(since=last.since, key__lte=last.key)
            page += _records(jobs[: limit - len(page)])
        return page

    def mark_missing(self, records: Sequence[Record]) -> None:
        seen = {record.key: (record.version, record.since) for record in records}
        with unobtrusive.unobtrusively(self.alias), transaction.atomic(self.alias):
            locked = self._jobs.filter(key__in=seen).order_by("key").select_for_update()
            same = [
                row[0] for row in locked.values_list("key", "version", "since") if seen[row[0]] == row[1:]
            ]
            for state in {record.state for record in records}:
                self._jobs.filter(key__in=same, state=state).update(
                    replaced=_sequence_in(state),
                    lost_job=None,
                    unconfirmed_wait=None,
                    version=_at_stage(state, State.MISSING),
                    state=State.MISSING,
                )

    def missing(self, limit: int) -> list[Record]:
        return _records(self._jobs.filter(state=State.MISSING).order_by("since")[:limit], with_messages=True)

    def note_row(self, key: str, job_id: str, unconfirmed_wait: str | None) -> None:
        self._jobs.filter(key=key).update(lost_job=job_id, unconfirmed_wait=unconfirmed_wait)

    def unconfirmed(self, limit: int) -> list[Record]:
        return _records(self._jobs.filter(state=State.FAILED, unconfirmed_wait__isnull=False)[:limit])

    def claim(self, write: Write, has_turned_up: bool = False) -> Record | None:
        job = self._jobs.filter(key=write.key)
        taken = {
            "version": write.version,
            "state": write.state,
            "since": DatabaseNow(),
            "message": write.message,
        }
        if has_turned_up:
            job.update(**taken, wait="", replaced=None, lost_job=None, unconfirmed_wait=None)
            return None
        is_replaced = Q(replaced__gte=write.version // STAGES)
        # Once this has changed the record, the leader cannot mark it as missing.
        job.exclude(is_replaced).filter(version__lte=write.version).update(**taken, wait="")
        return next(iter(_records(job.filter(is_replaced))), None)

    def forget(self, keys: Sequence[str], worker: str = "") -> None:
        self._jobs.filter(Q(worker=worker, state__in=ON_A_WORKER) if worker else Q(), key__in=keys).delete()

    def expired(self, history: float, is_tracking_on: bool) -> QuerySet[TrackedJob]:
        """With tracking off, no record would be kept up to date, and its job would later look lost."""
        if not is_tracking_on:
            return self._jobs
        before = self.now() - max(history, SHORTEST_HISTORY)
        # While a row says that a job is lost, its record lets the message run only once if it turns up.
        lost_rows = FailedJob.objects.using(self.alias).filter(job_id=OuterRef("lost_job"), status="failed")
        ended = self._jobs.filter(state__in=ENDED, since__lt=before)
        return ended.filter(Q(replaced=None) | (Q(since__lt=before - _MAY_TURN_UP_FOR) & ~Exists(lost_rows)))

    def abandoned(self) -> QuerySet[TrackedJob]:
        """A job that cannot be judged, such as one for a temporary queue, must not keep its message for ever."""
        before = self.now() - _ABANDONED_AFTER
        return self._queued.filter(Q(due=None) | Q(due__lt=before), since__lt=before)

    @property
    def _queued(self) -> QuerySet[TrackedJob]:
        return self._jobs.filter(state=State.QUEUED)


def _records(jobs: QuerySet[TrackedJob], with_messages: bool = False) -> list[Record]:
    rows: Any = jobs.values(*_COLUMNS, *["message"] if with_messages else [])
    return [
        Record(
            has_begun=row.pop("begun") == row["version"] // STAGES,
            **row | {"state": State(row["state"]), "message": bytes(row.get("message", b""))},
        )
        for row in rows
    ]
