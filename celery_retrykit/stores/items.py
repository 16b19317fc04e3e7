"""How far the items of a `map`, a `starmap` or one of the `chunks` have come, as named texts for each such job."""

from typing import Protocol

from celery_retrykit.stores.redis.client import Client

#: The seconds for which an unfinished job's progress is kept.
KEPT_FOR = 31 * 86400


class ItemStore(Protocol):
    def put(self, chunk: str, name: str, text: str) -> None: ...

    def add(self, chunk: str, name: str, text: str) -> str:
        """Store the text unless that name has one. Returns the text that it has now."""

    def read(self, chunk: str) -> dict[str, str]: ...

    def expire(self, chunk: str, seconds: int) -> None: ...


class RedisItems:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client, self.prefix = client, f"{prefix}:items:1:"
        self._write = client.register_script(
            """
            redis.call(ARGV[1], KEYS[1], ARGV[2], ARGV[3])
            redis.call('EXPIRE', KEYS[1], ARGV[4])
            return ARGV[1] == 'HSETNX' and redis.call('HGET', KEYS[1], ARGV[2])
            """
        )

    def put(self, chunk: str, name: str, text: str) -> None:
        self._write([self.prefix + chunk], ["HSET", name, text, KEPT_FOR])

    def add(self, chunk: str, name: str, text: str) -> str:
        return str(self._write([self.prefix + chunk], ["HSETNX", name, text, KEPT_FOR]).decode())

    def read(self, chunk: str) -> dict[str, str]:
        return {
            name.decode(): text.decode() for name, text in self.client.hgetall(self.prefix + chunk).items()
        }

    def expire(self, chunk: str, seconds: int) -> None:
        self.client.expire(self.prefix + chunk, seconds)
