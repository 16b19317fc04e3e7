"""What is left of a job when its row or its result cannot be stored at once.

It goes back to the broker as work in the job's own message (messages/work.py), so the body does not run again.
"""

import time

from celery_retrykit.capture import capture, rebuild
from celery_retrykit.execution import workflow
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import (
    CeleryFailed,
    Deferred,
    GaveUp,
    Outage,
    Outcome,
    RowChange,
    Succeeded,
)
from celery_retrykit.log import error_line, logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import Ending, Report, ResultToReport, RowToWrite, Work, shortened
from celery_retrykit.policy.decision import Reason
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.waits import WaitKind

_LONGEST_DELAY, _LONGEST_ROW_DELAY = 60, 30
_MOST_IF_REFUSED = 3
#: The key of a result that travels in a message's body.
_RESULT = "retrykit_result"


def after_celery_failed(job: Job, outcome: Outcome | None, failure: CeleryFailed) -> Outcome:
    """The outcome that replaces one that Celery did not report. `outcome` is None if the task was not called."""
    row = outcome.row if outcome else carried_row(job)
    if failure.outage and _is_worth_waiting(job, failure.outage):
        warn_rarely("Cannot report a job's result; it will be reported later", failure.error)
        if outcome is None:
            return Deferred(next=_later(job, job.envelope, job.header, job.header.work))
        if deferred := _report_later(job, outcome, failure):
            return deferred
    if isinstance(outcome, Succeeded) and failure.next_steps_sent:
        logger.error(
            "%s[%s]: succeeded, but its result cannot be stored: %s",
            job.task.name,
            job.envelope.task_id,
            error_line(failure.error),
        )
        return Deferred(row=row)
    if isinstance(outcome, GaveUp) or job.policy.on_give_up == "discard":
        return Deferred(row=row)
    logger.error(
        "%s[%s]: failed outside its body: %s", job.task.name, job.envelope.task_id, error_line(failure.error)
    )
    if row is None or row.ending.status != Status.FAILED:
        ending = Ending(
            status=Status.FAILED,
            reason=Reason.NOT_RETRYABLE,
            error=capture(failure.error),
            attempts=job.envelope.attempt,
            linked_ids=workflow.linked_ids(job.envelope),
            overrules=isinstance(outcome, Succeeded),
        )
        row = RowChange(ending, row.header if row else job.header)
    return GaveUp(error=failure.error, row=row, batch=None if outcome else job.header.batch)


def message_for(job: Job, outcome: Outcome, unwritten: RowChange | None) -> OutgoingMessage | None:
    """The message that carries a row that is not written, and a report that is not made."""
    envelope, ending = job.envelope, unwritten.ending.shortened() if unwritten else None
    work: Work
    if isinstance(outcome, Deferred) and outcome.report:
        work = ResultToReport(report=outcome.report, ending=ending)
        if outcome.result:
            envelope = envelope.with_workflow(**{_RESULT: outcome.result})
    elif ending:
        work = RowToWrite(ending=ending)
    else:
        return None
    return _later(job, envelope, (unwritten.header if unwritten else job.header).but(batch=None), work)


def carried_row(job: Job) -> RowChange | None:
    work = job.header.work
    return RowChange(work.ending, job.header) if work and work.ending else None


def carried_outcome(job: Job, work: ResultToReport) -> Outcome:
    """What the job did, in the run that could not report it."""
    if error := work.report.error:
        return GaveUp(error=rebuild(error.type, error.message), row=carried_row(job))
    stored = job.envelope.payload(trusted=True)[2][_RESULT]
    return Succeeded(result=job.runtime.codec.load_result(stored), row=carried_row(job))


def _is_worth_waiting(job: Job, outage: Outage) -> bool:
    most = _MOST_IF_REFUSED if outage.may_be_refused else job.policy.max_hold / _LONGEST_DELAY + 120
    return _delays(job) < most


def _report_later(job: Job, outcome: Outcome, failure: CeleryFailed) -> Deferred | None:
    if isinstance(outcome, GaveUp) and not outcome.holds_chord:
        return Deferred(
            row=outcome.row, report=Report(error=shortened(capture(outcome.error), traceback_limit=100))
        )
    if isinstance(outcome, Succeeded) and (result := job.runtime.codec.dump_result(outcome.result)):
        work = job.header.work
        were_sent = failure.next_steps_sent or (
            isinstance(work, ResultToReport) and work.report.next_steps_sent
        )
        return Deferred(row=outcome.row, report=Report(next_steps_sent=were_sent), result=result)
    return None


def _later(job: Job, envelope: Envelope, header: Header, work: Work | None) -> OutgoingMessage:
    delays = _delays(job)
    envelope = envelope.with_headers(header.but(work=work and work.but(delays=delays + 1)))
    # Someone waits for a result. Rows come in thousands, and each try takes a healthy job's turn.
    wait = min(3 ** min(delays, 4), _LONGEST_ROW_DELAY) if isinstance(work, RowToWrite) else 1 + delays / 2
    return OutgoingMessage(envelope, time.time() + min(wait, _LONGEST_DELAY), WaitKind.OUTAGE)


def _delays(job: Job) -> int:
    return job.header.work.delays if job.header.work else 0
