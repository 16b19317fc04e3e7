"""Taking a job through its guards before the task is called. A job that they refuse spends no attempt."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Held
from celery_retrykit.guards.gate import Gate
from celery_retrykit.guards.guard import AlreadyDone, Guard, Refusal, Requester
from celery_retrykit.guards.script import Hold
from celery_retrykit.jobs import reservations, tracking, unique_keys
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Reservation
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.outcomes import HeldTooLong
from celery_retrykit.policy.retry_policy import RetryContext
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.waits import HeldBy, Wait, WaitKind
from celery_retrykit.waiting.cancelling import drop_if_revoked
from celery_retrykit.waiting.dispatcher import hurry
from celery_retrykit.waiting.parking import parking_key, to_parked

_OUTAGE_WAIT = 2.0
_UNIQUE_WAIT = 1.0
_LONGEST_NAP = 1.0


def pass_guards(
    job: Job, context: RetryContext, listeners: Sequence[object]
) -> tuple[Gate | None, Held | Failure | AlreadyDone | None]:
    """The job's gate, and why its body is not to run, if it is not."""
    runtime, patience = job.runtime, _patience(job, context)
    # A job that a guard has woken for its turn waits in the worker for what is left until then.
    may_wait = _LONGEST_NAP if job.mode.in_worker and job.header.place else 0
    requester = Requester(
        listeners,
        key := parking_key(job.header.but(hold_receipt=None) if job.header.hold_receipt else job.header),
        partial(hurry, runtime),
        place=job.header.place,
        woken_as=job.reservation.key if job.reservation else None,
        may_wait=may_wait,
        tenant=job.envelope.tenant,
    )
    try:
        redactor = runtime.settings.redactor(job.policy.redact)
        gate = Gate(
            context, job.mode.guards, requester, redactor, lambda: (signature_of(job.task), *job.arguments())
        )
    except Exception as error:  # from the policy's key function
        return None, Failure(error, final=Reason.NOT_RETRYABLE, ran=False)

    holds: list[tuple[Envelope, Wait]] = []

    def hold(guard: Guard[Any], now: float) -> Hold | None:
        if not job.mode.in_worker or patience <= 0:
            return None
        place = job.header.place or now
        envelope = _held(job, context, place=place, reservation=Reservation(guard=guard.id, key=key))
        wait = Wait(now + patience, WaitKind.GUARD, HeldBy(str(guard), guard.id, place))
        holds.append((envelope, wait))
        return Hold(to_parked(runtime, envelope, wait), patience)

    refusal = gate.enter(first=job.header.started is None, hold=hold)
    while refusal is None and gate.turn_in:
        time.sleep(gate.turn_in)
        refusal = gate.resume(hold)
    if not isinstance(refusal, Refusal):
        return gate, refusal
    if patience <= 0:
        return gate, _too_long(job, context, str(refusal.guard))
    if refusal.held:
        tracking.note_parked(runtime, *holds[-1], key)
        drop_if_revoked(runtime, job.envelope)
        return gate, Held()
    wait = min(_OUTAGE_WAIT, patience) if refusal.outage else 0
    return gate, Held(next=_ask_again(job, context, wait, refusal.receipt))


def settle_hold(job: Job, context: RetryContext) -> Held | Failure | None:
    """This message was sent because a guard's answer was lost. It goes on only if the guard has not parked the job."""
    guards, receipt = job.runtime.redis_guards, job.header.hold_receipt
    try:
        return Held() if guards and receipt and not guards.call_off(receipt) else None
    except Exception as error:
        report_failure("Cannot tell whether a guard has parked a job, so it asks again in a while", error)
    if _patience(job, context) <= 0:
        return _too_long(job, context, "a guard that does not answer")
    return Held(next=_ask_again(job, context, _OUTAGE_WAIT, receipt))


def settle_reservation(job: Job, gate: Gate | None) -> None:
    """Give back what a guard has reserved for this woken job, unless the job has asked that guard."""
    if reservation := job.reservation:
        own = next((guard for guard in gate.guards if guard.id == reservation.guard), None) if gate else None
        if own is None or not own.has_answered:
            is_dismissed = own is None and (gate is not None or not job.policy.has_guards)
            hurry(job.runtime, reservations.give_back(job.runtime, reservation, is_dismissed))


def begin_unique(job: Job, context: RetryContext) -> Held | None:
    """Two jobs of one unique key do not run at once."""
    if unique_keys.begin_attempt(job.runtime, job.header):
        return None
    return Held(next=OutgoingMessage(_held(job, context), time.time() + _UNIQUE_WAIT, WaitKind.SCHEDULED))


def _ask_again(job: Job, context: RetryContext, wait: float, receipt: str | None) -> OutgoingMessage:
    return OutgoingMessage(_held(job, context, receipt=receipt), time.time() + wait, WaitKind.OUTAGE)


def _held(job: Job, context: RetryContext, receipt: str | None = None, **more: Any) -> Envelope:
    header = job.header.but(held=context.held, held_since=job.now(), hold_receipt=receipt, **more)
    return job.envelope.with_headers(header)


def _too_long(job: Job, context: RetryContext, holder: str) -> Failure:
    error = HeldTooLong(f"still held by {holder} after {in_words(context.held)}")
    reason = Reason.HELD_TOO_LONG if context.held >= job.policy.max_hold else Reason.EXHAUSTED
    return Failure(error, final=reason, ran=False)


def _patience(job: Job, context: RetryContext) -> float:
    """The seconds for which the job may still be held."""
    policy, now = job.policy, job.now()
    limits = [policy.max_hold - context.held]
    if context.expires is not None:
        limits.append(max(context.expires - now, 0.001))  # it then arrives expired
    if policy.max_elapsed is not None and job.header.started is not None:
        limits.append(context.started + context.paused + policy.max_elapsed - now)
    return min(limits)
