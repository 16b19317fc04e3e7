"""Passing a durable call from its caller to the workers, in step with the caller's transaction."""

from dataclasses import replace
from functools import partial

from celery import Task

from celery_retrykit.caller.choice import fallback_for
from celery_retrykit.execution.cover import next_header
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import Follows, submit
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.task.eager import replay


def hand_off(runtime: Runtime, task: Task, message: OutgoingMessage) -> None:
    """Keep the job if the caller's transaction commits. Raises if nothing can."""
    if runtime.app.conf.task_always_eager:
        transactions().after_commit(partial(_run_eagerly, runtime, task, message))
    else:
        envelope = message.envelope.with_headers(**next_header(runtime, task))
        message = replace(message, envelope=envelope)
        submit(runtime, replace(message, fallback=fallback_for(runtime, task.name)), Follows.EVERY_DATABASE)


def _run_eagerly(runtime: Runtime, task: Task, message: OutgoingMessage) -> None:
    if message.when_kept:
        message.when_kept()
    replay(runtime, task, message.envelope)
