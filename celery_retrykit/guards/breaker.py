"""The circuit breaker: closed, open or half-open, by the failure rate of its latest calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from celery_retrykit.guards.script import Script

_PAGE = 200


@dataclass(frozen=True)
class BreakerStatus:
    name: str
    key: str | None
    #: "closed", "open" or "half_open".
    state: str
    #: Opened by a person, and so until a person closes it.
    forced: bool
    #: Of the latest calls, which number `calls`.
    failure_rate: float
    calls: int
    held: int
    since: datetime | None
    id: str


class Breaker(Script):
    kind = "breaker"
    lua = """
local state, change = get('state') or 'closed', {}
-- A call counts only in the state that admitted it, which `since` stands for.
local function epoch() return get('since') or '0' end
local function remember(seconds)
  if a.name then put('name', a.name) end
  if a.key then put('key', a.key) end
  if a.probes then put('probes', a.probes) end
  keep(data, seconds or math.max(3600, 10 * a.open_for))
end
local function list()
  redis.call('ZREMRANGEBYSCORE', index, '-inf', num(now))
  local ttl = redis.call('PTTL', data) / 1000
  redis.call('ZADD', index, num(now + ttl), a.id)
  keep(index, ttl)
end
local function become(new)
  if new ~= state then change = {state, new} end
  state = new
  put('state', new, 'since', num(math.max(now, epoch() + 0.000002)), 'probed', '', 'released', 0)
  if new == 'closed' then put('window', '') end
  if new == 'open' and a.open_for then put('until', num(now + a.open_for)) end
  redis.call('DEL', leases)
end
local function is_shut() return state == 'open' and (get('forced') or now < tonumber(get('until'))) end
local function free_probes()
  return tonumber(get('probes') or 1) - #(get('probed') or '') - live_leases()
end
local function fails(calls)
  local _, failures = string.gsub(calls, '1', '')
  return failures / #calls >= tonumber(a.failure_rate)
end
local function set_timer(after)
  if is_shut() then timer(not get('forced') and tonumber(get('until'))) else timer(now + after) end
end

function op.admit()
  if state == 'open' and not is_shut() then become('half_open') end
  if state == 'closed' then return {'ok', epoch()} end
  remember()
  if state == 'half_open' and free_probes() > 0 then
    lease(a.holder, a.lease)
    return {'probe', epoch(), {}, change}
  end
  local answer = refuse()
  list()
  if is_shut() or not redis.call('ZSCORE', timers, a.id) then set_timer(1) end
  return {answer[1], answer[2], {}, change}
end

function op.report()
  redis.call('ZREM', leases, a.holder)
  if a.epoch == epoch() and a.outcome then
    if state == 'closed' then
      local window = string.sub((get('window') or '') .. a.outcome, -a.window)
      put('window', window)
      if #window >= tonumber(a.min_calls) and fails(window) then become('open') end
    elseif state == 'half_open' then
      local probed = get('probed') .. a.outcome
      put('probed', probed)
      if #probed >= tonumber(a.probes) then become(fails(probed) and 'open' or 'closed') end
    end
    remember()
    if a.outcome == '1' or #change > 0 then list() end
  end
  if #change > 0 or state == 'half_open' then set_timer(0) end
  local shut_for = is_shut() and (get('forced') and 1e9 or get('until') - now) or 0
  return {'ok', num(shut_for), {}, change}
end

function op.renew()
  redis.call('ZADD', leases, 'XX', num(now + a.lease), a.holder)
  keep(leases, a.lease)
end

function op.tick()
  if state == 'closed' then
    -- Ten jobs at first, and then as many again in each second as in all those before it.
    local released = tonumber(get('released') or 0)
    local ramp = math.max(now - epoch(), 0)
    local count = math.min(math.floor(10 * 2 ^ math.min(ramp, 30)) - released, 1000, 10 + released)
    local woken = wake(count)
    put('released', released + #woken)
    keep(data, 3600)
    set_timer(0.2)
  else
    if not is_shut() then wake(free_probes()) end
    set_timer(2)  -- in case the woken jobs never come, or a probe dies
  end
end

function op.force()
  become(a.state)
  redis.call('HDEL', data, 'forced')
  if state == 'open' then put('forced', 1) else redis.call('PEXPIRE', data, 1000) end
  remember(math.max(state == 'open' and 30 * 86400 or 3600, queue_ttl()))
  list()
  set_timer(0)
  return {'ok', '', {}, change}
end
"""

    def statuses(self) -> Iterator[BreakerStatus]:
        """The breakers that have had a failure or been forced, and have not been forgotten yet."""
        start = 0
        while ids := [id_.decode() for id_ in self.client.zrevrange(self.index, start, start + _PAGE - 1)]:
            pipeline = self.client.pipeline(transaction=False)
            for id_ in ids:
                data, queue, _ = self.keys_of(id_)
                pipeline.hgetall(data).zcard(queue)
            replies = pipeline.execute()
            for id_, fields, held in zip(ids, replies[::2], replies[1::2], strict=True):
                if fields:
                    yield _status(
                        id_, {name.decode(): value.decode() for name, value in fields.items()}, held
                    )
            start += _PAGE


def _status(id_: str, fields: dict[str, str], held: int) -> BreakerStatus:
    window = fields.get("window", "")
    return BreakerStatus(
        name=fields.get("name", ""),
        key=fields.get("key"),
        state=fields.get("state", "closed"),
        forced="forced" in fields,
        failure_rate=window.count("1") / max(len(window), 1),
        calls=len(window),
        held=held,
        since=datetime.fromtimestamp(float(fields["since"]), UTC) if "since" in fields else None,
        id=id_,
    )
