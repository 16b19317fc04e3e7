"""The executor of a task that has no policy. Celery's own `retry` runs, and its message is kept like any other."""

import time
import traceback
from dataclasses import replace
from typing import Any

from celery.exceptions import Ignore, Reject, Retry

from celery_retrykit.capture import drop_our_frames
from celery_retrykit.execution.executor import Executor
from celery_retrykit.execution.outcomes import Deferred, GaveUp, LeftToCelery, Outcome, Retrying, Succeeded
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.publisher import eta_in
from celery_retrykit.policy.decision import Again, Failure, Reason, Stop
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.failures import Status


class OwnOptionsExecutor(Executor):
    #: The message that Celery's `retry` has made.
    _next: Envelope | None = None

    def is_next(self, task_name: str, task_id: str, retries: int) -> bool:
        """Whether a message that is about to be sent is this job's retry. A second one is a job of its own."""
        envelope = self.job.envelope
        is_same_job = (task_name, task_id) == (envelope.task_name, envelope.task_id)
        return is_same_job and retries >= envelope.attempt and self._next is None

    def keep(self, envelope: Envelope) -> None:
        # Celery sends a retry by the address that the task sees, which may lead to other queues too.
        own, route = self.job.envelope.route, envelope.route
        addresses = [(each.exchange, each.routing_key) for each in (own, self.job.header.sent_as) if each]
        self._next = (
            replace(envelope, route=own) if (route.exchange, route.routing_key) in addresses else envelope
        )

    def skipped(self) -> Outcome:
        return self._go_on(Retry()) if self._next else super().skipped()

    def ended_outside(self, reason: Reason, error: Exception) -> Deferred:
        """The row of a job that the worker's main process has ended, and has reported as Celery does."""
        failure = Failure(error, final=reason, ran=reason == Reason.CRASHED)
        return Deferred(error=error, row=self._end(failure).row, batch=self.job.header.batch)

    def _own_retry(self) -> Envelope | None:
        return self._next

    def _known_failure(self) -> Failure | None:
        failure = super()._known_failure()
        return replace(failure, final=Reason.CRASHED) if failure and self.job.cover.is_as_stock else failure

    def _returned(self, result: Any) -> Failure | Outcome:
        if isinstance(result, Retry) and result.is_eager:
            return self._raised(result)
        if self._next:  # after `retry(throw=False)`
            return Succeeded(result=result, next=self._go_on(Retry()).next, batch=self.job.header.batch)
        return super()._returned(result)

    def _raised(self, error: Exception) -> Failure | Outcome:
        if isinstance(error, Retry) and error.is_eager:
            return self._go_on_eagerly(error)
        if self._next is None:
            return self._without_retry(error)
        retrying = self._go_on(error)
        if isinstance(error, Retry):
            return replace(retrying, signal=error)
        if isinstance(error, Ignore | Reject):
            return LeftToCelery(signal=error, next=retrying.next, batch=retrying.batch)
        return GaveUp(error=error, next=retrying.next, batch=retrying.batch)

    def _without_retry(self, error: Exception) -> Failure | Outcome:
        task, is_exhausted = self.job.task, _is_from_retry(error)
        if not (self.job.cover.is_as_stock or is_exhausted) or isinstance(error, Ignore):
            return super()._raised(error)
        drop_our_frames(error)
        if self.job.cover.is_as_stock and isinstance(error, task.throws or ()):
            self.attempts.close()
            return GaveUp(error=error, row=self._close_row(Status.RESOLVED), batch=self.job.header.batch)
        if not isinstance(error, Retry | Reject):
            return Failure(error, final=Reason.EXHAUSTED if is_exhausted else Reason.NOT_RETRYABLE)
        # Does it go on, by a message that the task has sent or by this one?
        if task.request.children if isinstance(error, Retry) else error.requeue and task.acks_late:
            return LeftToCelery(signal=error)
        ended = self._end(Failure(error, final=Reason.GAVE_UP))
        return LeftToCelery(signal=error, error=error, row=ended.row, batch=ended.batch)

    def _end(self, failure: Failure) -> Outcome:
        stop = self.attempts.decide(failure, self.job.now())
        assert isinstance(stop, Stop)
        return self._give_up(stop, failure)

    def _go_on_eagerly(self, signal: Retry) -> Failure | Outcome:
        """In eager mode Celery's `retry` sends nothing, and leaves a signature for `apply` to call."""
        job, signature = self.job, signal.sig
        if job.is_last_run:
            return Failure(_cause_of(signal), final=Reason.EXHAUSTED)
        envelope = job.envelope
        if job.unencoded is None:
            envelope = envelope.with_arguments(signature.args, signature.kwargs, trusted=True)
        countdown, eta = signature.options.get("countdown"), signature.options.get("eta")
        if not countdown and eta:
            countdown = (
                envelope.with_headers(eta=eta).time_in("eta", job.runtime.app.timezone) or 0
            ) - time.time()
        self._next = envelope.with_headers(retries=envelope.attempt, eta=eta_in(countdown or 0))
        return self._go_on(signal, max(countdown or 0, 0))

    def _go_on(self, signal: Exception, wait: float | None = None) -> Retrying:
        envelope, error = self._next, _cause_of(signal)
        assert envelope
        due = envelope.time_in("eta", self.job.runtime.app.timezone) or 0
        again = Again(round(max(due - time.time(), 0), 1) if wait is None else wait)
        self.attempts.decide(Failure(error), self.job.now(), made=again)
        self.attempts.retry(again, error)
        header = self._header_for(envelope).but(eta=envelope.headers.get("eta"))
        outgoing = OutgoingMessage(envelope.with_headers(header), due)
        return Retrying(error=error, wait=again.wait, next=outgoing, batch=self.job.header.batch)


def _cause_of(signal: Exception) -> BaseException:
    if not isinstance(signal, Retry):
        return signal
    return signal.exc if isinstance(signal.exc, BaseException) else signal.__context__ or signal


def _is_from_retry(error: Exception) -> bool:
    """Once the retries are used up, Celery's `retry` raises the error that it was given, or one of its own."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_from_it = any(
        f.f_code.co_name == "retry" and f.f_globals["__name__"] == "celery.app.task" for f in frames
    )
    return is_from_it and not isinstance(error, Retry | Reject)
