"""The keys of the parked jobs in Redis, and the Lua that changes them."""

from celery_retrykit.stores.redis.client import LUA_NOW

#: By its name in Lua, each key of the store, without the prefix.
PARKING_KEYS = {
    # Sorted sets of the jobs' keys: by due time, by the end of a lease, and by name.
    "due": "parked:due",
    "leased": "parked:leased",
    "names": "parked:keys",
    # Hashes by the job's key. A label is the job's token (32 characters), and then JSON.
    "labels": "parked:labels",
    "messages": "parked:messages",
    "abouts": "parked:about",
    # Sorted sets that are read by name. An entry is a lane and a due time; a holder and a place; or a term's digits.
    # Each ends with the job's key.
    "lanes": "parked:by-lane",
    "holds": "parked:by-holder",
    "terms": "parked:terms",
    # A hash from a held job's key to its entry in `holds`.
    "hold_of": "parked:holds",
}
#: The characters of a time in an entry.
TIME_WIDTH = 19

LUA_PARKING = (
    LUA_NOW
    + f"local {', '.join(PARKING_KEYS)} = unpack(KEYS, 1, {len(PARKING_KEYS)})"
    + r"""
local function seconds(text) return text == 'inf' and math.huge or tonumber(text) end
local function sortable(at) return string.format('%019.6f', math.max(at, 0)) end
local function lane_entry(key, at, label)
  local lane = string.match(label or redis.call('HGET', labels, key) or '', '"lane": "(%x+)"')
  return lane and at ~= 'inf' and lane .. sortable(tonumber(at)) .. key or nil
end
local function stop_waiting(key)
  local at = redis.call('ZSCORE', due, key)
  local old = at and lane_entry(key, at)
  if old then redis.call('ZREM', lanes, old) end
  if at then redis.call('ZREM', due, key) end
end
local function wait_until(key, at)
  stop_waiting(key)
  redis.call('ZADD', due, num(at), key)
  local new = lane_entry(key, num(at))
  if new then redis.call('ZADD', lanes, 0, new) end
end
local function end_hold(key)
  local entry = redis.call('HGET', hold_of, key)
  if entry then
    redis.call('ZREM', holds, entry)
    redis.call('HDEL', hold_of, key)
  end
end
local function hold(key, holder, place)
  local entry = holder .. ' ' .. sortable(tonumber(place)) .. key
  redis.call('ZADD', holds, 0, entry)
  redis.call('HSET', hold_of, key, entry)
end
-- Makes a held job due. It leaves one alone that is leased, since that may be on its way out.
local function wake_at(key, at)
  if not (redis.call('ZSCORE', due, key) and redis.call('HGET', hold_of, key)) then return false end
  end_hold(key)
  wait_until(key, at)
  return true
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
-- A server without this command would take a job, and never give it back.
local function check_server()
  local problem = redis.pcall('ZMSCORE', due, '').err
  if problem then error('Parking needs Redis 6.2 or later, with ZMSCORE: ' .. problem, 0) end
end
local function park(key, label, message, wait, about, holder, place)
  check_server()
  redis.call('HSET', messages, key, message)  -- the first write, so that a full Redis refuses the whole script
  stop_waiting(key)
  end_hold(key)
  redis.call('HSET', labels, key, label)
  describe(key, about)
  redis.call('ZADD', names, 0, key)
  redis.call('ZREM', leased, key)
  wait_until(key, now + seconds(wait))
  if holder and holder ~= '' then hold(key, holder, place) end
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
local function take(chosen, lease)
  local keys, entries, leases, ends = {}, {}, {}, num(now + lease)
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
PARK = LUA_PARKING + "for i = 1, #ARGV, 7 do park(unpack(ARGV, i, i + 6)) end"
CHECK = LUA_PARKING + "check_server()"
# Redis can evict any one of the keys.
INTACT = (
    LUA_PARKING
    + """
local found = {}
for _, key in ipairs(ARGV) do
  local at = redis.call('ZSCORE', due, key)
  local is_listed = (at or redis.call('ZSCORE', leased, key)) and redis.call('ZSCORE', names, key)
  local is_stored = is_listed and redis.call('HEXISTS', labels, key) + redis.call('HEXISTS', messages, key) == 2
  local entry = at == 'inf' and (redis.call('HGET', hold_of, key) or '')
  if is_stored and (not entry or redis.call('ZSCORE', holds, entry)) then found[#found + 1] = key end
end
return found
"""
)
WAKE = LUA_PARKING + "for i = 1, #ARGV, 2 do wake_at(ARGV[i], now + ARGV[i + 1]) end"
# The set leads from one holder straight to the next.
HOLDERS = (
    LUA_PARKING
    + """
local from, last, found = ARGV[1], ARGV[2], {}
while #found < 200 do
  local entry = redis.call('ZRANGEBYLEX', holds, from, last, 'LIMIT', 0, 1)[1]
  if not entry then break end
  found[#found + 1] = string.match(entry, '^[^ ]*')
  from = '[' .. found[#found] .. '!'
end
return found
"""
)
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
LEASE = (
    _IN_BULK
    + """
local limit, lease, room, environment = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3]), ARGV[4]
local chosen, count, is_full = {}, 0, false
local function offer(key, at, label, entry)
  local _, start = string.find(label, '"environment": "', 1, true)
  if start and string.match(label, '^[^"]*', start + 1) ~= environment then return end
  room = room - redis.call('HSTRLEN', messages, key)
  if room >= 0 or count == 0 then
    chosen[#chosen + 1], count = {key, at, label, entry}, count + 1
  end
  is_full = room <= 0 or count == limit
end
local function longest_due(set, most)
  local found = is_full and {} or redis.call('ZRANGEBYSCORE', set, '-inf', num(now), 'WITHSCORES', 'LIMIT', 0, most)
  for i = 1, #found, 2 do
    if is_full then break end
    local label = redis.call('HGET', labels, found[i]) or ''
    offer(found[i], found[i + 1], label, set == due and lane_entry(found[i], found[i + 1], label) or nil)
  end
end
local function first_in(lane, most)
  local last = '(' .. lane .. sortable(now) .. '~'
  local entries, keys = redis.call('ZRANGEBYLEX', lanes, '[' .. lane, last, 'LIMIT', 0, most), {}
  for i, entry in ipairs(entries) do keys[i] = string.sub(entry, 28) end
  for i, label in ipairs(for_all('HMGET', labels, keys)) do
    if is_full then break end
    offer(keys[i], string.sub(entries[i], 9, 27), label or '', entries[i])
  end
end
-- The lanes that have a due job. The set leads from one lane straight to the next.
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
take(chosen, lease)
chosen = {}
longest_due(due, limit - count)
take(chosen, lease)
if #jobs > 0 then return jobs end
local rest = seconds(redis.call('ZRANGE', due, 0, 0, 'WITHSCORES')[2] or 'inf') - now
return num(rest > 0 and math.min(rest, 60) or 60)  -- one that is due already is another environment's
"""
)
CLAIM = (
    _IN_BULK
    + """
local key, label = ARGV[1], redis.call('HGET', labels, ARGV[1]) or ''
local at, lease = redis.call('ZSCORE', due, key), redis.call('ZSCORE', leased, key)
local entry = at and lane_entry(key, at, label) or nil
if lease and tonumber(lease) <= now then at = lease end
if at then take({{key, at, label, entry}}, ARGV[2]) end
return jobs[1]
"""
)
RELEASE = (
    LUA_PARKING
    + """
for i = 2, #ARGV, 2 do
  if current(ARGV[i], ARGV[i + 1]) and redis.call('ZREM', leased, ARGV[i]) == 1 then
    wait_until(ARGV[i], now + seconds(ARGV[1]))
  end
end
"""
)
REMOVE = (
    _IN_BULK
    + """
local given, keys, entries, members, held = {}, {}, {}, {}, {}
for i = 1, #ARGV / 2 do given[i] = ARGV[2 * i - 1] end
local times = for_all('ZMSCORE', due, given)
for i, label in ipairs(for_all('HMGET', labels, given)) do
  if label and string.sub(label, 1, 32) == ARGV[2 * i] then
    keys[#keys + 1] = given[i]
    entries[#entries + 1] = times[i] and lane_entry(given[i], times[i], label) or nil
  end
end
for i, about in ipairs(for_all('HMGET', abouts, keys)) do
  each_term(keys[i], about, function(member) members[#members + 1] = member end)
end
for _, entry in ipairs(for_all('HMGET', hold_of, keys)) do held[#held + 1] = entry or nil end
for_all('ZREM', lanes, entries)
for_all('ZREM', terms, members)
for_all('ZREM', holds, held)
for _, set in ipairs({due, leased, names}) do for_all('ZREM', set, keys) end
for _, hash in ipairs({abouts, labels, messages, hold_of}) do for_all('HDEL', hash, keys) end
"""
)
