"""A call of `send_task` for an ordered job: its first message says in which line it stands."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from celery_retrykit.caller.choice import order_of
from celery_retrykit.execution.run import active_run
from celery_retrykit.jobs import turns
from celery_retrykit.jobs.signatures import ANY_ARGUMENTS, signature_of
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.routes import leads_to_several
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.turns import NEXT


def with_its_turn(
    runtime: Runtime, name: str, message: OutgoingMessage, options: Mapping[str, Any]
) -> OutgoingMessage:
    if (envelope := in_line(runtime, name, message.envelope, options)) is message.envelope:
        return message
    return replace(message, envelope=envelope, turn=turns.as_new(envelope, envelope.header()))


def in_line(runtime: Runtime, name: str, envelope: Envelope, options: Mapping[str, Any]) -> Envelope:
    """The same envelope if the job is not ordered, if only a worker can tell its key, or if it has copies."""
    if (spec := order_of(runtime, name)) is None or leads_to_several(runtime.app, envelope.route):
        return envelope
    task, args, kwargs = runtime.task_named(name), options.get("args") or (), options.get("kwargs") or {}
    try:
        if task is None and isinstance(spec.key, str) and spec.key not in kwargs:
            raise PolicyError(f"this process has not imported {name!r}, so pass {spec.key!r} by name.")
        call = signature_of(task) if task else ANY_ARGUMENTS, args, kwargs
        line = turns.line_of(runtime, spec, task.name if task else name, envelope.tenant, call)
    except Exception as error:
        warn_rarely("Cannot tell an ordered job's key, so it takes its turn when it reaches a worker", error)
        return envelope
    # `self.replace()` sends a job with the id of the running one, whose work it goes on with.
    own = run.job if (run := active_run.get()) and run.job.envelope.task_id == envelope.task_id else None
    place = NEXT if own and own.header.turn and own.header.turn.line == line else None
    return envelope.with_headers(envelope.header().in_line(line, spec.on_give_up == "skip", place))
