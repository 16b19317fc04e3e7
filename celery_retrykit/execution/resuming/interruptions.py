"""How a step or a loop ends its job's run."""

from celery.exceptions import WorkerLostError

from celery_retrykit.capture import capture
from celery_retrykit.execution.job import Job
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.work import CrashToJudge
from celery_retrykit.policy.outcomes import Snooze


class Interruption(BaseException):
    """Leaves the body. It is no Exception, so that the job's own `except Exception` does not take it for a failure."""


class WorkerStops(Snooze):
    def __init__(self, delay: float = 0) -> None:
        super().__init__(delay)

    def __str__(self) -> str:
        return "its worker is stopping, so it goes on in another"


class StoreIsDown(Snooze):
    def __init__(self, delay: float = 3) -> None:
        super().__init__(delay)

    def __str__(self) -> str:
        return "its progress cannot be read or stored just now"


class Killed(Exception):
    """`run_task` stands in for a kill with this."""


def as_after_a_kill(job: Job, kill: Killed) -> Envelope:
    """The message that a worker would send after its child had died. It has nothing that the run had in memory."""
    crash = capture(WorkerLostError(str(kill)))
    return job.envelope.with_headers(
        job.header.but(work=CrashToJudge(crash=crash), started=job.header.started or job.now())
    )
