"""The one Lua script of the guards. It takes steps in order, on Redis's own clock, until one stops the job.

A held job is parked until its deadline, and listed in its guard's queue. To wake it is to make it due.
A guard that must act by the clock sets a timer, on which a dispatcher calls its `tick`.
"""

from collections.abc import Mapping

from celery_retrykit.stores.redis_parking_scripts import LUA_PARKING

# After the keys that all guards share come each step's own. The arguments are the steps in JSON, and any job's message.
_PRELUDE = """
local index, by_state, entries, known = unpack(KEYS, 10, 13)
local kinds = {}
-- Those of the step under way: its arguments, its keys, and its guard's operations.
local a, timers, data, queue, leases, op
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
  if not a.label then return {'refused', num(now)} end
  park(a.job, a.label, ARGV[2], a.wait, a.about)
  redis.call('ZADD', held, 0, a.job)
  redis.call('ZADD', queue, a.ticket, a.job)
  keep(queue, a.wait + 60)
  keep(data, a.wait + 60)
  return {'held', num(now)}
end
"""

_STEPS = """
local answers, at, is_stopped = {}, 14, false
for _, step in ipairs(cjson.decode(ARGV[1])) do
  a, timers, data, queue, leases = step, unpack(KEYS, at, at + 3)
  at = at + 4
  -- A breaker that was forced, or a result that was kept, by a process with no environment holds for all.
  if a.unnamed then
    local shared = redis.call('HMGET', KEYS[at], 'forced', 'result')
    if shared[1] or shared[2] then a.id, data, queue, leases = a.unnamed, unpack(KEYS, at, at + 2) end
    at = at + 3
  end
  op = {}
  -- Gives up what was reserved for the job. Any step that names it takes it out of the queue.
  function op.withdraw() end
  function op.renew() lease(a.holder, a.lease) end
  kinds[a.kind]()
  if not is_stopped then
    if a.job then redis.call('ZREM', queue, a.job) end
    local answer = op[a.op]() or {'ok'}
    answers[#answers + 1] = answer
    is_stopped = answer[1] ~= 'ok' and answer[1] ~= 'probe'
  elseif a.job and redis.call('ZSCORE', leases, a.job) then  -- this guard has woken the job, which will not come
    op.withdraw()
  end
end
return cjson.encode(answers)
"""


def source(kinds: Mapping[str, str]) -> str:
    """Each kind's Lua defines the functions of `op`, which return {word, detail, woken, change} or a start of that."""
    own = "".join(f"function kinds.{kind}()\n{lua}\nend\n" for kind, lua in kinds.items())
    return LUA_PARKING + _PRELUDE + own + _STEPS
