"""The Redis that holds retrykit's keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import redis
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from celery_retrykit.outages import is_from_a_replica
from celery_retrykit.outages.health import DEADLINE, Health
from celery_retrykit.stores.redis import cluster as redis_cluster
from celery_retrykit.stores.redis.direct import DirectConnections

#: redis-py types each reply as both a value and an awaitable, which no caller can use.
Client = Any

#: Opens a Lua script: `now` is the time on Redis's own clock, in seconds.
LUA_NOW = """
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1000000
local function num(x) return string.format('%.6f', x) end
"""


class _FailoverClient(redis.Redis):
    """Skips a server that hangs, and follows a failover to another address or to another server of that name."""

    def __init__(self, nodes: list[Client]) -> None:
        super().__init__(connection_pool=nodes[0].connection_pool)
        self._nodes = nodes
        self._direct = {id(node.connection_pool): DirectConnections(node.connection_pool) for node in nodes}
        self._health = Health("Redis", partial(self._on_any_node, partial(super().execute_command, "PING")))

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self._health.call(self._on_any_node, partial(super().execute_command, *args, **options))

    def call_directly(self, *command: object) -> Any:
        return self._health.call(
            self._on_any_node, lambda: self._direct[id(self.connection_pool)].call(*command)
        )

    def evalsha(self, *args: Any) -> Any:
        return self.call_directly("EVALSHA", *args)

    def pipeline(self, *args: Any, **options: Any) -> Any:
        pipeline: Any = super().pipeline(*args, **options)
        execute = pipeline.execute

        def execute_anywhere() -> Any:
            commands = list(pipeline.command_stack)

            def again() -> Any:
                pipeline.connection_pool, pipeline.command_stack = self.connection_pool, list(commands)
                return execute()

            return self._health.call(self._on_any_node, again)

        pipeline.execute = execute_anywhere
        return pipeline

    def _on_any_node(self, call: Callable[[], Any]) -> Any:
        """Try each node, and the first again, since its pooled connection may have died. Never after a timeout."""
        for tries_left in reversed(range(len(self._nodes) + 1)):
            pool = self.connection_pool
            try:
                return call()
            except redis.RedisError as error:
                if is_from_a_replica(error):
                    pool.disconnect(inuse_connections=False)
                elif not isinstance(error, redis.ConnectionError | redis.TimeoutError):
                    raise
                pools = [node.connection_pool for node in self._nodes]
                self.connection_pool = pools[(pools.index(pool) + 1) % len(pools)]
                if not tries_left or isinstance(error, redis.TimeoutError):
                    raise
        raise AssertionError("the last try returns or raises")


def from_url(url: str, prefix: str) -> Client:
    if not url.startswith(redis_cluster.SCHEMES):
        return _FailoverClient([_node_at(url)])
    nodes = [_options_at(each.strip().replace("+cluster", "", 1)) for each in url.split(";") if each.strip()]
    client: Client = _FailoverClient([_node_with(redis_cluster.following_the_slot(nodes, prefix))])
    # The first lock of a process registers the scripts of all, which must stay as they are.
    client.lock(prefix)
    client.register_script = partial(redis_cluster.whole_or_not_at_all, client.register_script, prefix)
    return client


def from_broker(broker: Any) -> Client:
    """A client for the server behind a kombu connection to Redis."""
    if broker.transport_cls == "sentinel":
        return _FailoverClient([_behind_sentinels(broker)])
    return _FailoverClient([_node_of(node) for node in _nodes_of(broker)])


def try_fetching(client: Client, prefix: str) -> None:
    """Raises Redis's own error if it lacks what a worker's fetch needs. Some servers refuse a script with no key."""
    key = f"{prefix}retrykit:probe"
    client.execute_command("EVAL", "return redis.call('EXISTS', KEYS[1])", 1, key)
    client.execute_command("LMOVE", key, key, "RIGHT", "RIGHT")


def _nodes_of(broker: Any) -> list[Any]:
    nodes = [broker.clone() for _ in broker.alt]
    for node, url in zip(nodes, broker.alt, strict=True):
        node.switch(url)
    return nodes or [broker]


def _node_at(url: str, **more: Any) -> Client:
    return _node_with(_options_at(url, **more))


def _options_at(url: str, **more: Any) -> dict[str, Any]:
    return _options(more | parse_url(url))  # type: ignore[no-untyped-call]


def _node_with(options: dict[str, Any]) -> Client:

    # The client must know the provider too, or it does not pass fresh tokens on to its connections.
    provider = options.get("credential_provider")
    return redis.Redis(connection_pool=redis.ConnectionPool(**options), credential_provider=provider)


def _node_of(broker: Any) -> Client:
    if str(broker.hostname).startswith("socket://"):
        url = broker.hostname.replace("socket://", "unix://").replace("virtual_host=", "db=")
        return _node_at(url, credential_provider=getattr(broker, "credential_provider", None))
    return redis.Redis(broker.hostname or "localhost", broker.port or 6379, **_options_of(broker))


def _behind_sentinels(broker: Any) -> Client:
    timeouts = {"socket_timeout": DEADLINE, "socket_connect_timeout": DEADLINE}
    sentinel: Any = redis.Sentinel
    return sentinel(
        [(node.hostname, node.port or 26379) for node in _nodes_of(broker)],
        sentinel_kwargs=timeouts | (broker.transport_options.get("sentinel_kwargs") or {}),
        **_options_of(broker),
    ).master_for(broker.transport_options["master_name"])


def _options_of(broker: Any) -> dict[str, Any]:
    options = {
        "username": broker.userid,
        "password": broker.password,
        "credential_provider": getattr(broker, "credential_provider", None),  # kombu 5.5 has none
        "db": int(str(broker.virtual_host or "").strip("/") or 0),
    }
    if broker.ssl:
        options.update(broker.ssl if isinstance(broker.ssl, dict) else {}, ssl=True)
    return _options(options)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    options = {
        "socket_timeout": DEADLINE,
        "socket_connect_timeout": DEADLINE,
        "retry": Retry(NoBackoff(), 0),
        **given,
    }
    # As in kombu, a credential provider may be the dotted path of a class, and replaces name and password.
    if provider := options.get("credential_provider"):
        provider = symbol_by_name(provider)() if isinstance(provider, str) else provider
        options |= {"credential_provider": provider, "username": None, "password": None}
    return options
