"""Idempotency: of the jobs with one key, one runs to success, and the others get its result."""

from celery_retrykit.guards.script import Script


class Idempotency(Script):
    kind = "idempotency"
    lua = """
function op.admit()
  local result = get('result')
  if result then return {'done', result} end
  local answer = {'ok'}
  if live_leases() == 0 then lease(a.holder, a.lease) else answer = refuse() end
  timer(first_lease_end())
  return answer
end

function op.tick()
  if a.holder then redis.call('ZREM', leases, a.holder) end
  if a.result then
    put('result', a.result)
    redis.call('PEXPIRE', data, a.ttl_ms)
  end
  local woken = {}
  if get('result') then
    woken = wake(1000)
    timer(now)
  else
    if live_leases() == 0 then woken = wake(1) end
    timer(first_lease_end() or now + 2)
  end
  return {'ok', '', woken}
end
op.release = op.tick
"""
