"""Where a job's next message goes: to the queue that delivered the last one, and nowhere else."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from celery import Celery

from celery_retrykit.messages.work import HeaderPart

# Celery's delayed delivery puts this many binary digits before the routing key.
_DELAY_DIGITS = 28
_DELAY_EXCHANGES = "celery_delayed_"


class Route(HeaderPart):
    exchange: str = ""
    routing_key: str = ""
    queue: str = ""
    #: "temporary": the queue goes away with its worker. "subscription": it takes no message of its own.
    #: "exchange": the message is for every queue that is bound. Empty for an ordinary queue.
    kind: str = ""


@lru_cache(maxsize=1024)
def route_to(queue: str, kind: str = "") -> Route:
    return Route(routing_key=queue, queue=queue, kind=kind)


def route_from(fields: dict[str, Any]) -> Route:
    """As it was stored."""
    is_usual = fields == {"exchange": "", "routing_key": fields.get("queue"), "queue": fields.get("queue")}
    return route_to(fields["queue"]) if is_usual else Route(**fields)


def route_through(app: Celery, exchange: str, routing_key: str) -> Route:
    """For a message that its sender has addressed to an exchange."""
    if not exchange:
        return route_to(routing_key)
    queue = next(iter(bound_queues(app, exchange, routing_key)), None)
    return Route(
        exchange=exchange,
        routing_key=routing_key,
        queue=queue.name if queue else routing_key,
        kind="exchange",
    )


def narrowed(app: Celery, route: Route) -> Route:
    """Convert a route of version 0.1, which has the exchange that a job came through and a guess at its queue."""
    if route.kind or not route.exchange:
        return route
    # A temporary queue has another name in each process, and only a fanout exchange reaches a subscription.
    bound = bound_queues(app, route.exchange, route.routing_key)
    names = [q.name for q in bound if not is_temporary(q) and exchange_type(app, route.exchange) != "fanout"]
    return (
        route_to(route.queue if route.queue in names else names[0]) if names else route.but(kind="exchange")
    )


def as_first_sent(exchange: str, routing_key: str) -> tuple[str, str]:
    """A delivery's exchange and routing key, without what Celery's delayed delivery has done to them."""
    if exchange.startswith(_DELAY_EXCHANGES):
        return "", routing_key.split(".", _DELAY_DIGITS)[-1]
    return exchange, routing_key


def is_temporary(queue: Any) -> bool:
    return bool(queue.auto_delete or queue.exclusive)


def exchange_type(app: Celery, name: str) -> str | None:
    queues = list(app.amqp.queues.values())
    return next((exchange.type for q in queues for exchange, _ in bindings(q) if exchange.name == name), None)


def bound_queues(app: Celery, exchange: str, routing_key: str) -> list[Any]:
    """The app's queues that a message to this exchange and key reaches."""
    return [
        queue
        for queue in list(app.amqp.queues.values())
        if any(e.name == exchange and _matches(e.type, key or "", routing_key) for e, key in bindings(queue))
    ]


def leads_to_several(app: Celery, route: Route) -> bool:
    """Whether more than one queue may get a copy. A fanout exchange can have queues that this app does not know."""
    return (
        exchange_type(app, route.exchange) == "fanout"
        or len(bound_queues(app, route.exchange, route.routing_key)) > 1
    )


def bindings(queue: Any) -> Iterator[tuple[Any, str | None]]:
    return ((each.exchange, each.routing_key) for each in (queue, *queue.bindings) if each.exchange)


def _matches(exchange_type: str, bound_key: str, routing_key: str) -> bool:
    if exchange_type != "topic":
        return exchange_type == "fanout" or bound_key == routing_key
    wildcards = {"*": r"\.[^.]*", "#": r"(\..*)?"}
    pattern = "".join(wildcards.get(word, re.escape(f".{word}")) for word in bound_key.split("."))
    return bool(re.fullmatch(pattern, f".{routing_key}"))
