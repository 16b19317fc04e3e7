"""The outbox: a job's first message is parked, published by its sender, and removed. Failing that, it comes due."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from celery_retrykit.jobs.sending import Outgoing
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.messages.routes import Route, route_through
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Parked

UNSENT = "unsent"
#: For this long a message is left to its sender.
_GRACE = 2.0
#: The seconds for which a sender waits for a ping, and for a publish that follows an answered one.
_PING_WITHIN, _PUBLISH_WITHIN = 0.6, 0.8
_TURN = 0.05

HandOver = Callable[[Sequence[Parked], Callable[[], int]], None]


@dataclass(frozen=True, slots=True)
class Letter(Outgoing):
    """A message as its sender made it, ETA and all. With any other `why` than UNSENT, it stays parked until due."""

    why: str = UNSENT
    delayed: Route | None = None
    declare: Sequence[Any] = ()

    @classmethod
    def recorded(cls, recorder: Recorder) -> "Letter":
        app, envelope = recorder.app, recorder.envelope
        assert envelope
        if recorder.delayed:  # it has lost its exchange, which is needed should it be parked
            key = envelope.route.routing_key
            if queue := next((q for q in list(app.amqp.queues.values()) if q.routing_key == key), None):
                envelope = replace(envelope, route=route_through(app, queue.exchange.name, key))
        due = envelope.time_in("eta", app.timezone) or 0
        return cls(envelope, due, delayed=recorder.delayed, declare=recorder.declare)

    def publish(self, runtime: Runtime) -> None:
        envelope = replace(self.envelope, route=self.delayed) if self.delayed else self.envelope
        runtime.publisher.publish(envelope, None, self.declare)

    def to_park(self, runtime: Runtime) -> tuple[Parked, float]:
        """And for how long. A dispatcher sends a message with no ETA, so it must not have this one any sooner."""
        if self.why != UNSENT:
            return self.described(runtime), self.wait
        parked = self.parked(runtime.codec)  # it is indexed only if it stays
        return replace(parked, unsent_since=max(time.time(), self.due)), max(self.wait, _GRACE)


def publish_promptly(runtime: Runtime, letters: Sequence[Letter]) -> int:
    """How many of the first letters the broker has taken. No sick broker makes this raise, or take a second."""
    publisher, pending = runtime.publisher, deque(letters)

    def take_a_turn() -> None:
        end = time.monotonic() + _TURN
        while pending and time.monotonic() < end:
            pending[0].publish(runtime)
            pending.popleft()

    try:
        # A publish that hangs may still arrive, beside the copy in the outbox. A ping that hangs is harmless.
        publisher.within(_PING_WITHIN, publisher.ping)
        while pending:
            publisher.within(_PUBLISH_WITHIN, take_a_turn)
    except Exception as error:
        warn_rarely("Cannot send a job now; it waits in the outbox", error)
    return len(letters) - len(pending)


def send_parked(runtime: Runtime, hand_over: HandOver, jobs: Sequence[tuple[Letter, Parked]]) -> None:
    try:
        letters, parked = zip(*jobs, strict=True)
        hand_over(parked, partial(publish_promptly, runtime, letters))
    except Exception as error:
        warn_rarely("Cannot take a job from the outbox; a dispatcher will send it", error)
