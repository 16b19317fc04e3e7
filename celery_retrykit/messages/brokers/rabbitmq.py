"""RabbitMQ as the broker."""

import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from amqp import NotFound, PreconditionFailed, spec
from kombu import Producer

from celery_retrykit.messages.brokers.base import TIMEOUT, Broker, Publish, QueueState, Unroutable
from celery_retrykit.messages.routes import (
    Route,
    bound_queues,
    is_temporary,
)
from celery_retrykit.outages.health import DEADLINE

#: From RabbitMQ 4 on. Before that, a quorum queue had none by default.
_DEFAULT_DELIVERY_LIMIT = 20
#: A marker is a queue that keeps only its newest message. A quorum queue would count each look as a delivery.
_MARKER = {"x-max-length": 1, "x-queue-type": "classic"}
_LOOKS_AT_A_MARKER = 5


class RabbitMQ(Broker):
    is_tested = needs_confirms = True

    #: The version of the server that the last ping or publish reached.
    _major_version: int | None = None
    #: The queues that have refused a part of a transaction, since a policy limits their length.
    _limited: frozenset[str] = frozenset()

    @property
    def visibility_timeout(self) -> None:
        return None

    @property
    def needs_a_look(self) -> bool:
        return self._major_version is None

    def eta_is_safe(self, wait: float) -> bool:
        """A worker raises its prefetch for each ETA through global QoS. Without that, ETAs block the worker.

        Celery has no global QoS from RabbitMQ 4 on, nor with any quorum queue.
        """
        if self._major_version is None or self._major_version >= 4:
            return False
        queues = list(self.app.amqp.queues.values())
        return all((queue.queue_arguments or {}).get("x-queue-type") != "quorum" for queue in queues)

    def delivery_limit(self, queue: str) -> int | None:
        """Only a quorum queue has a limit. A client cannot read one that a RabbitMQ policy has set."""
        known = self.app.amqp.queues.get(queue)
        default = _DEFAULT_DELIVERY_LIMIT if (self._major_version or 0) >= 4 else -1
        limit = int((getattr(known, "queue_arguments", None) or {}).get("x-delivery-limit", default))
        return None if limit < 0 else limit

    def look_at(self, channel: Any, queue: str) -> QueueState:
        """On a channel of its own, since RabbitMQ closes the one that asks for a missing queue."""
        own = channel.connection.channel()
        try:
            own.send_method(
                spec.Queue.Declare, "BsbbbbbF", (0, queue, True, False, False, False, False, None)
            )
            _, length, readers = own.wait(spec.Queue.DeclareOk, timeout=TIMEOUT, returns_tuple=True)
        except NotFound:
            length = readers = 0
        own.close()
        return QueueState(length, readers)

    def read_marker(self, channel: Any, name: str) -> str | None:
        for _ in range(_LOOKS_AT_A_MARKER):
            try:
                channel.send_method(spec.Basic.Get, "Bsb", (0, name, False))
                found = channel.wait(
                    [spec.Basic.GetOk, spec.Basic.GetEmpty], timeout=TIMEOUT, returns_tuple=True
                )
            except NotFound as error:
                channel.retrykit_is_transactional = False  # the client has opened the channel again
                return "" if "no queue" in str(error) else None  # or else the queue's node is down
            if found and len(found) > 1:
                _ask(channel, spec.Basic.Recover, spec.Basic.RecoverOk, "b", (True,))
                body = found[-1].body
                return body if isinstance(body, str) else str(body, "ascii")
            time.sleep(random.uniform(0.01, 0.05))  # another process may be reading it
        return None

    def write_marker(self, channel: Any, name: str, text: str, is_new: bool) -> bool:
        if is_new:
            declaration = (0, name, False, True, False, False, False, _MARKER)
            _ask(channel, spec.Queue.Declare, spec.Queue.DeclareOk, "BsbbbbbF", declaration, timeout=TIMEOUT)
        publish = partial(
            Producer(channel, auto_declare=False).publish, text, routing_key=name, delivery_mode=2
        )
        return self._commit(channel, publish, {})

    def note_server(self, channel: Any) -> None:
        server = channel.connection.server_properties
        major = str(server.get("version")).partition(".")[0]
        self._major_version = int(major) if server.get("product") == "RabbitMQ" and major.isdigit() else 0

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        if not route.exchange:
            headers = _without_copies(headers)
        if self._commit(channel, publish, headers):
            return
        # The queue is declared only after a miss. Declaring fails if this process gives other arguments than the
        # workers.
        missing = self._declarable(route)
        for queue in missing:
            queue(channel).declare()
        if not (missing and self._commit(channel, publish, headers)):
            where = (
                f"is bound to {route.exchange!r} by {route.routing_key!r}"
                if route.exchange
                else f"is named {route.queue!r}"
            )
            raise Unroutable(f"No queue {where}.")

    def takes_together(self, queue: str) -> bool:
        """A full queue that refuses messages may take a part of a transaction, and does not say which."""
        arguments = getattr(self.app.amqp.queues.get(queue), "queue_arguments", None) or {}
        return queue not in self._limited and not str(arguments.get("x-overflow")).startswith("reject")

    def put_together(
        self, channel: Any, queue: str, messages: Sequence[tuple[Publish, dict[str, Any]]]
    ) -> set[str]:
        returned: set[str] = set()
        channel.events["basic_return"] = {lambda *details: returned.add(str(details[-1].headers.get("id")))}

        def publish_all() -> None:
            for publish, headers in messages:
                publish(headers=_without_copies(headers), mandatory=True)

        self._stage(channel, publish_all)
        try:
            self.flush(channel)
        except PreconditionFailed:
            self._limited |= {queue}
            raise
        return returned

    def ping(self, channel: Any) -> None:
        self._stage(
            channel, partial(Producer(channel, auto_declare=False).publish, b"", routing_key="retrykit")
        )
        _ask(channel, spec.Tx.Rollback, spec.Tx.RollbackOk)

    def flush(self, channel: Any) -> None:
        _ask(channel, spec.Tx.Commit, spec.Tx.CommitOk, timeout=TIMEOUT)

    def _commit(self, channel: Any, publish: Publish, headers: dict[str, Any]) -> bool:
        """Commit the publish. Returns False if the message came back because no queue took it."""
        returned: list[object] = []
        channel.events["basic_return"] = {lambda error, *_: returned.append(error)}
        self._stage(channel, partial(publish, headers=headers, mandatory=True))
        self.flush(channel)
        return not returned

    def _stage(self, channel: Any, publish: Callable[[], object]) -> None:
        """Publish in a transaction, and see that the server has read that.

        Under an alarm it stops reading. A plain publish would be delivered afterwards, beside the copy that was
        parked meanwhile. One that is never committed is dropped.
        """
        if not getattr(channel, "retrykit_is_transactional", False):
            _ask(channel, spec.Tx.Select, spec.Tx.SelectOk)
            channel.retrykit_is_transactional = True
            self.note_server(channel)
        publish()
        _ask(channel, spec.Basic.Qos, spec.Basic.QosOk, "lBb", (0, 0, False))

    def _declarable(self, route: Route) -> list[Any]:
        queues = self.app.amqp.queues
        if route.exchange or route.queue in queues:
            known = (
                bound_queues(self.app, route.exchange, route.routing_key)
                if route.exchange
                else [queues[route.queue]]
            )
            return [queue for queue in known if not is_temporary(queue)]
        # It is not added to the app's queues, because a worker would then consume from it.
        return [queues.new_missing(route.queue)] if queues.create_missing and not route.kind else []


def _without_copies(headers: dict[str, Any]) -> dict[str, Any]:
    """RabbitMQ would send copies to the queues that these two name."""
    return {name: value for name, value in headers.items() if name not in ("CC", "BCC")}


def _ask(channel: Any, method: Any, answer: Any, *arguments: Any, timeout: float = DEADLINE) -> None:
    """Send an AMQP method and wait for its answer, with a timeout. The channel's own methods have none."""
    channel.send_method(method, *arguments)
    channel.wait(answer, timeout=timeout)
