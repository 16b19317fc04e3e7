"""The child's side of a message: it translates between Celery's tracer and a Run.

Celery acknowledges a message whatever goes wrong while it reports the result, and no task hook runs after
that. So retrykit wraps `Task.__trace__`, and tells the main process when the job is not safe yet.
"""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Task, signals, states
from celery.app.trace import TraceInfo, task_has_custom, trace_ok_t
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject, Terminated, TimeLimitExceeded, WorkerLostError

from celery_retrykit.caller import sends
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.outcomes import CeleryFailed, Duplicate, GaveUp, LeftToCelery, Succeeded
from celery_retrykit.execution.run import Run
from celery_retrykit.jobs import rows, tracking
from celery_retrykit.jobs.updates import Update
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.messages.work import CrashToJudge, ResultToReport
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.tracking import stand_ins, turning_up
from celery_retrykit.worker import stopping
from celery_retrykit.worker.prefork import go_ahead, sigterm
from celery_retrykit.worker.runs import counting, own_retries, redelivery, reporting
from celery_retrykit.worker.runs.arrival import ARRIVAL, Arrival
from celery_retrykit.worker.runs.escapes import crash_or_raise
from celery_retrykit.worker.runs.redelivery import Abandon
from celery_retrykit.worker.workflows import chords
from celery_retrykit.worker.workflows.next_steps import NextSteps


class Unsent(Exception):
    """To the main process: send these before you acknowledge. Each argument is an OutgoingMessage."""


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
            if arrival.token and os.getpid() != arrival.main_pid:
                arrival.mark = go_ahead.wait(arrival.token)
            if arrival.token and not arrival.mark:
                return _answer(go_ahead.NotBegun())
            return self._handle(arrival, (task_id, args, kwargs, {**request, "properties": properties}))
        except (Abandon, Crashed, Unsent) as notice:
            return _answer(notice)
        except BaseException as error:
            return _answer(Crashed(crash_or_raise(error, arrival.main_pid)))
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
            arrived_at=arrival.at,
            is_redelivered=arrival.redelivered,
            is_stopping=stopping.is_told_to_stop,
            on_progress=partial(redelivery.forget_starts, runtime, arrival) if arrival.redelivered else None,
        )
        if arrival.sequence_to_check and not turning_up.may_run(
            runtime, arrival.envelope, arrival.sequence_to_check
        ):
            return _answer(Ignore())
        job: Job | None = Job.of(runtime, self.task, arrival.envelope, mode)
        if job and isinstance(work := job.header.work, CrashToJudge) and not _is_a_crash(job, work):
            return _answer(Ignore())
        if job and (counts_starts := arrival.redelivered and not arrival.mark):
            job = redelivery.begin(job, arrival)
        if job is None:
            return _answer(Duplicate())
        run, answer = Run(job), None

        def call_task(run: Run) -> CeleryFailed | None:
            nonlocal answer
            try:
                answer, failure = self._trace(run, call)
            except BaseException as error:  # caught inside the run, whose secrets are then masked in its text
                raise Crashed(crash_or_raise(error, arrival.main_pid)) from None
            return failure

        updates: list[Update] = []
        token = tracking.own_updates.set((arrival.envelope, updates) if runtime.tracks_jobs else None)
        try:
            run.perform(call_task)
        except Unsent as unsent:
            steps.unsent += unsent.args
        finally:
            tracking.own_updates.reset(token)
        if not isinstance(run.outcome, Succeeded):
            chords.note_wait(runtime, self.task, call[3])
        if os.getpid() != arrival.main_pid and (buffer := tracking.buffer_of(runtime)):
            updates += buffer.take_all()
        if steps.unsent:
            answer = _answer(Unsent(*steps.unsent))
        answer = answer or _answer(Ignore())
        is_safe = not (answer.info and isinstance(answer.info.retval, Unsent | Reject))
        if arrival.mark and is_safe:
            end_mark(runtime, arrival.mark, arrival.worker)
        # RabbitMQ delivers the message again if it has gone away meanwhile.
        is_taken_over = isinstance(run.outcome, LeftToCelery) and isinstance(run.outcome.signal, Duplicate)
        if not is_taken_over and (counts_starts or (steps.met_an_outage and not arrival.mark)):
            redelivery.end(runtime, arrival, is_safe and run.executor.has_begun, steps.met_an_outage)
        return counting.marked(answer, run, updates)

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


def _is_a_crash(job: Job, work: CrashToJudge) -> bool:
    """False for a message that stands in for a start mark, and for a crash that has turned out to be none."""
    if work.reference:
        if again := stand_ins.write_mark(job.runtime, job.envelope, work.reference):
            _send(job.runtime, again)
        return False
    with suppress(Exception):  # with the failure store down, the crash stands
        return not (work.has_row and rows.is_crash_outdated(job.runtime, job.header))
    return True


def end_mark(runtime: Runtime, key: str, worker: str) -> None:
    try:
        if runtime.starts:
            runtime.starts.end(key, worker)
    except Exception as error:
        warn_rarely("Cannot mark the end of a job now; the worker will when it can", error)


def _send(runtime: Runtime, outgoing: OutgoingMessage) -> None:
    try:
        submit(runtime, outgoing)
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
