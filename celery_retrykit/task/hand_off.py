"""Passing a durable call from its caller to the workers, in step with the caller's transaction."""

from functools import partial

from celery import Task

from celery_retrykit.caller.choice import is_outboxed
from celery_retrykit.caller.posting import can_join, post
from celery_retrykit.caller.transactions import after_commit
from celery_retrykit.jobs.outbox import UNSENT, Letter
from celery_retrykit.jobs.sending import Outgoing, must_park, send
from celery_retrykit.runtime import Runtime
from celery_retrykit.task.eager import replay


def hand_off(runtime: Runtime, task: Task, outgoing: Outgoing) -> None:
    """Keep the job if the caller's transaction commits. Raises if nothing can."""
    if runtime.app.conf.task_always_eager:
        after_commit(partial(_run_eagerly, runtime, task, outgoing))
    elif is_outboxed(runtime, task.name) or can_join(runtime):
        why = outgoing.why if must_park(runtime, outgoing) else UNSENT
        post(runtime, Letter(outgoing.envelope, outgoing.due, why))
        if outgoing.when_kept:
            outgoing.when_kept()
    else:
        after_commit(partial(send, runtime, outgoing))


def _run_eagerly(runtime: Runtime, task: Task, outgoing: Outgoing) -> None:
    if outgoing.when_kept:
        outgoing.when_kept()
    replay(runtime, task, outgoing.envelope)
