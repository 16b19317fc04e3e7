"""One job's way through the guards of its policy, in every mode."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.guards.guard import AlreadyDone, Applicant, Departure, Guard, HowToHold, Refusal
from celery_retrykit.guards.kinds import KINDS
from celery_retrykit.guards.script import GuardState
from celery_retrykit.policy.retry_policy import RetryContext
from celery_retrykit.redaction import Redactor
from celery_retrykit.text import one_line

_SAYS_NOTHING = Departure()


class Gate:
    """`enter` before each attempt, and `leave` after it."""

    def __init__(
        self,
        context: RetryContext,
        states: Mapping[str, GuardState],
        applicant: Applicant,
        redactor: Redactor,
        signature: inspect.Signature,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Has the policy's guards whose kind is in `states`. Raises whatever a `key` function does."""
        self.guards: list[Guard[Any]] = []
        for guard in KINDS:
            if (spec := getattr(context.policy, guard.kind)) is None or guard.kind not in states:
                continue
            key = key_text(guard.key_for(key_value(spec.key, signature, args, kwargs), context.task_id))
            shown = key and shown_key(key, spec.key, context.mask or str, redactor)
            name = spec.name or context.task_name
            self.guards.append(guard(states[guard.kind], spec, applicant, name, key, shown))

    def enter(self, first: bool, hold: HowToHold | None = None) -> Refusal | AlreadyDone | None:
        """Take a permit from every guard, or from none."""
        for guard in self.guards:
            if stopped := guard.enter(first, hold):
                self.leave()
                return stopped
        return None

    @property
    def turn_in(self) -> float:
        """The seconds to wait after an `enter` that has worked, before `resume` is called."""
        return self.guards[-1].turn_in if self.guards else 0.0

    def resume(self, hold: HowToHold | None = None) -> Refusal | AlreadyDone | None:
        last = self.guards[-1]
        last.turn_in = 0.0
        if stopped := None if last.is_still_its_turn() else last.enter(False, hold):
            self.leave()
        return stopped

    def leave(self, departure: Departure = _SAYS_NOTHING) -> None:
        for guard in reversed(self.guards):
            guard.leave(departure)


def key_text(value: object) -> str | None:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, sort_keys=True, default=str)
    return None if value is None else str(value)


def key_value(
    key: Any, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> object:
    """`key` is an argument's name, a function of the arguments, or None."""
    if not isinstance(key, str):
        return key and key(*args, **kwargs)
    bound = signature.bind_partial(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments[key] if key in signature.parameters else kwargs.get(key)


def shown_key(text: str, key: object, mask: Callable[[str], str], redactor: Redactor) -> str:
    if isinstance(key, str) and redactor.is_secret(key):
        return f"#{digest(text)[:8]}"
    return one_line(mask(text), 100)
