"""The child's side of a message: a Run around Celery's tracer.

Celery acknowledges a message whatever goes wrong while it reports the result, and no task hook runs after
that. So RetryTask wraps `Task.__trace__`, and tells the main process when the job is not safe yet.
"""

import os
import time
import traceback
from dataclasses import dataclass
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app.trace import TraceInfo, task_has_custom, trace_ok_t
from celery.backends.base import DisabledBackend
from celery.exceptions import (
    BackendError,
    Ignore,
    Reject,
    Terminated,
    TimeLimitExceeded,
    WorkerLostError,
    WorkerShutdown,
    WorkerTerminate,
)
from kombu.exceptions import OperationalError

from celery_retrykit.capture import capture, digest, message_of, type_of
from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.header import HEADER
from celery_retrykit.jobs.kit import Kit, get_kit
from celery_retrykit.jobs.sending import Outgoing, send
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.task.admission import admit
from celery_retrykit.task.run import Run

#: The key in a request's properties under which the main process passes the Arrival.
ARRIVAL = "retrykit_arrival"

_STARTS_TTL = 7 * 86400.0
_REPORTING = {"store_result", "mark_as_done", "mark_as_failure"}


@dataclass(slots=True)
class Arrival:
    envelope: Envelope
    redelivered: bool
    main_pid: int
    #: The main process sends events, or has a Request class of the user's.
    reads_tracebacks: bool

    @property
    def starts_key(self) -> str:
        envelope = self.envelope
        return "starts:" + digest(
            envelope.task_id, str(envelope.headers.get(HEADER)), str(envelope.body[:4096])
        )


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
            else:
                counted = arrival.redelivered and _count_start(kit, run, arrival)
                answer, outgoing = self._trace(run, call)
                if counted:
                    forget_starts(kit, arrival)
        try:
            if outgoing:
                send(kit, outgoing)
        except Exception as error:
            warn_rarely("Cannot send a job on; the worker keeps it until it can", error)
            return _answer(Unsent(outgoing))
        return answer

    def _trace(self, run: Run, call: tuple[Any, ...]) -> tuple[Any, Outgoing | None]:
        verdict = run.conclusion.verdict
        if verdict and not (verdict.crash or verdict.report):  # only the row is left to write
            return _answer(Ignore()), run.finish()
        if not admit(run, run.kit.guards):
            return _answer(Ignore()), run.outgoing
        problem: BaseException | None = None
        try:
            answer = self.trace(*call)
        except Reject as signal:
            return _answer(signal), run.finish()
        except Exception as error:
            answer, problem = _answer(Ignore()), error
        else:
            if answer.info and answer.info.state == states.FAILURE:
                problem = _failure_outside(run, answer)
            elif answer.info and answer.info.state == states.RETRY:
                answer.retval.tb = None  # 50 KB to pickle; hooks and signals have seen it, and its text stays
        return answer, run.finish(problem, outage=problem is not None and self._is_outage(problem, call[3]))

    def _is_outage(self, error: BaseException, request: dict[str, Any]) -> bool:
        """Whether Celery could not report the result, or send the next step, for want of a server."""
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
        if not functions & _REPORTING:
            # Errbacks and chords have been told of a failure by now, and cannot be told otherwise.
            sending = isinstance(error, OperationalError) and "before_start" not in functions
            return sending and not (request.get("errbacks") or request.get("chord"))
        if "_call_task_errbacks" in functions:
            return isinstance(error, OperationalError)
        kinds = (OSError, BackendError, *getattr(self.task.backend, "connection_errors", ()))
        return isinstance(error, kinds) or type(error).__name__ in ("OperationalError", "InterfaceError")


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
    from_the_pool = type(error).__module__.partition(".")[0] in ("gevent", "greenlet", "eventlet")
    stops_the_worker = isinstance(error, WorkerShutdown | WorkerTerminate | KeyboardInterrupt)
    return arrival.main_pid == os.getpid() and not (from_the_pool or stops_the_worker)


def _count_start(kit: Kit, run: Run, arrival: Arrival) -> bool:
    """Bound a job that kills the whole worker, which leaves no trace but a redelivery.

    A graceful restart redelivers too, so what counts is a redelivered start that never ended.
    """
    try:
        starts = kit.marks.bump(arrival.starts_key, _STARTS_TTL) if kit.marks else 0
    except Exception as error:
        warn_rarely("Cannot count the starts of a redelivered job", error)
        return False
    context = run.context
    spare = max(context.policy.max_crashes - context.crashes, 2) - starts
    if spare <= 0:
        context.attempt += starts - 1
        lost = WorkerLostError(f"The whole worker died during {starts} runs of this job.")
        run.obstacle = Failure(lost, crashed=True, final=Reason.CRASHED)
        if spare < 0:  # giving up kills it too, so none of the task's code runs again
            run.conclusion.abandon(capture(lost), context.attempt)
    return starts > 0


def forget_starts(kit: Kit, arrival: Arrival) -> None:
    try:
        if kit.marks:
            kit.marks.clear(arrival.starts_key)
    except Exception as error:
        warn_rarely("Cannot clear the starts of a redelivered job", error)
