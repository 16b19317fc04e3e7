"""The base class of tasks that retry by a policy."""

import functools
import math
from typing import Any

from celery import Celery, Task, signals
from celery.exceptions import Retry
from celery.result import EagerResult

from celery_retrykit.execution.job import policy_of
from celery_retrykit.execution.run import active_run
from celery_retrykit.messages.header import HEADER, first_header
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.settings import get_settings
from celery_retrykit.task import eager, manual_retry
from celery_retrykit.task.options import HANDLERS, refuse_conflicts
from celery_retrykit.task.protection import install, intercept_calls, is_protected

#: The protected tasks of every app. The publish signal tells only a task's name.
_names: set[str] = set()


class _MaxRetries:
    """`self.max_retries`, by the policy. With no limit it is infinity, so that comparing it with a count works."""

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        if task is None or not is_protected(task):
            return Task.max_retries
        return (policy_of(task, get_settings(task.app)).max_attempts or math.inf) - 1


class RetryTask(Task):  # type: ignore[misc]
    """A task that retries by its `policy` without blocking a worker, and gets a row when it gives up.

    Optional handlers, as methods or as task options: `on_error(exc, *args, **kwargs)` after each failed
    attempt, and `recover(exc, *args, **kwargs)` on giving up. `Executor.execute` has the life of an attempt.
    """

    policy: PolicyLike | None
    retries_by_policy = True
    max_retries = _MaxRetries()

    # A failure is acknowledged because, by then, its row or its next message is written.
    acks_late = acks_on_failure_or_timeout = True
    retry_on_worker_lost = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_protected(cls):
            return
        refuse_conflicts(cls)
        intercept_calls(cls)
        if "__wrapped__" in vars(cls):  # made by a decorator, whose options are not methods
            for name in HANDLERS:
                if callable(handler := vars(cls).get(name)):
                    setattr(cls, name, staticmethod(handler))

    @classmethod
    def on_bound(cls, app: Celery) -> None:
        super().on_bound(app)
        if is_protected(cls):
            _names.add(cls.name or app.gen_task_name(cls.__name__, cls.__module__))
        install(app)

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: Any = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        """As in Celery, but counted by the policy, whose backoff is the default wait."""
        run = active_run.get()
        if run is None or run.job.task.name != self.name:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        signal = manual_retry.ask(run, args, kwargs, exc, eta, countdown, max_retries, options)
        if throw:
            raise signal
        return signal

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> EagerResult:
        """Run every attempt here and now, with no waits."""
        if not is_protected(self):
            return super().apply(args, kwargs, *positional, **options)
        names = ("link", "link_error", "task_id", "retries", "throw")
        return eager.apply(
            self, super().apply, args, kwargs, dict(zip(names, positional, strict=False)) | options
        )

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Send the task when Django's current transaction commits."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        from django.db import transaction

        transaction.on_commit(functools.partial(self.apply_async, *args, **kwargs))


def _identify_job(
    sender: str, headers: dict[str, Any], properties: dict[str, Any], resent: bool = False, **_: Any
) -> None:
    if sender in _names and not resent and "id" in headers:
        # With an id from the start, duplicates of the first message share one row.
        headers[HEADER] = first_header(str(headers["id"]))
        # RabbitMQ would drop the expired message unseen. The `expires` header still applies.
        if headers.get("expires"):
            properties.pop("expiration", None)


signals.before_task_publish.connect(_identify_job)
