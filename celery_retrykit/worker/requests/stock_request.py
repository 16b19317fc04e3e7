"""The request of a plain task with no policy: Celery reports a crash or an expiry, and the job gets a row."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state

from celery_retrykit.capture import ErrorText, rebuild
from celery_retrykit.execution.carry_out import carry_out
from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.own_options import OwnOptionsExecutor
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.outcomes import JobExpired
from celery_retrykit.sending.submit import submit
from celery_retrykit.worker.requests.request import RetryRequest


class StockRequest(RetryRequest):
    _ends_chains = False
    #: While Celery reports, what it wants done with the message is only noted. None is to acknowledge it.
    _is_reporting = _goes_on = False
    _requeue: bool | None = None

    def maybe_expire(self) -> bool:
        """A first message expires as in Celery, since that is how a periodic task says "skip this run"."""
        is_first = self.arrival.envelope.attempt == 1 and not self.header().generation
        return is_first and self._has_expired() and bool(super(RetryRequest, self).maybe_expire())

    def revoked(self) -> bool:
        if not super().revoked() and self._has_expired():
            # Not by Celery's own way, which also revokes the id, and would drop a requeue.
            error = JobExpired(f"expired at {self.request_dict['expires']}, before it could run")
            self._report(partial(self._announce_revoked, "expired", False, None, True), Reason.EXPIRED, error)
        return bool(self._already_revoked)

    def acknowledge(self) -> None:
        if not self._is_reporting:
            super().acknowledge()

    def reject(self, requeue: bool = False) -> None:
        if not self.task.acks_late:  # Celery would have acknowledged it by now
            self.acknowledge()
        elif self._is_reporting:
            self._requeue = requeue
        else:
            super().reject(requeue)

    def send_event(self, type: str, **fields: Any) -> None:
        # Celery 5.7 can retry a crash itself, and can find that the job had succeeded.
        self._goes_on = self._goes_on or type in ("task-retried", "task-succeeded")
        super().send_event(type, **fields)

    def _has_expired(self) -> bool:
        is_past = self.expires is not None and self.expires.timestamp() < time.time()
        return is_past and not self.header().work and not self._may_have_begun()

    def _crashed(self, crash: ErrorText, report: Callable[[], object] | None = None) -> None:
        if report is None or self._cancelled or state.should_terminate is not None or self.header().work:
            super()._crashed(crash)
        else:
            self._report(report, Reason.CRASHED, rebuild(crash.type, crash.message))

    def _report(self, report: Callable[[], object], reason: Reason, error: Exception) -> None:
        self._is_reporting = True
        try:
            report()
        finally:
            self._is_reporting = False
            if not self._decided:  # a hard time limit is reported twice
                self._decided = True
                self._settle_after_report(reason, error)

    def _settle_after_report(self, reason: Reason, error: Exception) -> None:
        settle = self.acknowledge if self._requeue is None else partial(self.reject, self._requeue)
        if self._requeue or self._goes_on:
            settle()
            return
        runtime = self.writes.runtime
        mode = Mode(guards={}, send=partial(submit, runtime), in_worker=True)
        job = Job.of(runtime, self.task, self.arrival.envelope, mode)
        with (executor := OwnOptionsExecutor(job)):
            outcome = executor.ended_outside(reason, error)

        def write() -> None:
            with carry_out(job, outcome):
                self._forget_start()

        self._owe(write, settle)
