"""The jobs of a database that may be a copy or a backup: holding them back, and carrying out a decision.

Parked jobs stay as they are, since no dispatcher leases them.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from celery_retrykit.capture import ErrorText, digest
from celery_retrykit.jobs import rows
from celery_retrykit.messages.envelope import NewerFormat, UnreadableMessage
from celery_retrykit.messages.work import Ending
from celery_retrykit.operations.doubts import ALL_ROWS, BATCH_NOTE, NEVER, held_batches, own_batches
from celery_retrykit.operations.requeue.batches import RequeueBatch
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.batches import BatchStatus
from celery_retrykit.stores.continuity import Decision, Doubt, ServerHistory, read_history
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.stores.parking import Parked
from celery_retrykit.tracking.lost import restore_unconfirmed
from celery_retrykit.waiting import refusals

_LEASE = 60.0
_PAGE = 100


def hold_back(runtime: Runtime, before: ServerHistory, doubt: Doubt) -> None:
    """For a new doubt, before it is stored. It may be repeated."""
    assert runtime.database
    if before.declined and not before.doubt:  # a decision on this doubt must not send those jobs
        _forget_missing(runtime.database)
    if not doubt.holds_back:
        return
    while batches := [
        each for each in own_batches(runtime, runtime.batches.moving()) if each.created < doubt.at
    ]:
        for batch in batches:
            runtime.batches.save(replace(batch, status=BatchStatus.PAUSED, note=BATCH_NOTE))

    def hold(row: Row) -> Row | None:
        is_earlier = row.send_at is not None and row.changed_at.timestamp() < doubt.at
        return replace(row, send_at=NEVER) if is_earlier else None

    _change_unsent(runtime.database, hold)


def carry_out(runtime: Runtime) -> None:
    """The leader's duty. The doubt is closed last, so another leader finishes what this one has begun."""
    database, controls = runtime.database, runtime.need_controls()
    assert database
    if not ((history := read_history(controls)) and (doubt := history.doubt) and doubt.decision):
        return
    if doubt.decision == Decision.SEND:
        _send(runtime, database, doubt)
    else:
        _keep_as_rows(runtime, database, doubt)
    while (history := read_history(controls)) and history.doubt == doubt:
        if doubt.decision == Decision.SEND:
            lost_at = max(history.broker_lost_at, doubt.at_in_database)
            controls.save(history.but(doubt=None, broker_lost_at=lost_at))
        else:
            controls.save(history.but(doubt=None, declined=doubt, declined_before=history.held_before))


def _send(runtime: Runtime, database: Database, doubt: Doubt) -> None:
    restore_unconfirmed(runtime)
    _change_unsent(database, lambda row: replace(row, send_at=time.time()) if row.send_at == NEVER else None)
    for batch in held_batches(runtime):
        RequeueBatch(runtime, batch.id).resume(doubt.by)


def _keep_as_rows(runtime: Runtime, database: Database, doubt: Doubt) -> None:
    text = f"The job was not sent. {doubt.explanation}"

    def fail(row: Row) -> Row | None:
        status = Status.FAILED if row.status == Status.REQUEUED else row.status
        not_sent = rows.with_events(row, rows.event("not_sent", message=text), status=status, send_at=None)
        return not_sent if row.send_at == NEVER else None

    _forget_missing(database)
    _change_unsent(database, fail)
    for batch in held_batches(runtime):
        RequeueBatch(runtime, batch.id).cancel(doubt.by)
    while doubt.holds_back and (jobs := database.parking.lease_older(doubt.at, _PAGE, _LEASE)):
        database.parking.remove([job for job in jobs if _give_row(runtime, job, text)])


def _give_row(runtime: Runtime, job: Parked, text: str) -> bool:
    """False if this process cannot open the job, which then stays parked and held back."""
    try:
        envelope = runtime.codec.load(job.message)
    except NewerFormat:
        return False
    except UnreadableMessage as error:
        refusals.record_damaged(
            runtime, job.message, error, digest(job.key, job.token), job.task_id, job.task_name
        )
        return True
    if (work := envelope.header().work) is None:
        error_text = ErrorText("celery_retrykit.JobHeldBack", text, cause=digest("held back"))
        ending = Ending(
            status=Status.FAILED, reason=Reason.LOST, error=error_text, attempts=envelope.attempt - 1
        )
        rows.record(runtime, envelope, ending)
    elif work.ending:  # the job is over already
        rows.record(runtime, envelope, work.ending)
    return True


def _forget_missing(database: Database) -> None:
    """Their rows stay, for a person to requeue or discard."""
    while records := database.tracked.unconfirmed(_PAGE):
        for record in records:
            assert record.lost_job
            database.tracked.note_row(record.key, record.lost_job, None)


def _change_unsent(database: Database, step: Callable[[Row], Row | None]) -> None:
    for job_id in database.failures.unsent(NEVER, ALL_ROWS):
        rows.change(database.failures, job_id, step)
