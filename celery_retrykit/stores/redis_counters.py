"""Counters that expire, in Redis."""

import math
from collections.abc import Sequence
from contextlib import suppress

from redis import ResponseError

from celery_retrykit.stores.redis_client import Client

# After a removal, a full Redis lets a script go on, and its workers can still empty it.
_CLAIM = """
local found = ARGV[3] == '0' and redis.call('GET', KEYS[1])
if found then return found end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
"""
_PUT = """
for _, key in ipairs(KEYS) do
  redis.call('DEL', key)
  redis.call('SET', key, ARGV[1], 'EX', ARGV[2])
end
"""


class RedisCounters:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self.prefix = f"{prefix}:mark:"
        self._claim, self._put = map(client.register_script, (_CLAIM, _PUT))

    def bump(self, key: str, ttl: float) -> int:
        key = self.prefix + key
        return int(self.client.pipeline().incr(key).pexpire(key, math.ceil(ttl * 1000)).execute()[0])

    def claim(self, key: str, count: int, ttl: float, force: bool) -> int | None:
        if force:
            with suppress(ResponseError):
                self.client.on_a_line("SET", self.prefix + key, count, "EX", math.ceil(ttl))
                return None
        found = self._claim([self.prefix + key], [count, math.ceil(ttl), int(force)])
        return None if found is None else int(found)

    def put(self, keys: Sequence[str], count: int, ttl: float) -> None:
        self._put([self.prefix + key for key in keys], [count, math.ceil(ttl)])

    def read(self, key: str) -> int | None:
        found = self.client.get(self.prefix + key)
        return None if found is None else int(found)

    def present(self, keys: Sequence[str]) -> set[str]:
        counts = self.client.mget([self.prefix + key for key in keys]) if keys else []
        return {key for key, count in zip(keys, counts, strict=True) if count}

    def clear(self, *keys: str) -> None:
        self.client.delete(*(self.prefix + key for key in keys))
