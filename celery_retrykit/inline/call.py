"""One call of a Retrier."""

import functools
import inspect
import time
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

from celery_retrykit.execution.attempts import Attempts, Mask
from celery_retrykit.guards.gate import Gate
from celery_retrykit.guards.guard import AttemptEnd, Guard, Refusal, Requester
from celery_retrykit.policy.context import active_context
from celery_retrykit.policy.decision import Again, Failure, Reason, Stop
from celery_retrykit.policy.outcomes import BadResult
from celery_retrykit.policy.references import load, load_function
from celery_retrykit.policy.retry_policy import RetryContext, RetryPolicy
from celery_retrykit.redaction import by_name, positional_names
from celery_retrykit.runtime import get_runtime
from celery_retrykit.settings import Settings

Handler = Callable[..., Any] | str

#: A caller is blocked while it waits, so a server cannot ask for more, unless the policy sets its own limit.
LONGEST_RETRY_AFTER = 60.0

#: While this holds a list, waits are added to it instead of being slept. See `testing.no_waits`.
skipped_waits: list[list[float]] = []


class Plan:
    """What a Retrier does under one set of settings."""

    def __init__(
        self, settings: Settings, policy: RetryPolicy, recover: Handler | None, on_error: Handler | None
    ):
        self.settings, self.policy = settings, policy
        self.recover, self.on_error = load(recover), load_function(on_error) if on_error else None
        #: Nothing needs to hear of an attempt that succeeds.
        self.is_quiet = not (
            settings.listeners or policy.listeners or policy.has_guards or policy.retry_on_result
        )


class Call:
    """Its context is the current one until `close`. A quiet call does its bookkeeping only once it fails."""

    #: The seconds of waiting that `testing.no_waits` has skipped.
    skipped = 0.0
    ending: tuple[Stop, Failure] | None = None
    gate: Gate | None = None
    turn_in = 0.0

    def __init__(
        self, plan: Plan, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ):
        self.plan, self.args, self.kwargs = plan, args, kwargs
        self.is_quiet = plan.is_quiet
        self.context = context = RetryContext(plan.policy, _name_of(function), time.time())
        outer = active_context.get()
        context.mask = Mask(
            plan.settings,
            plan.policy,
            lambda: by_name(positional_names(_signature_of(function)), args, kwargs),
            outer,
        )
        if outer:
            context.shared_guards, context.resumer = outer.shared_guards, outer.resumer
        if not plan.is_quiet and plan.policy.has_guards:
            self._guard(_signature_of(function))
        self.token = active_context.set(context)
        if not plan.is_quiet:
            self.attempts.start()

    @functools.cached_property
    def attempts(self) -> Attempts:
        on_error, args, kwargs = self.plan.on_error, self.args, self.kwargs
        return Attempts(
            self.context,
            self.plan.settings,
            (lambda error: on_error(error, *args, **kwargs)) if on_error else None,
        )

    def _guard(self, signature: inspect.Signature) -> None:
        runtime, policy = get_runtime(), self.plan.policy
        policy.check_keys(signature)
        states, self.requester = runtime.guards or runtime.local_guards, Requester(self.attempts.listeners)
        redactor = runtime.settings.redactor(policy.redact)
        self.gate = Gate(
            self.context, states, self.requester, redactor, lambda: (signature, self.args, self.kwargs)
        )
        self.attempts.guard_by(self.gate)

    def may_run(self) -> bool:
        """If so, and `turn_in` is set, it is to be asked again after that many seconds."""
        if (gate := self.gate) and not self.ending:
            self.requester.may_wait = self._patience()
            refusal = gate.resume() if self.turn_in else gate.enter(first=self.context.last_error is None)
            if isinstance(refusal, Refusal):
                self._stop_at(refusal.guard)
            self.turn_in = 0.0 if refusal else gate.turn_in
            self.context.held += self.turn_in
            if self.turn_in and skipped_waits:
                skipped_waits[-1].append(self.turn_in)
                self.turn_in = 0.0
        return self.ending is None

    def _patience(self) -> float:
        policy, context = self.plan.policy, self.context
        limits = [
            (policy.max_hold if "max_hold" in policy.model_fields_set else LONGEST_RETRY_AFTER) - context.held
        ]
        if policy.max_elapsed is not None:
            limits.append(context.started + policy.max_elapsed - time.time())
        return max(min(limits), 0)

    def returned(self, result: object) -> float | None:
        """None if the result is the call's answer. Otherwise, the seconds to sleep."""
        if self.is_quiet and self.context.asked is None:
            return None
        if failure := self.attempts.judge(result):
            return self.failed(failure)
        self._succeed()
        return None

    def _succeed(self) -> None:
        if self.gate:
            self.gate.leave(AttemptEnd(failed=False))
        self.attempts.succeed()

    def failed(self, failure: Failure) -> float:
        """Decide what follows, and return the seconds to sleep before it."""
        decision = self.attempts.decide(failure, time.time() + self.skipped, self._veto)
        if isinstance(decision, Stop):
            self.ending = self.ending or (decision, failure)
            return 0.0
        self.attempts.retry(decision, failure.error)
        if not decision.spends_attempt:
            self.context.held += decision.wait
        if not skipped_waits:
            return decision.wait
        skipped_waits[-1].append(decision.wait)
        self.skipped += decision.wait
        return 0.0

    def end(self) -> Any:
        assert self.ending
        stop, failure = self.ending
        if self.attempts.accepts(failure):
            self._succeed()
            return cast(BadResult, failure.error).result
        error = self.attempts.give_up(stop, failure.error)
        if self.plan.recover is None or stop.discard:
            raise error
        return self.plan.recover(error, *self.args, **self.kwargs)

    def close(self) -> None:
        try:
            if self.gate:
                self.gate.leave()
            if not self.is_quiet:
                self.attempts.close()
        finally:
            active_context.reset(self.token)

    def _veto(self, again: Again) -> Stop | None:
        """No sleep that is too long for a caller, nor one before a retry that a guard would refuse."""
        has_own_limit = "max_retry_after" in self.plan.policy.model_fields_set
        if again.is_servers_wish and again.wait > LONGEST_RETRY_AFTER and not has_own_limit:
            return Stop(Reason.GAVE_UP)
        own = [guard for guard in self.gate.guards if not guard.is_shared] if self.gate else []
        for guard in (*own, *self.context.shared_guards) if again.spends_attempt else ():
            if not guard.allows_inline_retry(again.wait):
                return self._stop_at(guard)
        return None

    def _stop_at(self, guard: Guard[Any]) -> Stop:
        if (error := guard.inline_error()) is None:
            return Stop(Reason.EXHAUSTED)
        error.__cause__ = self.context.last_error
        self.ending = Stop(Reason.GAVE_UP), Failure(error, ran=False)
        return self.ending[0]


def _name_of(function: Any) -> str:
    if type(function) is FunctionType:
        return f"{function.__module__}.{function.__qualname__}"
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # many built-in functions have none
        return inspect.signature(lambda *args, **kwargs: None)
