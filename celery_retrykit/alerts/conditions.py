"""What is wrong just now."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, takewhile

from celery_retrykit.operations import order
from celery_retrykit.operations.arguments import redactor_for
from celery_retrykit.operations.backlog import LATE, measure_lateness
from celery_retrykit.operations.controls import breakers
from celery_retrykit.operations.data_losses import describe_loss, recent_losses
from celery_retrykit.operations.doubts import BATCH_NOTE, held_back
from celery_retrykit.operations.requeue import auto_requeue
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import BatchStatus
from celery_retrykit.stores.failures import RowFilter, Status

#: A breaker is worth an alert once it has been open for so long.
STAYS_OPEN = 60.0
#: An incident is announced once no job has failed for the first of these, or its first failed the second ago.
QUIET_FOR, AT_LAST = 2.0, 15.0
_MOST_BREAKERS = 200


@dataclass(frozen=True)
class Condition:
    ref: str
    count: int
    #: Gives its subject and its detail, which may take a query. None if it turns out to be over.
    describe: Callable[[], tuple[str, str] | None]
    #: It is announced once it has been seen for so many seconds. With None, it only keeps an open alert open.
    after: float | None = 0.0
    is_growing: bool = False


def incidents(runtime: Runtime) -> Iterator[Condition]:
    store, now, environment = runtime.need_failures(), time.time(), runtime.scope.environment

    def describe(fingerprint: str) -> tuple[str, str] | None:
        row = store.newest(
            RowFilter(fingerprint=fingerprint, statuses=(Status.FAILED,), environment=environment)
        )
        if row is None:
            return None
        message = redactor_for(runtime, row).text(row.exception_message)
        if behind := order.count_behind(runtime, [fingerprint]).get(fingerprint):
            message += f"\n{order.behind_in_words(behind)}"
        if row.reason == Reason.LOST:
            return "lost jobs", f"The newest is a job of {row.task_name}. {message}"
        return f"{row.task_name}, {row.exception_type}", f"{row.exception_type}: {message}"

    requeued = store.groups(RowFilter(statuses=(Status.REQUEUED,), environment=environment), False)
    for fingerprint, group in {
        g.fingerprint: g for g in (*requeued, *store.failed_causes(environment))
    }.items():
        is_failed, is_growing = group.status == Status.FAILED, now - group.last.timestamp() < QUIET_FOR
        is_ripe = is_failed and (not is_growing or now - group.first.timestamp() > AT_LAST)
        yield Condition(
            fingerprint,
            group.jobs * is_failed,
            partial(describe, fingerprint),
            0 if is_ripe else None,
            is_growing,
        )


def has_jobs(runtime: Runtime, fingerprint: str) -> bool:
    """Asked before an all-clear: a job may change its status between two counts, and a large table's is not new."""
    statuses, environment = (Status.FAILED, Status.REQUEUED), runtime.scope.environment
    where = RowFilter(fingerprint=fingerprint, statuses=statuses, environment=environment)
    return bool(runtime.need_failures().groups(where, False))


def open_breakers(runtime: Runtime) -> Iterator[Condition]:
    for status in breakers.most_urgent(runtime, _MOST_BREAKERS):
        # One that holds nothing, and would let the next job through, is in nobody's way.
        is_shut = status.held or (status.until and status.until.timestamp() > time.time())
        if status.state != "closed" and not status.forced:
            words = breakers.title_of(status.name, status.key), f"{status.progress}."
            yield Condition(status.id, status.held, given(words), STAYS_OPEN if is_shut else None)


def paused_batches(runtime: Runtime) -> Iterator[Condition]:
    """Those that have braked themselves, and wait for a person."""
    for batch in (
        each for each in runtime.batches.latest(50) if not runtime.scope.is_foreign(each.environment)
    ):
        if (
            batch.status == BatchStatus.PAUSED
            and batch.by != auto_requeue.BY
            and not batch.note.startswith(("Paused by", BATCH_NOTE))
        ):
            yield Condition(batch.id, batch.total - batch.sent, given((batch.title, batch.note)))


def late_jobs(runtime: Runtime) -> Iterator[Condition]:
    if (lateness := measure_lateness(runtime)) > LATE:
        due = (takewhile(lambda job: job.due < time.time(), store.waiting()) for store in runtime.parking)
        count = sum(1 for _ in islice(chain.from_iterable(due), 10_000))
        yield Condition(
            "", count, given(("waiting jobs", f"They are overdue by up to {in_words(lateness)}."))
        )


def lost_data(runtime: Runtime) -> Iterator[Condition]:
    for loss in recent_losses(runtime):
        yield Condition(f"{loss.before:.3f}", 0, given((loss.server, describe_loss(runtime, loss))))


def held_back_jobs(runtime: Runtime) -> Iterator[Condition]:
    if found := held_back(runtime):
        count = found.parked + found.requeues + found.missing
        yield Condition("", count, given(("the database may be a copy", found.words)))


def given(words: tuple[str, str]) -> Callable[[], tuple[str, str]]:
    return lambda: words


SOURCES = {
    "incident": incidents,
    "breaker": open_breakers,
    "batch": paused_batches,
    "late": late_jobs,
    "data_loss": lost_data,
    "held_back": held_back_jobs,
}
