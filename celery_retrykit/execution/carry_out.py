"""Making an outcome last: its row is written, and its next message is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from celery_retrykit.execution import leftovers, workflow
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Outcome, Retrying, RowChange, Succeeded
from celery_retrykit.jobs import discards, evidence, rows
from celery_retrykit.jobs.describing import label_of
from celery_retrykit.jobs.feedback import report_first_attempt
from celery_retrykit.jobs.sending import Outgoing, notice_for
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.publisher import announce


@contextmanager
def carry_out(job: Job, outcome: Outcome) -> Iterator[None]:
    """Celery reports the outcome inside this block: it stores the state, calls hooks, and sends a chain's next step.

    A failure's row comes before that, so whoever hears of the failure finds the row. The next message comes after
    it, so RETRY is stored before the retry can run. So does the closing of a row whose chain goes on, since that
    job is not over until its next step is sent. Raises if the next message cannot be kept anywhere.
    """
    mode, row, outgoing = job.mode, outcome.row, outcome.next
    report_first_attempt(job.runtime, outcome.batch, outcome.error, job.envelope)
    if (
        job.policy.auto_requeue
        and mode.in_worker
        and isinstance(outcome, Succeeded)
        and outcome.error is None
    ):
        evidence.note_success(job.runtime, job.task.name, label_of(job.runtime, job.envelope))
    if outgoing and isinstance(outcome, Retrying) and _is_discarded(job, outgoing):
        outgoing = notice_for(outgoing.envelope)
    elif outgoing and mode.send and isinstance(outcome, Retrying) and not outcome.signal:
        outgoing = replace(outgoing, when_kept=announce(outgoing.envelope, trusted=True))
    if row and row.ending.error is None and workflow.continues(job.task):
        yield
        unwritten = _write(job, row)
    else:
        unwritten = _write(job, row) if row else None
        yield
    if outgoing is None and mode.in_worker:
        outgoing = leftovers.message_for(job, outcome, unwritten)
    if outgoing and mode.send:
        mode.send(outgoing)


def _is_discarded(job: Job, retry: Outgoing) -> bool:
    is_requeued = job.header.generation and job.mode.in_worker
    return bool(is_requeued) and not discards.may_retry(job.runtime, retry.envelope.header())


def _write(job: Job, row: RowChange) -> RowChange | None:
    """Returns the row if it could not be written."""
    runtime, in_worker = job.runtime, job.mode.in_worker
    try:
        if runtime.failures:
            rows.record(runtime, job.envelope.with_headers(row.header), row.ending, trusted=True)
    except Exception as error:
        then = "it will be written later" if in_worker else "the caller has the outcome"
        warn_rarely(f"Cannot write a job's row; {then}", error)
        return row
    return None
