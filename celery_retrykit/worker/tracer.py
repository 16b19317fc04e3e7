"""The child's side of a message: it translates between Celery's tracer and a Run.

Celery acknowledges a message whatever goes wrong while it reports the result, and no task hook runs after
that. So retrykit wraps `Task.__trace__`, and tells the main process when the job is not safe yet.
"""

import os
from dataclasses import replace
from functools import partial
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

from celery_retrykit.caller import sends
from celery_retrykit.capture import capture, message_of, type_of
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.outcomes import CeleryFailed, GaveUp
from celery_retrykit.execution.run import Run
from celery_retrykit.jobs.sending import Outgoing, send
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.messages.work import ResultToReport
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.worker import counting, own_retries, redelivery, reporting, sigterm, start_marks
from celery_retrykit.worker.arrival import ARRIVAL, Arrival
from celery_retrykit.worker.next_steps import NextSteps
from celery_retrykit.worker.redelivery import Abandon
from celery_retrykit.worker.start_marks import NotToRun, Unmarked


class Unsent(Exception):
    """To the main process: send these before you acknowledge. Each argument is an Outgoing."""


class Crashed(Exception):
    """To the main process: count this run as a crash. Its argument is an ErrorText."""


class Tracer:
    def __init__(self, task: Task, trace: Any) -> None:
        self.task, self.trace = task, trace
        self.has_on_retry = bool(task_has_custom(task, "on_retry"))
        self.stores_results = not isinstance(task.backend, DisabledBackend)
        sends.intercept()
        reporting.keep_successes()
        if not cover_of(task).has_policy:
            own_retries.catch(task.app)

    def __call__(self, task_id: str, args: Any, kwargs: Any, request: Any = None) -> Any:
        properties = dict((request or {}).get("properties") or {})
        if (arrival := properties.pop(ARRIVAL, None)) is None:  # not from a worker
            return self.trace(task_id, args, kwargs, request)
        sigterm.job_begins()
        try:
            return self._handle(arrival, (task_id, args, kwargs, {**request, "properties": properties}))
        except (Abandon, NotToRun, Unmarked) as notice:
            return _answer(notice)
        except BaseException as error:
            if not isinstance(error, Exception) and not _is_ours_to_count(error, arrival):
                raise
            lost = WorkerLostError(f"The run ended with {type_of(error)}: {message_of(error)}")
            text = capture(
                error if isinstance(error, Exception) else lost.with_traceback(error.__traceback__)
            )
            return _answer(Crashed(text))
        finally:
            sigterm.job_ends()

    def _handle(self, arrival: Arrival, call: tuple[Any, ...]) -> Any:
        runtime = get_runtime(self.task.app).detached
        runtime.is_worker = True  # a child that was spawned, and not forked, has had no bootstep
        is_heard = self.has_on_retry or self.stores_results or signals.task_retry.receivers
        steps = NextSteps(runtime)
        mode = Mode(
            guards=runtime.guards,
            send=partial(_send, runtime),
            send_step=steps.send,
            in_worker=True,
            reads_tracebacks=bool(is_heard or arrival.reads_tracebacks),
        )
        job: Job | None = start_marks.begin(Job.of(runtime, self.task, arrival.envelope, mode), arrival)
        if job and (counts_starts := arrival.redelivered and not arrival.mark):
            job = redelivery.begin(job, arrival)
        if job is None:
            return _answer(Ignore())
        run, answer = Run(job), None

        def call_task(run: Run) -> CeleryFailed | None:
            nonlocal answer
            answer, failure = self._trace(run, call)
            return failure

        try:
            run.perform(call_task)
        except Unsent as unsent:
            steps.unsent += unsent.args
        if steps.unsent:
            answer = _answer(Unsent(*steps.unsent))
        answer = answer or _answer(Ignore())
        # RabbitMQ delivers the message again if it has gone away meanwhile.
        if counts_starts or (steps.met_an_outage and not arrival.mark):
            is_safe = not (answer.info and isinstance(answer.info.retval, Unsent | Reject))
            redelivery.end(runtime, arrival, is_safe and run.executor.has_begun, steps.met_an_outage)
        return counting.marked(answer, run)

    def _trace(self, run: Run, call: tuple[Any, ...]) -> tuple[Any, CeleryFailed | None]:
        """Celery's answer for the main process, and any error that is not the run's own."""
        work, request = run.job.header.work, call[3]
        if isinstance(work, ResultToReport) and work.report.next_steps_sent:
            request.update(chain=None, callbacks=None)
        try:
            answer = self.trace(*call)
        except Reject as signal:
            return _answer(signal), None
        except reporting.ResultNotStored as escape:
            return None, escape.args[0]
        except Exception as raised:
            return None, reporting.explain(raised, self.task, request, reported=False)
        if answer.info is None:
            return answer, None
        state, error = answer.info.state, answer.info.retval
        if state == states.RETRY:
            answer.retval.tb = None  # 50 KB to pickle; hooks and signals have seen it, and its text stays
            # One that `before_start` raises by itself has sent no message.
            return answer, CeleryFailed(error) if not run.executor.has_begun and error.sig is None else None
        if state != states.FAILURE:
            return answer, None
        # The main process would take these for its own: it would exit, or call the errbacks again.
        if isinstance(error, MemoryError | WorkerLostError | TimeLimitExceeded | Terminated):
            answer.retval.exception = RuntimeError(error_line(error))
        if isinstance(run.outcome, GaveUp) and error is run.outcome.error:
            return answer, None
        return answer, reporting.explain(error, self.task, request, reported=True)


def _send(runtime: Runtime, outgoing: Outgoing) -> None:
    try:
        send(runtime, outgoing)
    except Exception as error:
        warn_rarely("Cannot send a job on; the worker keeps it until it can", error)
        raise Unsent(replace(outgoing, when_kept=None)) from None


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
