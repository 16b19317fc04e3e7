"""What becomes of a job that is missing: it is put back, sent again, or given a row."""

import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC

from celery import states
from celery.backends.base import BaseKeyValueStoreBackend

from celery_retrykit.capture import ErrorText, digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.workflow import linked_ids
from celery_retrykit.jobs import rows, tracking
from celery_retrykit.jobs.describing import may_open
from celery_retrykit.jobs.updates import load_wait
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.brokers.base import Unroutable
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage, seconds_of
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.sequence import as_next, may_repeat
from celery_retrykit.messages.work import Ending
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.tracked import Record, State
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.tracking.continuity import Continuity
from celery_retrykit.tracking.roster import Roster
from celery_retrykit.waiting import refusals
from celery_retrykit.waiting.cancelling import drop_if_revoked
from celery_retrykit.waiting.parking import to_parked

_BATCH = 500
_USUAL_CAUSES = (
    "A restart of the broker, a purge, a deleted queue, a TTL or a limit of the queue can cause this."
)
_ERROR, _CAUSE = "celery_retrykit.JobLost", digest("lost")
#: A row or a result counts as the job's own if it is not older than its message by more than this.
_CLOCK_MARGIN = 60.0

#: Each job's new message, its wait, and the event for its story.
_ToPark = list[tuple[Envelope, Wait, str]]


def settle_missing(runtime: Runtime, roster: Roster, continuity: Continuity) -> bool:
    """Returns whether there may be more. A record stays marked as missing until its job is safe."""
    assert runtime.database
    store, buffer = runtime.database.tracked, tracking.buffer_of(runtime)
    assert buffer
    buffer.write(store)  # what an interrupted call has done
    if not (missing := store.missing(_BATCH)):
        return False
    own_rows = defaultdict(list)
    for row in runtime.need_failures().find(RowFilter(ids=tuple(record.task_id for record in missing))):
        own_rows[row.task_id].append(row)
    to_park: _ToPark = []
    settled = [
        each
        for each in missing
        if _settle(runtime, roster, continuity, each, own_rows[each.task_id], to_park)
    ]
    _park(runtime, to_park)
    buffer.write(store)
    if settled:
        logger.warning("%s tracked jobs were missing, and have been put back or given rows", len(settled))
    if runtime.redis_guards and any(record.wait for record in settled):
        runtime.redis_guards.recheck_soon()
    return len(settled) == _BATCH


def _settle(
    runtime: Runtime,
    roster: Roster,
    continuity: Continuity,
    record: Record,
    own_rows: list[Row],
    to_park: _ToPark,
) -> bool:
    """False if it is left to another process. A job that is to wait is added to `to_park`."""
    assert runtime.database
    try:
        envelope = runtime.codec.load(record.message)
    except NewerFormat as error:
        warn_rarely("Cannot open a job that is missing; it is left to a process that can", error)
        return False
    except UnreadableMessage as error:
        job_id = digest(record.key, str(record.sequence))
        refusals.record_damaged(runtime, record.message, error, job_id, record.task_id, record.task_name)
        runtime.database.tracked.forget([record.key])
        return True
    wait = load_wait(record.wait, runtime.scope.keyring)[1] if record.wait else None
    is_sure = record.sent_at >= continuity.unsure_before
    is_not_yet_due = wait is not None and not wait.kind.is_hold and wait.due > roster.now
    may_have_started = not (is_sure and is_not_yet_due)
    if _has_ended_unseen(runtime, record, envelope, own_rows, may_have_started):
        return True
    how = "" if is_not_yet_due else _how_it_may_have_run(roster, continuity, record, wait)
    if wait:
        may_go_on = may_repeat(envelope) or not how
    else:
        may_go_on = may_repeat(envelope) and continuity.explains_the_loss_of(record)
    if is_sure and may_go_on:
        to_park += _go_on(runtime, envelope, wait)
    else:
        text = _explanation(record, how, "" if is_sure else continuity.why_unsure)
        _give_row(runtime, record, envelope, text, record.wait if may_go_on else None)
    return True


def _explanation(record: Record, how_it_may_have_run: str, why_unsure: str) -> str:
    where = "where it was waiting" if record.wait else f"its queue {record.queue!r}"
    if how_it_may_have_run:
        ran = f"It may have run: {how_it_may_have_run}."
    else:
        ran = "It may have run." if why_unsure else "It has not run since it was last sent."
    return (
        f"The job is gone from {where}. {ran} {why_unsure or ('' if record.wait else _USUAL_CAUSES)}".strip()
    )


def _go_on(runtime: Runtime, envelope: Envelope, wait: Wait | None) -> _ToPark:
    """As a new message, so that the old one is known for what it is if it turns up. Returns it if it is to wait."""
    header = envelope.header()
    envelope = as_next(envelope.with_headers(header.but(marks=header.marks + 1, is_behind=True)))
    if wait and wait.kind != WaitKind.ORDER:  # such a job asks for its turn again
        return [(envelope, wait, "put_back")]
    eta = envelope.time_in("eta", runtime.app.timezone)
    wait = Wait(eta or 0, WaitKind.SCHEDULED if eta else WaitKind.OUTAGE)
    if not wait.seconds_left:
        with suppress(Unroutable):  # a dispatcher goes on trying, and gives it a row in the end
            runtime.publisher.publish(envelope)
            tracking.note_event(runtime, envelope, "sent_again")
            tracking.note_queued(runtime, envelope)
            return []
    return [(envelope, wait, "sent_again")]


def _park(runtime: Runtime, jobs: _ToPark) -> None:
    parked = [to_parked(runtime, envelope, wait) for envelope, wait, _ in jobs]
    # If this store is down, the jobs stay marked as missing, so they need no other.
    runtime.parking[0].park_all(parked)
    for (envelope, wait, event), job in zip(jobs, parked, strict=True):
        tracking.note_event(runtime, envelope, event)
        tracking.note_parked(runtime, envelope, wait, job.key, has_summary=True)
    drop_if_revoked(runtime, *(envelope for envelope, _, _ in jobs))


def _how_it_may_have_run(roster: Roster, continuity: Continuity, record: Record, wait: Wait | None) -> str:
    """Empty if it cannot have."""
    if record.has_begun:
        return "a worker had begun it, and then died or lost its connection"
    if roster.may_have_died_with(record):
        return "a worker of its queue died before it could say which jobs it had"
    if not roster.has_watched(record, wait.due if wait and not wait.kind.is_hold else 0):
        return "a worker could have taken it while the database was down, or while no process was watching"
    if wait and continuity.redis_changed_at < record.sent_at:
        return "it could have been sent on, and Redis is not known to have lost anything"
    if others := roster.other_readers(record.queue):
        return f"the worker {others[0]} reads its queue, and does not track jobs"
    return ""


def _has_ended_unseen(
    runtime: Runtime, record: Record, envelope: Envelope, own_rows: list[Row], may_have_started: bool
) -> bool:
    """If the job has a row or a result after all, or is no longer to be tracked, bring its record up to date."""
    assert runtime.database
    task, made_at = runtime.task_named(record.task_name), record.sequence / 1e6 - _CLOCK_MARGIN
    if task and not cover_of(task, runtime.settings).is_protected:  # its workers no longer say when it ends
        runtime.database.tracked.forget([record.key])
        return True
    generation, expires = envelope.header().generation, envelope.time_in("expires", runtime.app.timezone)
    is_as_stock = cover_of(task, runtime.settings).is_as_stock if task else HEADER not in envelope.headers
    for row in own_rows:
        is_own = row.generation >= generation and row.changed_at.timestamp() >= made_at
        if is_own and row.status not in (Status.REQUEUED, Status.RESOLVED):
            tracking.note_end(runtime, envelope, rows.state_after(row.status))
            return True
    if may_have_started and not generation and _has_a_result(runtime, envelope, made_at):
        tracking.note_end(runtime, envelope, State.SUCCEEDED)
        return True
    # RabbitMQ drops a plain task's first message when it expires, and a worker would give that no row either.
    if (
        has_expired := is_as_stock
        and not record.has_begun
        and envelope.attempt == 1
        and bool(expires and expires < time.time())
    ):
        tracking.note_end(runtime, envelope, State.DISCARDED)
    return has_expired


def _has_a_result(runtime: Runtime, envelope: Envelope, made_at: float) -> bool:
    backend = (runtime.task_named(envelope.task_name) or runtime.app).backend
    if not isinstance(backend, BaseKeyValueStoreBackend) and type(backend).__name__ != "DatabaseBackend":
        return False
    try:
        meta = backend.get_task_meta(envelope.task_id, cache=False)
        return meta["status"] == states.SUCCESS and seconds_of(meta["date_done"], UTC) >= made_at
    except Exception as error:  # without its result, the job is treated as one that may not have run
        report_failure("Cannot ask the result backend about a job that is missing", error)
        return False


def _give_row(
    runtime: Runtime, record: Record, envelope: Envelope, text: str, unconfirmed_wait: str | None
) -> None:
    assert runtime.database
    header = envelope.header()
    if not Header.is_of(str(envelope.headers.get(HEADER)), envelope.task_id):
        header = header.but(job=digest(record.key, str(record.sequence)))  # the same if this is repeated
    ending = Ending(
        status=Status.FAILED,
        reason=Reason.LOST,
        error=ErrorText(_ERROR, text, cause=_CAUSE),
        attempts=envelope.attempt - (not record.has_begun),
        linked_ids=linked_ids(envelope, may_open(runtime, envelope)),
        is_presumed=True,
    )
    runtime.database.tracked.note_row(record.key, header.job, unconfirmed_wait)
    rows.record(runtime, envelope.with_headers(header), (header.work and header.work.ending) or ending)


def restore_unconfirmed(runtime: Runtime) -> int:
    """Once a person has confirmed a loss or a move: put back the jobs that awaited that, and count them."""
    assert runtime.database
    store, failures, count = runtime.database.tracked, runtime.need_failures(), 0
    while records := store.unconfirmed(_BATCH):
        for record in records:
            assert record.lost_job
            if (row := failures.get(record.lost_job)) and row.status == Status.FAILED:
                envelope = runtime.codec.load(failures.message(row.job_id))
                wait = (
                    load_wait(record.unconfirmed_wait, runtime.scope.keyring)[1]
                    if record.unconfirmed_wait
                    else None
                )
                _park(runtime, _go_on(runtime, envelope, wait))
                count += rows.withdraw_crash(runtime, envelope.header())
            store.note_row(record.key, record.lost_job, None)
    return count
