"""Finding any job. Three sources know of jobs, and several may know of the same one.

A row is the truth about a job that has failed or was discarded. Otherwise the parking stores are, and then the job's
tracked record. A row that is requeued or resolved counts only if neither of those knows better.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, islice
from operator import attrgetter

from celery import Celery

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.own_buffer import write_own_buffer
from celery_retrykit.operations.search import parked_search
from celery_retrykit.operations.search.found_jobs import (
    ROW_STATUSES,
    STATES,
    TRACKED_STATES,
    FoundJob,
    from_parked,
    from_record,
    from_row,
)
from celery_retrykit.operations.search.query import argument
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.policy.errors import brief
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.index import Wanted
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked import State, record_key
from celery_retrykit.stores.tracked_search import Summary, SummaryFilter
from celery_retrykit.waiting.parking import parking_key_of

_PAGE = 100
#: The parking stores list jobs by when they are due, so only this many are sorted by age. The rest come last.
_MOST_SORTED = 1000
_since = attrgetter("since")


def find_jobs(
    task: str | None = None,
    state: str | None = None,
    arguments: Mapping[str, object] | None = None,
    *,
    task_id: str | None = None,
    app: Celery | None = None,
) -> Iterator[FoundJob]:
    """The jobs that meet every condition that is given, newest first. `task` is a task's name or a glob."""
    runtime = get_runtime(app)
    if state is not None and state not in STATES:
        raise RequeueError(f"{brief(state)} is not a state. Choose from {', '.join(STATES)}.")
    runtime.need_failures()
    write_own_buffer(runtime)
    wanted = tuple(argument(runtime, *pair) for pair in (arguments or {}).items())
    return JobSearch(runtime, task, state, wanted, task_id).jobs()


@dataclass
class JobSearch:
    runtime: Runtime
    task: str | None = None
    state: str | None = None
    arguments: tuple[Wanted, ...] = ()
    task_id: str | None = None
    _seen: set[str] = field(default_factory=set)

    def jobs(self) -> Iterator[FoundJob]:
        parked = self._parked()
        soonest = sorted(islice(parked, _MOST_SORTED), key=lambda job: job.since or 0, reverse=True)
        sources = self.resolved(soonest), self.resolved(self._tracked()), self.resolved(self._rows())
        for job in chain(heapq.merge(*sources, key=_since, reverse=True), self.resolved(parked)):
            if job.identity not in self._seen:
                self._seen.add(job.identity)
                yield job

    def record_filter(
        self, terms: tuple[tuple[Wanted, ...], ...] = (), most: int | None = None
    ) -> SummaryFilter:
        return SummaryFilter(
            terms=(*terms, *((wanted,) for wanted in self.arguments)),
            states=tuple(state for state, shown in TRACKED_STATES.items() if self.state in (None, shown)),
            task=self.task,
            history=self.runtime.settings.HISTORY,
            most=most,
        )

    @property
    def statuses(self) -> tuple[Status, ...]:
        """Those of the rows whose jobs can be in the state that is asked for."""
        return tuple(status for status, shown in ROW_STATUSES.items() if self.state in (None, *shown))

    @property
    def row_filter(self) -> RowFilter:
        return RowFilter(
            ids=() if self.task_id is None else (self.task_id,),
            arguments=self.arguments,
            task=self.task,
            statuses=self.statuses if self.state else (),
            environment=self.runtime.scope.environment,
        )

    def _tracked(self) -> Iterable[Summary]:
        if not (self.runtime.tracks_jobs and self.runtime.database):
            return ()
        if self.task_id is not None:
            return filter(self.record_filter().admits, _records(self.runtime, [self.task_id]).values())
        return self.runtime.database.tracked_search.find(self.record_filter())

    def _rows(self) -> Iterable[Row]:
        return self.runtime.need_failures().find(self.row_filter) if self.statuses else ()

    def _parked(self) -> Iterator[Parked]:
        if self.state not in (None, "unsent", "waiting", "held"):
            return
        where = parked_search.ParkedFilter(arguments=self.arguments, task=self.task, id_prefix=self.task_id)
        for store in self.runtime.parking:
            with _reaching_parking(self.runtime):
                for job in parked_search.each_match(self.runtime, store, where):
                    if self.task_id in (None, job.task_id) and not job.kind.is_report:
                        yield job

    def resolved(self, source: Iterable[Summary | Row | Parked]) -> Iterator[FoundJob]:
        """Each of these jobs as all the sources together know it."""
        runtime = self.runtime
        own = (each for each in source if not runtime.scope.is_foreign(each.environment))
        oldest_success = datetime.fromtimestamp(time.time() - runtime.settings.HISTORY, UTC)
        while page := list(islice(own, _PAGE)):
            for job in sorted(filter(None, _resolve(runtime, page)), key=_since, reverse=True):
                is_forgotten = job.state == "succeeded" and (
                    not runtime.settings.HISTORY or job.since < oldest_success
                )
                if self.state in (None, job.state) and not is_forgotten:
                    yield job


def _resolve(runtime: Runtime, page: list[Summary | Row | Parked]) -> Iterator[FoundJob | None]:
    records = {each.task_id: each for each in page if isinstance(each, Summary)}
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    if records:
        where = RowFilter(ids=tuple(records), environment=runtime.scope.environment)
        for row in runtime.need_failures().find(where):
            rows[row.task_id].append(row)
    else:
        records = _records(runtime, [each.task_id for each in page])
    keys = [parking_key_of(each) for each in page if isinstance(each, Row) and each.status == Status.REQUEUED]
    parked: dict[str, Parked] = {}
    for store in runtime.parking if keys else ():
        with _reaching_parking(runtime):
            parked |= {job.task_id: job for job in store.look_up(keys)}
    for each in page:
        record = records.get(each.task_id)
        if isinstance(each, Parked):
            yield from_parked(runtime, each, record)
        elif isinstance(each, Summary):
            yield from_record_or_row(runtime, each, next(iter(rows[each.task_id]), None))
        elif each.status == Status.REQUEUED and each.task_id in parked:
            yield from_parked(runtime, parked[each.task_id], record)
        elif record and each.status not in (Status.FAILED, Status.DISCARDED):
            yield from_record_or_row(runtime, record, each)
        else:
            yield from_row(runtime, each)


def from_record_or_row(runtime: Runtime, record: Summary, row: Row | None) -> FoundJob | None:
    if row is None:
        return None if record.state == State.FAILED else from_record(runtime, record)
    # A record is written a moment after its row. One that is later than that is of a requeue, or of a new job.
    has_given_up = record.state == State.FAILED or (
        record.state == State.DISCARDED and row.status in (Status.FAILED, Status.DISCARDED)
    )
    is_row_later = row.changed_at.timestamp() > record.since
    is_under_way = row.status == Status.REQUEUED and not record.state.has_ended
    if has_given_up or (is_row_later and not is_under_way):
        return from_row(runtime, row)
    return from_record(runtime, record)


def _records(runtime: Runtime, task_ids: list[str]) -> dict[str, Summary]:
    if not (runtime.tracks_jobs and runtime.database):
        return {}
    keys = [record_key(task_id, runtime.scope.environment) for task_id in task_ids]
    return {record.task_id: record for record in runtime.database.tracked_search.look_up(keys)}


def _reaching_parking(runtime: Runtime) -> AbstractContextManager[object]:
    """Where jobs are tracked, their records stand in for a parking store that is down."""
    return unless_down("Cannot search a parking store") if runtime.tracks_jobs else nullcontext()
