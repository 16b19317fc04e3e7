"""The circuit breaker: closed, open or half-open, by the failure rate of its latest calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from celery_retrykit.guards.guard import AttemptEnd, Guard
from celery_retrykit.guards.local import LocalState
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.log import logger
from celery_retrykit.policy.guards import BreakerSpec
from celery_retrykit.policy.listeners import BreakerChange
from celery_retrykit.policy.outcomes import BreakerOpen

_LUA = """
local state, change = get('state') or 'closed', {}
-- A call counts only in the state that admitted it, which `since` stands for.
local function epoch() return get('since') or '0' end
local function remember(seconds)
  if a.name then put('name', a.name) end
  if a.key then put('key', a.key) end
  if a.probes then put('probes', a.probes) end
  keep(data, seconds or math.max(3600, 10 * a.open_for))
end
-- `index` has the breakers by expiry. `by_state` has them as "state, name, id", and `entries` leads from id to that.
local function file(id, entry)
  local old = redis.call('HGET', entries, id)
  if old then redis.call('ZREM', by_state, old) end
  if entry then
    redis.call('ZADD', by_state, 0, entry)
    redis.call('HSET', entries, id, entry)
  else
    redis.call('HDEL', entries, id)
    redis.call('ZREM', index, id)
  end
end
local function forget_expired(most)
  local expired = redis.call('ZRANGEBYSCORE', index, '-inf', num(now), 'LIMIT', 0, most)
  for _, id in ipairs(expired) do file(id) end
  return #expired == most
end
local function list()
  forget_expired(10)
  local ttl = redis.call('PTTL', data) / 1000
  if ttl == -0.001 then ttl = 3600 end  -- restored with no expiry
  if ttl < 0 then return file(a.id) end
  redis.call('ZADD', index, num(now + ttl), a.id)
  file(a.id, state .. '\\n' .. (get('name') or '') .. '\\n' .. a.id)
  for _, key in ipairs({index, by_state, entries}) do keep(key, ttl) end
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
    if #change > 0 then list() end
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
    if a.key and not get('known') then  -- for a person who is to choose one
      put('known', 1)
      redis.call('ZADD', known, num(now), a.name .. '\\n' .. a.key)
      redis.call('ZREMRANGEBYRANK', known, 0, -2001)
      keep(known, 30 * 86400)
    end
    remember()
    if a.outcome == '1' or #change > 0 then list() end
  end
  local woken = {}
  if state == 'closed' and a.outcome == '0' and has_held() then
    -- Each success earns the release of more. The first ones are sent by this worker, with no wait for a dispatcher.
    woken = wake(#change > 0 and 10 or 4)
    redis.call('HINCRBY', data, 'released', #woken)
  end
  if #change > 0 or state == 'half_open' then set_timer(0) end
  local shut_for = is_shut() and (get('forced') and 1e9 or get('until') - now) or 0
  return {'ok', num(shut_for), #change > 0 and woken or {}, change}
end

function op.renew()
  redis.call('ZADD', leases, 'XX', num(now + a.lease), a.holder)
  keep(leases, a.lease)
end

function op.tick()
  if state == 'closed' then
    -- Whatever they report: ten jobs at first, and then as many again in each second as in all those before it.
    local released = tonumber(get('released') or 0)
    local ramp = math.max(now - epoch(), 0)
    local count = math.min(math.floor(10 * 2 ^ math.min(ramp, 30)) - released, 1000, 10 + released)
    local woken = wake(count)
    put('released', released + #woken)
    keep(data, 3600)
    set_timer(0.2)
  else
    local woken = is_shut() and {} or wake(free_probes())
    set_timer(2)  -- in case the woken jobs never come, or a probe dies
    return {'ok', '', woken}
  end
end

-- It has no limit to follow, and holds its jobs for as long as it is open.
op.recheck = op.tick
op.list = list

function op.forget()
  return {forget_expired(500) and 'more' or 'ok'}
end

function op.force()
  if a.seen and a.seen ~= (get('forced') and 'forced' or state) then return {'changed'} end
  become(a.state)
  redis.call('HDEL', data, 'forced')
  if state == 'open' then put('forced', 1, 'by', a.by or '') else redis.call('PEXPIRE', data, 1000) end
  remember(state == 'open' and 30 * 86400 or 3600)
  list()
  set_timer(0)
  return {'ok', '', {}, change}
end
"""


@dataclass
class _Circuit:
    state: str = "closed"
    epoch: int = 0
    until: float = 0.0
    calls: str = ""
    probing: set[str] = field(default_factory=set)

    def become(self, state: str, until: float = 0.0) -> tuple[str, str] | None:
        change = (self.state, state) if state != self.state else None
        self.state, self.epoch, self.until, self.calls, self.probing = state, self.epoch + 1, until, "", set()
        return change


class LocalBreaker(LocalState[_Circuit]):
    blank = _Circuit

    def admit(self, circuit: _Circuit, holder: str, probes: int, **_: Any) -> Answer:
        change = (
            circuit.become("half_open") if circuit.state == "open" and self.clock() >= circuit.until else None
        )
        word = "ok" if circuit.state == "closed" else "refused"
        if circuit.state == "half_open" and len(circuit.calls) + len(circuit.probing) < probes:
            circuit.probing.add(holder)
            word = "probe"
        return Answer(word, b"%d" % circuit.epoch, change=change)

    def report(
        self, circuit: _Circuit, holder: str, epoch: bytes, outcome: str | None, **spec: Any
    ) -> Answer:
        circuit.probing.discard(holder)
        change, closed = None, circuit.state == "closed"
        if outcome and int(epoch) == circuit.epoch:
            circuit.calls = (circuit.calls + outcome)[-spec["window" if closed else "probes"] :]
            if len(circuit.calls) >= spec["min_calls" if closed else "probes"]:
                if circuit.calls.count("1") / len(circuit.calls) >= spec["failure_rate"]:
                    change = circuit.become("open", self.clock() + spec["open_for"])
                elif not closed:
                    change = circuit.become("closed")
        return Answer("ok", b"%f" % max(circuit.until - self.clock(), 0), change=change)

    def force(self, circuit: _Circuit, state: str, **_: Any) -> Answer:
        return Answer("ok", change=circuit.become(state, math.inf if state == "open" else 0))


class Breaker(Guard[BreakerSpec]):
    kind, lua, local_state = "breaker", _LUA, LocalBreaker
    fails_open = True

    #: Stands for the state that admitted the attempt.
    _epoch: bytes | None = None
    #: The seconds for which the breaker stays open, as of the last attempt's end.
    _shut_for = 0.0

    def parameters(self) -> dict[str, Any]:
        given = {name: getattr(self.spec, name) for name in ("failure_rate", "window", "open_for", "probes")}
        return given | {"name": self.name, "key": self.shown_key, "min_calls": self.spec.calls_needed}

    def admitted(self, answer: Answer) -> None:
        self._epoch = answer.detail
        if answer.word == "probe":
            self.start_renewing()

    def leave(self, end: AttemptEnd) -> Step | None:
        epoch, self._epoch = self._epoch, None
        if epoch is None:
            return None
        self.stop_renewing()
        outcome = None if end.failed is None else str(int(end.failed))
        return self.step("report", holder=self.requester.holder, epoch=epoch, outcome=outcome)

    def allows_inline_retry(self, wait: float) -> bool:
        return self._shut_for <= wait

    def inline_error(self) -> Exception:
        return BreakerOpen(f"{self} is open")

    def heard(self, step: Step, answer: Answer) -> None:
        super().heard(step, answer)
        if step.op == "report":
            self._shut_for = float(answer.detail)
        if answer.change:
            announce_change(
                BreakerChange(self.name, self.shown_key, *answer.change), self.requester.listeners
            )


def announce_change(change: BreakerChange, listeners: Sequence[object], by: str = "") -> None:
    which = change.name + ("" if change.key is None else f"[{change.key}]")
    logger.warning("Breaker %s: %s -> %s%s", which, change.old, change.new, by and f", forced by {by}")
    for listener in listeners:
        try:
            getattr(listener, "on_breaker_change", lambda _: None)(change)
        except Exception:
            logger.exception("%s.on_breaker_change raised", type(listener).__name__)
