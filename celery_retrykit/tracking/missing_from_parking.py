"""Finding the waiting and held jobs that are in no parking store, by comparing their records with the stores.

The comparison goes round slowly all the time, which finds a single evicted key. It goes at full speed when Redis has
restarted or failed over, when a process has died, and for as long as it finds jobs that are missing.
"""

from collections import deque
from typing import NamedTuple

from celery_retrykit.jobs.updates import load_wait
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.tracked import Record
from celery_retrykit.tracking.roster import Roster

_PAGE = 1000
#: Pages of suspects that may wait for the workers' reports.
_MOST_WAITING = 100


class _Suspicion(NamedTuple):
    records: list[Record]
    found_at: float
    #: What the workers must have read. It is zero until the jobs have been missed twice.
    check_before: int = 0


class ParkingWatch:
    def __init__(self, runtime: Runtime, database: Database, roster: Roster) -> None:
        self.runtime, self.store, self.roster = runtime, database.tracked, roster
        self._suspicions: deque[_Suspicion] = deque()
        self._redis_changed_at = 0.0
        self.hurry()

    def hurry(self) -> None:
        """Start a round at full speed."""
        self._last: Record | None = None
        self._is_urgent = True

    def look(self, redis_changed_at: float) -> bool:
        """Mark what is missing. Returns whether there is more to do at once."""
        if redis_changed_at != self._redis_changed_at:
            self._redis_changed_at = redis_changed_at
            self.hurry()
        has_judged = self._judge()
        # A round starts only when the last one's suspects are dealt with, so that none is listed twice.
        if len(self._suspicions) >= _MOST_WAITING or (self._suspicions and not self._last):
            return has_judged
        page = self.store.parked_after(self._last, _PAGE)
        if absent := self._absent(page):
            self._suspicions.append(_Suspicion(absent, self.store.now()))
        self._last = page[-1] if len(page) == _PAGE else None
        # A dispatcher has usually just sent a few, and has not said so yet.
        self._is_urgent = bool(self._last) and (self._is_urgent or len(absent) > _PAGE / 10)
        return has_judged or self._is_urgent

    def _judge(self) -> bool:
        if not self._suspicions:
            return False
        first = self._suspicions[0]
        if not self.roster.has_heard(first.found_at, None, first.check_before):
            return False
        versions = {
            record.key: record.version for record in self.store.look_up([each.key for each in first.records])
        }
        absent = self._absent([each for each in first.records if versions.get(each.key) == each.version])
        if absent and first.check_before:
            self.store.mark_missing(absent)
        elif absent:
            self._suspicions.append(_Suspicion(absent, self.store.now(), self.roster.ask_to_check()))
        self._suspicions.popleft()
        return True

    def _absent(self, records: list[Record]) -> list[Record]:
        by_key = {load_wait(record.wait, self.runtime.scope.keyring)[0]: record for record in records}
        for store in self.runtime.parking:
            for key in store.intact(list(by_key)) if by_key else ():
                del by_key[key]
        return list(by_key.values())
