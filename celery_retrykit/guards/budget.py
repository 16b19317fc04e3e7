"""The retry budget: retries stay within a share of the recent first attempts, plus a floor."""

from collections import Counter
from typing import Any

from celery_retrykit.guards.guard import Guard
from celery_retrykit.guards.local import LocalState
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.policy.guards import BudgetSpec

#: The seconds that count as recent.
WINDOW = 10


# The hash counts each second's first attempts in 'f<second>' and its retries in 'r<second>'.
# A lease is a retry that has been paid for on behalf of a woken job.
_LUA = (
    f"local window = {WINDOW}"
    + """
local second, reserved_for = math.floor(now), 600
local function count(kind, amount)
  if amount > 0 then redis.call('HINCRBY', data, kind .. string.format('%d', second), amount) end
  keep(data, window + 1)
end
local function balance()
  local totals, fields = {f = 0, r = 0}, redis.call('HGETALL', data)
  for i = 1, #fields, 2 do
    local kind, at = string.match(fields[i], '^([fr])(%d+)$')
    if kind and tonumber(at) > second - window then
      totals[kind] = totals[kind] + fields[i + 1]
    elseif kind then
      redis.call('HDEL', data, fields[i])
    end
  end
  local ratio, floor = a.ratio or get('ratio') or 0, a.floor or get('floor') or 1
  return math.floor(totals.f * ratio + floor * window - totals.r + 1e-9)
end
local function pay_for_the_held()
  local woken = wake(math.min(balance(), 1000))
  live_leases()
  for _, key in ipairs(woken) do lease(key, reserved_for) end
  count('r', #woken)
  return woken
end

function op.first()
  count('f', 1)
  if redis.call('HLEN', data) > 3 * window then balance() end
end

function op.admit()
  if has_held() then
    put('ratio', a.ratio, 'floor', a.floor)
    keep(data, window + 1)
  end
  if take_reservation() then return end
  local woken = pay_for_the_held()
  if balance() >= 1 then
    count('r', 1)
    return {'ok', '', woken}
  end
  put('ratio', a.ratio, 'floor', a.floor)
  keep(data, window + 1)
  local answer = refuse()
  if not redis.call('ZSCORE', timers, a.id) then timer(now + 0.25) end
  return {answer[1], answer[2], woken}
end

function op.give_back()
  local ends = take_reservation()
  local paid_in = ends and string.format('r%d', math.floor(ends - reserved_for + 0.00001))
  if paid_in and tonumber(get(paid_in) or 0) > 0 then redis.call('HINCRBY', data, paid_in, -1) end
  return {'ok', '', pay_for_the_held()}
end

function op.tick()
  pay_for_the_held()
  timer(now + 0.25)
end
"""
)


class LocalBudget(LocalState[Counter[tuple[str, int]]]):
    blank = Counter

    def first(self, counts: Counter[tuple[str, int]], **_: Any) -> None:
        counts["first", self._forget_the_old(counts)] += 1

    def admit(self, counts: Counter[tuple[str, int]], ratio: float, floor: float, **_: Any) -> Answer | None:
        second = self._forget_the_old(counts)
        spent = sum(count if kind == "retry" else -count * ratio for (kind, _), count in counts.items())
        if floor * WINDOW - spent + 1e-9 < 1:
            return Answer("refused")
        counts["retry", second] += 1
        return None

    def _forget_the_old(self, counts: Counter[tuple[str, int]]) -> int:
        second = int(self.clock())
        for key in [key for key in counts if key[1] <= second - WINDOW]:
            del counts[key]
        return second


class Budget(Guard[BudgetSpec]):
    kind, lua, local_state = "budget", _LUA, LocalBudget
    fails_open = is_shared = True

    def parameters(self) -> dict[str, Any]:
        return {"ratio": self.spec.ratio, "floor": self.spec.min_per_second}

    def enter(self, first: bool, can_hold: bool) -> Step | None:
        if first:
            return self.step("first")
        # An inline retry has paid already, before its wait.
        return super().enter(first, can_hold) if can_hold else None

    def allows_inline_retry(self, wait: float) -> bool:
        answer = self.take_if_up(self.step("admit"))
        return answer is None or answer.word != "refused"
