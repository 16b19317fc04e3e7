"""Reading the jobs of one workflow, from the rows and the tracked records. A large group is counted, and not read."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from celery_retrykit.jobs.describing import describe
from celery_retrykit.jobs.outlining import MOST_LISTED
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.cancelling import current_record
from celery_retrykit.operations.search.found_jobs import (
    ROW_STATUSES,
    TRACKED_STATES,
    FoundJob,
    from_parked,
    from_record,
    from_row,
)
from celery_retrykit.operations.search.jobs import from_record_or_row
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.outlines import Outline, Tally, steps_in
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.tracked import State, record_key
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.waiting.cancelling import parked_keys

_MOST_READ = 120
#: Of a group that is counted, this many failed members are shown too.
_MOST_EXAMPLES = 5


@dataclass(frozen=True)
class Member:
    """A job that has a row or a record, or is parked."""

    key: str
    job: FoundJob
    outline: Outline | None
    row: Row | None = None
    is_tracked: bool = False

    @property
    def workflow(self) -> str:
        return self.outline.workflow if self.outline else self.key

    @property
    def never_ran(self) -> bool:
        """Whether its row only says why its chord cannot finish."""
        return (
            self.row is not None
            and self.row.reason == Reason.NEVER_RAN
            and self.row.status != Status.RESOLVED
        )

    @property
    def state(self) -> str:
        if self.never_ran:
            return "never ran"
        is_recovered = self.row and self.row.status == Status.RECOVERED
        return Status.RECOVERED.value if is_recovered else self.job.state


def member_of(runtime: Runtime, record: Summary | None, row: Row | None) -> Member:
    """Give at least one of them."""
    outline = Outline.load(
        (row and row.outline) or (record and record.about and record.about.outline) or None
    )
    if record:
        if row and row.reason == Reason.NEVER_RAN:  # only a job that was sent has a record
            row = None
        job = from_record_or_row(runtime, record, row) or from_record(runtime, record)
        return Member(record.key, job, outline, row, is_tracked=True)
    assert row
    key = outline.job if outline else row.workflow or record_key(row.task_id, row.environment or "")
    return Member(key, from_row(runtime, row), outline, row)


def failed_member(runtime: Runtime, row: Row) -> Member:
    """A row that an earlier release stored has no outline, so one is made from its message."""
    if row.workflow is None:
        with suppress(UnreadableMessage):
            envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
            row = replace(row, outline=describe(runtime, envelope, row=row).outline)
    return member_of(runtime, None, row)


def tracked_member(runtime: Runtime, record: Summary) -> Member:
    where = RowFilter(ids=(record.task_id,), environment=runtime.scope.environment)
    return member_of(runtime, record, runtime.need_failures().newest(where))


def member_with_id(runtime: Runtime, task_id: str) -> Member | None:
    """The job that is tracked, has a row or is parked."""
    if record := current_record(runtime, task_id):
        return tracked_member(runtime, record)
    if row := runtime.need_failures().newest(RowFilter(ids=(task_id,))):
        return failed_member(runtime, row)
    parked = (store.peek(key) for store, key in parked_keys(runtime, task_id))
    return next((parked_member(runtime, each) for each in parked if each), None)


def parked_member(runtime: Runtime, parked: Parked) -> Member:
    """`parked` must have its message."""
    text = parked.about.outline if parked.about else ""
    with suppress(UnreadableMessage):
        text = text or describe(runtime, runtime.codec.load(parked.message)).outline
    outline = Outline.load(text)
    key = outline.job if outline else record_key(parked.task_id, parked.environment)
    return Member(key, from_parked(runtime, parked, None), outline)


class Members:
    def __init__(self, runtime: Runtime, this: Member) -> None:
        self.runtime, self.this, self.key = runtime, this, this.workflow
        self._search = runtime.database.tracked_search if runtime.tracks_jobs and runtime.database else None
        #: The rows of the whole workflow.
        # A job with no outline can still be a last step. Redis would have to read every row to tell.
        is_worth_a_look = this.outline or this.never_ran or runtime.database
        self.tally = runtime.need_failures().tally(self.key) if is_worth_a_look else []
        #: By group and by task, how many jobs are in each state. The group of those that are in none is "".
        self.counts = _counts(self._search.tally(self.key) if self._search else [], self.tally)
        #: The groups of which only a few jobs are read.
        self.large: set[str] = set()
        self.by_key = self._read()
        self.is_tracked = self.by_key[this.key].is_tracked

    def rows_with(self, status: Status) -> Counter[str]:
        """How many there are of each task."""
        return sum(
            (Counter({e.task_name: e.jobs}) for e in sorted(self.tally) if e.state == status), Counter()
        )

    @cached_property
    def never_ran(self) -> list[Row]:
        where = RowFilter(workflow=self.key, reasons=(Reason.NEVER_RAN,), statuses=(Status.FAILED,))
        return list(islice(self.runtime.need_failures().find(where), _MOST_READ)) if self.tally else []

    def has_begun(self, row: Row) -> bool:
        """Whether the job of this row has a tracked record."""
        return any(each.is_tracked and each.job.task_id == row.task_id for each in self.by_key.values())

    def _read(self) -> dict[str, Member]:
        sizes = {group: sum(map(Counter.total, tasks.values())) for group, tasks in self.counts.items()}
        room = _MOST_READ
        for group in sorted(filter(None, sizes), key=sizes.__getitem__):
            room -= sizes[group]
            if sizes[group] > MOST_LISTED or room < 0:
                self.large.add(group)
        rows = {each.key: each for each in (member_of(self.runtime, None, row) for row in self._rows())}
        rows[self.this.key] = self.this
        members = rows | self._tracked(rows)
        # The row may be an older one with the same task id, and a parking store knows better than a record.
        is_under_way = self.this.row is not None and self.this.row.status == Status.REQUEUED
        is_tracked = members[self.this.key].is_tracked
        return (
            members if is_under_way else members | {self.this.key: replace(self.this, is_tracked=is_tracked)}
        )

    def _rows(self) -> list[Row]:
        """Oldest first."""
        store, found = self.runtime.need_failures(), list[Row]()
        for group in list({each.group: None for each in self.tally})[:MOST_LISTED]:
            where = RowFilter(workflow=self.key, workflow_group=group)
            if group in self.large:
                found += islice(store.find(replace(where, statuses=(Status.FAILED,))), _MOST_EXAMPLES)
            else:
                found += islice(store.find(where), _MOST_READ)
        return found[::-1]

    def _tracked(self, rows: dict[str, Member]) -> dict[str, Member]:
        if not (search := self._search):
            return {}
        records = search.in_workflow(self.key, list(self.counts.keys() - self.large), 2 * _MOST_READ)
        for group in list(self.large)[:MOST_LISTED]:
            if not any(each.outline and each.outline.group == group for each in rows.values()):
                records += search.in_workflow(self.key, [group], 1)  # it says where the group stands
        members = {each.key: self._with_its_row(each, rows) for each in records}
        outlines = filter(None, (each.outline for each in (*rows.values(), *members.values())))
        keys = {step.key for outline in outlines for step in steps_in(outline.parts)} | rows.keys()
        rest = search.look_up(list(keys - members.keys())[: 4 * _MOST_READ])
        return members | {each.key: self._with_its_row(each, rows) for each in rest}

    def _with_its_row(self, record: Summary, rows: dict[str, Member]) -> Member:
        return member_of(self.runtime, record, rows[record.key].row if record.key in rows else None)


def _counts(records: list[Tally], rows: list[Tally]) -> dict[str, dict[str, Counter[str]]]:
    """A job may have both a record and a row. Only its row knows whether it is still failed."""
    counts = defaultdict[str, defaultdict[str, Counter[str]]](lambda: defaultdict(Counter))
    for each in records:
        if each.state != State.FAILED:
            counts[each.group][each.task_name][TRACKED_STATES[State(each.state)]] += each.jobs
    tracked = {(each.group, each.task_name) for each in records}
    for each in rows:
        states = counts[each.group][each.task_name]
        if each.state in (Status.FAILED, Status.DISCARDED, Status.RECOVERED):
            states[each.state] = max(states[each.state], each.jobs)
            if each.state == Status.RECOVERED and (each.group, each.task_name) in tracked:
                states[State.SUCCEEDED.value] = max(states[State.SUCCEEDED] - each.jobs, 0)
        elif (each.group, each.task_name) not in tracked:
            states[ROW_STATUSES[Status(each.state)][0]] += each.jobs
    return {group: dict(tasks) for group, tasks in counts.items()}
