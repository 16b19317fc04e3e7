"""The Redis that holds retrykit's keys."""

from typing import Any

import redis
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

#: redis-py types each reply as both a value and an awaitable, which no caller can use.
Client = Any

#: Opens a Lua script: `now` is the time on Redis's own clock, in seconds.
LUA_NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
local function num(x) return string.format('%.6f', x) end
"""


def _options() -> dict[str, Any]:
    # One immediate retry replaces a pooled connection that died; a real outage is the caller's to wait out.
    retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    return {"socket_timeout": 10, "socket_connect_timeout": 5, "retry": retry}


def _signed_in(options: dict[str, Any]) -> dict[str, Any]:
    """As in kombu, a credential provider may be the dotted path of a class, and replaces name and password."""
    if not (provider := options.get("credential_provider")):
        return options
    provider = symbol_by_name(provider)() if isinstance(provider, str) else provider
    return options | {"credential_provider": provider, "username": None, "password": None}


def from_url(url: str, **more: Any) -> Client:
    options = _signed_in(_options() | more | parse_url(url))  # type: ignore[no-untyped-call]
    # The client must know the provider too, or it does not pass fresh tokens on to its connections.
    provider = options.get("credential_provider")
    return redis.Redis(connection_pool=redis.ConnectionPool(**options), credential_provider=provider)


def from_broker(broker: Any) -> Client:
    """A client for the server behind a kombu connection to Redis."""
    provider = getattr(broker, "credential_provider", None)  # kombu 5.5 has none
    if broker.transport_cls == "redis" and str(broker.hostname).startswith("socket://"):
        url = broker.hostname.replace("socket://", "unix://").replace("virtual_host=", "db=")
        return from_url(url, credential_provider=provider)
    credentials = {"username": broker.userid, "password": broker.password, "credential_provider": provider}
    options = _signed_in(_options() | credentials)
    options["db"] = int(str(broker.virtual_host or "").strip("/") or 0)
    if broker.ssl:
        options.update(broker.ssl if isinstance(broker.ssl, dict) else {}, ssl=True)
    if broker.transport_cls != "sentinel":
        return redis.Redis(broker.hostname or "localhost", broker.port or 6379, **options)
    nodes = [type(broker)(url) for url in broker.alt] or [broker]
    sentinel: Any = redis.Sentinel
    return sentinel(
        [(node.hostname, node.port or 26379) for node in nodes],
        sentinel_kwargs=broker.transport_options.get("sentinel_kwargs"),
        **options,
    ).master_for(broker.transport_options["master_name"])
