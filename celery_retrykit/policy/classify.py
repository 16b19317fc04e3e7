"""Whether an error is one that the policy retries."""

from collections.abc import Callable
from typing import Any, TypeVar

from celery_retrykit.policy.http import Response, response_of, status_in
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.policy.rules import Rule

T = TypeVar("T")

#: Told which of the user's functions raised, and what.
OnFault = Callable[[str, Exception], None]

_MOST_CAUSES = 100


def ask(what: str, on_fault: OnFault, fallback: T, function: Callable[..., T], *args: Any) -> T:
    """Call the user's code. If it raises, report that and answer `fallback`."""
    try:
        return function(*args)
    except Exception as fault:
        on_fault(what, fault)
        return fallback


class Classifier:
    """One error, seen through one policy whose paths are loaded."""

    def __init__(self, policy: RetryPolicy, error: BaseException, on_fault: OnFault) -> None:
        self.policy = policy
        self.error = error
        self.on_fault = on_fault
        self.errors = _with_causes(error) if policy.match_causes else [error]
        responses = (ask("the HTTP error reader", on_fault, None, response_of, e) for e in self.errors)
        self.response: Response | None = next(filter(None, responses), None)

    def rule(self) -> int | None:
        """The index of the first rule that matches."""
        return next((index for index, rule in enumerate(self.policy.rules) if self._meets(rule)), None)

    def retryable(self) -> bool:
        policy = self.policy
        if not self._class_is_retried():
            return False
        statuses = policy.retry_on_status
        if self.response and statuses is not None and not status_in(self.response.status, statuses):
            return False
        return policy.retry_if is None or self._holds("retry_if", policy.retry_if, fallback=True)

    def _class_is_retried(self) -> bool:
        retry_on_is_listed = "retry_on" in self.policy.model_fields_set
        for error in self.errors:
            for cls in type(error).__mro__:
                if cls in self.policy.never_retry_on:
                    return False
                if retry_on_is_listed and cls in self.policy.retry_on:
                    return True
        return not retry_on_is_listed

    def _meets(self, rule: Rule) -> bool:
        if rule.on and not any(isinstance(error, rule.on) for error in self.errors):
            return False
        if rule.status and not (self.response and status_in(self.response.status, rule.status)):
            return False
        return rule.when is None or self._holds("a rule's 'when'", rule.when, fallback=False)

    def _holds(self, what: str, predicate: Callable[[BaseException], object], fallback: bool) -> bool:
        return ask(what, self.on_fault, fallback, lambda: bool(predicate(self.error)))


def _with_causes(error: BaseException) -> list[BaseException]:
    errors: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(errors) < _MOST_CAUSES:  # causes can form a cycle
        errors.append(link)
        link = link.__cause__ if link.__suppress_context__ else link.__context__
    return errors
