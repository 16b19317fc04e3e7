"""Small facts in Redis, which expires them itself."""

import math
from collections.abc import Sequence

from celery_retrykit.stores.redis.client import Client

# Each script's first write is a removal. A full Redis then lets it go on, so that its workers can still empty it.
_PUT = """
for _, key in ipairs(KEYS) do
  redis.call('DEL', key)
  redis.call('SET', key, ARGV[1], 'PX', ARGV[2])
end
return 1
"""
_PUT_IF_ABSENT = "if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end" + _PUT


class RedisFacts:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self.prefix = f"{prefix}:mark:"
        self._put, self._put_if_absent = map(client.register_script, (_PUT, _PUT_IF_ABSENT))

    def put(self, keys: Sequence[str], value: int, seconds: float) -> None:
        self._put([self.prefix + key for key in keys], [value, math.ceil(seconds * 1000)])

    def put_if_absent(self, key: str, seconds: float) -> bool:
        return bool(self._put_if_absent([self.prefix + key], [1, math.ceil(seconds * 1000)]))

    def add_one(self, key: str, seconds: float) -> int:
        key = self.prefix + key
        return int(self.client.pipeline().incr(key).pexpire(key, math.ceil(seconds * 1000)).execute()[0])

    def read(self, keys: Sequence[str]) -> dict[str, int]:
        values = self.client.mget([self.prefix + key for key in keys])
        return {key: int(value) for key, value in zip(keys, values, strict=True) if value is not None}

    def remove(self, keys: Sequence[str]) -> None:
        self.client.delete(*(self.prefix + key for key in keys))
