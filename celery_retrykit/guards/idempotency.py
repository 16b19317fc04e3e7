"""Idempotency: of the jobs with one key, one runs to success, and the others get its result."""

import math
from functools import partial
from typing import Any

from celery_retrykit.guards.guard import AlreadyDone, AttemptEnd, Guard
from celery_retrykit.guards.local import LocalState
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.policy.guards import IdempotencySpec

_LUA = """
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


class LocalIdempotency(LocalState[dict[str, Any]]):
    blank = dict

    def admit(self, record: dict[str, Any], **_: Any) -> Answer | None:
        return Answer("done", record["result"]) if record.get("until", 0) > self.clock() else None

    def release(self, record: dict[str, Any], result: bytes | None, ttl_ms: int, **_: Any) -> None:
        if result is not None:
            record.update(result=result, until=self.clock() + ttl_ms / 1000)


class Idempotency(Guard[IdempotencySpec]):
    kind, lua, local_state = "idempotency", _LUA, LocalIdempotency
    applies_eagerly = is_per_tenant = True

    @classmethod
    def key_for(cls, value: object, task_id: str | None) -> object:
        """Jobs that lack a key are not each other's duplicates."""
        return task_id if value in (None, "") else value

    def parameters(self) -> dict[str, Any]:
        return {"ttl_ms": math.ceil(self.spec.ttl * 1000)}

    def admitted(self, answer: Answer) -> AlreadyDone | None:
        if answer.word == "done":
            return AlreadyDone(answer.detail)
        self.start_renewing()
        return None

    def leave(self, end: AttemptEnd) -> Step | None:
        if not self.stop_renewing():
            return None
        release = self.release(result=end.result and end.result())
        if not (end.result and end.when_final):
            return release
        # If the caller rolls back instead, the lease runs out.
        end.when_final(partial(self.take_if_up, release))
        return None
