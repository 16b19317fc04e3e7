"""The one function that decides what follows a failed attempt, in every mode."""

import random
from dataclasses import dataclass, field, replace
from enum import StrEnum

from celery_retrykit.policy.backoff import Backoff, Exponential
from celery_retrykit.policy.classify import Classifier, OnFault, ask
from celery_retrykit.policy.http import Response, retry_after
from celery_retrykit.policy.outcomes import (
    BadResult,
    Discard,
    GiveUp,
    HeldTooLong,
    JobExpired,
    RetriesExhausted,
    RetryLater,
    Snooze,
)
from celery_retrykit.policy.retry_policy import RetryContext

_FALLBACK_BACKOFF = Exponential()


class Reason(StrEnum):
    EXHAUSTED = "exhausted"
    NOT_RETRYABLE = "not_retryable"
    GAVE_UP = "gave_up"
    CRASHED = "crashed"
    EXPIRED = "expired"
    HELD_TOO_LONG = "held_too_long"
    UNKNOWN_TASK = "unknown_task"
    UNDECODABLE = "undecodable"
    UNROUTABLE = "unroutable"
    CANCELLED = "cancelled"
    ERASED = "erased"
    LOST = "lost"
    NEVER_RAN = "never_ran"


#: The errors by which a rule names a reason to give up.
_ERROR_OF: dict[Reason, type[Exception]] = {Reason.EXPIRED: JobExpired, Reason.HELD_TOO_LONG: HeldTooLong}


@dataclass(frozen=True, slots=True)
class Failure:
    """How an attempt went wrong."""

    error: BaseException
    #: The code asked for a retry, so the error is not classified.
    asked: RetryLater | None = None
    #: The process died, or hit the hard time limit.
    crashed: bool = False
    #: No further attempt can run, for this reason.
    final: Reason | None = None
    #: False if the body was never called, so that no attempt was made.
    ran: bool = True


@dataclass(frozen=True, slots=True)
class Again:
    wait: float
    spends_attempt: bool = True
    #: The index of the rule that decided.
    rule: int | None = None
    #: The wait is the server's Retry-After, which is longer than the backoff.
    is_servers_wish: bool = field(default=False, compare=False)
    #: The policy goes by HTTP status, and the error has none that can be read.
    lacks_status: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Stop:
    reason: Reason
    #: The code or a rule dropped the job on purpose: no recovery, and no row.
    discard: bool = False


Decision = Again | Stop


def decide(
    context: RetryContext, failure: Failure, *, now: float, rng: random.Random, on_fault: OnFault
) -> Decision:
    """Decide by `context.policy`. Changes nothing, and survives any user function that raises."""
    case = _Case(context, failure, now, rng, on_fault)
    decision = case.within_limits(case.decide())
    return (
        replace(decision, discard=True)
        if isinstance(decision, Stop) and case.is_discarded(decision)
        else decision
    )


@dataclass(slots=True)
class _Case:
    context: RetryContext
    failure: Failure
    now: float
    rng: random.Random
    on_fault: OnFault

    def decide(self) -> Decision:
        context, policy, error = self.context, self.context.policy, self.failure.error
        if self.failure.final:
            return Stop(self.failure.final)
        if self.failure.crashed:
            is_last = context.crashes + 1 >= policy.max_crashes or context.is_last_attempt
            if is_last or policy.on_crash == "give_up":
                return Stop(Reason.CRASHED)
            index = Classifier(policy, error, self.on_fault).rule()
            by_rule = self._by_policy() if index is None else self._by_rule(index, None)
            return replace(by_rule, reason=Reason.CRASHED) if isinstance(by_rule, Stop) else by_rule
        if asked := self.failure.asked or (error if isinstance(error, RetryLater) else None):
            return self._as_asked(asked)
        if isinstance(error, GiveUp | Discard):
            return Stop(Reason.GAVE_UP, discard=isinstance(error, Discard))
        if isinstance(error, Snooze):
            return Again(error.delay, spends_attempt=False)
        if isinstance(error, BadResult):
            return self._by_policy()
        classifier = Classifier(policy, error, self.on_fault)
        if (index := classifier.rule()) is not None:
            return self._by_rule(index, classifier.response)
        if not classifier.retryable():
            return Stop(Reason.NOT_RETRYABLE)
        decision = self._by_policy(classifier.response)
        lacks_status = policy.retry_on_status is not None and classifier.response is None
        return replace(decision, lacks_status=lacks_status) if isinstance(decision, Again) else decision

    def within_limits(self, decision: Decision) -> Decision:
        if isinstance(decision, Stop):
            return decision
        context, policy, due = self.context, self.context.policy, self.now + decision.wait
        if not decision.spends_attempt and context.held + decision.wait > policy.max_hold:
            return Stop(Reason.HELD_TOO_LONG)
        if context.expires is not None and due > context.expires:
            return Stop(Reason.EXPIRED)
        if policy.max_elapsed is not None and due - context.started - context.paused > policy.max_elapsed:
            return Stop(Reason.CRASHED if self.failure.crashed else Reason.EXHAUSTED)
        return decision

    def is_discarded(self, stop: Stop) -> bool:
        """Whether a rule discards a job that is stopping for a reason on which the rules have not been asked yet."""
        policy, failure = self.context.policy, self.failure
        if stop.discard or not policy.rules:
            return stop.discard
        ending = RetriesExhausted if isinstance(failure.error, BadResult) else _ERROR_OF.get(stop.reason)
        index = next((index for index, rule in enumerate(policy.rules) if ending in (rule.on or ())), None)
        is_unseen = (
            failure.final
            or failure.crashed
            or failure.asked
            or isinstance(failure.error, GiveUp | RetryLater)
        )
        if index is None and is_unseen:
            index = Classifier(policy, failure.error, self.on_fault).rule()
        return index is not None and policy.rules[index].action == "discard"

    def _as_asked(self, asked: RetryLater) -> Decision:
        limit = asked.max_attempts or self.context.policy.max_attempts
        if limit is not None and self.context.counted_attempts >= limit:
            return Stop(Reason.EXHAUSTED)
        if asked.delay is not None:
            return Again(asked.delay)
        return Again(self._wait(self.context.policy.backoff, self.context.counted_attempts))

    def _by_policy(self, response: Response | None = None) -> Decision:
        if self.context.is_last_attempt:
            return Stop(Reason.EXHAUSTED)
        return self._heeding(
            response, Again(self._wait(self.context.policy.backoff, self.context.counted_attempts))
        )

    def _by_rule(self, index: int, response: Response | None) -> Decision:
        context, rule = self.context, self.context.policy.rules[index]
        if rule.action in ("give_up", "discard"):
            return Stop(Reason.GAVE_UP, discard=rule.action == "discard")
        spends = rule.action == "retry"
        matches = 1 + (context.rule_counts[index] if index < len(context.rule_counts) else 0)
        if (spends and context.is_last_attempt) or (rule.max_attempts and matches >= rule.max_attempts):
            return Stop(Reason.EXHAUSTED)
        wait = self._wait(rule.backoff or context.policy.backoff, matches)
        return self._heeding(response, Again(wait, spends, index))

    def _wait(self, backoff: Backoff, n: int) -> float:
        wait = ask("the backoff function", self.on_fault, None, backoff.wait, n, self.context, self.rng)
        return _FALLBACK_BACKOFF.wait(n, self.context, self.rng) if wait is None else wait

    def _heeding(self, response: Response | None, again: Again) -> Again:
        """Wait longer, if the server's Retry-After asks for that."""
        policy = self.context.policy
        if not (response and policy.retry_after):
            return again
        wanted = ask("reading Retry-After", self.on_fault, 0.0, retry_after, response, self.now)
        wanted = min(wanted, policy.max_retry_after)
        return replace(again, wait=wanted, is_servers_wish=True) if wanted > again.wait else again
