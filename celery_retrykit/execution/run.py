"""One run of a job: the executor and `carry_out`, fitted around Celery's call of the task."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from celery.exceptions import Retry

from celery_retrykit.execution import leftovers, workflow
from celery_retrykit.execution.carry_out import carry_out
from celery_retrykit.execution.executor import Executor
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import (
    CeleryFailed,
    GaveUp,
    LeftToCelery,
    Outcome,
    Retrying,
    Succeeded,
)
from celery_retrykit.execution.own_options import OwnOptionsExecutor

active_run: ContextVar["Run | None"] = ContextVar("retrykit_run", default=None)


class Run:
    def __init__(self, job: Job) -> None:
        self.job, self.executor = job, (Executor if job.cover.has_policy else OwnOptionsExecutor)(job)
        self.outcome: Outcome | None = None
        self._carrying_out = ExitStack()

    def perform(self, call_task: Callable[["Run"], CeleryFailed | None]) -> Outcome:
        """`call_task` lets Celery call the task, whose `__call__` leads to `attempt`."""
        token = active_run.set(self)
        try:
            with self.executor:
                self._perform(call_task)
        finally:
            active_run.reset(token)
        assert self.outcome
        return self.outcome

    def _perform(self, call_task: Callable[["Run"], CeleryFailed | None]) -> None:
        try:
            with self._carrying_out:
                if held := self.executor.admit():
                    self._start_carrying_out(held)
                elif (failure := call_task(self)) and not (self.outcome and self.outcome.next):
                    raise failure
                elif self.outcome is None:
                    self._start_carrying_out(self.executor.skipped())
        except CeleryFailed as failed:
            with self._carrying_out:
                self._start_carrying_out(leftovers.after_celery_failed(self.job, self.outcome, failed))

    def attempt(self, body: Callable[[], Any]) -> Outcome:
        if self.job.header.was_rejected and (delivery := self.job.task.request.delivery_info):
            delivery["redelivered"] = True
        if self.job.header.eta:
            self.job.task.request.eta = self.job.header.eta
        outcome = self.executor.execute(body)
        self.job = self.executor.job_after_the_run()
        return self._start_carrying_out(outcome)

    def _start_carrying_out(self, outcome: Outcome) -> Outcome:
        self.outcome = outcome
        self._carrying_out.enter_context(carry_out(self.job, outcome))
        return outcome

    def tell_celery(self, outcome: Outcome) -> Any:
        """Return or raise what Celery takes for this outcome."""
        match outcome:
            case Succeeded():
                return outcome.result
            case Retrying(signal=Exception() as own):
                raise own
            case Retrying():
                signal = Retry(exc=outcome.error, when=round(outcome.wait, 3))
                signal.__context__ = outcome.error if self.job.mode.reads_tracebacks else None
                raise signal
            case GaveUp(holds_chord=True):
                workflow.fail_alone(self.job.task, outcome.error)
            case GaveUp():
                raise outcome.error
            case LeftToCelery():
                raise outcome.signal
        raise AssertionError(f"{outcome} is not the outcome of an attempt")
