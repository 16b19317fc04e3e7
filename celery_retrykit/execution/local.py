"""Running a job inside its caller: in eager mode, in `run_task`, and for a durable function's first attempt."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import CeleryFailed, Outcome, Retrying
from celery_retrykit.execution.resuming.interruptions import Killed
from celery_retrykit.execution.run import Run
from celery_retrykit.policy.retry_policy import RetryContext

#: With the waits skipped, a job that never ends would spin. No job gets more runs than this.
MOST_RUNS = 100_000


class LocalEnd(NamedTuple):
    """The last run, and the waits that were skipped before it."""

    job: Job
    context: RetryContext
    outcome: Outcome
    waits: list[float]


def run_locally(
    job: Job, call_task: Callable[[Run], CeleryFailed | None], most_attempts: int | None = None
) -> LocalEnd:
    """Run the job until it ends, or until its mode has sent it on. Its clock is moved on in place of each wait."""
    waits: list[float] = []
    while True:
        run = Run(job)
        outcome = run.perform(call_task)
        if job.mode.send or not (isinstance(outcome, Retrying) and outcome.next):
            return LocalEnd(job, run.executor.context, outcome, waits)
        if not isinstance(outcome.error, Killed):
            waits.append(outcome.wait)
        envelope = outcome.next.envelope
        is_last = len(waits) >= MOST_RUNS or envelope.attempt == most_attempts
        job = replace(
            job,
            envelope=envelope,
            header=envelope.header(),
            skipped=job.skipped + outcome.wait,
            is_last_run=is_last,
        )
