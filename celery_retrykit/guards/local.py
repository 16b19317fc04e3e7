"""The guards inside one process, for inline calls with no Redis and for eager tasks. They hold no jobs."""

import math
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from celery_retrykit.guards.budget import WINDOW
from celery_retrykit.guards.script import Answer, Hold

S = TypeVar("S")

_MOST_KEYS = 10_000
_REFUSED = "refused"


class _Local(Generic[S]):
    """Answers as the script of the same name does. Past 10,000 keys, the least recently used is forgotten."""

    blank: Callable[[], S]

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

    def renew(self, state: S, **_: Any) -> None:
        """A permit cannot outlive its process, so it needs no lease."""


@dataclass
class _Circuit:
    state: str = "closed"
    epoch: int = 0
    until: float = 0.0
    calls: str = ""
    probing: set[str] = field(default_factory=set)

    def become(self, state: str, until: float = 0.0) -> tuple[str, str] | None:
        change = (self.state, state) if state != self.state else None
        self.state, self.epoch, self.until, self.calls, self.probing = state, self.epoch + 1, until, "", set()
        return change


class LocalBreaker(_Local[_Circuit]):
    blank = _Circuit

    def admit(self, circuit: _Circuit, holder: str, probes: int, **_: Any) -> Answer:
        change = (
            circuit.become("half_open") if circuit.state == "open" and self.clock() >= circuit.until else None
        )
        word = "ok" if circuit.state == "closed" else _REFUSED
        if circuit.state == "half_open" and len(circuit.calls) + len(circuit.probing) < probes:
            circuit.probing.add(holder)
            word = "probe"
        return Answer(word, b"%d" % circuit.epoch, change=change)

    def report(
        self, circuit: _Circuit, holder: str, epoch: bytes, outcome: str | None, **spec: Any
    ) -> Answer:
        circuit.probing.discard(holder)
        change, closed = None, circuit.state == "closed"
        if outcome and int(epoch) == circuit.epoch:
            circuit.calls = (circuit.calls + outcome)[-spec["window" if closed else "probes"] :]
            if len(circuit.calls) >= spec["min_calls" if closed else "probes"]:
                if circuit.calls.count("1") / len(circuit.calls) >= spec["failure_rate"]:
                    change = circuit.become("open", self.clock() + spec["open_for"])
                elif not closed:
                    change = circuit.become("closed")
        return Answer("ok", b"%f" % max(circuit.until - self.clock(), 0), change=change)

    def force(self, circuit: _Circuit, state: str, **_: Any) -> Answer:
        return Answer("ok", change=circuit.become(state, math.inf if state == "open" else 0))


class LocalBudget(_Local[Counter[tuple[str, int]]]):
    blank = Counter

    def first(self, counts: Counter[tuple[str, int]], **_: Any) -> None:
        counts["first", self._forget_the_old(counts)] += 1

    def admit(self, counts: Counter[tuple[str, int]], ratio: float, floor: float, **_: Any) -> Answer | None:
        second = self._forget_the_old(counts)
        spent = sum(count if kind == "retry" else -count * ratio for (kind, _), count in counts.items())
        if floor * WINDOW - spent + 1e-9 < 1:
            return Answer(_REFUSED)
        counts["retry", second] += 1
        return None

    def _forget_the_old(self, counts: Counter[tuple[str, int]]) -> int:
        second = int(self.clock())
        for key in [key for key in counts if key[1] <= second - WINDOW]:
            del counts[key]
        return second


class LocalIdempotency(_Local[dict[str, Any]]):
    blank = dict

    def admit(self, record: dict[str, Any], **_: Any) -> Answer | None:
        return Answer("done", record["result"]) if record.get("until", 0) > self.clock() else None

    def release(self, record: dict[str, Any], result: bytes | None, ttl_ms: int, **_: Any) -> None:
        if result is not None:
            record.update(result=result, until=self.clock() + ttl_ms / 1000)
