"""The message of a job that starts in this process."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery.utils.functional import maybe_list

from celery_retrykit.messages.envelope import PROPERTIES, Envelope, encode
from celery_retrykit.messages.routes import route_through, route_to

_TASK_OPTIONS = (
    "queue",
    "exchange",
    "routing_key",
    "priority",
    "expires",
    "serializer",
    "compression",
    "ignore_result",
    "time_limit",
    "soft_time_limit",
)


def compose(
    task: Any, task_id: str, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any
) -> Envelope:
    """The message that `task.apply_async` would send. Raises EncodeError if the arguments have no encoding."""
    app = task.app
    for name in _TASK_OPTIONS:
        if options.get(name) is None:
            options[name] = getattr(task, name, None)
    options = app.amqp.router.route(
        {k: v for k, v in options.items() if v is not None}, task.name, args, kwargs, task
    )
    described = (
        "expires",
        "retries",
        "time_limit",
        "soft_time_limit",
        "ignore_result",
        "argsrepr",
        "kwargsrepr",
    )
    headers, properties, payload, _ = app.amqp.as_task_v2(
        task_id,
        task.name,
        tuple(args),
        dict(kwargs),
        callbacks=maybe_list(options.get("link")),
        errbacks=maybe_list(options.get("link_error")),
        **{name: options[name] for name in described if name in options},
    )
    content_type, encoding, body = encode(payload, options["serializer"])
    queue = options.get("queue") or app.amqp.default_queue
    route = route_to(queue.name)
    if options.get("exchange") or queue.exchange.type != "direct":
        exchange = options.get("exchange") or queue.exchange
        route = route_through(
            app, getattr(exchange, "name", exchange), options.get("routing_key") or queue.routing_key
        )
    properties = {key: value for key, value in {**properties, **options}.items() if key in PROPERTIES}
    headers = {**headers, **options.get("headers", {})}
    compression = options.get("compression") or app.conf.task_compression
    return Envelope(body, content_type, encoding, headers, properties, route, compression)
