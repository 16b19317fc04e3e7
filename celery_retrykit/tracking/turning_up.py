"""A job that was taken for lost turns up: its message reaches a worker, or a worker says that it has ended."""

from itertools import islice

from celery_retrykit.jobs import rows, tracking
from celery_retrykit.log import logger
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.sequence import as_header, is_a_copy, may_repeat
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import RowFilter, Status
from celery_retrykit.stores.tracked import State, record_key

_LATEST_ROWS = 500


def may_run(runtime: Runtime, envelope: Envelope, arrived: int) -> bool:
    """For a message that may have been taken for lost. False if another message has taken its place."""
    assert runtime.database
    store, envelope = (
        runtime.database.tracked,
        envelope.with_headers(**as_header(arrived, may_repeat(envelope))),
    )
    update = tracking.update_for(envelope, State.QUEUED)
    assert update
    try:
        if (record := store.claim(write := update.as_write(runtime))) is None:
            return True
        if record.queue != envelope.route.queue and is_a_copy(runtime.app, envelope):
            return True  # it is another queue's copy that was taken for lost
        if record.lost_job and rows.withdraw_crash(runtime, envelope.header().but(job=record.lost_job)):
            store.claim(write, has_turned_up=True)
            tracking.note_event(runtime, envelope, "turned_up")
            return True
    except Exception as error:  # a job is not held up for the sake of its tracking
        report_failure("Cannot ask whether a job was taken for lost, so it runs", error)
        return True
    logger.info(
        "%s[%s]: dropped, since it was taken for lost and has been dealt with",
        record.task_name,
        record.task_id,
    )
    return False


def resolve_those_that_succeeded(runtime: Runtime) -> None:
    """A worker that was taken for dead may have finished its jobs after all. This looks at the latest lost rows."""
    assert runtime.database
    lost = runtime.need_failures().find(RowFilter(statuses=(Status.FAILED,), reasons=(Reason.LOST,)))
    by_key = {record_key(row.task_id, runtime.scope.environment): row for row in islice(lost, _LATEST_ROWS)}
    for record in runtime.database.tracked.look_up(list(by_key)) if by_key else ():
        row = by_key[record.key]
        # On another queue, it is another copy of the message that has succeeded.
        if (record.state, record.lost_job, record.queue) == (State.SUCCEEDED, row.job_id, row.queue):
            rows.withdraw_crash(runtime, Header(job=row.job_id, generation=row.generation))
