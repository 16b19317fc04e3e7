"""A message on its way to the broker, with all that `submit` needs to know of it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from celery_retrykit.jobs import tracking
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.routes import Route
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.turns import NewTurn
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.waiting.parking import must_park


class Fallback(Enum):
    """What keeps a message that the broker does not take."""

    #: Any parking store. Its sender can wait for a slow broker, as a worker can.
    PARKING = auto()
    #: The outbox. Its sender may be serving a request, and waits for a second at most.
    OUTBOX = auto()
    #: The job's row, which has it already. Its sender gets the error.
    ROW = auto()


@dataclass(frozen=True, slots=True)
class OutgoingMessage:
    envelope: Envelope
    due: float
    #: An UNSENT message is published as its sender made it, with its own ETA, however far off that is.
    kind: WaitKind = WaitKind.RETRY
    #: Called once the broker or a store has the message.
    when_kept: Callable[[], object] | None = None
    fallback: Fallback = Fallback.PARKING
    #: Set only for the first message of a unique job. It is called with the task id of the job that will run.
    when_judged: Callable[[str], object] | None = None
    #: Set only for the first message of an ordered job. The turn is stored together with the message.
    turn: NewTurn | None = None
    #: The address of Celery's own delayed delivery, which is right only if the message is published soon.
    delayed_route: Route | None = None
    #: The queues that Celery would have declared first.
    declare: Sequence[Any] = ()

    @property
    def wait(self) -> float:
        return max(0.0, self.due - time.time())

    def must_park(self, runtime: Runtime) -> bool:
        return self.kind != WaitKind.UNSENT and must_park(runtime, self.envelope, self.wait)

    def publish(self, runtime: Runtime) -> None:
        envelope = replace(self.envelope, route=self.delayed_route) if self.delayed_route else self.envelope
        wait = None if self.kind == WaitKind.UNSENT else self.wait
        runtime.publisher.publish(envelope, wait, self.declare)
        tracking.note_queued(runtime, self.envelope, wait, is_first=not tracking.is_own(envelope))
