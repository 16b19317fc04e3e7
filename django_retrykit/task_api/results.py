"""A TaskResult, to and from its record."""

from __future__ import annotations

from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any, TypeAlias

from django.conf import settings
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError
from django.utils import timezone

from celery_retrykit.runtime import Runtime
from django_retrykit.stores import DjangoDatabase
from django_retrykit.stores.records import DatabaseRecords

Result: TypeAlias = "TaskResult[..., Any]"  # it is generic only for a type checker
_TIMES = ("enqueued_at", "started_at", "last_attempted_at", "finished_at")


def records(runtime: Runtime) -> DatabaseRecords:
    assert isinstance(runtime.database, DjangoDatabase)
    return runtime.database.records


def merged_into(runtime: Runtime, task_id: str) -> str | None:
    """The id of the unique job that this send was merged with at its commit."""
    assert isinstance(runtime.database, DjangoDatabase)
    return runtime.database.merged_sends.merged_into(task_id)


def new(task: Task[..., Any], task_id: str, args: Any, kwargs: Any) -> Result:
    return TaskResult(
        task=task,
        id=task_id,
        status=TaskResultStatus.READY,
        enqueued_at=timezone.now(),
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def returning(result: Result, value: object) -> Result:
    object.__setattr__(result, "_return_value", value)  # Django's own backends have no other way either
    return result


def dump(result: Result) -> dict[str, Any]:
    task = result.task
    is_successful = result.status == TaskResultStatus.SUCCESSFUL
    return {
        "task": task.module_path,
        "using": {"priority": task.priority, "queue_name": task.queue_name, "backend": task.backend},
        "run_after": task.run_after and task.run_after.timestamp(),
        "status": result.status.value,
        "args": result.args,
        "kwargs": result.kwargs,
        "errors": [asdict(error) for error in result.errors],
        "worker_ids": result.worker_ids,
        "return_value": result.return_value if is_successful else None,
        **{name: (at := getattr(result, name)) and at.timestamp() for name in _TIMES},
    }


def load(task: Task[..., Any], task_id: str, data: dict[str, Any]) -> Result:
    task = task.using(**data["using"], run_after=moment(data["run_after"]))
    changes: dict[str, Any] = {name: moment(data[name]) for name in _TIMES}
    result = replace(
        new(task, task_id, data["args"], data["kwargs"]),
        status=TaskResultStatus(data["status"]),
        errors=[TaskError(**error) for error in data["errors"]],
        worker_ids=data["worker_ids"],
        **changes,
    )
    return returning(result, data["return_value"])


def moment(seconds: float | None) -> datetime | None:
    if seconds is None:
        return None
    aware = datetime.fromtimestamp(seconds, UTC)
    return aware if settings.USE_TZ else timezone.make_naive(aware, timezone.get_default_timezone())
