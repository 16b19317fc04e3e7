"""One job's way through the guards of its policy, in every mode."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.guards.guard import AlreadyDone, AttemptEnd, Guard, HowToHold, Refusal, Requester
from celery_retrykit.guards.keys import key_text, key_value, within_tenant
from celery_retrykit.guards.kinds import KINDS
from celery_retrykit.guards.script import Answer, GuardState, Step
from celery_retrykit.log import warn_rarely
from celery_retrykit.outages import is_outage
from celery_retrykit.policy.retry_policy import RetryContext
from celery_retrykit.redaction import Redactor
from celery_retrykit.text import one_line

_SAYS_NOTHING = AttemptEnd()


class Gate:
    """`enter` before each attempt, and `leave` after it."""

    def __init__(
        self,
        context: RetryContext,
        states: Mapping[str, GuardState],
        requester: Requester,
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
            if key and guard.is_per_tenant:
                key = within_tenant(key, requester.tenant)
            show = partial(shown_key, key=spec.key, mask=context.mask or str, redactor=redactor)
            name = spec.name or context.task_name
            self.guards.append(guard(states[guard.kind], spec, requester, name, key, show))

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

    def leave(self, end: AttemptEnd = _SAYS_NOTHING) -> None:
        if not (asked := [(guard, step) for guard in self.guards[::-1] if (step := guard.leave(end))]):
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
            if hold is None and not is_outage(error):  # an inline call has nowhere to wait
                self.leave()
                raise
            stopped = _without_an_answer([guard for guard, _ in asked], error)
        if stopped:
            self.leave()
        return stopped


def _take(asked: list[tuple[Guard[Any], Step]]) -> list[Answer]:
    return asked[0][1].state.take([step for _, step in asked])


def _ask(asked: list[tuple[Guard[Any], Step]], hold: HowToHold | None) -> Refusal | AlreadyDone | None:
    for number, ((guard, step), answer) in enumerate(zip(asked, _take(asked), strict=False)):
        guard.heard(step, answer)
        if answer.word == "refused" and hold:
            return _ask_to_hold(asked[number:], hold, float(answer.detail))
        if answer.word in ("refused", "held"):
            return Refusal(guard, held=answer.word == "held")
        if done := guard.admitted(answer):
            return done
    return None


def _ask_to_hold(
    asked: list[tuple[Guard[Any], Step]], hold: HowToHold, now: float
) -> Refusal | AlreadyDone | None:
    """The first of these guards has refused the job. Whatever goes wrong from here on, it does not pass."""
    (guard, step), how = asked[0], None
    try:
        if (how := hold(guard, now)) is None:
            return Refusal(guard)
        # Only now is the message sent to Redis.
        return _ask([(guard, step._replace(hold=how)), *asked[1:]], hold)
    except Exception as error:
        warn_rarely(f"Cannot hold a job for its {guard.kind} guard, so it asks again in a while", error)
        return Refusal(guard, outage=True, receipt=how.receipt if how else None)


def _without_an_answer(guards: list[Guard[Any]], error: Exception) -> Refusal | None:
    if not is_outage(error):
        warn_rarely("Cannot ask a job's guards, so it asks again in a while", error)
        return Refusal(guards[0], outage=True)
    if strict := next((guard for guard in guards if not guard.fails_open), None):
        warn_rarely(f"Cannot reach Redis, so jobs wait for their {strict.kind} guard", error)
        return Refusal(strict, outage=True)
    warn_rarely(f"Cannot reach Redis, so each {guards[0].kind} lets jobs pass", error)
    return None


def shown_key(text: str, key: object, mask: Callable[[str], str], redactor: Redactor) -> str:
    if isinstance(key, str) and redactor.is_secret(key):
        return f"#{digest(text)[:8]}"
    return one_line(mask(text), 100)
