"""Running a job once, and saying what came of it. Nothing else changes the state of a run."""

import inspect
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from celery.exceptions import Ignore, Reject, Retry, WorkerLostError

from celery_retrykit.capture import answer_text, capture, drop_our_frames, rebuild
from celery_retrykit.execution import admission, coroutines, leftovers, ordering, pausing, workflow
from celery_retrykit.execution.attempts import Attempts, Mask
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import (
    Deferred,
    Duplicate,
    GaveUp,
    Held,
    LeftToCelery,
    Outcome,
    Retrying,
    RowChange,
    Succeeded,
)
from celery_retrykit.execution.resuming.interruptions import Interruption, Killed, as_after_a_kill
from celery_retrykit.execution.resuming.journal import Journal
from celery_retrykit.execution.resuming.resumer import JobResumer
from celery_retrykit.guards.guard import AlreadyDone, AttemptEnd
from celery_retrykit.jobs import discards
from celery_retrykit.jobs.signatures import parameters_of
from celery_retrykit.log import error_line, logger
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header, dump_state, task_digest
from celery_retrykit.messages.publisher import eta_in
from celery_retrykit.messages.routes import route_to
from celery_retrykit.messages.work import CrashToJudge, Ending, ResultToReport, RowToWrite
from celery_retrykit.policy.context import active_context
from celery_retrykit.policy.decision import Again, Failure, Reason, Stop
from celery_retrykit.policy.outcomes import BadResult, JobExpired, RetryLater, Snooze, StateError
from celery_retrykit.policy.resuming import StepInterrupted
from celery_retrykit.redaction import by_name
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.waiting.cancelling import revoked_notice


class AskedRetry(NamedTuple):
    """A call of `self.retry()`."""

    failure: Failure
    #: The next message, if the call changed anything in it.
    envelope: Envelope | None = None


class NotAwaited(Exception):
    """The task is async, and has no policy by which retrykit would run it."""


class _Rejected(Snooze):
    """Stands for `Reject(requeue=True)`."""


class Executor:
    """Call `admit`, and then `execute` unless that gave an outcome. Meanwhile the job's context is the current one."""

    #: Made when the job first uses a step, a loop or a saved state.
    _resumer: JobResumer | None = None

    def __init__(self, job: Job) -> None:
        self.job, self.context = job, job.new_context()
        self.context.mask = Mask(
            job.runtime.settings, job.policy, self._named_arguments, active_context.get()
        )
        self.attempts = Attempts(self.context, job.runtime.settings, job.handler("on_error"))
        self.has_begun = self.is_in_body = False
        #: Why the body is not to run, if that is known beforehand.
        self._obstacle: Failure | AlreadyDone | None = None
        self._asked: AskedRetry | None = None
        self._waited = job.header.waited
        self.context.resumer = self._get_resumer

    def __enter__(self) -> None:
        self._token = active_context.set(self.context)

    def __exit__(self, *_: object) -> None:
        if self.attempts.gate:  # whatever cut the attempt short, its permits go back
            self.attempts.gate.leave()
        active_context.reset(self._token)

    def admit(self) -> Outcome | None:
        """The outcome of a run in which the task is not even called, so that Celery reports nothing."""
        outcome = self._admit()
        admission.settle_reservation(self.job, self.attempts.gate)
        return outcome

    def _admit(self) -> Outcome | None:
        job, header = self.job, self.job.header
        if header.not_before and header.not_before > time.time():
            return Deferred(
                next=OutgoingMessage(
                    job.envelope.with_headers(header.but(not_before=None)), header.not_before
                )
            )
        if isinstance(header.work, RowToWrite):
            return Deferred(row=leftovers.carried_row(job))
        if isinstance(header.work, ResultToReport):
            return None
        settled = (
            admission.settle_hold(job, self.context) if header.hold_receipt and not header.work else None
        )
        if isinstance(settled, Held):
            return settled
        self._obstacle = settled or self._known_failure()
        if (header.turn or job.policy.ordered) and job.mode.in_worker and self._obstacle is None:
            if isinstance(turn := ordering.wait_for_turn(job), Held):
                return turn
            if turn is ordering.IS_OVER:
                return self.skipped()
            self._obstacle = turn
        if job.pauses and self._obstacle is None and (paused := pausing.hold_if_paused(job)):
            return paused
        if self._obstacle is None and job.policy.has_guards:
            gate, answer = admission.pass_guards(job, self.context, self.attempts.listeners)
            if gate:
                self.attempts.guard_by(gate)
            if isinstance(answer, Held):
                return answer
            self._obstacle = answer
        is_requeued = header.generation and job.mode.in_worker
        if is_requeued and self._obstacle is None and not discards.may_begin(job.runtime, header):
            return Deferred(next=OutgoingMessage(revoked_notice(job.envelope), 0, WaitKind.CANCELLED))
        if header.unique and job.mode.in_worker and self._obstacle is None:
            return admission.begin_unique(job, self.context)
        return None

    def execute(self, body: Callable[[], Any]) -> Outcome:
        """The life of an attempt."""
        self.has_begun = True
        if isinstance(work := self.job.header.work, ResultToReport):
            return leftovers.carried_outcome(self.job, work)
        if isinstance(done := self._obstacle, AlreadyDone):
            return self._succeed(
                self.job.runtime.codec.load_result(done.result.decode()) if done.result else None
            )
        failure = done or self._run(body)
        if isinstance(failure, Outcome):
            return failure
        decision = self.attempts.decide(failure, self.job.now(), self._veto)
        if isinstance(decision, Again):
            return self._retry(decision, failure)
        if isinstance(failure.error, BadResult) and self.attempts.accepts(failure):
            return self._succeed(failure.error.result)
        return self._give_up(decision, failure)

    def skipped(self) -> Outcome:
        """The outcome if Celery has not called the task, as for an `Ignore` in `before_start`."""
        return Deferred(row=leftovers.carried_row(self.job) or self._close_row(Status.RESOLVED))

    def ask_for_retry(self, asked: AskedRetry) -> None:
        """Note a `self.retry()`. It takes effect once the body is left, however that happens."""
        self._asked = asked
        if asked.envelope:
            self.context.expires = asked.envelope.time_in("expires")

    def awaited(self, result: Any) -> Any:
        """What the body returns in the end, given what the call of the task has returned."""
        job = self.job
        if not inspect.iscoroutine(result):
            return result
        if job.cover.is_as_stock:  # protection alone never runs a body that Celery would not
            result.close()
            raise NotAwaited(
                f"{job.task.name} is async, and Celery does not await it. {coroutines.HOW_TO_RUN}"
            )
        if job.mode.in_worker:
            return coroutines.run_on_a_worker(result)
        return coroutines.run_in_the_caller(job.task, result)

    def _known_failure(self) -> Failure | None:
        job, context = self.job, self.context
        if job.lost_runs:
            context.attempt += job.lost_runs - 1
            return Failure(lost_worker(job.lost_runs), crashed=True, final=Reason.CRASHED)
        if isinstance(work := job.header.work, CrashToJudge):
            context.is_behind = True
            self._get_resumer().catch_up()  # if the run has made progress, this crash counts as the first
            return Failure(rebuild(work.crash.type, work.crash.message), crashed=True)
        if context.expires is not None and job.now() > context.expires:
            error = JobExpired(f"expired at {job.envelope.headers['expires']}, before it could run")
            return Failure(error, final=Reason.EXPIRED, ran=False)
        return None

    def _run(self, body: Callable[[], Any]) -> Failure | Outcome:
        """Run the body, and return its failure, or the outcome if it had none."""
        if self.job.header.started is None:
            self.attempts.start()
        self._waited = self.job.real_waits()
        self.is_in_body = True
        try:
            try:
                result = self.awaited(body())
            finally:
                self.is_in_body = False
                if self._resumer:
                    self._close(self._resumer)
        except Exception as error:
            return self._interrupted() or self._raised(error)
        except (Interruption, BaseExceptionGroup):  # a TaskGroup of asyncio wraps it
            if interrupted := self._interrupted():
                return interrupted
            raise
        return self._interrupted() or self._returned(result)

    def _close(self, resumer: JobResumer) -> None:
        resumer.close()
        if (retry := self._own_retry()) and retry.payload(trusted=True)[:2] != self.job.arguments():
            resumer.refuse_other_arguments()

    def _own_retry(self) -> Envelope | None:
        """The message that the body's call of `self.retry()` has made, if any."""
        return self._asked.envelope if self._asked else None

    def _interrupted(self) -> Failure | Outcome | None:
        """What comes of the run if a step or a loop has ended it, whatever the body has done since."""
        if self._resumer is None or (why := self._resumer.journal.ending) is None:
            return None
        if isinstance(why, Duplicate):
            return LeftToCelery(signal=why)
        if isinstance(why, Ignore):
            return self._leave_to_celery(why)
        if isinstance(why, Killed):
            return Retrying(error=why, wait=0, next=OutgoingMessage(as_after_a_kill(self.job, why), 0))
        if isinstance(why, Snooze):
            return Failure(why)
        return Failure(
            why, final=Reason.CRASHED if isinstance(why, StepInterrupted) else Reason.NOT_RETRYABLE
        )

    def _raised(self, error: Exception) -> Failure | Outcome:
        return self._failure_of(error) or self._leave_to_celery(error)

    def _returned(self, result: Any) -> Failure | Outcome:
        if failure := self._granted_retry() or self.attempts.judge(result):
            return failure
        if gate := self.attempts.gate:
            dump = self.job.runtime.codec.dump_result
            gate.leave(AttemptEnd(False, lambda: (dump(result) or "").encode(), self.job.mode.when_final))
        return self._succeed(result)

    def _failure_of(self, error: Exception) -> Failure | None:
        """None for a signal that is Celery's to act on."""
        asked = self._asked.failure if self._asked else None
        if isinstance(error, Ignore | Reject):
            # Left to the broker, a requeued message comes back 150 times a second, and a quorum queue drops it.
            requeues = isinstance(error, Reject) and error.requeue
            return self._granted_retry() or (Failure(_Rejected(1)) if requeues else None)
        if isinstance(error, Retry):
            is_sent = error.sig is not None and not error.is_eager
            return None if is_sent else asked or Failure(error.exc or error, RetryLater())
        drop_our_frames(error)
        return asked if asked and asked.error is error else Failure(error)

    def _granted_retry(self) -> Failure | None:
        """After `self.retry(throw=False)`, Celery would have sent its message whatever the body did next."""
        return self._asked.failure if self._asked and self._asked.failure.final is None else None

    def _veto(self, again: Again) -> Stop | None:
        return Stop(Reason.EXHAUSTED) if self.job.is_last_run else None

    def _retry(self, again: Again, failure: Failure) -> Outcome:
        job, context = self.job, self.context
        try:
            dump_state(context.known_state)
        except StateError as error:
            error.__context__ = failure.error
            stop = self.attempts.decide(Failure(error, final=Reason.NOT_RETRYABLE, ran=False), job.now())
            assert isinstance(stop, Stop)
            return self._give_up(stop, Failure(error))
        self.attempts.retry(again, failure.error)
        envelope = (self._asked and self._asked.envelope) or job.envelope
        if again.spends_attempt and job.policy.retry_queue and envelope.route == job.envelope.route:
            envelope = replace(envelope, route=route_to(job.policy.retry_queue))
        header = self._header_for(envelope).but(
            was_rejected=isinstance(failure.error, _Rejected),
            held_since=None if again.spends_attempt else job.now(),
        )
        envelope = envelope.with_headers(header, retries=context.retry_count, eta=eta_in(again.wait))
        kind = WaitKind.RETRY if again.spends_attempt else WaitKind.SNOOZE
        outgoing = OutgoingMessage(envelope, time.time() + again.wait, kind)
        return Retrying(error=failure.error, wait=again.wait, next=outgoing, batch=job.header.batch)

    def _header_for(self, envelope: Envelope) -> Header:
        job = self.job
        return self._next_header().but(
            task=job.header.task if envelope is job.envelope else task_digest(envelope.task_id),
            home=job.header.home or (None if envelope.route == job.envelope.route else job.envelope.route),
        )

    def _give_up(self, stop: Stop, failure: Failure) -> Outcome:
        job = self.job
        error = self.attempts.give_up(stop, failure.error)
        recovered, result, second_error = (False, None, None) if stop.discard else self._recover(error)
        row, holds_chord = None, False
        if stop.discard or job.policy.on_give_up == "discard":
            row = self._close_row(Status.RECOVERED if recovered else Status.DISCARDED)
        elif recovered or job.mode.keeps_failures:
            holds_chord = not recovered and job.policy.hold_chord and workflow.in_chord(job.task)
            ending = Ending(
                status=Status.RECOVERED if recovered else Status.FAILED,
                reason=stop.reason,
                error=capture(error),
                recover_error=capture(second_error) if second_error else None,
                answer=answer_text(result) if recovered else "",
                attempts=self.context.attempt - (not failure.ran),
                holds_chord=holds_chord,
                linked_ids=workflow.linked_ids(job.envelope),
            )
            row = RowChange(ending, self._next_header())
        self.attempts.close()
        if isinstance(result, Ignore):
            return LeftToCelery(signal=result, error=error, row=row, batch=job.header.batch)
        if recovered:
            return Succeeded(result=result, error=error, row=row, batch=job.header.batch)
        return GaveUp(error=error, holds_chord=holds_chord, row=row, batch=job.header.batch)

    def _recover(self, error: BaseException) -> tuple[bool, Any, Exception | None]:
        """Whether `recover` answered for the job, its answer, and any other error that it raised."""
        try:
            recover = self.job.handler("recover")
            return (True, recover(error), None) if recover else (False, None, None)
        except Exception as raised:
            # `self.replace()` raises this once it has sent the replacement.
            if isinstance(raised, Ignore) and raised.args == ("Replaced by new task",):
                return True, raised, None
            if raised is error:
                return False, None, None
            logger.error(
                "%s[%s]: recover raised %s", self.job.task.name, self.context.task_id, error_line(raised)
            )
            return False, None, raised

    def _succeed(self, result: Any) -> Succeeded:
        self.attempts.succeed()
        self.attempts.close()
        return Succeeded(result=result, row=self._close_row(Status.RESOLVED), batch=self.job.header.batch)

    def _leave_to_celery(self, signal: Exception) -> LeftToCelery:
        if isinstance(signal, Retry):
            return LeftToCelery(signal=signal)
        self.attempts.close()
        row = self._close_row(Status.RESOLVED if isinstance(signal, Ignore) else Status.DISCARDED)
        return LeftToCelery(signal=signal, row=row, batch=self.job.header.batch)

    def _close_row(self, status: Status) -> RowChange | None:
        """Only a requeued job has a row to close, a unique one a key to free, and an ordered one a turn to end."""
        header = self.job.header
        if not (header.generation or header.unique or header.turn):
            return None
        return RowChange(Ending(status=status), header.but(waited=self._waited))

    def _next_header(self) -> Header:
        header = self.job.next_header(self.context, self._state())
        header.waited = self._waited
        return self._resumer.journal.into(header) if self._resumer else header

    def job_after_the_run(self) -> Job:
        """Its header says whether the job has stored any progress."""
        if self._resumer is None:
            return self.job
        return replace(self.job, header=self._resumer.journal.into(self.job.header))

    def _get_resumer(self) -> JobResumer:
        self._resumer = self._resumer or JobResumer(Journal(self.job, self.context, lambda: self.is_in_body))
        return self._resumer

    def _state(self) -> str:
        try:
            return dump_state(self.context.known_state)
        except StateError:
            return self.job.header.state

    def _named_arguments(self) -> dict[str, Any]:
        return by_name(parameters_of(self.job.task), *self.job.arguments()) | {
            "context.state": self.context.known_state,
            "context.steps": self._resumer.results() if self._resumer else {},
        }


def lost_worker(runs: int) -> Exception:
    error: Exception = WorkerLostError(
        f"The worker died, or lost its connection, during {runs} runs of this job."
    )
    return error
