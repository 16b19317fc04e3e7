"""Messages that the broker delivers again, which is the only trace of a worker that died or lost its connection.

A graceful restart redelivers too, so what counts is a redelivered run that began and never ended.
"""

from dataclasses import replace

from celery_retrykit.capture import capture
from celery_retrykit.execution.executor import lost_worker
from celery_retrykit.execution.job import Job
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.header import Header
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import RedeliveredStarts, RedeliveryEnded
from celery_retrykit.worker.runs.arrival import Arrival


class Abandon(Exception):
    """To the main process: end this job without running any of its code. Has an ErrorText and the attempts."""


def begin(job: Job, arrival: Arrival) -> Job | None:
    """Count the start, and bound a job that keeps killing its worker. None if an earlier run of it has ended."""
    facts = job.runtime.facts
    try:
        if facts.known([RedeliveryEnded(arrival.digest())]):
            return None
        starts = facts.add_one(RedeliveredStarts(arrival.digest()))
    except Exception as error:
        warn_rarely("Cannot count the starts of a redelivered job", error)
        return job
    most = max(job.policy.max_crashes - job.header.crashes, 2)
    if starts > most:
        raise Abandon(capture(lost_worker(most)), job.envelope.attempt + most - 1)
    return replace(job, lost_runs=starts) if starts == most else job


def end(runtime: Runtime, arrival: Arrival, is_done: bool, has_gone_on: bool) -> None:
    """Remember a run that ended. One that outlasts the `consumer_timeout` of RabbitMQ comes back all the same."""
    if not is_done:
        forget_starts(runtime, arrival)
        return
    # A message with no job id cannot be told from the next with its task id; its starts go on counting.
    # A step of a canvas has an id of its own.
    if has_gone_on or Header.is_of(arrival.raw_header, arrival.envelope.task_id):
        try:
            runtime.facts.note(RedeliveryEnded(arrival.digest()))
        except Exception as error:
            warn_rarely("Cannot note the end of a redelivered job", error)
        forget_starts(runtime, arrival)


def forget_starts(runtime: Runtime, arrival: Arrival) -> None:
    try:
        runtime.facts.forget(RedeliveredStarts(arrival.digest()))
    except Exception as error:
        warn_rarely("Cannot clear the starts of a redelivered job", error)
