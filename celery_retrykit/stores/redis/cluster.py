"""retrykit's keys on a Redis Cluster. Its scripts span many keys, so all are in one slot, and so on one primary."""

from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.crc import key_slot

SCHEMES = ("redis+cluster://", "rediss+cluster://")
Address = tuple[str, int]


def tagged(prefix: str) -> str:
    """A cluster puts the keys that have the same text in braces in the same slot."""
    return f"{{{prefix}}}"


class _Finder:
    def __init__(self, seeds: Sequence[Address], prefix: str, options: dict[str, Any]) -> None:
        self.seeds, self.slot, self.options = seeds, key_slot(prefix.encode()), options
        self.known: Sequence[Address] = ()

    def primary(self) -> Address:
        """Ask the first node that answers where the primary is. If it is wrong, the next search asks another node."""
        problem = "no node has the slot of retrykit's keys"
        for node in (nodes := list(dict.fromkeys([*self.known, *self.seeds]))):
            self.known = [
                *(other for other in nodes if other != node),
                node,
            ]  # the next search starts elsewhere
            try:
                ranges = self._ranges(node)
            except redis.RedisError as error:
                problem = str(error)
                continue
            self.known = [*self.known, *(each for *_, servers in ranges for each in servers)]
            for first, last, servers in ranges:
                if first <= self.slot <= last:
                    return servers[0]
        raise redis.ConnectionError(f"Redis Cluster: {problem}")

    def _ranges(self, node: Address) -> list[tuple[int, int, list[Address]]]:
        options: dict[str, Any] = self.options | {"host": node[0], "port": node[1]}
        connection: Any = redis.ConnectionPool(**options).make_connection()
        try:
            connection.send_command("CLUSTER", "SLOTS")
            found = connection.read_response()
        finally:
            connection.disconnect()
        return [
            (first, last, [((host or b"").decode() or node[0], port) for host, port, *_ in servers])
            for first, last, *servers in found
        ]


def following_the_slot(nodes: Sequence[dict[str, Any]], prefix: str) -> dict[str, Any]:
    """Given each node's options, return those of a pool that looks for the primary whenever it connects."""
    seeds = [(node.get("host", "localhost"), node.get("port", 6379)) for node in nodes]
    finder, base = _Finder(seeds, prefix, nodes[0]), nodes[0].get("connection_class", redis.Connection)

    def connect(connection: Any) -> Any:
        connection.host, connection.port = finder.primary()
        return base._connect(connection)

    return nodes[0] | {"connection_class": type("ClusterConnection", (base,), {"_connect": connect})}


def whole_or_not_at_all(register: Callable[[str], Any], prefix: str, source: str) -> Callable[..., Any]:
    """A script that cannot begin while its slot is being moved, when it could stop half-way at a key that has left.

    A node refuses a command then if it lacks one of its keys, so each call names one that never exists.
    """
    script = register(f"table.remove(KEYS)\n{source}")

    def call(keys: Sequence[str] = (), args: Sequence[Any] = (), client: Any = None) -> Any:
        return script([*keys, f"{prefix}:absent"], args, client)

    return call
