"""The patch "protected-tasks": gives each protected task our tracer and Request, whatever its base class."""

from functools import partial
from typing import Any

from celery import Celery, Task, current_app
from celery.app import autoretry, trace
from celery.backends.base import Backend
from celery.worker import request, state, strategy
from celery.worker.consumer.consumer import Consumer
from kombu import Queue

from celery_retrykit.execution.cover import is_protected
from celery_retrykit.settings import get_settings
from celery_retrykit.task.protection import adopt, protected_tasks
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.prefork import go_ahead
from celery_retrykit.worker.probing import Moved, has, uses
from celery_retrykit.worker.receiving import delivery_limit
from celery_retrykit.worker.receiving.deliveries import note_queues
from celery_retrykit.worker.requests import settling
from celery_retrykit.worker.requests.own_marks import OwnMarks
from celery_retrykit.worker.requests.strategy import Strategy, add_other_names
from celery_retrykit.worker.runs.tracer import Tracer
from celery_retrykit.worker.workflows import maps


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
    has(request.Request, "_context", "on_timeout")
    uses(Queue, "consume", "basic_consume", "queue", "callback")
    uses(request.Request, "_announce_revoked", "mark_as_revoked", "acknowledge")
    uses(request.Request, "on_accepted", "acks_late", "acknowledge")
    uses(request, "create_request_cls", "acks_late", "execute_using_pool")
    uses(autoretry, "add_autoretry_behaviour", "_orig_run")
    uses(Celery, "send_task", "send_task_message")
    has(state, "task_reserved", "should_stop", "should_terminate", "task_ready", "REVOKE_EXPIRES")
    if trace.trace_ok_t._fields != ("retval", "info", "runtime", "retstr"):
        raise Moved("the tracer's answer has other fields")


def install(worker: Worker) -> None:
    """Celery makes each task's strategy and tracer anew when it connects, and so finds tasks that came late."""
    app, consumer, marks = worker.runtime.app, worker.consumer, OwnMarks(worker)
    maps.install(worker)
    update_strategies = consumer.update_strategies

    def attach_and_update() -> None:
        for task in (tasks := protected_tasks(app)):
            _attach_tracer(task)
            task.Strategy = Strategy(worker, marks, task.Strategy)
        update_strategies()
        add_other_names(consumer.strategies, worker.runtime.settings.ALIASES, [task.name for task in tasks])

    _TracerSlot.hostname = consumer.hostname
    go_ahead.prepare_worker(worker.number)
    _attach_tracers(app)  # before the pool forks
    consumer.update_strategies = attach_and_update
    worker.on_connect.append(note_queues)
    worker.on_connect.append(lambda channel: settling.share_between_threads(channel, bool(consumer.hub)))
    worker.on_connect.append(partial(delivery_limit.watch, worker))
    worker.on_eta.append(marks.has_seen_the_end)
    worker.marks = marks
    worker.on_shutdown.append(marks.close)


def attach_in_child() -> None:
    go_ahead.prepare_child()
    maps.register_in_child()
    _attach_tracers(current_app)


class _TracerSlot:
    """Stands for `Task.__trace__`, the function that a worker calls for each message, and wraps what is put there.

    Wrapping it afterwards would leave a moment in which a thread of the pool could call Celery's own.
    """

    hostname: str | None = None

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        return self if task is None else vars(task).get("__trace__")

    def __set__(self, task: Task, tracer: Any) -> None:
        if is_protected(task) and not isinstance(tracer, Tracer):
            if adopt(task) and tracer:
                tracer = trace.build_tracer(task.name, task, task.app.loader, self.hostname, app=task.app)
            tracer = tracer and Tracer(task, tracer)
        vars(task)["__trace__"] = tracer


def _attach_tracers(app: Celery) -> None:
    settings = get_settings(app)
    if settings.PROTECT or settings.TASKS:  # for a task that is registered later, in a child for example
        Task.__trace__ = _TracerSlot()
    for task in protected_tasks(app):
        _attach_tracer(task)


def _attach_tracer(task: Task) -> None:
    type(task).__trace__ = _TracerSlot()
    task.__trace__ = task.__trace__
