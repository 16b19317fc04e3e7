"""Catching the message of Celery's own `retry` just short of the broker, where a failed publish would lose the job."""

from functools import partial
from typing import Any

from celery import Celery

from celery_retrykit.execution.own_options import OwnOptionsExecutor
from celery_retrykit.execution.run import active_run
from celery_retrykit.messages.recorder import Recorder


def catch(app: Celery) -> None:
    amqp = app.amqp
    if not hasattr(amqp, "retrykit_catches_retries"):
        amqp.retrykit_catches_retries = True
        amqp.send_task_message = partial(_send, app, amqp.send_task_message)


def _send(app: Celery, send: Any, producer: Any, name: str, message: Any, **options: Any) -> Any:
    run = active_run.get()
    if run is None or run.outcome or not isinstance(executor := run.executor, OwnOptionsExecutor):
        return send(producer, name, message, **options)
    facts = message.body if isinstance(message.body, dict) else message.headers  # by its protocol
    if not executor.is_next(name, facts["id"], facts["retries"] or 0):
        return send(producer, name, message, **options)
    send(recorder := Recorder(app, producer.connection), name, message, **options)
    if recorder.envelope:
        executor.keep(recorder.envelope)
    return None
