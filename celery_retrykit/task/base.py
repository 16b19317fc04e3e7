"""The base class of tasks that retry by a policy."""

import functools
from collections.abc import Callable
from typing import Any

from celery import Celery, Task, signals
from celery.exceptions import Retry
from celery.result import EagerResult
from celery.utils.imports import symbol_by_name

from celery_retrykit.jobs.header import HEADER, first_header
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.task import eager, manual_retry
from celery_retrykit.task.options import HANDLERS, refuse_conflicts
from celery_retrykit.task.run import active_run, call_plainly

_names: set[str] = set()


def _as_attempt(call: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `__call__` the attempt of the run that is waiting for it, if there is one."""

    @functools.wraps(call)
    def attempt(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        run = active_run.get()
        if run is None or run.entered or run.task.name != self.name:
            return call_plainly(self, lambda: call(self, *args, **kwargs))
        try:
            return run.attempt(lambda: call(self, *args, **kwargs))
        except Retry as signal:
            # Celery formats and copies every frame, and those between here and the signal say nothing.
            signal.__traceback__ = None
            raise

    return attempt


class RetryTask(Task):  # type: ignore[misc]
    """A task that retries by its `policy` without blocking a worker, and gets a row when it gives up.

    Optional handlers, as methods or as task options: `on_error(exc, *args, **kwargs)` after each failed
    attempt, and `recover(exc, *args, **kwargs)` on giving up. `Run.attempt` has the life of an attempt.
    """

    policy: PolicyLike | None
    #: Lets the layers below this one tell a RetryTask from other tasks.
    retries_by_policy = True

    # A failure is acknowledged because, by then, its row or its next message is written.
    acks_late = acks_on_failure_or_timeout = True
    retry_on_worker_lost = False

    Strategy = "celery_retrykit.worker.request:strategy"
    Request = "celery_retrykit.worker.request:RetryRequest"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if (cls.name or "").startswith("celery."):
            # With RetryTask as the app's task_cls, Celery's own tasks derive from it, and must stay as they are.
            cls.retries_by_policy, cls.Strategy, cls.Request = False, Task.Strategy, Task.Request
            return
        refuse_conflicts(cls)
        # A mixin's __call__ must run inside the attempt. Around it, a transaction would roll the row back.
        outermost = next(c for c in cls.__mro__ if "__call__" in vars(c))
        if outermost is cls or not issubclass(outermost, RetryTask):
            cls.__call__ = _as_attempt(cls.__call__)  # type: ignore[method-assign]
        if "__wrapped__" in vars(cls):  # made by a decorator, whose options are not methods
            for name in HANDLERS:
                if callable(handler := vars(cls).get(name)):
                    setattr(cls, name, staticmethod(handler))

    @classmethod
    def on_bound(cls, app: Celery) -> None:
        super().on_bound(app)
        if cls.retries_by_policy:
            _names.add(cls.name or app.gen_task_name(cls.__name__, cls.__module__))
        install(app)

    @_as_attempt
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Retry:
        """As in Celery, but counted by the policy, whose backoff is the default wait."""
        run = active_run.get()
        if run is None or run.task.name != self.name:
            return super().retry(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
        signal = manual_retry.ask(run, args, kwargs, exc, eta, countdown, max_retries, options)
        if throw:
            raise signal
        return signal

    def apply(self, args: Any = None, kwargs: Any = None, *positional: Any, **options: Any) -> EagerResult:
        """Run every attempt here and now, with no waits."""
        if not self.retries_by_policy:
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

    # Celery keeps here the function that a worker calls for each message. worker/tracer.py has the reason.
    @property
    def __trace__(self) -> Any:
        return self.__dict__.get("_guarded_trace")

    @__trace__.setter
    def __trace__(self, trace: Any) -> None:
        self._guarded_trace = trace and symbol_by_name("celery_retrykit.worker.tracer:GuardedTracer")(
            self, trace
        )


def install(app: Celery) -> None:
    """Add retrykit's steps to the app's workers. They are imported only when one starts."""
    app.steps["worker"].add("celery_retrykit.worker.steps:Preflight")
    app.steps["consumer"].add("celery_retrykit.worker.steps:Services")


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
