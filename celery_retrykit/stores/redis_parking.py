"""Parked jobs and counters in Redis. Each change is one script, on Redis's own clock."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from celery_retrykit.stores.parking import PARKED_FORMAT, Parked
from celery_retrykit.stores.redis_client import LUA_NOW, Client

#: The keys of the store, after its prefix:
#: sorted sets by due time, by the end of a lease and by name; hashes of labels and of messages;
#: and a sorted set of the jobs that guards hold.
PARKING_KEYS = (
    "parked:due",
    "parked:leased",
    "parked:keys",
    "parked:labels",
    "parked:messages",
    "parked:held",
)

# A label is the job's token (32 characters), then JSON.
LUA_PARKING = (
    LUA_NOW
    + """
local due, leased, names, labels, messages, held = unpack(KEYS, 1, 6)
local function park(key, label, message, wait)
  redis.call('HSET', messages, key, message)
  redis.call('HSET', labels, key, label)
  redis.call('ZADD', names, 0, key)
  redis.call('ZREM', leased, key)
  redis.call('ZREM', held, key)
  redis.call('ZADD', due, num(now + wait), key)
end
local function take(key, score, seconds)
  redis.call('ZREM', due, key)
  redis.call('ZADD', leased, num(now + seconds), key)
  return {key, score, redis.call('HGET', labels, key) or '', redis.call('HGET', messages, key) or ''}
end
local function current(key, token)
  return string.sub(redis.call('HGET', labels, key) or '', 1, 32) == token
end
"""
)
_PARK = LUA_PARKING + "park(ARGV[1], ARGV[2], ARGV[3], ARGV[4])"
_LEASE = (
    LUA_PARKING
    + """
local jobs = {}
for _, set in ipairs({leased, due}) do
  local found = redis.call('ZRANGEBYSCORE', set, '-inf', num(now), 'WITHSCORES', 'LIMIT', 0, ARGV[1])
  for i = 1, math.min(#found, 2 * (ARGV[1] - #jobs)), 2 do
    jobs[#jobs + 1] = take(found[i], found[i + 1], ARGV[2])
  end
end
return jobs
"""
)
_CLAIM = (
    LUA_PARKING
    + """
local score, lease = redis.call('ZSCORE', due, ARGV[1]), redis.call('ZSCORE', leased, ARGV[1])
if lease and tonumber(lease) <= now then score = lease end
return score and take(ARGV[1], score, ARGV[2])
"""
)
_RELEASE = (
    LUA_PARKING
    + """
for i = 2, #ARGV, 2 do
  if current(ARGV[i], ARGV[i + 1]) and redis.call('ZREM', leased, ARGV[i]) == 1 then
    redis.call('ZADD', due, num(now + ARGV[1]), ARGV[i])
  end
end
"""
)
_REMOVE = (
    LUA_PARKING
    + """
for i = 1, #ARGV, 2 do
  if current(ARGV[i], ARGV[i + 1]) then
    for _, set in ipairs({due, leased, names, held}) do redis.call('ZREM', set, ARGV[i]) end
    redis.call('HDEL', labels, ARGV[i])
    redis.call('HDEL', messages, ARGV[i])
  end
end
"""
)
_PAGE = 500


def label_of(job: Parked, guard: str | None = None) -> str:
    fields = {"v": PARKED_FORMAT, "id": job.task_id, "task": job.task_name, "why": job.why}
    return job.token + json.dumps(fields | {"guard": guard} if guard else fields)


def _job(key: bytes, due: bytes | float, label: bytes, message: bytes = b"") -> Parked:
    try:
        fields = json.loads(label[32:])
        task_id, task_name, why = fields["id"], fields["task"], fields["why"]
    except (ValueError, KeyError, TypeError):  # a damaged label must not hold up the rest of its batch
        task_id = task_name = why = ""
    token = label[:32].decode(errors="replace")
    return Parked(
        key=key.decode(),
        task_id=task_id,
        task_name=task_name,
        why=why,
        message=message,
        due=float(due),
        token=token,
    )


def _pairs(jobs: Sequence[Parked]) -> list[str]:
    return [part for job in jobs for part in (job.key, job.token)]


class RedisParking:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self.redis_keys = [f"{prefix}:{name}" for name in PARKING_KEYS]
        self._due, _, self._names, self._labels, _, self._held = self.redis_keys
        self._scripts = {
            text: client.register_script(text) for text in (_PARK, _LEASE, _CLAIM, _RELEASE, _REMOVE)
        }

    def park(self, job: Parked, wait: float) -> None:
        self._run(_PARK, job.key, label_of(job), job.message, wait)

    def lease(self, limit: int, seconds: float) -> list[Parked]:
        return [_job(*reply) for reply in self._run(_LEASE, limit, seconds)]

    def claim(self, key: str, seconds: float) -> Parked | None:
        reply = self._run(_CLAIM, key, seconds)
        return _job(*reply) if reply else None

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self._run(_RELEASE, wait, *_pairs(jobs))

    def remove(self, jobs: Sequence[Parked]) -> None:
        self._run(_REMOVE, *_pairs(jobs))

    def keys(self, prefix: str) -> list[str]:
        start = b"[" + prefix.encode()
        return [key.decode() for key in self.client.zrangebylex(self._names, start, start + b"\xff")]

    def waiting(self) -> Iterator[Parked]:
        start = 0
        while page := self.client.zrange(self._due, start, start + _PAGE - 1, withscores=True):
            labels = self.client.hmget(self._labels, [key for key, _ in page])
            yield from (
                _job(key, due, label) for (key, due), label in zip(page, labels, strict=True) if label
            )
            start += _PAGE

    def count(self) -> int:
        return int(self.client.zcard(self._names))

    def count_held(self) -> int:
        return int(self.client.zcard(self._held))

    def _run(self, script: str, *args: object) -> Any:
        return self._scripts[script](self.redis_keys, args)


class RedisCounters:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client = client
        self.prefix = f"{prefix}:mark:"

    def bump(self, key: str, ttl: float) -> int:
        key = self.prefix + key
        return int(self.client.pipeline().incr(key).pexpire(key, math.ceil(ttl * 1000)).execute()[0])

    def present(self, keys: Sequence[str]) -> set[str]:
        counts = self.client.mget([self.prefix + key for key in keys]) if keys else []
        return {key for key, count in zip(keys, counts, strict=True) if count}

    def clear(self, key: str) -> None:
        self.client.delete(self.prefix + key)
