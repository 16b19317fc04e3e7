"""The base class of tasks that retry by a policy."""

import functools
from typing import Any

from celery import Celery, Task, signals
from celery.exceptions import Retry
from celery.result import EagerResult

from celery_retrykit.caller import sends
from celery_retrykit.execution.run import active_run
from celery_retrykit.jobs.signatures import is_retry_task
from celery_retrykit.messages.header import HEADER, first_header
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.task import eager, manual_retry
from celery_retrykit.task.options import HANDLERS, refuse_conflicts
from celery_retrykit.task.protection import MaxRetries, install, intercept_calls

#: The RetryTasks of every app. The publish signal tells only a task's name.
_names: set[str] = set()


class RetryTask(Task):  # type: ignore[misc]
    """A task that retries by its `policy` without blocking a worker, and gets a row when it gives up.

    Optional handlers, as methods or as task options: `on_error(exc, *args, **kwargs)` after each failed
    attempt, and `recover(exc, *args, **kwargs)` on giving up. `Executor.execute` has the life of an attempt.
    """

    policy: PolicyLike | None
    retries_by_policy = True
    max_retries = MaxRetries(Task.max_retries)

    # A failure is acknowledged because, by then, its row or its next message is written.
    acks_late = acks_on_failure_or_timeout = True
    retry_on_worker_lost = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not is_retry_task(cls):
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
        if is_retry_task(cls):
            _names.add(cls.name or app.gen_task_name(cls.__name__, cls.__module__))
        install(app)
        sends.intercept()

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
        return manual_retry.retry(
            self, super().retry, args, kwargs, exc, throw, eta, countdown, max_retries, **options
        )

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> EagerResult:
        """Run every attempt here and now, with no waits."""
        return eager.apply(self, super().apply, args, kwargs, *positional, **options)

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Send the task when Django's current transaction commits. With the outbox, it returns the AsyncResult."""
        return self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> Any:
        return sends.on_commit(self, self._apply_async_later, self.apply_async, args, kwargs)

    def _apply_async_later(self, *args: Any, **kwargs: Any) -> None:
        transactions().after_commit(functools.partial(self.apply_async, *args, **kwargs), ["default"])


def _identify_job(
    sender: str, headers: dict[str, Any], properties: dict[str, Any], resent: bool = False, **_: Any
) -> None:
    if resent or "id" not in headers:
        return
    if sender not in _names:
        if HEADER in headers and active_run.get():  # copied from the running job, which this is not
            del headers[HEADER]
    else:
        # With an id from the start, duplicates of the first message share one row.
        headers[HEADER] = first_header(str(headers["id"]))
        # RabbitMQ would drop the expired message unseen. The `expires` header still applies.
        if headers.get("expires"):
            properties.pop("expiration", None)


signals.before_task_publish.connect(_identify_job)
