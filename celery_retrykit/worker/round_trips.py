"""A round trip on the consumer's own channel. It shows that RabbitMQ and the worker have read what each has sent."""

import math
import time
from contextlib import suppress
from typing import Any

import amqp
from amqp import spec


class Receipts:
    """Tells how far the broker has read what was sent on a channel. AMQP does not answer an acknowledgement."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        #: On the monotonic clock. All that was sent before has been read.
        self.read_until = -math.inf
        self._asked_at: float | None = None
        channel._callbacks[spec.Channel.FlowOk] = self._answered  # Celery has no use for this method

    def ask(self) -> None:
        """The consumer's loop reads the answer."""
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            with suppress(Exception):  # the channel is then seen to be closed
                self.channel.send_method(spec.Channel.Flow, "b", (True,))

    def _answered(self, *_: Any) -> None:
        self.read_until, self._asked_at = self._asked_at or self.read_until, None


def read_until(channel: Any) -> float:
    """The time up to which each side is known to have what the other sent. Each call asks for a later one."""
    if not isinstance(channel, amqp.Channel):  # the others wait for the server's answer to each
        return time.monotonic()
    receipts: Receipts = vars(channel).get("retrykit_receipts") or Receipts(channel)
    channel.retrykit_receipts = receipts
    receipts.ask()
    return receipts.read_until
