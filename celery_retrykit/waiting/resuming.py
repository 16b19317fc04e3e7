"""The duty that wakes the jobs of a pause that has ended: in order, and at a pace."""

import heapq
import math
import time

from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import PAUSE_HOLDERS, Pause
from celery_retrykit.stores.parking import ParkingQueue

#: A resume wakes this many jobs a second, twice as many every two seconds, and at most the last.
_FIRST_PACE, _DOUBLES_EVERY, _TOP_PACE = 10, 2.0, 200
_STEP = 1.0
#: By then, every worker knows of a resume, and has parked what it was about to.
_KNOWN_AFTER = 1.0


class Resumes:
    """It goes by the jobs that are held, so none is left behind by a pause whose record is gone."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        #: By holder and resume: when the jobs that were last woken have all had their turns.
        self._busy_until: dict[tuple[str, float | None], float] = {}

    def __call__(self) -> float:
        controls, now = self.runtime.need_controls(), time.time()
        pauses = {pause.holder: pause for pause in controls.all(Pause)}
        holders: dict[ParkingQueue, list[str]] = {}
        for store in self.runtime.parking:
            with unless_down("Cannot look for resumed jobs in one of the stores"):
                holders[store] = store.holders(PAUSE_HOLDERS)
        in_use = {holder: holder.partition(":")[0] for found in holders.values() for holder in found}
        self._busy_until = {resume: at for resume, at in self._busy_until.items() if at > now}
        for holder in filter(self.runtime.scope.owns_name, in_use):
            pause = pauses.get(in_use[holder])
            resume = holder, pause.until if pause else None
            if resume not in self._busy_until and (pause is None or _has_ended(pause, now - _KNOWN_AFTER)):
                self._busy_until[resume] = now + _wake_some(list(holders), holder, _pace(pause, now))
        if len(holders) == len(self.runtime.parking):
            for name in pauses.keys() - in_use.values():
                if _has_ended(pauses[name], now - 5 * _KNOWN_AFTER):
                    controls.delete(pauses[name])
        return min([_STEP, *(max(at - time.time(), 0) for at in self._busy_until.values())])


def _wake_some(stores: list[ParkingQueue], holder: str, pace: float) -> float:
    """About one second's worth, spread evenly. Returns the seconds that they take."""
    count = min(math.ceil(pace * _STEP), 10 * _TOP_PACE)
    held = [(place, key, store) for store in stores for key, place in store.first_held(holder, count).items()]
    first = heapq.nsmallest(count, held, key=lambda each: each[0])
    for store in stores:
        store.wake({key: turn / pace for turn, (_, key, own) in enumerate(first) if own is store})
    return count / pace


def _has_ended(pause: Pause, by: float) -> bool:
    return pause.until is not None and pause.until < by


def _pace(pause: Pause | None, now: float) -> float:
    if pause is None or pause.until is None:
        return _FIRST_PACE
    doublings = min((now - pause.until - _KNOWN_AFTER) / _DOUBLES_EVERY, 10)
    return pause.rate or min(_FIRST_PACE * math.pow(2, doublings), _TOP_PACE)
