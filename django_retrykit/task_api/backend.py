"""What Django's tasks API calls."""

from __future__ import annotations

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from django.core.checks import CheckMessage, Error
from django.db import Error as DatabaseError
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TASK_MAX_PRIORITY, TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules, import_string

from celery_retrykit.caller.unique import spec_for
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.outbox import off_the_event_loop
from celery_retrykit.stores.failures import RowFilter, Status
from django_retrykit.task_api import functions, results
from django_retrykit.task_api.results import Result


class CeleryBackend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def validate_task(self, task: Task[..., Any]) -> None:
        """Django calls this as a function is declared."""
        super().validate_task(task)
        functions.register(task)

    def enqueue(self, task: Task[..., Any], args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        celery_task, result = functions.register(task), results.new(task, str(uuid4()), args, kwargs)
        runtime = off_the_event_loop(get_runtime(celery_task.app))
        records, is_eager = results.records(runtime), runtime.app.conf.task_always_eager
        records.put(result.id, results.dump(result))
        if is_eager:
            task_enqueued.send(type(self), task_result=result)
        try:
            options = _options(runtime, task)
            task_id = celery_task.apply_async(result.args, result.kwargs, task_id=result.id, **options).id
        except Exception:
            with suppress(DatabaseError):  # the caller needs the first error
                records.forget(result.id)
            raise
        if task_id != result.id:
            return self._instead(runtime, result, task_id)
        if is_eager:
            return self.get_result(result.id)
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Result:
        runtime, result_id = off_the_event_loop(get_runtime()), str(result_id)
        data = results.records(runtime).get(result_id) if result_id.isprintable() else None
        if data is None and (job := results.merged_into(runtime, result_id)):
            return self.get_result(job)
        if data is None or (task := _declared(data["task"])) is None:
            raise TaskResultDoesNotExist(result_id)
        return _by_its_row(runtime, results.load(task, result_id, data))

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        problem = f"TASKS[{self.alias!r}] takes no OPTIONS. Its settings are in RETRYKIT."
        return [Error(problem, id="retrykit.E002")] if self.options else []

    def _instead(self, runtime: Runtime, second: Result, task_id: str) -> Result:
        """The result of the unique job that a second one was dropped for, or has replaced."""
        records, spec = results.records(runtime), spec_for(runtime, second.task.module_path)
        records.forget(second.id)
        first = records.get(task_id)
        if first is None or (spec and spec.on_conflict == "replace" and not first["started_at"]):
            records.put(task_id, results.dump(second))
        return self.get_result(task_id)


def _options(runtime: Runtime, task: Task[..., Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"priority": runtime.broker.priority_for(task.priority / TASK_MAX_PRIORITY)}
    if task.queue_name != DEFAULT_TASK_QUEUE_NAME:
        options["queue"] = task.queue_name
    if moment := task.run_after:
        zone = timezone.get_default_timezone()
        options["eta"] = moment if timezone.is_aware(moment) else timezone.make_aware(moment, zone)
    return options


def _declared(path: str) -> Task[..., Any] | None:
    """This process may not have imported the function yet. The path is from a record, and never from a message."""
    if path not in functions.declared:
        with suppress(ImportError):
            if isinstance(task := import_string(path), Task):
                functions.register(task)
    return functions.declared.get(path)


def _by_its_row(runtime: Runtime, result: Result) -> Result:
    """Correct the result by the job's row. A job can give up, or be requeued, in a process that lacks its task."""
    if result.status == TaskResultStatus.SUCCESSFUL:
        return result
    row = next(iter(runtime.need_failures().find(RowFilter(ids=(result.id,)))), None)
    if row and row.status == Status.REQUEUED and result.is_finished:
        return replace(result, status=TaskResultStatus.READY, finished_at=None)
    if row and row.status in (Status.FAILED, Status.DISCARDED) and not result.is_finished:
        errors = [*result.errors, TaskError(exception_class_path=row.exception_type, traceback=row.traceback)]
        ended = results.moment(row.failed_at.timestamp())
        return replace(result, status=TaskResultStatus.FAILED, finished_at=ended, errors=errors)
    return result


def find_functions() -> None:
    """For a worker: each app's `tasks`, and functions of other backends, which `using` can send here."""
    autodiscover_modules("tasks")
    for module in list(sys.modules.values()):
        for value in list(getattr(module, "__dict__", {}).values()):
            if issubclass(type(value), Task):  # `isinstance` would wake lazy objects
                functions.register(value)
