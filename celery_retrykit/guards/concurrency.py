"""The concurrency limit: permits that are leases, given out first come, first served."""

from typing import Any

from celery_retrykit.guards.guard import AttemptEnd, Guard
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.policy.guards import ConcurrencySpec

# A woken job's permit is reserved under its key until it has passed through the broker.
_LUA = """
local reserved_for = 30
-- A running job may have an older limit, so only one that arrives says what the limit is.
local limit = tonumber(a.op == 'admit' and a.limit or get('limit') or 1)
local function hand_on()
  local woken = wake(limit - live_leases())
  for _, key in ipairs(woken) do lease(key, reserved_for) end
  return woken
end
local function settle()
  -- A held job that is leased cannot be woken now, though there is room for it.
  timer(live_leases() >= limit and first_lease_end() or now + 0.25)
  if not has_held() then return redis.call('DEL', data) end
  put('limit', limit)
  keep(data, 3600)
end

function op.admit()
  local answer, woken = {'ok', ''}, nil
  if not (take_reservation() or is_first()) then woken = hand_on() end
  if live_leases() < limit then lease(a.holder, a.lease) else answer = refuse() end
  woken = woken or hand_on()
  settle()
  return {answer[1], answer[2], woken}
end

function op.tick()
  if a.holder then redis.call('ZREM', leases, a.holder) end
  local woken = hand_on()
  settle()
  return {'ok', '', woken}
end
op.release = op.tick
"""


class Concurrency(Guard[ConcurrencySpec]):
    kind, lua = "concurrency", _LUA

    def parameters(self) -> dict[str, Any]:
        return {"limit": self.spec.limit}

    def admitted(self, answer: Answer) -> None:
        self.start_renewing()

    def leave(self, end: AttemptEnd) -> Step | None:
        return self.release() if self.stop_renewing() else None
