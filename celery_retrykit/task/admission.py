"""Taking a run through its guards before the task is called. A job that they refuse spends no attempt."""

import time
from collections.abc import Mapping
from functools import partial

from celery_retrykit.guards.backends import Guard
from celery_retrykit.guards.gate import Gate, Post, posts_for
from celery_retrykit.guards.script import Hold
from celery_retrykit.jobs.arguments import signature_of
from celery_retrykit.jobs.dispatcher import hurry
from celery_retrykit.jobs.sending import Outgoing, parking_key
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.outcomes import HeldTooLong
from celery_retrykit.redaction import Redactor
from celery_retrykit.task.run import Run

_OUTAGE_WAIT = 2.0


def admit(run: Run, guards: Mapping[str, Guard], may_hold: bool = True) -> bool:
    """Whether the task is to be called now. If not, the job is held already, or `run.outgoing` is set."""
    context, kit = run.context, run.kit
    if not context.policy.has_guards or run.obstacle or run.conclusion.is_overdue:
        return True
    try:
        redactor = Redactor(kit.settings.REDACT + context.policy.redact)
        posts = posts_for(context, guards, signature_of(run.task), *run.arguments(), redactor)
    except Exception as error:  # the policy's key function
        run.obstacle = Failure(error, final=Reason.NOT_RETRYABLE, ran=False)
        return True
    gate = Gate(posts, run.attempts.listeners, parking_key(run.header), partial(hurry, kit))
    run.attempts.guard_by(gate)
    patience = _patience(run)

    def hold(post: Post, now: float) -> Hold | None:
        if not may_hold or patience <= 0:
            return None
        ticket = run.header.ticket or now
        return Hold(_waiting(run, patience, str(post), ticket).parked(), patience, ticket)

    if (refusal := gate.enter(first=run.header.started is None, hold=hold)) is None:
        return True
    if patience <= 0:
        too_long = HeldTooLong(f"still held by {refusal.post} after {in_words(context.held)}")
        spent = context.held >= context.policy.max_hold
        run.obstacle = Failure(too_long, final=Reason.HELD_TOO_LONG if spent else Reason.EXHAUSTED, ran=False)
        return True
    if not refusal.held:
        run.outgoing = _waiting(
            run, min(_OUTAGE_WAIT * refusal.outage, patience), "outage", run.header.ticket
        )
    return False


def _patience(run: Run) -> float:
    """The seconds for which the job may still be held."""
    context, policy, now = run.context, run.context.policy, run.now()
    limits = [policy.max_hold - context.held]
    if context.expires is not None:
        limits.append(max(context.expires - now, 0.001))  # it then arrives expired
    if policy.max_elapsed is not None and run.header.started is not None:
        limits.append(context.started + policy.max_elapsed - now)
    return min(limits)


def _waiting(run: Run, wait: float, why: str, ticket: float | None) -> Outgoing:
    header = run.header.but(held=run.context.held, held_since=run.now(), ticket=ticket)
    return Outgoing(run.envelope.with_headers(header), time.time() + wait, why)
