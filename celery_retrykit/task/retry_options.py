"""The arguments and options of `self.retry()`, applied to the job's next message."""

import inspect
from dataclasses import replace
from typing import Any

from celery.utils.functional import maybe_list
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_retrykit.execution.job import Job
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.publisher import eta_in
from celery_retrykit.messages.routes import Route, route_through, route_to

#: Options that become a header, and its name.
_HEADERS = {
    **{name: name for name in ("shadow", "argsrepr", "kwargsrepr", "ignore_result", "origin", "group_index")},
    **{name: name for name in ("root_id", "parent_id", "stamped_headers")},
    "group_id": "group",
    "task_id": "id",
}
#: Options that go in the third part of the body, and their key there.
_WORKFLOW = {"link": "callbacks", "link_error": "errbacks", "chain": "chain", "chord": "chord"}
#: These say how Celery is to publish. retrykit has its own connections, and tries until the message is kept.
_PUBLISHING = {
    *("connection", "producer", "publisher", "retry", "retry_policy", "timeout", "confirm_timeout"),
    *(
        "mandatory",
        "immediate",
        "declare",
        "exchange_type",
        "router",
        "route_name",
        "result_cls",
        "add_to_parent",
    ),
}


def changed_message(job: Job, args: Any, kwargs: Any, options: dict[str, Any]) -> Envelope | None:
    """None if nothing is changed. Options that Celery does not know go to the transport, as they do in Celery."""
    options = {key: value for key, value in options.items() if value is not None and key not in _PUBLISHING}
    if args is None and kwargs is None and not options:
        return None
    envelope = job.envelope
    if args is not None or kwargs is not None or "serializer" in options:
        args, kwargs = _merged(job, args, kwargs)
        envelope = envelope.with_arguments(
            args, kwargs, trusted=True, serializer=options.pop("serializer", None)
        )
    if workflow := {_WORKFLOW[name]: options.pop(name) for name in options.keys() & _WORKFLOW.keys()}:
        listed = {
            key: maybe_list(value) for key, value in workflow.items() if key in ("callbacks", "errbacks")
        }
        envelope = envelope.with_workflow(**workflow | listed)
    if "task_id" in options:
        options.setdefault("correlation_id", options["task_id"])
    envelope, route = envelope.with_headers(**_headers(job, options)), _route(job, options)
    compression = options.pop("compression", envelope.compression)
    options.pop("expiration", None)  # RabbitMQ would drop the expired message unseen
    return replace(envelope, route=route, compression=compression, properties=envelope.properties | options)


def _merged(job: Job, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A new value replaces the old one of the same parameter, whether that came by position or by name."""
    (old_args, old_kwargs), signature = job.arguments(), signature_of(job.task)
    positional = [
        p for p in signature.parameters.values() if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
    places = {p.name: place for place, p in enumerate(positional) if p.kind == p.POSITIONAL_OR_KEYWORD}
    if args is not None and kwargs is None:
        return args, {
            name: value for name, value in old_kwargs.items() if places.get(name, len(args)) >= len(args)
        }
    if args is None and kwargs is not None:
        kwargs = dict(kwargs)
        for name, place in places.items():
            if name in kwargs and place < len(old_args):
                old_args[place] = kwargs.pop(name)
        return old_args, kwargs
    return args, kwargs


def _headers(job: Job, options: dict[str, Any]) -> dict[str, Any]:
    headers = dict(options.pop("headers", {}))
    headers |= {_HEADERS[name]: options.pop(name) for name in options.keys() & _HEADERS.keys()}
    if isinstance(expires := options.pop("expires", None), int | float):
        headers["expires"] = eta_in(max(expires + job.skipped, 1e-6))
    elif expires:
        headers["expires"] = maybe_make_aware(maybe_iso8601(expires), job.runtime.app.timezone).isoformat()
    if options.keys() & {"time_limit", "soft_time_limit"}:
        hard, soft = job.envelope.headers.get("timelimit") or (None, None)
        headers["timelimit"] = [options.pop("time_limit", hard), options.pop("soft_time_limit", soft)]
    return headers


def _route(job: Job, options: dict[str, Any]) -> Route:
    route = job.envelope.route
    queue, exchange, key = (options.pop(name, None) for name in ("queue", "exchange", "routing_key"))
    if queue:
        route = route_to(getattr(queue, "name", queue))
    if exchange is None and key is None:
        return route
    first = route if queue else job.header.sent_as or route
    exchange = first.exchange if exchange is None else getattr(exchange, "name", exchange)
    return route_through(job.runtime.app, exchange, first.routing_key if key is None else key)
