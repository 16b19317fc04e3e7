"""The one Lua script of the guards. It takes steps in order, on Redis's own clock, until one stops the job.

A job that a guard holds is parked until its deadline, under the guard's id. To wake it is to make it due.
A guard that must act by the clock sets a timer, on which a dispatcher calls its `tick`.
"""

from collections.abc import Mapping

from celery_retrykit.stores.redis.parking_scripts import LUA_PARKING, PARKING_KEYS

# After the keys that all guards share come each step's own, and last the receipt of any hold.
# The arguments are the steps in JSON, and any job's message.
_PRELUDE = (
    f"local next_key = {len(PARKING_KEYS) + 1}"
    + """
local function take_keys(count)
  next_key = next_key + count
  return unpack(KEYS, next_key - count, next_key - 1)
end
local timers, index, by_state, entries, known = take_keys(5)
local kinds = {}
-- Those of the step under way: its arguments, its keys, and its guard's operations.
local a, data, leases, op
local function get(field) return redis.call('HGET', data, field) end
local function put(...) redis.call('HSET', data, ...) end
local function keep(key, seconds)
  local ms = math.ceil(seconds * 1000)
  if redis.call('PTTL', key) < ms then redis.call('PEXPIRE', key, string.format('%.0f', ms)) end
end
-- The place and the key of the first job that this guard holds, or of a later one.
local function held_job(skip)
  local entry = redis.call('ZRANGEBYLEX', holds, '[' .. a.id .. ' ', '(' .. a.id .. '!', 'LIMIT', skip or 0, 1)[1]
  if entry then return tonumber(string.sub(entry, #a.id + 2, #a.id + 20)), string.sub(entry, #a.id + 21) end
end
local function has_held() return held_job() ~= nil end
-- Whether no held job stands before the one that asks.
local function is_first()
  local first = held_job()
  return not first or (a.place and tonumber(a.place) <= first)
end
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
-- A reservation is a lease under a woken job's key. This returns when it would have ended, if the job had one.
local function take_reservation()
  local key = a.woken_as or a.job
  local ends = key and tonumber(redis.call('ZSCORE', leases, key))
  if ends then redis.call('ZREM', leases, key) end
  return ends and ends > now and ends or nil
end
local function timer(at)
  if at and has_held() then
    redis.call('ZADD', timers, num(at), a.id)
    keep(timers, at - now + 3600)
  else
    redis.call('ZREM', timers, a.id)
  end
end
-- Makes up to `count` held jobs due, now or `at` that time, oldest first, and returns their keys.
local function wake(count, at)
  local woken, skip = {}, 0
  while #woken < count do
    local _, key = held_job(skip)
    if not key then break end
    if wake_at(key, at or now - 0.01 + #woken / 1000000) then woken[#woken + 1] = key else skip = skip + 1 end
  end
  return woken
end
-- Refuses the job. It is held if it came with its message, which it sends only once it has been refused.
local function refuse()
  if not a.label then return {'refused', num(now)} end
  park(a.job, a.label, ARGV[2], a.wait, a.about, a.id, a.place)
  redis.call('SET', KEYS[#KEYS], 'parked', 'EX', a.receipt_ttl)
  keep(data, a.wait + 60)
  return {'held', num(now)}
end
"""
)

_STEPS = """
-- What each kind can do, unless it has a way of its own.
local common = {}
function common.renew() lease(a.holder, a.lease) end
-- A woken job will not come, so another can have what was reserved for it.
function common.give_back()
  take_reservation()
  return op.tick()
end
-- A woken job no longer has this guard. The others may not either, so each such job wakes ten more to see.
function common.dismiss()
  take_reservation()
  return {'ok', '', wake(10)}
end
-- Only a job knows its policy, so the first one is woken to say whether the limit has changed.
function common.recheck()
  wake(1)
  op.tick()
end
function common.recheck_soon()
  redis.call('ZADD', timers, 'NX', num(now + a.seconds), a.id)
  keep(timers, 3600)
end

local answers = {}
for _, step in ipairs(cjson.decode(ARGV[1])) do
  a, op = step, setmetatable({}, {__index = common})
  data, leases = take_keys(2)
  -- A breaker that was forced, or a result that was kept, by a process with no environment holds for all.
  if a.unnamed then
    local shared_data, shared_leases = take_keys(2)
    local shared = redis.call('HMGET', shared_data, 'forced', 'result')
    if shared[1] or shared[2] then a.id, data, leases = a.unnamed, shared_data, shared_leases end
  end
  kinds[a.kind]()
  -- This hold has been made already, or was called off while its command was on the way.
  if a.label and redis.call('EXISTS', KEYS[#KEYS]) == 1 then return cjson.encode({{'held', num(now)}}) end
  local answer = op[a.op]() or {'ok'}
  answers[#answers + 1] = answer
  if answer[1] ~= 'ok' and answer[1] ~= 'probe' then break end
end
return cjson.encode(answers)
"""


def source(kinds: Mapping[str, str]) -> str:
    """Each kind's Lua defines the functions of `op`, which return {word, detail, woken, change} or a start of that."""
    own = "".join(f"function kinds.{kind}()\n{lua}\nend\n" for kind, lua in kinds.items())
    return LUA_PARKING + _PRELUDE + own + _STEPS
