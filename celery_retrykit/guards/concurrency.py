"""The concurrency limit: permits that are leases, given out first come, first served."""

from typing import Any

from celery_retrykit.guards.guard import Departure, Guard
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.policy.guards import ConcurrencySpec

# A woken job's permit is reserved under its key until it has passed through the broker.
_LUA = """
local reserved_for = 30
local function free() return (a.limit or get('limit') or 1) - live_leases() end
local function hand_on()
  local woken = wake(free())
  for _, key in ipairs(woken) do lease(key, reserved_for) end
  return woken
end
local function settle()
  timer(first_lease_end() or now)
  if queued() == 0 then redis.call('DEL', data) end
end

function op.admit()
  live_leases()
  local answer, woken = {'ok', ''}, {}
  if redis.call('ZREM', leases, a.job) == 0 then
    woken = hand_on()
    if free() <= 0 then
      if a.label then put('limit', a.limit) end
      answer = refuse()
    end
  end
  if answer[1] == 'ok' then lease(a.holder, a.lease) end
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

function op.withdraw()
  if redis.call('ZREM', leases, a.job) == 1 then op.tick() end
end
"""


class Concurrency(Guard[ConcurrencySpec]):
    kind, lua = "concurrency", _LUA

    def parameters(self) -> dict[str, Any]:
        return {"limit": self.spec.limit}

    def admitted(self, answer: Answer) -> None:
        self.start_renewing()

    def leave(self, departure: Departure) -> Step | None:
        return self.release() if self.stop_renewing() else None
