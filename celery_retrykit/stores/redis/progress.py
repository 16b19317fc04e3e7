"""The progress of jobs in Redis: a hash for each job, and a sorted set that says when the leader looks at it."""

import time
from collections.abc import Iterator

from celery_retrykit.stores.progress import END_KEPT_FOR, FIRST_LOOK, Entry
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.scope import Scope

#: The field that has the highest run number. Every other field is a slot, and has a run number, a space and an entry.
_LATEST = b"latest"

_PUT = """
local slot, run, text, replaces = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local latest, old = unpack(redis.call('HMGET', KEYS[1], 'latest', slot))
if tonumber(latest or 0) > tonumber(run) or (old and string.match(old, '^%d+') or '') ~= replaces then
    return 0
end
redis.call('HSET', KEYS[1], 'latest', run, slot, run .. ' ' .. text)
redis.call('ZADD', KEYS[2], ARGV[6], ARGV[5])
return 1
"""
_END = """
redis.call('UNLINK', KEYS[1])
redis.call('ZREM', KEYS[2], ARGV[1])
if ARGV[2] then
    redis.call('HSET', KEYS[1], 'latest', ARGV[3], ARGV[2], ARGV[3] .. ' ' .. ARGV[4])
    redis.call('EXPIRE', KEYS[1], ARGV[5])
end
"""
_REPLACE = """
if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HSET', KEYS[1], ARGV[1], ARGV[3]) end
"""


class RedisProgress:
    def __init__(self, client: Client, prefix: str, scope: Scope) -> None:
        self.client, self.keyring = client, scope.keyring
        self.prefix, self._due = f"{prefix}:progress:job:", f"{prefix}:progress:due{scope.suffix}"
        self._put, self._end, self._replace = map(client.register_script, (_PUT, _END, _REPLACE))

    def read(self, key: str) -> list[Entry]:
        return [self._entry(stored) for stored in self._slots(key).values()]

    def put(self, key: str, entry: Entry, replaces: int | None) -> bool:
        text, old = entry.dump(self.keyring), "" if replaces is None else replaces
        values = [entry.slot, entry.run, text, old, key, time.time() + FIRST_LOOK]
        return bool(self._put([self.prefix + key, self._due], values))

    def end(self, key: str, end: Entry) -> None:
        self._end(
            [self.prefix + key, self._due], [key, end.slot, end.run, end.dump(self.keyring), END_KEPT_FOR]
        )

    def remove(self, key: str) -> None:
        self._end([self.prefix + key, self._due], [key])

    def due(self, limit: int) -> list[str]:
        return [key.decode() for key in self.client.zrangebyscore(self._due, 0, time.time(), 0, limit)]

    def look_again(self, key: str, seconds: float) -> None:
        self.client.zadd(self._due, {key: time.time() + seconds}, xx=True)

    def unfinished(self) -> Iterator[str]:
        yield from (key.decode() for key, _ in self.client.zscan_iter(self._due))

    def encrypt_anew(self, key: str) -> None:
        for slot, stored in self._slots(key).items():
            entry = self._entry(stored)
            self._replace([self.prefix + key], [slot, stored, f"{entry.run} {entry.dump(self.keyring)}"])

    def _slots(self, key: str) -> dict[bytes, bytes]:
        return {
            slot: text for slot, text in self.client.hgetall(self.prefix + key).items() if slot != _LATEST
        }

    def _entry(self, stored: bytes) -> Entry:
        return Entry.load(stored.decode().partition(" ")[2], self.keyring)
