"""The child's side of a message: a Run around Celery's tracer.

Celery acknowledges a message whatever goes wrong while it reports the result, and no task hook runs after
that. So RetryTask wraps `Task.__trace__`, and tells the main process when the job is not safe yet.
"""

import os
import time
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app.trace import TraceInfo, task_has_custom, trace_ok_t
from celery.backends.base import DisabledBackend
from celery.exceptions import (
    Ignore,
    Reject,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
    WorkerShutdown,
    WorkerTerminate,
)

from celery_retrykit.capture import capture, message_of, type_of
from celery_retrykit.jobs.kit import get_kit
from celery_retrykit.jobs.sending import Outgoing, send
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.task.admission import admit
from celery_retrykit.task.run import Run
from celery_retrykit.worker import outages, redelivery
from celery_retrykit.worker.redelivery import Arrival

#: The key in a request's properties under which the main process passes the Arrival.
ARRIVAL = "retrykit_arrival"


class Unsent(Exception):
    """To the main process: send this before you acknowledge. Its argument is an Outgoing."""


class Crashed(Exception):
    """To the main process: count this run as a crash. Its argument is an ErrorText."""


class GuardedTracer:
    def __init__(self, task: Task, trace: Any) -> None:
        self.task, self.trace = task, trace
        self.has_on_retry = bool(task_has_custom(task, "on_retry"))
        self.stores_results = not isinstance(task.backend, DisabledBackend)

    def __call__(self, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        properties = dict((request or {}).get("properties") or {})
        if (arrival := properties.pop(ARRIVAL, None)) is None:  # not from a worker
            return self.trace(task_id, args, kwargs, request)
        try:
            return self._handle(arrival, (task_id, args, kwargs, {**request, "properties": properties}))
        except BaseException as error:
            if not isinstance(error, Exception) and not _is_ours_to_count(error, arrival):
                raise
            lost = WorkerLostError(f"The run ended with {type_of(error)}: {message_of(error)}")
            text = capture(
                error if isinstance(error, Exception) else lost.with_traceback(error.__traceback__)
            )
            return _answer(Crashed(text))

    def _handle(self, arrival: Arrival, call: tuple[Any, ...]) -> Any:
        kit = get_kit(self.task.app)
        with Run(kit, self.task, arrival.envelope) as run:
            outgoing: Outgoing | None
            listened_to = self.has_on_retry or self.stores_results or signals.task_retry.receivers
            run.traceback_is_read = bool(listened_to or arrival.reads_tracebacks)
            if (due := run.header.not_before) and due > time.time():
                answer = _answer(Ignore())
                outgoing = Outgoing(run.envelope.with_headers(run.header.but(not_before=None)), due)
            elif arrival.redelivered and not redelivery.begin(run, arrival):
                return _answer(Ignore())
            else:
                answer, outgoing = self._trace(run, call)
        try:
            if outgoing:
                send(kit, outgoing)
        except Exception as error:
            warn_rarely("Cannot send a job on; the worker keeps it until it can", error)
            answer = _answer(Unsent(outgoing))
        if arrival.redelivered:
            is_safe = not (answer.info and isinstance(answer.info.retval, Unsent | Reject))
            redelivery.end(kit, arrival, is_done=is_safe and run.entered and not run.conclusion.is_repeating)
        return answer

    def _trace(self, run: Run, call: tuple[Any, ...]) -> tuple[Any, Outgoing | None]:
        verdict, request = run.conclusion.verdict, call[3]
        if verdict and not (verdict.crash or verdict.report):  # only the row is left to write
            return _answer(Ignore()), run.finish()
        if verdict and verdict.report and verdict.report.next_steps_sent:
            request.update(chain=None, callbacks=None)
        if not admit(run, run.kit.guards):
            return _answer(Ignore()), run.outgoing
        try:
            answer = self.trace(*call)
        except Reject as signal:
            return _answer(signal), run.finish()
        except Exception as error:
            return _answer(Ignore()), run.finish(
                error, outages.classify(error, self.task, request, reported=False)
            )
        state = answer.info and answer.info.state
        if state == states.FAILURE and (problem := _failure_outside(run, answer)):
            return answer, run.finish(problem, outages.classify(problem, self.task, request, reported=True))
        if state == states.RETRY:
            answer.retval.tb = None  # 50 KB to pickle; hooks and signals have seen it, and its text stays
            if (
                not run.entered and answer.info.retval.sig is None
            ):  # raised in before_start, with nothing sent
                return answer, run.finish(answer.info.retval)
        return answer, run.finish()


def _failure_outside(run: Run, answer: Any) -> BaseException | None:
    """The error with which Celery failed the job, unless it is the one that the run raised."""
    error: BaseException = answer.info.retval
    # The main process would take these for its own: it would exit, or call the errbacks again.
    if isinstance(error, MemoryError | WorkerLostError | TimeLimitExceeded | Terminated):
        answer.retval.exception = RuntimeError(error_line(error))
    return None if error is run.conclusion.error else error


def _answer(error: Exception) -> Any:
    """What the tracer returns when the task has raised `error`."""
    try:
        raise error
    except Exception:
        info = ExceptionInfo()
    return trace_ok_t(info, TraceInfo(states.IGNORED, error), 0.0, None)


def _is_ours_to_count(error: BaseException, arrival: Arrival) -> bool:
    """In a prefork child the main process hears of any exit. Other pools would hang or die on one."""
    # The pool reports its own timeout. But it would report a killed greenlet as a success.
    from_the_pool = type(error).__module__.partition(".")[0] in ("gevent", "eventlet")
    stops_the_worker = isinstance(error, WorkerShutdown | WorkerTerminate | KeyboardInterrupt)
    return arrival.main_pid == os.getpid() and not (from_the_pool or stops_the_worker)
