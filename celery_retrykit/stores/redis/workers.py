"""A list of live workers, in Redis. A worker's connection is a subscription to a channel that has its name."""

from collections.abc import Sequence
from typing import Any

from celery_retrykit.outages.health import DEADLINE
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.redis.direct import connect

_FORGET = """
if redis.call('EXISTS', KEYS[2]) == 0 then redis.call('HDEL', KEYS[1], ARGV[1]) end
"""


class RedisWorkers:
    def __init__(self, client: Client, key: str) -> None:
        self.client, self.key = client, key
        self._forget = client.register_script(_FORGET)
        self._connection: Any = None

    def key_of(self, worker: str) -> str:
        """Of the hash with its running marks. Its channel has the same name."""
        return f"{self.key}:{worker}"

    def beat(self, worker: str) -> dict[str, int]:
        _, counts = (
            self.client.pipeline(transaction=False).hincrby(self.key, worker).hgetall(self.key).execute()
        )
        return {name.decode(): int(count) for name, count in counts.items()}

    def beat_without_looking(self, worker: str) -> None:
        self.client.hincrby(self.key, worker)

    def connect(self, worker: str) -> None:
        if self._connection:
            self._connection.disconnect()
        pool = self.client.connection_pool
        self._connection = connect(pool, pool.connection_kwargs)
        self._connection.send_command("SUBSCRIBE", self.key_of(worker))
        self._connection.can_read(DEADLINE)  # the answer is not needed, since `connected` tells

    def connected(self, workers: Sequence[str]) -> set[str]:
        counts = self.client.pubsub_numsub(*map(self.key_of, workers))
        return {worker for worker, (_, count) in zip(workers, counts, strict=True) if count}

    def forget(self, worker: str) -> None:
        self._forget([self.key, self.key_of(worker)], [worker])
