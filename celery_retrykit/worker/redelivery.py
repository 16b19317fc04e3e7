"""Messages that the broker delivers again, which is the only trace of a worker that died or lost its connection.

A graceful restart redelivers too, so what counts is a redelivered run that began and never ended.
"""

from dataclasses import dataclass

from celery.exceptions import WorkerLostError

from celery_retrykit.capture import capture, digest
from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.header import HEADER
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.task.run import Run

_STARTS_TTL = 7 * 86400.0
_DONE_TTL = 86400.0


@dataclass(slots=True)
class Arrival:
    """What the main process tells the child about a message."""

    envelope: Envelope
    redelivered: bool
    main_pid: int
    #: The main process sends events, or has a Request class of the user's.
    reads_tracebacks: bool

    def mark(self, kind: str) -> str:
        envelope = self.envelope
        return (
            f"{kind}:{digest(envelope.task_id, str(envelope.headers.get(HEADER)), str(envelope.body[:4096]))}"
        )


def begin(run: Run, arrival: Arrival) -> bool:
    """Count the start, and bound a job that keeps killing its worker. False if the message was dealt with."""
    marks, context = run.kit.marks, run.context
    try:
        if marks is None or marks.present([arrival.mark("done")]):
            return marks is None
        starts = marks.bump(arrival.mark("starts"), _STARTS_TTL)
    except Exception as error:
        warn_rarely("Cannot count the starts of a redelivered job", error)
        return True
    spare = max(context.policy.max_crashes - context.crashes, 2) - starts
    if spare <= 0:
        context.attempt += starts - 1
        lost = WorkerLostError(f"The worker died, or lost its connection, during {starts} runs of this job.")
        run.obstacle = Failure(lost, crashed=True, final=Reason.CRASHED)
        if spare < 0:  # giving up kills it too, so none of the task's code runs again
            run.conclusion.abandon(capture(lost), context.attempt)
    return True


def end(kit: Kit, arrival: Arrival, is_done: bool) -> None:
    """Remember a run that ended. One that outlasts RabbitMQ's patience is never acknowledged, and comes back."""
    if not is_done:
        forget_starts(kit, arrival)
        return
    header = arrival.envelope.header()
    # A message with no job id cannot be told from the next with its task id; its starts go on counting.
    if kit.marks and header.job in str(arrival.envelope.headers.get(HEADER)):
        try:
            kit.marks.bump(arrival.mark("done"), _DONE_TTL)
        except Exception as error:
            warn_rarely("Cannot note the end of a redelivered job", error)
        forget_starts(kit, arrival)


def forget_starts(kit: Kit, arrival: Arrival) -> None:
    try:
        if kit.marks:
            kit.marks.clear(arrival.mark("starts"))
    except Exception as error:
        warn_rarely("Cannot clear the starts of a redelivered job", error)
