"""Parked jobs in Redis. Each change is one script, on Redis's own clock."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from celery_retrykit.stores.index import DIGITS, About
from celery_retrykit.stores.parking import FOR_GOOD, LEASE_BYTES, PARKED_FORMAT, Parked
from celery_retrykit.stores.redis_client import LUA_NOW, Client
from celery_retrykit.stores.scope import PAUSED_LANES, PLAIN, Scope

#: The keys of the store, after its prefix:
#: sorted sets by due time, by the end of a lease and by name; hashes of labels and of messages;
#: a sorted set of the jobs that guards hold; one of the waiting jobs, by lane and then by due time;
#: a hash of what each job is about; and a sorted set of the digits of each term, followed by its job's key.
PARKING_KEYS = (
    "parked:due",
    "parked:leased",
    "parked:keys",
    "parked:labels",
    "parked:messages",
    "parked:held",
    "parked:lanes",
    "parked:about",
    "parked:terms",
)

# A label is the job's token (32 characters), then JSON.
LUA_PARKING = (
    LUA_NOW
    + """
local due, leased, names, labels, messages, held, lanes, abouts, terms = unpack(KEYS, 1, 9)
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
local function each_term(key, about, act)
  for _, term in ipairs(about and cjson.decode(about).terms or {}) do act(string.sub(term, 1, 15) .. key) end
end
-- With no `about`, the job is taken out of the index.
local function describe(key, about)
  each_term(key, redis.call('HGET', abouts, key), function(member) redis.call('ZREM', terms, member) end)
  if not about or about == '' then return redis.call('HDEL', abouts, key) end
  redis.call('HSET', abouts, key, about)
  each_term(key, about, function(member) redis.call('ZADD', terms, 0, member) end)
end
local function park(key, label, message, wait, about)
  redis.call('HSET', messages, key, message)  -- first, so that a full Redis refuses the whole script
  stop_waiting(key)
  redis.call('HSET', labels, key, label)
  describe(key, about)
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
_PARK = LUA_PARKING + "park(unpack(ARGV))"
_REWRITE = (
    LUA_PARKING
    + """
local key, token, about, label, message = unpack(ARGV)
if not current(key, token) then return end
if message ~= '' then redis.call('HSET', messages, key, message) end
redis.call('HSET', labels, key, label)
describe(key, about)
"""
)
_SWEEP = (
    LUA_PARKING
    + "for _, key in ipairs(ARGV) do if not redis.call('ZSCORE', names, key) then describe(key) end end"
)
_LEASE = (
    LUA_PARKING
    + """
local limit, seconds, room = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local jobs, is_full = {}, false
local function is_ours(key)
  local name = string.match(redis.call('HGET', labels, key) or '', '"environment": "([^"]*)"')
  return not name or name == ARGV[4]
end
local function offer(key, score)
  if is_full or not is_ours(key) then return end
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
if #jobs > 0 then return jobs end
local soonest = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
local rest = (soonest or now + 60) - now
return num(rest > 0 and rest or 60)  -- one that is due already is another environment's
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
    describe(ARGV[i])
    redis.call('HDEL', labels, ARGV[i])
    redis.call('HDEL', messages, ARGV[i])
  end
end
"""
)
_PAGE = 500


def _for_good(lane: str) -> tuple[str, str]:
    return f"[{lane}{time.time() + FOR_GOOD / 2:019.6f}", f"({lane}~"


def _pairs(jobs: Sequence[Parked]) -> list[str]:
    return [part for job in jobs for part in (job.key, job.token)]


class RedisParking:
    def __init__(self, client: Client, prefix: str, scope: Scope = PLAIN) -> None:
        self.client, self.scope = client, scope
        self.redis_keys = [f"{prefix}:{name}" for name in PARKING_KEYS]
        (
            self._due,
            _,
            self._names,
            self._labels,
            self._messages,
            self._held,
            self._lanes,
            self._abouts,
            self._terms,
        ) = self.redis_keys
        self._next_in = 0.0
        self._scripts = {
            text: client.register_script(text)
            for text in (_PARK, _LEASE, _CLAIM, _RELEASE, _REMOVE, _REWRITE, _SWEEP)
        }

    def ping(self) -> None:
        self.client.ping()

    def park(self, job: Parked, wait: float) -> None:
        self._run(_PARK, job.key, self.label_of(job), job.message, wait, self.about_of(job))

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        if isinstance(
            replies := self._run(_LEASE, limit, seconds, most_bytes, self.scope.environment), bytes
        ):
            self._next_in, replies = float(replies), []
        return [self._job(*reply) for reply in replies]

    def rest(self, poll: float) -> float:
        return min(self._next_in, poll)

    def paused(self, count: bool = True) -> dict[str, int]:
        found, start = {}, f"[{PAUSED_LANES}"
        while head := self.client.zrangebylex(self._lanes, start, "+", 0, 1):
            lane = head[0][:8].decode()
            found[lane], start = self.client.zlexcount(self._lanes, *_for_good(lane)), f"({lane}~"
        return {lane: jobs for lane, jobs in found.items() if jobs}

    def first_paused(self, lane: str, limit: int) -> list[str]:
        entries = self.client.zrangebylex(self._lanes, *_for_good(lane), 0, limit)
        keys = [entry[27:] for entry in entries]
        dues = self.client.zmscore(self._due, keys) if keys else []
        # An earlier release moves or removes a job, and leaves its entry.
        is_true = [
            due is not None and abs(due - float(e[8:27])) < 1 for e, due in zip(entries, dues, strict=True)
        ]
        if stale := [entry for entry, ok in zip(entries, is_true, strict=True) if not ok]:
            self.client.zrem(self._lanes, *stale)
        return [key.decode() for key, ok in zip(keys, is_true, strict=True) if ok]

    def claim(self, key: str, seconds: float) -> Parked | None:
        reply = self._run(_CLAIM, key, seconds)
        return self._job(*reply) if reply else None

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self._run(_RELEASE, wait, *_pairs(jobs))

    def remove(self, jobs: Sequence[Parked]) -> None:
        self._run(_REMOVE, *_pairs(jobs))

    def keys(self, prefix: str) -> list[str]:
        start = b"[" + prefix.encode()
        return [key.decode() for key in self.client.zrangebylex(self._names, start, start + b"\xff")]

    def waiting(self) -> Iterator[Parked]:
        start = 0
        while page := self.client.zrange(self._due, start, start + _PAGE - 1):
            yield from self.look_up(page)
            start += _PAGE

    def count(self) -> int:
        return int(self.client.zcard(self._names))

    def peek(self, key: str) -> Parked | None:
        message = self.client.hget(self._messages, key)
        return next((replace(job, message=message) for job in self.look_up([key]) if message), None)

    def look_up(self, keys: Sequence[str | bytes]) -> list[Parked]:
        if not (names := [key.encode() if isinstance(key, str) else key for key in keys]):
            return []
        pipeline = self.client.pipeline().zmscore(self._due, names)
        pipeline.hmget(self._labels, names).hmget(self._abouts, names).zmscore(self._held, names)
        jobs = [
            (self._job(key, due, label, b"", about), held)
            for key, due, label, about, held in zip(names, *pipeline.execute(), strict=True)
            if label and due is not None
        ]
        return [replace(job, is_released=True) if job.guard and held is None else job for job, held in jobs]

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        for members in self._pages(self._terms, digits):
            yield self.look_up([member[DIGITS:] for member in members])

    def count_with_term(self, digits: str, most: int) -> int:
        return int(self.client.zlexcount(self._terms, f"[{digits}", f"({digits}~"))

    def rewrite(self, job: Parked) -> None:
        label = self.label_of(job, job.guard, job.environment)
        self._run(_REWRITE, job.key, job.token, self.about_of(job), label, job.message)

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        for keys in self._pages(self._names, "") if self.count() != self.client.hlen(self._abouts) else ():
            abouts = self.client.hmget(self._abouts, keys)
            yield [key.decode() for key, about in zip(keys, abouts, strict=True) if about is None]

    def sweep_index(self) -> Iterator[int]:
        """An earlier release removes a job, and leaves its terms."""
        keys = (key for key, _ in self.client.hscan_iter(self._abouts, count=_PAGE))
        while page := list(islice(keys, _PAGE)):
            self._run(_SWEEP, *page)
            yield len(page)

    def _pages(self, key: str, prefix: str) -> Iterator[list[bytes]]:
        """The members of a sorted set that start so."""
        start, end = b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"
        while page := self.client.zrangebylex(key, start, end, 0, _PAGE):
            yield page
            start = b"(" + page[-1]

    def count_held(self) -> int:
        return int(self.client.zcard(self._held))

    def label_of(self, job: Parked, guard: str | None = None, environment: str | None = None) -> str:
        name, bracket, key = job.why.partition("[")
        why = name + bracket + self.scope.keyring.seal(key)
        fields = {"v": PARKED_FORMAT, "id": job.task_id, "task": job.task_name, "why": why}
        if environment is None:
            environment, lane = self.scope.environment, self.scope.lane(job.lane)
        else:
            lane = job.lane
        more = {"lane": lane, "guard": guard, "since": job.since, "environment": environment}
        return job.token + json.dumps(fields | {name: value for name, value in more.items() if value})

    def about_of(self, job: Parked) -> str:
        return job.about.dump(self.scope.keyring) if job.about else ""

    def _job(
        self, key: bytes, due: bytes | float, label: bytes, message: bytes = b"", about: bytes = b""
    ) -> Parked:
        try:
            fields = dict(json.loads(label[32:]))
        except (ValueError, TypeError):  # a damaged label must not hold up the rest of its batch
            fields = {}
        return Parked(
            key=key.decode(),
            task_id=fields.get("id", ""),
            task_name=fields.get("task", ""),
            why=self.scope.keyring.open(fields.get("why", "")),
            lane=fields.get("lane", ""),
            message=message,
            due=float(due),
            since=fields.get("since"),
            guard=fields.get("guard", ""),
            environment=fields.get("environment", ""),
            about=About.load(about, self.scope.keyring) if about else None,
            token=label[:32].decode(errors="replace"),
        )

    def _run(self, script: str, *args: object) -> Any:
        return self._scripts[script](self.redis_keys, args)
