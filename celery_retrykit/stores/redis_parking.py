"""Parked jobs in Redis. Each change is one script, on Redis's own clock."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from celery_retrykit.stores.parking import LEASE_BYTES, PARKED_FORMAT, Parked
from celery_retrykit.stores.redis_client import LUA_NOW, Client

#: The keys of the store, after its prefix:
#: sorted sets by due time, by the end of a lease and by name; hashes of labels and of messages;
#: a sorted set of the jobs that guards hold; and one of the waiting jobs, by lane and then by due time.
PARKING_KEYS = (
    "parked:due",
    "parked:leased",
    "parked:keys",
    "parked:labels",
    "parked:messages",
    "parked:held",
    "parked:lanes",
)

# A label is the job's token (32 characters), then JSON.
LUA_PARKING = (
    LUA_NOW
    + """
local due, leased, names, labels, messages, held, lanes = unpack(KEYS, 1, 7)
-- A job's entry in `lanes`: 8 characters of lane, 19 of due time, then its key. The first release keeps no entries,
-- and changes `due` behind their back, so they are only hints.
local function entry(key, at)
  local lane = string.match(redis.call('HGET', labels, key) or '', '"lane": "(%x+)"')
  return lane and lane .. string.format('%019.6f', math.max(tonumber(at), 0)) .. key
end
local function stop_waiting(key)
  local at = redis.call('ZSCORE', due, key)
  local old = at and entry(key, at)
  if old then redis.call('ZREM', lanes, old) end
  if at then redis.call('ZREM', due, key) end
end
local function wait_until(key, at)
  stop_waiting(key)
  redis.call('ZADD', due, num(at), key)
  local new = entry(key, num(at))
  if new then redis.call('ZADD', lanes, 0, new) end
end
local function park(key, label, message, wait)
  redis.call('HSET', messages, key, message)  -- first, so that a full Redis refuses the whole script
  stop_waiting(key)
  redis.call('HSET', labels, key, label)
  redis.call('ZADD', names, 0, key)
  redis.call('ZREM', leased, key)
  redis.call('ZREM', held, key)
  wait_until(key, now + wait)
end
local function take(key, score, seconds)
  stop_waiting(key)
  redis.call('ZREM', leased, key)  -- after a removal, a full Redis lets the script go on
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
local limit, seconds, room = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local jobs, is_full = {}, false
local function offer(key, score)
  if is_full then return end
  room = room - redis.call('HSTRLEN', messages, key)
  if room >= 0 or #jobs == 0 then jobs[#jobs + 1] = take(key, score, seconds) end
  is_full = room <= 0 or #jobs == limit
end
local function longest_due(set)
  local found = redis.call('ZRANGEBYSCORE', set, '-inf', num(now), 'WITHSCORES', 'LIMIT', 0, limit - #jobs)
  for i = 1, #found, 2 do offer(found[i], found[i + 1]) end
end
-- The due entries of each lane that has any. The set leads from one lane straight to the next.
local function due_lanes()
  local found, from = {}, '-'
  while true do
    local head = redis.call('ZRANGEBYLEX', lanes, from, '+', 'LIMIT', 0, 1)[1]
    if not head then return found end
    local lane = string.sub(head, 1, 8)
    if tonumber(string.sub(head, 9, 27)) <= now then found[#found + 1] = lane end
    from = '(' .. lane .. '~'
  end
end

longest_due(leased)
local turns = due_lanes()
local share, first = math.ceil(limit / math.max(#turns, 1)), tonumber(clock[2])
for turn = 1, #turns do
  if is_full then break end
  local lane = turns[(first + turn) % #turns + 1]
  local last = '(' .. lane .. string.format('%019.6f', now) .. '~'
  for _, hint in ipairs(redis.call('ZRANGEBYLEX', lanes, '[' .. lane, last, 'LIMIT', 0, share)) do
    local key = string.sub(hint, 28)
    local at = redis.call('ZSCORE', due, key)
    if at and entry(key, at) == hint then offer(key, at) else redis.call('ZREM', lanes, hint) end
  end
end
longest_due(due)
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
    wait_until(ARGV[i], now + ARGV[1])
  end
end
"""
)
_REMOVE = (
    LUA_PARKING
    + """
for i = 1, #ARGV, 2 do
  if current(ARGV[i], ARGV[i + 1]) then
    stop_waiting(ARGV[i])
    for _, set in ipairs({leased, names, held}) do redis.call('ZREM', set, ARGV[i]) end
    redis.call('HDEL', labels, ARGV[i])
    redis.call('HDEL', messages, ARGV[i])
  end
end
"""
)
_PAGE = 500


def label_of(job: Parked, guard: str | None = None) -> str:
    fields = {"v": PARKED_FORMAT, "id": job.task_id, "task": job.task_name, "why": job.why}
    more = {"lane": job.lane, "guard": guard}
    return job.token + json.dumps(fields | {name: value for name, value in more.items() if value})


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
        self._due, _, self._names, self._labels, _, self._held, _ = self.redis_keys
        self._scripts = {
            text: client.register_script(text) for text in (_PARK, _LEASE, _CLAIM, _RELEASE, _REMOVE)
        }

    def ping(self) -> None:
        self.client.ping()

    def park(self, job: Parked, wait: float) -> None:
        self._run(_PARK, job.key, label_of(job), job.message, wait)

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        return [_job(*reply) for reply in self._run(_LEASE, limit, seconds, most_bytes)]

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
