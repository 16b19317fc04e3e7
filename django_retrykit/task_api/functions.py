"""The Celery task that stands for a function that was declared with `@task`. A message can name no other."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from celery import shared_task, signals
from celery.exceptions import TaskRevokedError
from django.tasks import Task, TaskContext, TaskResultStatus
from django.tasks.base import TaskError
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.json import normalize_json  # type: ignore[import-untyped,unused-ignore]

from celery_retrykit import RetryTask, Snooze, current_context
from celery_retrykit.capture import capture
from celery_retrykit.execution.attempts import HISTORY_LIMIT
from celery_retrykit.execution.run import active_run
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import get_runtime
from django_retrykit.task_api import results
from django_retrykit.task_api.results import Result

#: By the function's path.
declared: dict[str, Task[..., Any]] = {}
_celery_tasks: dict[str, Any] = {}


def register(task: Task[..., Any]) -> Any:
    path = task.module_path
    if path not in declared or declared[path].func is not task.func:
        declared[path] = task
    if path not in _celery_tasks:

        def run(*args: Any, **kwargs: Any) -> Any:
            return _celery_tasks[path].attempt(args, kwargs)

        signature = inspect.signature(task.func)
        travelling = list(signature.parameters.values())[task.takes_context :]
        vars(run).update(__signature__=signature.replace(parameters=travelling))
        # With no retries of its own, it has one attempt unless TASKS gives it a policy.
        options = {"max_retries": 0, "outbox": True, "ignore_result": True, "typing": False}
        _celery_tasks[path] = shared_task(name=path, base=Function, **options)(run)
    return _celery_tasks[path]


class Function(RetryTask):
    def attempt(self, args: Any, kwargs: Any) -> Any:
        result, now, number = self._stored(args, kwargs), timezone.now(), current_context().attempt
        # Django counts attempts by this list. A snooze is not an attempt, and a requeue counts from one again.
        earlier = (result.worker_ids + [""] * number)[: number - 1]
        result = replace(
            result,
            status=TaskResultStatus.RUNNING,
            started_at=result.started_at or now,
            last_attempted_at=now,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            worker_ids=[*earlier, self.request.hostname or "local"],
        )
        self._keep(result)
        task_started.send_robust(type(result.task.get_backend()), task_result=result)
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        return normalize_json(result.task.call(*context, *args, **kwargs))

    def on_success(self, retval: Any, task_id: str, args: Any, kwargs: Any) -> None:
        result = self._ended(self._stored(args, kwargs), TaskResultStatus.SUCCESSFUL)
        self.finish(results.returning(result, retval))

    def on_retry(self, exc: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        result = self._stored(args, kwargs)
        errors = result.errors if isinstance(exc, Snooze) else _with(result.errors, exc)
        self._keep(replace(result, status=TaskResultStatus.READY, errors=errors))

    def on_failure(self, exc: Any, task_id: str, args: Any, kwargs: Any, einfo: Any) -> None:
        self.fail(self._stored(args, kwargs), exc)

    def fail(self, result: Result, error: BaseException) -> None:
        self.finish(self._ended(replace(result, errors=_with(result.errors, error)), TaskResultStatus.FAILED))

    def finish(self, result: Result) -> None:
        if not self._keep(result) and (run := active_run.get()):
            store_later.apply_async((result.id, results.dump(result)), queue=run.job.envelope.route.queue)
        task_finished.send_robust(type(result.task.get_backend()), task_result=result)

    def _ended(self, result: Result, status: TaskResultStatus) -> Result:
        return replace(result, status=status, finished_at=timezone.now())

    def _stored(self, args: Any, kwargs: Any, request: Any = None) -> Result:
        """The job's result so far. If that cannot be read, the job still runs, with a new result."""
        request = request or self.request
        if (known := getattr(request, "django_result", None)) is not None:
            return known  # type: ignore[no-any-return]
        try:
            if data := self._records().get(request.id):
                return results.load(declared[self.name], request.id, data)
        except Exception as error:
            report_failure("Cannot read the result of one of Django's tasks", error)
        return results.new(declared[self.name], request.id, args, kwargs)

    def _keep(self, result: Result) -> bool:
        if self.request.id == result.id:
            self.request.django_result = result
        try:
            self._records().put(result.id, results.dump(result))
        except Exception as error:
            report_failure("Cannot store the result of one of Django's tasks", error)
            return False
        return True

    def _records(self) -> Any:
        runtime = get_runtime(self.app)
        return results.records(runtime if self.request.is_eager else runtime.detached)


def _with(errors: list[TaskError], error: BaseException) -> list[TaskError]:
    text = capture(error)
    errors = [*errors, TaskError(exception_class_path=text.type, traceback=text.traceback)]
    return errors[:1] + errors[1:][1 - HISTORY_LIMIT :]


@shared_task(  # type: ignore[untyped-decorator]
    name="retrykit.store_result",
    base=RetryTask,
    ignore_result=True,
    policy={"extends": None, "max_attempts": None, "max_elapsed": "3d", "backoff": "5s"},
)
def store_later(task_id: str, data: dict[str, Any]) -> None:
    """Carries a job's end through an outage of the database, so that the function need not run again."""
    records = results.records(get_runtime(store_later.app).detached)
    stored = records.get(task_id) or data
    if (stored["last_attempted_at"] or 0) <= data["finished_at"]:  # else it has been requeued since
        records.put(task_id, data | {name: stored[name] for name in ("enqueued_at", "using", "run_after")})


def _revoked(sender: Any, request: Any, **_: Any) -> None:
    if isinstance(sender, Function):
        sender.fail(sender._stored(request.args, request.kwargs, request), TaskRevokedError("revoked"))


signals.task_revoked.connect(_revoked)
