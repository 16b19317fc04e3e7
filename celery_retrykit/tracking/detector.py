"""The leader's duty that finds the tracked jobs which are gone, and puts each back or gives it a row."""

import time

from celery_retrykit.runtime import Runtime
from celery_retrykit.tracking.continuity import continuity_of
from celery_retrykit.tracking.lost import settle_missing
from celery_retrykit.tracking.missing_from_parking import ParkingWatch
from celery_retrykit.tracking.missing_from_queues import QueueWatch
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.tracking.roster import Roster
from celery_retrykit.tracking.turning_up import resolve_those_that_succeeded

LOOK_EVERY = 2.0
RESOLVE_EVERY = 30.0


class LossDetector:
    def __init__(self, runtime: Runtime, own_reports: Reports) -> None:
        assert runtime.database
        self.runtime, self.roster = runtime, Roster(runtime, runtime.database, own_reports)
        self.queues = QueueWatch(runtime, runtime.database, self.roster)
        self.parking = ParkingWatch(runtime, runtime.database, self.roster)
        self._rested_after: int | None = None
        self._unbroken_since: float | None = None
        self._resolve_at = 0.0

    def __call__(self) -> float:
        # A verdict takes several rounds. With a look at the servers before each, a wipe is never taken for a purge.
        if (continuity := continuity_of(self.runtime)).looks == self._rested_after:
            return LOOK_EVERY / 4
        for reporter in self.roster.refresh():
            self.queues.start_over(reporter.queues)
            if reporter.name in {each.name for each in self.roster.dead}:
                self.parking.hurry()
        if self._unbroken_since != self.roster.own.unbroken_since:  # the database has been down
            self._unbroken_since = self.roster.own.unbroken_since
            self.parking.hurry()
        # With no `check_before`, no job has ever been taken for lost.
        if time.monotonic() > self._resolve_at and any(each.check_before for each in self.roster.live):
            self._resolve_at = time.monotonic() + RESOLVE_EVERY
            resolve_those_that_succeeded(self.runtime)
        has_more = [
            self.parking.look(continuity.redis_changed_at),
            self.queues.look(),
            settle_missing(self.runtime, self.roster, continuity),
        ]
        self._rested_after = None if any(has_more) else continuity.looks
        return 0.0 if any(has_more) else LOOK_EVERY
