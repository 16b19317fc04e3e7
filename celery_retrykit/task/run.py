"""One message of a RetryTask, from its arrival to the message or row that replaces it."""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC
from functools import partial
from typing import Any, NoReturn

from celery import Task
from celery.exceptions import Ignore, Reject, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_retrykit.attempts import Attempts, Mask
from celery_retrykit.capture import capture, drop_our_frames, rebuild
from celery_retrykit.jobs.arguments import parameters_of
from celery_retrykit.jobs.envelope import Envelope, route_to
from celery_retrykit.jobs.feedback import report_first_attempt
from celery_retrykit.jobs.header import Header, dump_state, load_state
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.jobs.publisher import announce, eta_in
from celery_retrykit.jobs.results import dump_result, load_result
from celery_retrykit.jobs.sending import Outgoing
from celery_retrykit.log import error_line, logger
from celery_retrykit.policy.context import RetryContext, active_context
from celery_retrykit.policy.decision import Again, Failure, Reason, Stop
from celery_retrykit.policy.outcomes import BadResult, JobExpired, RetryLater, Snooze, StateError
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.redaction import by_name
from celery_retrykit.stores.failures import Status
from celery_retrykit.task import workflow
from celery_retrykit.task.conclusion import Conclusion, Outage
from celery_retrykit.task.options import handler_of, policy_of

active_run: ContextVar["Run | None"] = ContextVar("retrykit_run", default=None)


class Run:
    """Whoever makes a Run lets Celery call the task within it, then keeps the message that `finish` returns."""

    def __init__(self, kit: Kit, task: Task, envelope: Envelope, skipped: float = 0.0) -> None:
        self.kit, self.task, self.envelope = kit, task, envelope
        #: The seconds of waiting that were skipped, which this run's clock is ahead by.
        self.skipped = skipped
        self.header = envelope.header()
        self.context = self._restore_context()
        self.context.mask = Mask(
            kit.settings, self.context.policy, self._named_arguments, active_context.get()
        )
        self.attempts = Attempts(self.context, kit.settings, self._handler("on_error"))
        self.conclusion = Conclusion(kit, task, envelope, self.header)
        self.entered = self.in_body = False
        #: A failure that is known before the body runs.
        self.obstacle = self._find_obstacle()
        #: What `self.retry()` asked for, and the message that it made if it changed anything.
        self.requested: Failure | None = None
        self.requested_envelope: Envelope | None = None
        self.outgoing: Outgoing | None = None
        #: False where nothing would read the text of a retry's traceback, which is slow to make.
        self.traceback_is_read = True

    def attempt(self, body: Callable[[], Any]) -> Any:
        """The life of an attempt. Returns or raises what Celery is to report."""
        self.entered = True
        if self.conclusion.is_overdue:
            return self.conclusion.repeat()
        if self.attempts.gate and (earlier := self.attempts.gate.earlier_result) is not None:
            return self._succeed(load_result(self.kit.app, earlier.decode()) if earlier else None)
        failure = self.obstacle
        if failure is None:
            result, failure = self._run_body(body)
            if failure is None:
                self._leave_guards(result)
                return self._succeed(result)
        return self.settle(failure)

    def settle(self, failure: Failure) -> Any:
        report_first_attempt(self.kit, self.header, failure.error)
        decision = self.attempts.decide(failure, self.now())
        if isinstance(decision, Again):
            try:
                self._retry(decision, failure.error)
            except StateError as error:
                error.__context__ = failure.error
                failure, decision = Failure(error), Stop(Reason.NOT_RETRYABLE)
        if isinstance(failure.error, BadResult) and self.attempts.accepts(failure):
            return self._succeed(failure.error.result)
        assert isinstance(decision, Stop)
        return self._give_up(decision, failure)

    def finish(self, problem: BaseException | None = None, outage: Outage | None = None) -> Outgoing | None:
        """The message, if any, that must be kept before this one is acknowledged.

        `problem` is an error from outside the attempt; `outage` says that it will pass by itself.
        """
        return self.outgoing or self.conclusion.finish(self.context, problem, outage)

    def __enter__(self) -> "Run":
        self._tokens = active_run.set(self), active_context.set(self.context)
        return self

    def __exit__(self, *_: object) -> None:
        if self.attempts.gate:  # whatever cut the attempt short, its permits go back
            self.attempts.gate.leave()
        active_run.reset(self._tokens[0])
        active_context.reset(self._tokens[1])

    def now(self) -> float:
        return time.time() + self.skipped

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """As they were sent, whatever the body did to them."""
        args, kwargs, _ = self.envelope.payload(trusted=True)
        return args, kwargs

    def _named_arguments(self) -> dict[str, Any]:
        return by_name(parameters_of(self.task), *self.arguments()) | {"context.state": self.context.state}

    def _run_body(self, body: Callable[[], Any]) -> tuple[Any, Failure | None]:
        if self.header.started is None:
            self.attempts.start()
        self.in_body = True
        try:
            result = body()
        except (Ignore, Reject) as signal:
            if self._retry_is_granted():  # Celery's retry(throw=False) would have sent its message by now
                return None, self.requested
            if isinstance(signal, Reject) and signal.requeue:
                # Left to the broker, it comes back 150 times a second, and a quorum queue drops it in the end.
                return None, Failure(Snooze(1))
            self._leave_to_celery(signal)
        except Retry as signal:
            if signal.sig is not None and not signal.is_eager:  # Celery's own retry has sent a message
                self._leave_to_celery(signal)
            return None, self.requested or Failure(signal.exc or signal, RetryLater())
        except Exception as error:
            drop_our_frames(error)
            asked_for = self.requested is not None and self.requested.error is error
            return None, self.requested if asked_for else Failure(error)
        finally:
            self.in_body = False
        return result, self.requested if self._retry_is_granted() else self.attempts.judge(result)

    def _retry_is_granted(self) -> bool:
        return self.requested is not None and self.requested.final is None

    def _leave_to_celery(self, signal: Exception) -> NoReturn:
        if isinstance(signal, Ignore | Reject):
            report_first_attempt(self.kit, self.header, None)
            self.conclusion.close_row(Status.RESOLVED if isinstance(signal, Ignore) else Status.DISCARDED)
            self.attempts.close()
        raise signal

    def _leave_guards(self, result: Any) -> None:
        if gate := self.attempts.gate:
            record = (dump_result(self.kit.app, result) or "") if gate.post("idempotency") else ""
            gate.leave(failed=False, result=record.encode())

    def _succeed(self, result: Any) -> Any:
        report_first_attempt(self.kit, self.header, None)
        self.attempts.succeed()
        self.attempts.close()
        self.conclusion.close_row(Status.RESOLVED)
        return self.conclusion.returns(result)

    def _retry(self, again: Again, error: BaseException) -> NoReturn:
        context = self.context
        dump_state(context.state)
        self.attempts.retry(again, error)
        envelope = self.requested_envelope or self.envelope
        if again.spends_attempt and context.policy.retry_queue and envelope.route == self.envelope.route:
            envelope = replace(envelope, route=route_to(context.policy.retry_queue))
        header = self._saved_header().but(
            home=self.header.home or (None if envelope.route == self.envelope.route else self.envelope.route),
            held_since=None if again.spends_attempt else self.now(),
        )
        envelope = envelope.with_headers(header, retries=context.retry_count, eta=eta_in(again.wait))
        self._announce(envelope)
        self.outgoing = Outgoing(
            envelope, time.time() + again.wait, "retry" if again.spends_attempt else "snooze"
        )
        signal = Retry(exc=error, when=round(again.wait, 3))
        if self.traceback_is_read:
            signal.__context__ = error
        raise signal

    def _announce(self, envelope: Envelope) -> None:
        announce(envelope, trusted=True)

    def _give_up(self, stop: Stop, failure: Failure) -> Any:
        error = self.attempts.give_up(stop, failure.error)
        recover = None if stop.discard else self._handler("recover")
        result, recovered, second_error = None, False, None
        if recover:
            try:
                result, recovered = recover(error), True
            except Exception as raised:
                second_error = raised
                if raised is not error:
                    logger.error(
                        "%s[%s]: recover raised %s", self.task.name, self.context.task_id, error_line(raised)
                    )
        holds_chord = False
        if stop.discard or self.context.policy.on_give_up == "discard":
            self.conclusion.close_row(Status.RECOVERED if recovered else Status.DISCARDED)
        else:
            holds_chord = not recovered and self.context.policy.hold_chord and workflow.in_chord(self.task)
            self.conclusion.keep_row(
                self._saved_header(),
                status=Status.RECOVERED if recovered else Status.FAILED,
                reason=stop.reason,
                error=capture(error),
                recover_error=capture(second_error) if second_error not in (None, error) else None,
                attempts=self.context.attempt - (not failure.ran),
                holds_chord=holds_chord,
            )
        self.attempts.close()
        if recovered:
            return self.conclusion.returns(result)
        if holds_chord:
            workflow.fail_alone(self.task, error)
        raise self.conclusion.fails(error)

    def _handler(self, name: str) -> Callable[[BaseException], Any] | None:
        if (handler := handler_of(self.task, name)) is None:
            return None

        def call(error: BaseException) -> Any:
            args, kwargs = self.arguments()
            return handler(error, *args, **kwargs)

        return call

    def _find_obstacle(self) -> Failure | None:
        if self.header.verdict and (crash := self.header.verdict.crash):
            return Failure(rebuild(crash.type, crash.message), crashed=True)
        if self.context.expires is not None and self.now() > self.context.expires:
            error = JobExpired(f"expired at {self.envelope.headers['expires']}, before it could run")
            return Failure(error, final=Reason.EXPIRED, ran=False)
        return None

    def _restore_context(self) -> RetryContext:
        header, now = self.header, self.now()
        context = RetryContext(policy_of(self.task, self.kit.settings), self.task.name, header.started or now)
        context.task_id = self.envelope.task_id
        context.attempt = max(int(self.envelope.headers.get("retries") or 0), 0) + 1
        context.expires = expiry_of(self.envelope)
        context.state = load_state(header.state)
        context.crashes, context.rule_counts = header.crashes, header.rule_counts
        context.previous_wait, context.history = header.previous_wait, header.history
        context.held = header.held + (0 if header.held_since is None else max(now - header.held_since, 0))
        if header.history:
            context.last_error = partial(rebuild, header.history[-1].error_type, header.history[-1].message)
        return context

    def _saved_header(self) -> Header:
        context = self.context
        try:
            state = dump_state(context.state)
        except StateError:
            state = self.header.state
        return self.header.but(
            started=context.started,
            crashes=context.crashes,
            held=context.held,
            previous_wait=context.previous_wait,
            rule_counts=context.rule_counts,
            history=context.history,
            state=state,
            ticket=None,
            not_before=None,
            verdict=None,
        )


def expiry_of(envelope: Envelope) -> float | None:
    expires = envelope.headers.get("expires")
    return float(maybe_make_aware(maybe_iso8601(expires), UTC).timestamp()) if expires else None


def call_plainly(task: Task, body: Callable[[], Any]) -> Any:
    """A direct call: one attempt with no policy, in which `current_context()` still works."""
    if active_context.get() is not None:
        return body()
    token = active_context.set(RetryContext(_ONCE, task.name, time.time()))
    try:
        return body()
    finally:
        active_context.reset(token)


_ONCE = RetryPolicy(max_attempts=1)
