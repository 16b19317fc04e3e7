"""What Celery's remote control can tell of all workers, with retrykit or without."""

from collections.abc import Callable
from typing import Any

from celery_retrykit.runtime import Runtime


def has_remote_control(runtime: Runtime) -> bool:
    broker = runtime.broker
    return "fanout" in broker.connection.transport.implements.exchange_type and broker.name != "sqs"


def queues_by_worker(runtime: Runtime) -> dict[str, list[str]] | None:
    """None if the broker has no remote control."""
    if not has_remote_control(runtime):
        return None
    answers = _ask(runtime, lambda workers: workers.active_queues())
    return {name: [each["name"] for each in queues] for name, queues in answers.items()}


def held_among(runtime: Runtime, task_ids: list[str]) -> set[str]:
    """Those of these jobs that some worker has."""
    answers = _ask(runtime, lambda workers: workers.query_task(*task_ids))
    return {task_id for found in answers.values() for task_id in found}


def _ask(runtime: Runtime, question: Callable[[Any], dict[str, Any] | None]) -> dict[str, Any]:
    """Waits a second for their answers."""
    with runtime.broker.connection.clone() as connection:  # the app's own may have no timeouts
        return question(runtime.app.control.inspect(timeout=1, connection=connection)) or {}
