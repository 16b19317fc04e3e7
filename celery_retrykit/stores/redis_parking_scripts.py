"""The keys of the parked jobs in Redis, and the Lua that changes them."""

from celery_retrykit.stores.redis_client import LUA_NOW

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
PARK = LUA_PARKING + "park(unpack(ARGV))"
REWRITE = (
    LUA_PARKING
    + """
local key, token, about, label, message = unpack(ARGV)
if not current(key, token) then return end
if message ~= '' then redis.call('HSET', messages, key, message) end
redis.call('HSET', labels, key, label)
describe(key, about)
"""
)
SWEEP = (
    LUA_PARKING
    + "for _, key in ipairs(ARGV) do if not redis.call('ZSCORE', names, key) then describe(key) end end"
)
LEASE = (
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
local function longest_due(set, most)
  local found = redis.call('ZRANGEBYSCORE', set, '-inf', num(now), 'WITHSCORES', 'LIMIT', 0, most)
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

longest_due(leased, 10000)  -- past those of other environments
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
longest_due(due, limit - #jobs)
if #jobs > 0 then return jobs end
local soonest = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
local rest = (soonest or now + 60) - now
return num(rest > 0 and rest or 60)  -- one that is due already is another environment's
"""
)
CLAIM = (
    LUA_PARKING
    + """
local score, lease = redis.call('ZSCORE', due, ARGV[1]), redis.call('ZSCORE', leased, ARGV[1])
if lease and tonumber(lease) <= now then score = lease end
return score and take(ARGV[1], score, ARGV[2])
"""
)
RELEASE = (
    LUA_PARKING
    + """
for i = 2, #ARGV, 2 do
  if current(ARGV[i], ARGV[i + 1]) and redis.call('ZREM', leased, ARGV[i]) == 1 then
    wait_until(ARGV[i], now + ARGV[1])
  end
end
"""
)
REMOVE = (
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
