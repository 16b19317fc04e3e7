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
local function entry(key, at, label)
  local lane = string.match(label or redis.call('HGET', labels, key) or '', '"lane": "(%x+)"')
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
local function current(key, token)
  return string.sub(redis.call('HGET', labels, key) or '', 1, 32) == token
end
"""
)
# A command for many jobs takes a fraction of the time that one for each does.
_IN_BULK = (
    LUA_PARKING
    + """
local function for_all(command, key, arguments)
  local replies = {}
  for first = 1, #arguments, 1000 do  -- Lua unpacks no more than 8,000 values
    local reply = redis.call(command, key, unpack(arguments, first, math.min(first + 999, #arguments)))
    if type(reply) == 'table' then
      for i = 1, #reply do replies[first + i - 1] = reply[i] end
    end
  end
  return replies
end
local jobs = {}
-- Each is {key, due time, label, any entry in `lanes`}. It joins `jobs` as one text, which is quick to read.
local function take(chosen, seconds)
  local keys, entries, leases, ends = {}, {}, {}, num(now + seconds)
  for i, job in ipairs(chosen) do
    keys[i], leases[2 * i - 1], leases[2 * i] = job[1], ends, job[1]
    entries[#entries + 1] = job[4]
  end
  for_all('ZREM', due, keys)  -- after a removal, a full Redis lets the script go on
  for_all('ZREM', lanes, entries)
  for_all('ZADD', leased, leases)
  for i, message in ipairs(for_all('HMGET', messages, keys)) do
    local key, at, label = unpack(chosen[i])
    jobs[#jobs + 1] = at .. ' ' .. #key .. ' ' .. #label .. ' ' .. key .. label .. (message or '')
  end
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
    _IN_BULK
    + """
local limit, seconds, room = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local chosen, count, is_full = {}, 0, false
local function offer(key, at, label, hint)
  local _, start = string.find(label, '"environment": "', 1, true)
  if start and string.match(label, '^[^"]*', start + 1) ~= ARGV[4] then return end
  room = room - redis.call('HSTRLEN', messages, key)
  if room >= 0 or count == 0 then
    chosen[#chosen + 1], count = {key, at, label, hint}, count + 1
  end
  is_full = room <= 0 or count == limit
end
local function longest_due(set, most)
  local found = is_full and {} or redis.call('ZRANGEBYSCORE', set, '-inf', num(now), 'WITHSCORES', 'LIMIT', 0, most)
  for i = 1, #found, 2 do
    if is_full then break end
    local label = redis.call('HGET', labels, found[i]) or ''
    offer(found[i], found[i + 1], label, set == due and entry(found[i], found[i + 1], label) or nil)
  end
end
local function first_in(lane, most)
  local last = '(' .. lane .. string.format('%019.6f', now) .. '~'
  local hints, keys, stale = redis.call('ZRANGEBYLEX', lanes, '[' .. lane, last, 'LIMIT', 0, most), {}, {}
  for i, hint in ipairs(hints) do keys[i] = string.sub(hint, 28) end
  local times, found, own = for_all('ZMSCORE', due, keys), for_all('HMGET', labels, keys), '"lane": "' .. lane
  for i, hint in ipairs(hints) do
    local is_true = times[i] and math.max(tonumber(times[i]), 0) == tonumber(string.sub(hint, 9, 27))
    if not (is_true and string.find(found[i] or '', own, 1, true)) then
      stale[#stale + 1] = hint
    elseif not is_full then
      offer(keys[i], times[i], found[i], hint)
    end
  end
  for_all('ZREM', lanes, stale)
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
  first_in(turns[(first + turn) % #turns + 1], share)
end
take(chosen, seconds)
chosen = {}
longest_due(due, limit - count)
take(chosen, seconds)
if #jobs > 0 then return jobs end
local soonest = redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2]
local rest = (soonest or now + 60) - now
return num(rest > 0 and rest or 60)  -- one that is due already is another environment's
"""
)
CLAIM = (
    _IN_BULK
    + """
local key, label = ARGV[1], redis.call('HGET', labels, ARGV[1]) or ''
local at, lease = redis.call('ZSCORE', due, key), redis.call('ZSCORE', leased, key)
local hint = at and entry(key, at, label) or nil
if lease and tonumber(lease) <= now then at = lease end
if at then take({{key, at, label, hint}}, ARGV[2]) end
return jobs[1]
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
    _IN_BULK
    + """
local given, keys, entries, members = {}, {}, {}, {}
for i = 1, #ARGV / 2 do given[i] = ARGV[2 * i - 1] end
local times = for_all('ZMSCORE', due, given)
for i, label in ipairs(for_all('HMGET', labels, given)) do
  if label and string.sub(label, 1, 32) == ARGV[2 * i] then
    keys[#keys + 1] = given[i]
    entries[#entries + 1] = times[i] and entry(given[i], times[i], label) or nil
  end
end
for i, about in ipairs(for_all('HMGET', abouts, keys)) do
  each_term(keys[i], about, function(member) members[#members + 1] = member end)
end
for_all('ZREM', lanes, entries)
for_all('ZREM', terms, members)
for _, set in ipairs({due, leased, names, held}) do for_all('ZREM', set, keys) end
for _, hash in ipairs({abouts, labels, messages}) do for_all('HDEL', hash, keys) end
"""
)
