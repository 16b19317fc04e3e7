"""What the guards' Lua scripts share. Each decision is one call of one script, on Redis's own clock.

A held job is parked until its deadline, and listed in its guard's queue. To wake it is to make it due.
A guard that must act by the clock sets a timer, on which a dispatcher calls its `tick`.
"""

from dataclasses import dataclass
from typing import Any, Protocol

from celery_retrykit.capture import digest
from celery_retrykit.messages.envelope import MissingKey
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis_parking import RedisParking
from celery_retrykit.stores.redis_parking_scripts import LUA_PARKING
from celery_retrykit.stores.scope import Scope
from celery_retrykit.text import SEALED, explained

GUARD_FORMAT = 1

#: A running job renews its permits well within this many seconds; a dead one loses them after it.
LEASE = 8.0

#: What a script leaves out of its answer.
_OK: list[Any] = [b"ok", b"", [], []]

_PRELUDE = (
    LUA_PARKING
    + """
local timers, index, by_state, entries, known, data, queue, leases = unpack(KEYS, #KEYS - 10)
local a = {}
for i = 1, #ARGV, 2 do a[ARGV[i]] = ARGV[i + 1] end

-- A breaker that was forced, or a result that was kept, by a process with no environment holds for all.
if a.unnamed then
  local shared = redis.call('HMGET', KEYS[#KEYS - 2], 'forced', 'result')
  if shared[1] or shared[2] then
    a.id = a.unnamed
    data, queue, leases = unpack(KEYS, #KEYS - 2)
  end
end
local function get(field) return redis.call('HGET', data, field) end
local function put(...) redis.call('HSET', data, ...) end
local function keep(key, seconds)
  local ms = math.ceil(seconds * 1000)
  if redis.call('PTTL', key) < ms then redis.call('PEXPIRE', key, string.format('%.0f', ms)) end
end
local function queued() return redis.call('ZCARD', queue) end
local function queue_ttl() return math.max(redis.call('PTTL', queue) / 1000, 0) end
local function live_leases()
  redis.call('ZREMRANGEBYSCORE', leases, '-inf', num(now))
  return redis.call('ZCARD', leases)
end
local function lease(holder, seconds)
  redis.call('ZADD', leases, num(now + seconds), holder)
  keep(leases, seconds)
end
local function first_lease_end()
  return tonumber(redis.call('ZRANGE', leases, 0, 0, 'WITHSCORES')[2])
end
local function timer(at)
  if at and queued() > 0 then
    redis.call('ZADD', timers, num(at), a.id)
    keep(timers, math.max(queue_ttl(), 60))  -- a queue may have been restored with no expiry
  else
    redis.call('ZREM', timers, a.id)
  end
end
-- Makes up to `count` held jobs due, now or `at` that time, oldest first, and returns their keys.
local function wake(count, at)
  local woken = {}
  while #woken < count do
    local key = redis.call('ZPOPMIN', queue)[1]
    if not key then break end
    -- The job may have been cancelled since, or be parked for another reason.
    if redis.call('ZSCORE', due, key) and string.find(redis.call('HGET', labels, key) or '', a.id, 1, true) then
      woken[#woken + 1] = key
      redis.call('ZREM', held, key)
      wait_until(key, at or now - 0.01 + #woken / 1000000)
    end
  end
  return woken
end
-- Refuses the job. It is held if it came with its message, which it sends only once it has been refused.
local function refuse()
  if not a.message then return {'refused', num(now)} end
  park(a.job, a.label, a.message, a.wait, a.about)
  redis.call('ZADD', held, 0, a.job)
  redis.call('ZADD', queue, a.ticket, a.job)
  keep(queue, a.wait + 60)
  keep(data, a.wait + 60)
  return {'held', num(now)}
end
if a.job then redis.call('ZREM', queue, a.job) end
local op = {}
-- Takes the job out of the queue, as any call that names it does.
function op.withdraw() end
function op.renew()
  lease(a.holder, a.lease)
end
"""
)


@dataclass(frozen=True, slots=True)
class Hold:
    """How to keep a job that a guard refuses."""

    parked: Parked
    #: The seconds until its deadline.
    wait: float
    #: Its place in the queue: the time at which it was first refused.
    ticket: float


@dataclass(frozen=True, slots=True)
class Answer:
    #: "ok", "refused" or "held"; for idempotency, also "done".
    word: str
    #: The time, for a refusal. Otherwise the guard's own.
    detail: bytes = b""
    #: The keys of the parked jobs that this step woke.
    woken: tuple[str, ...] = ()
    #: A breaker's old and new state, if this step changed it.
    change: tuple[str, str] | None = None


def guard_id(kind: str, name: str, key: str | None, suffix: str = "") -> str:
    """`suffix` is the environment's."""
    return f"{kind}:{digest(name) if key is None else digest(name, key)}{suffix}"


class GuardState(Protocol):
    """Where one kind of guard keeps its state: in Redis, or in this process."""

    scope: Scope

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer: ...


class Script:
    """A guard's state in Redis. `lua` defines the functions of `op`, which return {word, detail, woken, change}."""

    def __init__(self, lua: str, parking: RedisParking, prefix: str, timers: str) -> None:
        self.client, self.parking, self.scope = parking.client, parking, parking.scope
        self.prefix = f"{prefix}:guard:{GUARD_FORMAT}"
        self.timers, self.index = f"{self.prefix}:{timers}", f"{self.prefix}:breakers"
        self.by_state, self.entries = f"{self.index}:by-state", f"{self.index}:entries"
        self.known = f"{self.index}:keys"
        self._script = self.client.register_script(f"{_PRELUDE}{lua}\nreturn op[a.op]()")

    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer:
        if hold:
            arguments |= {"label": self.parking.label_of(hold.parked, id_), "message": hold.parked.message}
            arguments |= {
                "about": self.parking.about_of(hold.parked),
                "wait": hold.wait,
                "ticket": hold.ticket,
            }
        keyring, unnamed = self.scope.keyring, id_.removesuffix(self.scope.suffix)
        if keyring:
            key, result = arguments.get("key"), arguments.get("result")
            arguments |= {
                "key": key and keyring.seal(key, True),
                "result": result and keyring.seal(result.decode()),
            }
        pairs = {
            "unnamed": unnamed if unnamed != id_ and op != "tick" else None,
            "op": op,
            "id": id_,
            "lease": LEASE,
            **arguments,
        }
        shared = [self.timers, self.index, self.by_state, self.entries, self.known]
        keys = [*self.parking.redis_keys, *shared, *self.keys_of(id_), *self.keys_of(unnamed)]
        reply = self._script(keys, [part for pair in pairs.items() if pair[1] is not None for part in pair])
        given: list[Any] = reply or []
        word, detail, woken, change = given + _OK[len(given) :]
        if word == b"done" and (detail := keyring.open(detail.decode()).encode()).startswith(SEALED.encode()):
            raise MissingKey(f"The result of the first job is {explained(detail.decode())[1:-1]}.")
        states = (change[0].decode(), change[1].decode()) if change else None
        return Answer(word.decode(), detail, tuple(key.decode() for key in woken), states)

    def keys_of(self, id_: str) -> list[str]:
        """Its hash, its queue and its leases."""
        return [f"{self.prefix}:{id_}{suffix}" for suffix in ("", ":queue", ":leases")]
