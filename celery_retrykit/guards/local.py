"""A guard's state inside one process, for inline calls with no Redis and for eager tasks. It holds no jobs."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from celery_retrykit.guards.script import Answer, Hold, Step
from celery_retrykit.stores.scope import PLAIN

S = TypeVar("S")

_MOST_KEYS = 10_000


class LocalState(Generic[S]):
    """Answers as the guard's script does. Past 10,000 keys, the least recently used is forgotten."""

    blank: Callable[[], S]
    scope = PLAIN

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self._lock = threading.Lock()
        self._states: OrderedDict[str, S] = OrderedDict()

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        with self._lock:
            state = self._states[id_] = self._states.pop(id_, None) or self.blank()
            if len(self._states) > _MOST_KEYS:
                self._states.popitem(last=False)
            answer: Answer = getattr(self, op)(state, **arguments) or Answer("ok")
            return answer

    def take(self, steps: Sequence[Step]) -> list[Answer]:
        answers: list[Answer] = []
        for step in steps:
            if not answers or answers[-1].goes_on:
                answers.append(step.state.call(step.op, step.id, step.hold, **step.arguments))
        return answers

    def renew(self, state: S, **_: Any) -> None:
        """A permit cannot outlive its process, so it needs no lease."""
