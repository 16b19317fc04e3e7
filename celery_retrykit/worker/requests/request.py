"""The main process's side of a message: it is acknowledged only once its job is safe."""

import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial, wraps
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery import states
from celery.app.task import Context
from celery.exceptions import Reject, TaskRevokedError, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state
from celery.worker.request import Request

from celery_retrykit.capture import ErrorText, capture, digest, message_of, rebuild, type_of
from celery_retrykit.execution.outcomes import Duplicate
from celery_retrykit.jobs import revocations, rows, tracking
from celery_retrykit.jobs.counting import EventBuffer
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.sequence import sequence_of
from celery_retrykit.messages.work import CrashToJudge, Ending, shortened
from celery_retrykit.policy.decision import Reason
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.tracked import State
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.worker.host import is_stopping
from celery_retrykit.worker.jobs_in_hand import JobsInHand
from celery_retrykit.worker.pending_writes import PendingWrite, PendingWrites
from celery_retrykit.worker.prefork import running_jobs, sigterm
from celery_retrykit.worker.receiving.deliveries import as_the_task_sees_it, envelope_of
from celery_retrykit.worker.runs import counting, reporting
from celery_retrykit.worker.runs.arrival import ARRIVAL, Arrival
from celery_retrykit.worker.runs.redelivery import Abandon, forget_starts
from celery_retrykit.worker.runs.tracer import Crashed, Unsent

#: Without it, a hook that always rejects its message gets it back 150 times a second.
_REJECT_DELAY = 1.0
#: A job is abandoned once the work that its message carries has killed this many children.
_MOST_WORK_CRASHES = 2


class RetryRequest(Request):  # type: ignore[misc]
    writes: PendingWrites
    event_buffer: EventBuffer
    jobs_in_hand: JobsInHand | None
    consumer: Any
    is_custom: bool
    is_plain: bool
    #: It was dropped, since another delivery of its message has run the job.
    is_duplicate = False
    _ends_chains = True
    _decided = _cancelled = _terminated = _is_settled = _is_starting = False

    def __init_subclass__(cls) -> None:
        """Celery makes a last subclass, whose `on_success` and `execute_using_pool` call no other."""
        super().__init_subclass__()
        if "on_success" in vars(cls):
            cls.on_success = counting.hearing(vars(cls)["on_success"])
        if "execute_using_pool" in vars(cls):
            cls.execute_using_pool = _handing_over(vars(cls)["execute_using_pool"])

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        # For Celery's message protocol 1, `headers` has what the body says.
        headers = kwargs.get("headers") or message.headers
        envelope, raw_header = envelope_of(self.writes.runtime, message, headers), str(headers.get(HEADER))
        reads_tracebacks = self.is_custom or bool(self.eventer and self.eventer.enabled)
        is_redelivered = bool(self.delivery_info.get("redelivered"))
        self.arrival = Arrival(
            envelope, is_redelivered, os.getpid(), reads_tracebacks, raw_header, time.time()
        )
        self.delivery_info.update(as_the_task_sees_it(envelope))
        self._is_notice = '"is_revoked"' in raw_header and revocations.is_notice(envelope.header())
        self._sequence = sequence_of(envelope.headers)
        if self._is_notice or self._is_cancelled():
            self._expires = datetime.now(UTC)  # Celery asks `revoked` of any request that can expire
        # In a copy of the properties: a new key in the request itself would become a header.
        self.request_dict["properties"] = {**self.request_dict["properties"], ARRIVAL: self.arrival}
        if self.jobs_in_hand:
            self.jobs_in_hand.receive(self)

    def header(self) -> Header:
        return self.arrival.envelope.header().but(is_plain=self.is_plain)

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        self._is_starting = not self.task.acks_late
        super().on_accepted(*args, **kwargs)

    def acknowledge(self) -> None:
        if self._is_starting:  # Celery's early acknowledgement, after which a crash would leave no trace
            self._is_starting = False
            return
        self._is_settled = True
        self._settled(requeued=False)
        super().acknowledge()

    def reject(self, requeue: bool = False) -> None:
        self._is_settled = True
        self._settled(requeue)
        super().reject(requeue=requeue)

    def maybe_expire(self) -> bool:
        """Never here, where it would also revoke the id. The run gives an expired job a row."""
        return False

    def revoked(self) -> bool:
        if self._already_revoked:
            return True
        if self._is_notice:
            self._announce_revoked("revoked", False, None, False)
        elif super().revoked():
            self._reopen_row()
        elif self._is_cancelled():
            logger.info("%s[%s]: dropped, since it was cancelled while it was queued", self.name, self.id)
            self._announce_revoked("revoked", False, None, False)
            self._reopen_row()
        return bool(self._already_revoked)

    def _is_cancelled(self) -> bool:
        return bool(self.jobs_in_hand and self.jobs_in_hand.cancellations.has(self.id, self._sequence))

    def _announce_revoked(self, reason: str, *args: Any) -> None:
        """If the result backend is down, the message waits for it here. Celery would stop the worker."""

        def announce() -> None:
            try:
                self._tell_of_the_revoke(reason, *args)
            except Exception as error:
                if reporting.is_backend_outage(error, self.task):
                    raise
                warn_rarely("Cannot store the state of a revoked job", error)
                self.acknowledge()

        try:
            announce()
        except Exception:
            self._owe(announce, lambda: None, delay=_REJECT_DELAY)
        self._already_revoked = True

    def _tell_of_the_revoke(self, reason: str, *args: Any) -> None:
        """Celery tells a chord of its revoked member, but not if that is a chain, and leaves the chain pending."""
        if self._ends_chains and (chain := self._context.chain):
            rest = {
                "request": Context(chain=chain),
                "store_result": self.store_errors,
                "state": states.REVOKED,
            }
            self.task.backend.mark_as_failure(self.id, TaskRevokedError(reason), call_errbacks=False, **rest)
        super()._announce_revoked(reason, *args)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        self._terminated = True
        sigterm.own_signal_follows()
        super().terminate(*args, **kwargs)
        self._reopen_row()

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        self._cancelled = True
        sigterm.own_signal_follows()
        super().cancel(*args, **kwargs)
        self._forget_start()

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        """The result backend may have gone with the broker. Celery 5.5 would exit on its error."""
        try:
            super()._announce_cancelled(*args, **kwargs)
        except Exception as error:
            self._already_cancelled = True
            warn_rarely("Cannot store the state of a cancelled job", error)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
        else:  # prefork calls on_failure first; gevent calls only this
            sigterm.own_signal_follows()
            self._crashed(_text_of(TimeLimitExceeded(timeout)), partial(super().on_timeout, soft, timeout))

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = exc_info.exception
        error = error.exc if isinstance(error, ExceptionWithTraceback) else error
        if not isinstance(error, Exception) and not (self._already_revoked or self._cancelled):
            exc_info = _as_a_lost_worker(error)
        self._on_error(error, partial(super().on_failure, exc_info, send_failed_event, return_ok), return_ok)

    def _on_error(self, error: BaseException, report: Callable[[], object], return_ok: bool) -> None:
        """`report` does what Celery would. `return_ok` says that the child has lived to tell of the error."""
        self.is_duplicate |= isinstance(error, Duplicate)
        if isinstance(error, Unsent):
            self._owe_all(list(error.args))
        elif isinstance(error, Reject) and error.requeue:
            self._owe(lambda: None, partial(self.reject, requeue=True), delay=_REJECT_DELAY)
        elif isinstance(error, Abandon):
            self._owe(partial(self._abandon, *error.args), self.acknowledge)
        elif isinstance(error, Crashed):
            self._crashed(error.args[0])
        elif not (
            return_ok or isinstance(error, Reject) or (isinstance(error, Terminated) and self._terminated)
        ):
            # Celery takes any Terminated for a revoke, even a later job's on a child that was once signalled.
            self._crashed(_text_of(error), report)
        else:
            try:
                report()
            finally:
                if not self.task.acks_late:
                    self.acknowledge()

    def _crashed(self, crash: ErrorText, report: Callable[[], object] | None = None) -> None:
        """Send the message back with the crash in its header, for a child to take to the policy."""
        if self._decided or self._is_settled:
            return
        self._decided = True
        # During a shutdown, whatever stops the worker is the likely cause.
        if (self._cancelled or is_stopping()) and self._comes_back():
            state.task_ready(self)  # left unacknowledged, the message is delivered again
            self._forget_start()
            return
        logger.warning("%s[%s]: crashed: %s: %s", self.name, self.id, crash.type, crash.message)
        work = self.header().work
        if work and work.crashes + 1 >= _MOST_WORK_CRASHES:
            first = work.crash if isinstance(work, CrashToJudge) else crash
            self._owe(partial(self._abandon, first, self.arrival.envelope.attempt), self.acknowledge)
        else:
            self._owe(partial(self._send_crash, shortened(crash)), self.acknowledge)

    def _send_crash(self, crash: ErrorText) -> None:
        header = self.header()
        work = header.work.but(crashes=header.work.crashes + 1) if header.work else CrashToJudge(crash=crash)
        header = header.but(work=work, started=header.started or self.time_start or time.time())
        submit(self.writes.runtime, OutgoingMessage(self.arrival.envelope.with_headers(header), 0))

    def _cannot_be_handed_over(self, error: Exception) -> None:
        """The pool cannot take the job, for example because its arguments are nested too deeply to be pickled."""
        self._decided = True
        self._owe(partial(self._abandon, capture(error), 0, Reason.UNDECODABLE), self.acknowledge)

    def _abandon(self, crash: ErrorText, attempts: int, reason: Reason = Reason.CRASHED) -> None:
        """End the job from here, with none of the task's own code, because no child can do that and live."""
        runtime, envelope = self.writes.runtime, self.arrival.envelope
        work = envelope.header().work
        ending = Ending(status=Status.FAILED, reason=reason, error=crash, attempts=attempts)
        if runtime.failures:
            rows.record(runtime, envelope, (work and work.ending) or ending)
        # `_context` is the request as backends want it, with its chord.
        options = {"request": self._context, "store_result": self.store_errors, "call_errbacks": False}
        try:
            self.task.backend.mark_as_failure(self.id, rebuild(crash.type, crash.message), **options)
        except Exception as problem:
            if reporting.is_backend_outage(problem, self.task):
                raise
            warn_rarely("Cannot store the state of a crashed job", problem)
        logger.error("%s[%s]: giving up (%s), without its handlers", self.name, self.id, reason)
        self._forget_start()

    def _owe(self, write: Callable[[], object], then: Callable[[], object], delay: float = 0) -> None:
        pending = PendingWrite(write, then, self.message, comes_back=self._comes_back())
        if delay:
            self.writes.keep(pending, delay)
        else:
            self.writes.run(pending)
        state.task_ready(self)

    def _owe_all(self, unsent: list[OutgoingMessage]) -> None:
        def send_all() -> None:
            while unsent:
                submit(self.writes.runtime, unsent[0])
                del unsent[0]

        # A second run would make the job's own next message again, but perhaps not a chord's body.
        comes_back = self._comes_back() and all(each.kind != WaitKind.UNSENT for each in unsent)
        self.writes.keep(PendingWrite(send_all, self.acknowledge, self.message, comes_back=comes_back), 0.5)
        state.task_ready(self)

    def _comes_back(self) -> bool:
        """Whether the job runs again if the broker takes its message back."""
        return True

    def _may_have_begun(self) -> bool:
        """Whether another copy of the message is known to have begun a run that must not be repeated."""
        return False

    def _settled(self, requeued: bool) -> None:
        """The job is safe, and its message is about to be acknowledged or rejected."""

    def _forget_start(self) -> None:
        if self.arrival.redelivered:
            forget_starts(self.writes.runtime, self.arrival)

    def _reopen_row(self) -> None:
        runtime, header = self.writes.runtime, (envelope := self.arrival.envelope).header()
        if header.generation or header.unique or header.reservation or header.turn or header.saved:
            self.writes.keep(
                PendingWrite(partial(revocations.remember, runtime, self.id, state.REVOKE_EXPIRES))
            )
            self.writes.keep(PendingWrite(partial(rows.reopen, runtime, envelope)))
        else:
            tracking.note_end(runtime, envelope, State.DISCARDED)


def _handing_over(execute: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(execute)
    def execute_using_pool(request: RetryRequest, pool: Any, **options: Any) -> Any:
        if request._is_cancelled() and request.revoked():
            raise TaskRevokedError(request.id)
        try:
            return execute(request, pool, **options)
        except Exception as error:
            # The solo pool has run it, or it was not to run, or the error is from the shutdown and not from this job.
            if request.time_start or request._already_revoked or is_stopping():
                raise
            running_jobs.discard(pool, request)
            request._cannot_be_handed_over(error)
            raise TaskRevokedError(request.id) from None  # Celery then frees its place in the pool

    return execute_using_pool


def _as_a_lost_worker(exit: BaseException) -> ExceptionInfo:
    """Celery 5.5 and 5.6 would try to store a child's SystemExit as the result, and fail to."""
    try:
        raise WorkerLostError(f"The run ended with {exit!r}.")
    except WorkerLostError:
        return ExceptionInfo()


def _text_of(error: BaseException) -> ErrorText:
    if not isinstance(error, Exception):  # sys.exit() and the like
        return ErrorText(
            "billiard.exceptions.WorkerLostError", f"The run ended with {error!r}.", "", digest("exit")
        )
    return ErrorText(type_of(error), message_of(error), cause=digest(type_of(error)))
