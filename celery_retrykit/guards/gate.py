"""One job's way through the guards of its policy, in every mode."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.guards.guard import AlreadyDone, Applicant, Departure, Guard, HowToHold, Refusal
from celery_retrykit.guards.kinds import KINDS
from celery_retrykit.guards.script import Answer, GuardState, Step
from celery_retrykit.log import warn_rarely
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
        call: Callable[[], tuple[inspect.Signature, Sequence[Any], Mapping[str, Any]]],
    ) -> None:
        """Has the policy's guards whose kind is in `states`. `call` is for a `key`, whose errors this raises."""
        self.guards: list[Guard[Any]] = []
        for guard in KINDS:
            if (spec := getattr(context.policy, guard.kind)) is None or guard.kind not in states:
                continue
            value = spec.key and key_value(spec.key, *call())
            key = key_text(guard.key_for(value, context.task_id))
            show = partial(shown_key, key=spec.key, mask=context.mask or str, redactor=redactor)
            name = spec.name or context.task_name
            self.guards.append(guard(states[guard.kind], spec, applicant, name, key, show))

    def enter(self, first: bool, hold: HowToHold | None = None) -> Refusal | AlreadyDone | None:
        """Take a permit from every guard, or from none."""
        return self._pass(self.guards, first, hold)

    @property
    def turn_in(self) -> float:
        """The seconds to wait after an `enter` that has worked, before `resume` is called."""
        return self.guards[-1].turn_in if self.guards else 0.0

    def resume(self, hold: HowToHold | None = None) -> Refusal | AlreadyDone | None:
        last = self.guards[-1]
        last.turn_in = 0.0
        return None if last.is_still_its_turn() else self._pass([last], False, hold)

    def leave(self, departure: Departure = _SAYS_NOTHING) -> None:
        if not (asked := [(guard, step) for guard in self.guards[::-1] if (step := guard.leave(departure))]):
            return
        try:
            answers = _take(asked)
        except Exception as error:
            for guard, step in asked:
                guard.missed(step, error)
        else:
            for (guard, step), answer in zip(asked, answers, strict=True):
                guard.heard(step, answer)

    def _pass(
        self, guards: list[Guard[Any]], first: bool, hold: HowToHold | None
    ) -> Refusal | AlreadyDone | None:
        asked = [(guard, step) for guard in guards if (step := guard.enter(first, hold is not None))]
        try:
            stopped = _ask(asked, hold) if asked else None
        except Exception as error:
            strict = next((guard for guard, _ in asked if not guard.fails_open), None)
            then = (
                f"jobs wait for their {strict.kind} guard"
                if strict
                else f"each {asked[0][0].kind} lets jobs pass"
            )
            warn_rarely(f"Cannot reach Redis, so {then}", error)
            stopped = Refusal(strict, outage=True) if strict else None
        if stopped:
            self.leave()
        return stopped


def _take(asked: list[tuple[Guard[Any], Step]]) -> list[Answer]:
    return asked[0][1].state.take([step for _, step in asked])


def _ask(asked: list[tuple[Guard[Any], Step]], hold: HowToHold | None) -> Refusal | AlreadyDone | None:
    for number, ((guard, step), answer) in enumerate(zip(asked, _take(asked), strict=False)):
        guard.heard(step, answer)
        if answer.word == "refused" and hold and (how := hold(guard, float(answer.detail))):
            # Only now is the message sent to Redis.
            return _ask([(guard, step._replace(hold=how)), *asked[number + 1 :]], hold)
        if answer.word in ("refused", "held"):
            return Refusal(guard, held=answer.word == "held")
        if done := guard.admitted(answer):
            return done
    return None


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
