"""The patch "protected-tasks": gives each protected task our tracer and Request, whatever its base class."""

from typing import Any

from celery import Celery, Task, current_app
from celery.app import trace
from celery.backends.base import Backend
from celery.utils.imports import symbol_by_name
from celery.worker import request, state, strategy
from celery.worker.consumer.consumer import Consumer
from kombu import Queue

from celery_retrykit.task.protection import intercept_calls, is_protected, protected_tasks
from celery_retrykit.worker.deliveries import note_queues
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import Moved, has, uses
from celery_retrykit.worker.request import RetryRequest
from celery_retrykit.worker.tracer import Tracer


def probe() -> None:
    uses(Consumer, "update_strategies", "start_strategy", "__trace__")
    uses(strategy, "default", "Request", "headers")
    uses(trace, "fast_trace_task", "__trace__")
    uses(trace, "build_tracer", "__call__", "mark_as_done")
    uses(trace.TraceInfo, "handle_failure", "mark_as_failure")
    uses(Backend, "mark_as_failure", "_call_task_errbacks")
    uses(Backend, "mark_as_done", "store_result")
    uses(request, "create_request_cls", "on_failure", "return_ok")
    uses(request.Request, "revoked", "maybe_expire")
    uses(request.Request, "cancel", "_announce_cancelled")
    uses(request.Request, "_announce_cancelled", "_already_cancelled")
    has(request.Request, "_context", "on_timeout", "on_retry")
    uses(Queue, "consume", "basic_consume", "queue", "callback")
    uses(request.Request, "_announce_revoked", "mark_as_revoked", "acknowledge")
    has(state, "should_stop", "should_terminate", "task_ready", "REVOKE_EXPIRES")
    if trace.trace_ok_t._fields != ("retval", "info", "runtime", "retstr"):
        raise Moved("the tracer's answer has other fields")


def install(worker: Worker) -> None:
    """Celery makes each task's strategy and tracer anew when it connects, and so finds tasks that came late."""
    update_strategies = worker.consumer.update_strategies

    def attach_and_update() -> None:
        for task in protected_tasks(worker.runtime.app):
            _attach_tracer(task)
            task.Strategy = _Strategy(worker, task.Strategy)
        update_strategies()

    worker.consumer.update_strategies = attach_and_update
    worker.on_connect.append(note_queues)


def attach_in_child() -> None:
    for task in protected_tasks(current_app):
        _attach_tracer(task)


class _TracerSlot:
    """Stands for `Task.__trace__`, the function that a worker calls for each message, and wraps what is put there.

    Wrapping it afterwards would leave a moment in which a thread of the pool could call Celery's own.
    """

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        return self if task is None else vars(task).get("__trace__")

    def __set__(self, task: Task, tracer: Any) -> None:
        needs_ours = tracer and is_protected(task) and not isinstance(tracer, Tracer)
        vars(task)["__trace__"] = Tracer(task, tracer) if needs_ours else tracer


def _attach_tracer(task: Task) -> None:
    intercept_calls(type(task))
    type(task).__trace__ = _TracerSlot()
    task.__trace__ = task.__trace__


class _Strategy:
    """The task's own strategy, with RetryRequest mixed into whatever Request class the task names."""

    def __init__(self, worker: Worker, own: Any) -> None:
        self.worker = worker
        self.own: Any = own.own if isinstance(own, _Strategy) else own

    def __call__(self, task: Task, app: Celery, consumer: Any, **options: Any) -> Any:
        named = symbol_by_name(task.Request)
        bases = (named,) if issubclass(named, RetryRequest) else (RetryRequest, named)
        members = {"writes": self.worker.writes, "is_custom": named not in (request.Request, RetryRequest)}
        task.Request = type(named.__name__, bases, members)
        try:
            return symbol_by_name(self.own)(task, app, consumer, **options)
        finally:
            task.Request = named
