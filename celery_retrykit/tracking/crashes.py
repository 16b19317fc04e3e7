"""Turning the start marks of a dead worker into rows."""

import time

from celery.exceptions import WorkerLostError

from celery_retrykit.capture import ErrorText, capture, digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.workflow import linked_ids
from celery_retrykit.jobs import rows, tracking
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.messages.sequence import untracked
from celery_retrykit.messages.work import CrashToJudge, Ending
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.facts import ClearingUp
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.starts import StartMark, Starts
from celery_retrykit.stores.tracked import State
from celery_retrykit.waiting import refusals

_AT_ONCE = 50


def worker_died() -> ErrorText:
    return capture(WorkerLostError("The worker died during this job."))


def clear_up_after(runtime: Runtime, worker: str, only_rows: bool = False) -> bool:
    """Give a row to some of the jobs that the worker was running. Returns whether none is left.

    With `only_rows`, no message is sent, so none of their handlers is called.
    """
    starts = runtime.starts
    assert starts
    with runtime.facts.holding(ClearingUp(worker)) as is_held:
        if not is_held:
            return True  # another process is at it, and the worker stays on the list while it has marks
        ended = sum(
            _end_as_crashed(runtime, starts, mark, only_rows) for mark in starts.running(worker, _AT_ONCE)
        )
    return ended < _AT_ONCE


def _end_as_crashed(runtime: Runtime, starts: Starts, mark: StartMark, only_rows: bool) -> bool:
    """False if the mark is left to another process."""
    try:
        envelope = runtime.codec.load(mark.message)
    except NewerFormat as error:
        warn_rarely("Cannot open the job of a dead worker; it is left to a process that can", error)
        runtime.left_a_job_at = time.monotonic()
        return False
    except UnreadableMessage as error:
        refusals.record_damaged(runtime, mark.message, error, digest(mark.key, mark.worker))
        starts.crash(mark)
        return True
    (_record_crash if only_rows else report_crash)(runtime, envelope, worker_died())
    logger.warning("%s[%s]: crashed: its worker has died", envelope.task_name, envelope.task_id)
    if not starts.crash(mark):
        rows.withdraw_crash(runtime, envelope.header())
    return True


def report_crash(runtime: Runtime, envelope: Envelope, crash: ErrorText) -> None:
    """Write the job's row now, and send a message with which a worker stores its state and calls its handlers.

    The row comes first, because that message may wait in a long queue, or reach a worker without retrykit.
    """
    _record_crash(runtime, envelope, crash)
    header = envelope.header().but(work=CrashToJudge(crash=crash, has_row=True))
    submit(runtime, OutgoingMessage(untracked(envelope.with_headers(header)), 0))


def _record_crash(runtime: Runtime, envelope: Envelope, crash: ErrorText) -> None:
    task = runtime.task_named(envelope.task_name)
    if not task or cover_of(task, runtime.settings).policy.on_give_up != "discard":
        ending = Ending(
            status=Status.FAILED,
            reason=Reason.CRASHED,
            error=crash,
            attempts=envelope.attempt,
            linked_ids=linked_ids(envelope, runtime.is_worker),
            is_presumed=True,
        )
        rows.record(runtime, envelope, ending)
    else:
        tracking.note_end(runtime, envelope, State.DISCARDED)
