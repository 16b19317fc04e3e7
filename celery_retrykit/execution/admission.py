"""Taking a job through its guards before the task is called. A job that they refuse spends no attempt."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Held
from celery_retrykit.guards.gate import Gate
from celery_retrykit.guards.guard import AlreadyDone, Applicant, Guard, Refusal
from celery_retrykit.guards.script import Hold
from celery_retrykit.jobs.dispatcher import hurry
from celery_retrykit.jobs.sending import Outgoing, drop_if_revoked, parking_key
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.outcomes import HeldTooLong
from celery_retrykit.policy.retry_policy import RetryContext

_OUTAGE_WAIT = 2.0
_LONGEST_NAP = 1.0


def pass_guards(
    job: Job, context: RetryContext, listeners: Sequence[object]
) -> tuple[Gate | None, Held | Failure | AlreadyDone | None]:
    """The job's gate, and why its body is not to run, if it is not."""
    runtime, patience = job.runtime, _patience(job, context)
    # Only a job that a guard has woken for its turn waits in the worker, and only for what is left until that.
    may_wait = _LONGEST_NAP if job.mode.in_worker and job.header.ticket else 0
    applicant = Applicant(
        listeners,
        parking_key(job.header),
        partial(hurry, runtime),
        ticket=job.header.ticket,
        may_wait=may_wait,
    )
    try:
        redactor = runtime.settings.redactor(job.policy.redact)
        gate = Gate(
            context, job.mode.guards, applicant, redactor, lambda: (signature_of(job.task), *job.arguments())
        )
    except Exception as error:  # from the policy's key function
        return None, Failure(error, final=Reason.NOT_RETRYABLE, ran=False)

    def waiting(wait: float, why: str, ticket: float | None) -> Outgoing:
        header = job.header.but(held=context.held, held_since=job.now(), ticket=ticket)
        return Outgoing(job.envelope.with_headers(header), time.time() + wait, why)

    def hold(guard: Guard[Any], now: float) -> Hold | None:
        if not job.mode.in_worker or patience <= 0:
            return None
        ticket = job.header.ticket or now
        return Hold(waiting(patience, str(guard), ticket).described(runtime), patience, ticket)

    refusal = gate.enter(first=job.header.started is None, hold=hold)
    while refusal is None and gate.turn_in:
        time.sleep(gate.turn_in)
        refusal = gate.resume(hold)
    if not isinstance(refusal, Refusal):
        return gate, refusal
    if patience <= 0:
        too_long = HeldTooLong(f"still held by {refusal.guard} after {in_words(context.held)}")
        reason = Reason.HELD_TOO_LONG if context.held >= job.policy.max_hold else Reason.EXHAUSTED
        return gate, Failure(too_long, final=reason, ran=False)
    if refusal.held:
        drop_if_revoked(runtime, job.envelope)
        return gate, Held()
    wait = min(_OUTAGE_WAIT, patience) if refusal.outage else 0
    return gate, Held(next=waiting(wait, "outage", job.header.ticket))


def _patience(job: Job, context: RetryContext) -> float:
    """The seconds for which the job may still be held."""
    policy, now = job.policy, job.now()
    limits = [policy.max_hold - context.held]
    if context.expires is not None:
        limits.append(max(context.expires - now, 0.001))  # it then arrives expired
    if policy.max_elapsed is not None and job.header.started is not None:
        limits.append(context.started + context.paused + policy.max_elapsed - now)
    return min(limits)
