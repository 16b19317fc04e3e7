"""RabbitMQ as the broker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from amqp import spec
from kombu import Producer

from celery_retrykit.health import DEADLINE
from celery_retrykit.messages.brokers.base import TIMEOUT, Broker, Publish, Unroutable
from celery_retrykit.messages.routes import (
    Route,
    bound_queues,
    is_temporary,
)


class RabbitMQ(Broker):
    is_tested = needs_confirms = drops_expired = True
    patience = (
        300.0  # its `consumer_timeout` is 30 minutes by default, and counts the wait in the prefetch too
    )

    @property
    def visibility_timeout(self) -> None:
        return None

    def eta_is_safe(self, wait: float) -> bool:
        # With any quorum queue, Celery no longer raises its prefetch for an ETA, which then blocks the worker.
        queues = list(self.app.amqp.queues.values())
        return all((queue.queue_arguments or {}).get("x-queue-type") != "quorum" for queue in queues)

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        if not route.exchange:  # RabbitMQ would send copies to the queues that these name
            headers = {name: value for name, value in headers.items() if name not in ("CC", "BCC")}
        if self._commit(channel, publish, headers):
            return
        # Only now, since declaring fails if this process knows the queue by other arguments than its workers do.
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

    def ping(self, channel: Any) -> None:
        self._stage(
            channel, partial(Producer(channel, auto_declare=False).publish, b"", routing_key="retrykit")
        )
        _ask(channel, spec.Tx.Rollback, spec.Tx.RollbackOk)

    def flush(self, channel: Any) -> None:
        _ask(channel, spec.Tx.Commit, spec.Tx.CommitOk, timeout=TIMEOUT)

    def _commit(self, channel: Any, publish: Publish, headers: dict[str, Any]) -> bool:
        """False if the message came back for want of a queue."""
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


def _ask(channel: Any, method: Any, answer: Any, *arguments: Any, timeout: float = DEADLINE) -> None:
    """The channel's own methods wait for ever."""
    channel.send_method(method, *arguments)
    channel.wait(answer, timeout=timeout)
