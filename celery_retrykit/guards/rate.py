"""The rate limit: starts are evenly spaced, and the jobs beyond that are held and woken for their turns.

Its state is the time of the next free start. A partner counts requests as they reach it, which is a moment after they
start here, so each period is taken for a little longer than it is.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from celery_retrykit.guards.guard import AttemptEnd, Guard
from celery_retrykit.guards.local import LocalState
from celery_retrykit.guards.script import Answer, Step
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.guards import RateSpec, count_and_period
from celery_retrykit.policy.outcomes import HeldTooLong

#: In seconds: how early a start may be, and how much later than another a request may reach the partner.
_EARLY, _LATE = 0.015, 0.035
#: A 429 halves the pace, down to this share, and it takes so many seconds or starts to climb from nothing to all of it.
_SLOWEST, _CLIMB = 1 / 64, 20
#: To hold a job and deliver it again takes a worker about this many seconds. If the turns are closer together than
#: that, a job waits in its worker for a turn that is near.
_COST_OF_A_HOLD, _NEAR = 0.005, 0.1

# `free` is the next free start, and `planned` the turn of the next job to be woken.
# A lease stands for a woken job that has not come yet.
_LUA = (
    f"local slowest, climb = {_SLOWEST}, {_CLIMB}"
    + """
local ahead, reserved_for = 0.6, 30
local function number(field) return tonumber(get(field) or 0) end
local base, burst = tonumber(a.interval or get('interval') or 1), a.burst or 1
local early = tonumber(a.early) or number('early')
local function share()
  return math.min(1, (get('share') or 1) + (now - number('slowed')) / (climb * math.max(1, base)))
end
local interval = base / share()
local function free() return math.max(number('free'), now - (burst - 1) * interval, number('blocked')) end
local function reserve(turn)
  local key = wake(1, turn)[1]
  if key then lease(key, turn - now + reserved_for) end
  return key
end
local function plan()
  local turn, most = math.max(number('planned'), free(), now), math.max(2, math.floor(0.9 / interval))
  local room = math.min(most - live_leases(), 1000)
  while room > 0 and turn <= now + ahead and reserve(turn) do
    turn, room = turn + interval, room - 1
    put('planned', num(turn))
  end
  keep(data, turn - now + 3600)
  timer(math.max(turn - ahead / 2, now + 0.1))
end
-- If the limit has changed, the next start is one new interval after the last.
local function follow_limit()
  local old = tonumber(get('interval'))
  if old == base then return false end
  put('interval', a.interval, 'early', early)
  if old then put('free', num(number('free') + (base - old) / share()), 'planned', 0) end
  keep(data, 60)
  return old ~= nil
end
local function is_its_turn()
  return take_reservation() or a.inline or (is_first() and (a.place or live_leases() == 0))
end
function op.admit()
  local has_changed, start = follow_limit(), free()
  local wait = math.max(start - early - now, 0)
  local answer = {'ok', num(wait)}
  if is_its_turn() and wait <= tonumber(a.may_wait) then
    put('free', num(start + interval))
    keep(data, math.max(start - now, 0) + burst * interval + 60)
    -- Woken jobs have come in a bunch, so the next ones are woken later.
    if wait > 0 and has_held() then put('planned', num(math.max(number('planned'), start + interval))) end
  else
    answer = refuse()
  end
  if has_changed or answer[1] == 'held' then plan() end
  return answer
end
function op.check() return {number('blocked') > now and 'blocked' or 'ok'} end
function op.slow()
  if tonumber(a.seconds) > 0 then
    put('blocked', num(math.max(number('blocked'), now + a.seconds + early)))
  elseif now - number('slowed') >= math.max(1, interval) then
    put('share', num(math.max(share() / 2, slowest)), 'slowed', num(now))
  end
  keep(data, a.seconds + climb * math.max(1, base) + 60)
end
-- The next held job gets this one's turn.
function op.give_back()
  local ends = take_reservation()
  local turn = ends and math.max(ends - reserved_for, now)
  local key = turn and reserve(turn)
  return {'ok', '', key and turn <= now + early and {key} or {}}
end
op.tick = plan
"""
)


@dataclass
class _Pace:
    free: float = -math.inf
    blocked: float = -math.inf
    share: float = 1.0
    slowed: float = -math.inf

    def interval(self, base: float, now: float) -> float:
        return base / min(1, self.share + (now - self.slowed) / (_CLIMB * max(1, base)))


class LocalRate(LocalState[_Pace]):
    blank = _Pace

    def admit(
        self, pace: _Pace, interval: float, early: float, burst: int, may_wait: float, **_: Any
    ) -> Answer:
        interval = pace.interval(interval, now := self.clock())
        start = max(pace.free, now - (burst - 1) * interval, pace.blocked)
        if (wait := max(start - early - now, 0)) > may_wait:
            return Answer("refused", b"%f" % now)
        pace.free = start + interval
        return Answer("ok", b"%f" % wait)

    def check(self, pace: _Pace, **_: Any) -> Answer:
        return Answer("blocked" if pace.blocked > self.clock() else "ok")

    def slow(self, pace: _Pace, seconds: float, interval: float, early: float, **_: Any) -> None:
        slowed = pace.interval(interval, now := self.clock())
        if seconds:
            pace.blocked = max(pace.blocked, now + seconds + early)
        elif now - pace.slowed >= max(1, slowed):
            pace.share, pace.slowed = max(interval / slowed / 2, _SLOWEST), now


@lru_cache(maxsize=1024)
def _pace_of(limit: str) -> dict[str, float]:
    count, period = count_and_period(limit)
    early, late = (seconds * min(period, 1) for seconds in (_EARLY, _LATE))
    return {"interval": (period + early + late) / count, "early": early}


class Rate(Guard[RateSpec]):
    kind, lua, local_state = "rate", _LUA, LocalRate

    def parameters(self) -> dict[str, Any]:
        requester, pace = self.requester, _pace_of(self.spec.limit)
        is_quick = requester.parking_key and pace["interval"] < _COST_OF_A_HOLD
        own = {
            "burst": self.spec.burst,
            "may_wait": max(requester.may_wait, _NEAR if is_quick else 0),
            "inline": None if requester.parking_key else 1,
        }
        return pace | own

    @property
    def fails_open(self) -> bool:  # type: ignore[override]
        """An inline call has nowhere to wait."""
        return self.requester.parking_key is None

    def admitted(self, answer: Answer) -> None:
        self.turn_in = float(answer.detail)

    def is_still_its_turn(self) -> bool:
        answer = self.take_if_up(self.step("check"))
        return answer is None or answer.word != "blocked"

    def leave(self, end: AttemptEnd) -> Step | None:
        return None if end.slow_down is None else self.step("slow", seconds=end.slow_down)

    def inline_error(self) -> Exception:
        return HeldTooLong(f"{self} has no turn for it within {in_words(self.requester.may_wait)}")
