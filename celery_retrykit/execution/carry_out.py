"""Making an outcome last: its row is written, and its next message is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from celery.exceptions import Reject, Retry

from celery_retrykit.execution import items, leftovers, workflow
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.local_progress import LocalProgress
from celery_retrykit.execution.outcomes import (
    Duplicate,
    GaveUp,
    Held,
    LeftToCelery,
    Outcome,
    Retrying,
    RowChange,
    Succeeded,
)
from celery_retrykit.jobs import discards, progress, rows, successes, tracking, unique_keys
from celery_retrykit.jobs.describing import label_of
from celery_retrykit.jobs.feedback import is_too_early, report_to_batch
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.publisher import announce
from celery_retrykit.messages.sequence import SEQUENCE_HEADER, sequence_of
from celery_retrykit.messages.work import ResultToReport
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.tracked import State
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.waiting.cancelling import revoked_notice


@contextmanager
def carry_out(job: Job, outcome: Outcome) -> Iterator[None]:
    """Celery reports the outcome inside this block: it stores the state, calls hooks, and sends a chain's next step.

    A failure's row comes before that, so whoever hears of the failure finds the row. The next message comes after
    it, so RETRY is stored before the retry can run. So does the closing of a row whose chain goes on, since that
    job is not over until its next step is sent. An ordered job's turn ends then too.

    Raises if the next message cannot be kept anywhere.
    """
    mode, row = job.mode, outcome.row
    outgoing = _reported(job, outcome) if outcome.batch else outcome.next
    if mode.in_worker and isinstance(outcome, Succeeded) and outcome.error is None:
        if job.policy.auto_requeue:
            successes.note_success(job.runtime, job.task.name, label_of(job.runtime, job.envelope))
        if job.runtime.settings.EXPECT:
            successes.note_expected_success(job.runtime, job.task.name)
    if outgoing and isinstance(outcome, Retrying) and _is_discarded(job, outgoing):
        outgoing = OutgoingMessage(revoked_notice(outgoing.envelope), 0, WaitKind.CANCELLED)
    elif outgoing and mode.send and isinstance(outcome, Retrying) and not outcome.signal:
        outgoing = replace(outgoing, when_kept=announce(outgoing.envelope, trusted=True))
    if mode.progress and ((outgoing and mode.send) or (row and row.ending.error)):
        _keep_local_progress(job, mode.progress, must=outgoing is not None)
    if row and row.ending.error is None and (job.header.turn or workflow.continues(job.task)):
        yield
        unwritten = _write(job, row)
    else:
        unwritten = _write(job, row) if row else None
        yield
    if mode.in_worker and items.ITEM_HEADER in job.envelope.headers:
        items.note_end(job, outcome)
    if job.header.saved and (mode.in_worker or job.header.generation) and _is_over(job, outcome):
        progress.end_if_any(job.runtime, job.header)
    if job.header.unique and mode.in_worker and isinstance(outcome, Retrying):
        unique_keys.end_attempt(job.runtime, job.header)
    if outgoing is None and mode.in_worker:
        outgoing = leftovers.message_for(job, outcome, unwritten)
    if mode.in_worker and SEQUENCE_HEADER in job.envelope.headers:
        outgoing = _tracked(job, outcome, outgoing)
    if outgoing and mode.send:
        mode.send(outgoing)


def _reported(job: Job, outcome: Outcome) -> OutgoingMessage | None:
    """Report to the job's batch, or leave that to its next message. Returns that message."""
    outgoing, error = outcome.next, outcome.error
    if outgoing and isinstance(outcome, Retrying):
        if outgoing.kind == WaitKind.SNOOZE:
            error = None
        elif is_too_early(error, job.envelope.attempt):
            header = outgoing.envelope.header().but(batch=outcome.batch)
            return replace(outgoing, envelope=outgoing.envelope.with_headers(header))
    report_to_batch(job.runtime, outcome.batch, error, job.envelope)
    return outgoing


def _tracked(job: Job, outcome: Outcome, outgoing: OutgoingMessage | None) -> OutgoingMessage | None:
    """Say what the run came to. A row, and the job's next message, say where the job is by themselves."""
    runtime, envelope = job.runtime, job.envelope
    if outgoing and outgoing.kind != WaitKind.CANCELLED:
        if isinstance(outcome, Retrying):
            tracking.note_event(runtime, envelope, outgoing.kind, type(outcome.error).__name__)
        if not sequence_of(outgoing.envelope.headers):  # `self.retry()` has made it anew
            own = {SEQUENCE_HEADER: envelope.headers[SEQUENCE_HEADER]}
            return replace(outgoing, envelope=outgoing.envelope.with_headers(**own))
    elif outgoing or not (isinstance(outcome, Held) or (outcome.row and outcome.row.ending.error)):
        signal = outcome.signal if isinstance(outcome, LeftToCelery) else None
        is_dropped = outgoing or isinstance(outcome, GaveUp) or isinstance(signal, Reject)
        comes_again = isinstance(signal, Reject) and signal.requeue and job.task.acks_late
        if not (comes_again or isinstance(signal, Retry | Duplicate)):
            tracking.note_end(runtime, envelope, State.DISCARDED if is_dropped else State.SUCCEEDED)
    return outgoing


def _is_over(job: Job, outcome: Outcome) -> bool:
    """Whether the job has ended, with no row from which it could be requeued."""
    if isinstance(job.header.work, ResultToReport):  # an earlier run may have written its row
        return False
    return items.has_ended(outcome) and not (outcome.row and outcome.row.ending.error)


def _keep_local_progress(job: Job, local: LocalProgress, must: bool) -> None:
    try:
        if job.runtime.progress and local.read():
            local.copy_to(job.runtime.progress, job.header.identity)
    except Exception as error:
        if must:
            raise
        warn_rarely("Cannot store a failed job's progress; the caller has the outcome", error)


def _is_discarded(job: Job, retry: OutgoingMessage) -> bool:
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
