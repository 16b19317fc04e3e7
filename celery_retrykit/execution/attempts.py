"""The bookkeeping around attempts that is the same in every mode: history, counters, handlers, listeners."""

import logging
import random
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from celery_retrykit.capture import capture, host_of, message_of, type_of
from celery_retrykit.guards.gate import Gate
from celery_retrykit.guards.guard import AttemptEnd
from celery_retrykit.log import error_line, logger
from celery_retrykit.policy.decision import Again, Decision, Failure, Reason, Stop, decide
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.http import response_behind, retry_after
from celery_retrykit.policy.outcomes import BadResult, RetriesExhausted, Snooze
from celery_retrykit.policy.progress import Attempt
from celery_retrykit.policy.retry_policy import RetryContext, RetryPolicy
from celery_retrykit.redaction import Redactor
from celery_retrykit.settings import Settings
from celery_retrykit.stores.trends import GIVE_UP, LAST_ATTEMPT, RETRY
from celery_retrykit.text import one_line

HISTORY_LIMIT = 20
HISTORY_MESSAGE_LIMIT = 400

# Takes no seed, so that forked processes do not all draw the same jitter.
_rng = random.SystemRandom()
#: The error classes that this process has warned of.
_lacking_status: set[str] = set()


class Mask:
    """Masks the secrets of one job, and of the job that it runs inside."""

    _redactor: Redactor | None = None

    def __init__(
        self,
        settings: Settings,
        policy: RetryPolicy,
        arguments: Callable[[], Mapping[str, Any]],
        outer: RetryContext | None,
    ) -> None:
        """`arguments` gives the job's by name, and is called only if there is a text to mask."""
        self._about = settings, policy, arguments, outer

    def __call__(self, text: str) -> str:
        settings, policy, arguments, outer = self._about
        if self._redactor is None:
            self._redactor = settings.redactor(policy.redact)
            with suppress(Exception):  # an argument that cannot be read cannot be in the text either
                self._redactor.learn(arguments())
        return self._redactor.text(outer.mask(text) if outer and outer.mask else text)


class Attempts:
    """Takes one job's context through its attempts."""

    gate: Gate | None = None
    #: The kind of stores.trends.Event that it has last announced. The metrics hear of the same as listeners.
    counted: int | None = None
    #: The limit on attempts that the latest failure came with, in place of the policy's.
    _asked_limit: int | None = None

    def __init__(
        self,
        context: RetryContext,
        settings: Settings,
        on_error: Callable[[BaseException], object] | None = None,
    ) -> None:
        self.context = context
        self.listeners = settings.listeners + context.policy.listeners
        self.on_error = on_error

    def guard_by(self, gate: Gate) -> None:
        self.gate = gate
        outer = self.context.shared_guards
        own = [guard for guard in gate.guards if guard.is_shared and all(guard.id != o.id for o in outer)]
        self.context.shared_guards = (*own, *outer)

    def start(self) -> None:
        for listener in self.listeners:
            self._tell(listener, "on_start")

    def judge(self, result: Any) -> Failure | None:
        """The failure, if an attempt that returned `result` still counts as one."""
        if self.context.asked:
            return Failure(self.context.asked)
        is_bad = self.context.policy.retry_on_result
        try:
            return Failure(BadResult(result)) if is_bad and is_bad(result) else None
        except Exception as fault:
            # The body may well have done its work, so it is not run again; nor is the result trusted.
            return Failure(fault, final=Reason.NOT_RETRYABLE)

    def decide(
        self,
        failure: Failure,
        now: float,
        veto: Callable[[Again], Stop | None] | None = None,
        made: Decision | None = None,
    ) -> Decision:
        """Tell the handlers of a failure, and decide what follows unless that is `made`. `veto` can stop a retry."""
        context, error = self.context, failure.error
        if not isinstance(error, Snooze):
            context.last_error = error
        ran, self._asked_limit = failure.ran, failure.asked.max_attempts if failure.asked else None
        if ran and not isinstance(error, Snooze):
            if self.on_error:
                self._guarded("on_error", self.on_error, error)
            self._notify("on_error")
        decision = made or decide(context, failure, now=now, rng=_rng, on_fault=self._log_fault)
        if self.gate:
            self.gate.leave(
                AttemptEnd(
                    _counts_against_the_dependency(failure, decision),
                    slow_down=_slow_down(context.policy, error),
                )
            )
        if veto and isinstance(decision, Again):
            decision = veto(decision) or decision
        context.asked = None
        context.crashes += failure.crashed
        context.next_wait = decision.wait if isinstance(decision, Again) else None
        if ran and (isinstance(decision, Stop) or decision.spends_attempt):
            self._remember(error, now)
        return decision

    def retry(self, again: Again, error: BaseException) -> None:
        """Announce the next run, and move the counters on to it."""
        context = self.context
        if again.rule is not None:
            counts = [*context.rule_counts, *[0] * (again.rule + 1 - len(context.rule_counts))]
            counts[again.rule] += 1
            context.rule_counts = tuple(counts)
        context.previous_wait = again.wait
        if again.lacks_status and (kind := type_of(error)) not in _lacking_status:
            _lacking_status.add(kind)
            logger.warning(
                "%s is retried in spite of retry_on_status, because it has no HTTP status that retrykit can read. "
                "If it has one, say where with register_http_error; if not, retry_on decides.",
                kind,
            )
        if again.spends_attempt:
            self._log(logging.WARNING, f"failed, retry in {in_words(again.wait)}", error, is_retried=True)
            self._announce("on_retry", RETRY)
            context.attempt += 1
        else:
            self._log(logging.INFO, f"snoozed for {in_words(again.wait)}", error)

    def accepts(self, failure: Failure) -> bool:
        """Whether a job that must stop ends by returning its last bad result."""
        return isinstance(failure.error, BadResult) and not self.context.policy.fail_on_result

    def give_up(self, stop: Stop, error: BaseException) -> BaseException:
        """Announce the end, and return the error with which the job ends."""
        context = self.context
        if isinstance(error, BadResult):
            error = RetriesExhausted(f"attempt {context.attempt} still {error}", error.result)
        context.last_error = error
        context.reason = "discarded" if stop.discard else stop.reason.value
        self._log(logging.ERROR, f"failed, giving up ({context.reason})", error)
        self._announce("on_give_up", GIVE_UP)
        return error

    def succeed(self) -> None:
        attempt = self.context.attempt
        self._announce("on_success", min(attempt, LAST_ATTEMPT) if attempt > 1 else None)

    def close(self) -> None:
        self._notify("on_close")

    def _remember(self, error: BaseException, now: float) -> None:
        context = self.context
        failed_at = datetime.fromtimestamp(now, UTC)
        message = message_of(error, HISTORY_MESSAGE_LIMIT)
        context.host = host_of(error, message)
        history = (
            *context.history,
            Attempt(context.attempt, failed_at, type_of(error), message, context.next_wait),
        )
        context.history = history[:1] + history[1:][1 - HISTORY_LIMIT :]

    def _announce(self, event: str, counted: int | None) -> None:
        self.counted = counted
        self._notify(event)

    def _notify(self, event: str) -> None:
        for listener in reversed(self.listeners):
            self._tell(listener, event)

    def _tell(self, listener: object, event: str) -> None:
        if method := getattr(listener, event, None):
            self._guarded(f"{type(listener).__name__}.{event}", method, self.context)

    def _guarded(self, what: str, function: Callable[[Any], object], argument: object) -> None:
        try:
            function(argument)
        except Exception as fault:
            self._log_fault(what, fault)

    def _log_fault(self, what: str, fault: Exception) -> None:
        logger.error(
            "%s: %s raised; the job goes on without it\n%s", self._job(), what, capture(fault).traceback
        )

    def _log(self, level: int, what: str, error: BaseException, is_retried: bool = False) -> None:
        if not logger.isEnabledFor(level):
            return
        attempt, limit = self.context.attempt, self._asked_limit or self.context.policy.max_attempts
        limit = limit and limit + self.context.forgiven
        # A call of `self.retry(max_retries=...)` has taken the job past the limit that is known here.
        is_past = limit is not None and attempt + is_retried > limit
        count = f"{attempt}" if is_past else f"{attempt} of {limit or 'unlimited'}"
        logger.log(level, "%s: attempt %s %s: %s", self._job(), count, what, error_line(error))

    def _job(self) -> str:
        context = self.context
        return one_line(context.task_name + (f"[{context.task_id}]" if context.task_id else ""), 600)


def _slow_down(policy: RetryPolicy, error: BaseException) -> float | None:
    with suppress(Exception):
        if policy.rate and (response := response_behind(error)):
            wanted = min(retry_after(response, time.time()), policy.max_retry_after) * policy.retry_after
            return wanted if wanted or response.status == 429 else None
    return None


def _counts_against_the_dependency(failure: Failure, decision: Decision) -> bool | None:
    """True for an error that the policy retries, or would with attempts to spare. Others count as nothing."""
    refused = isinstance(decision, Stop) and decision.reason in (Reason.NOT_RETRYABLE, Reason.GAVE_UP)
    return None if refused or not failure.ran or isinstance(failure.error, Snooze) else True
