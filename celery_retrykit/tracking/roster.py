"""The leader's view of the processes that could have a job which looks missing."""

import time

from celery_retrykit.log import logger
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.tracked import Record, Reporter
from celery_retrykit.tracking import heartbeat
from celery_retrykit.tracking.remote_control import queues_by_worker
from celery_retrykit.tracking.reports import SILENT_AFTER, Reports

#: After an outage, this gives the live processes time to connect and to report again.
_GONE_AFTER = 6.0
#: Messages that are made this long after a suspicion are checked too, since a sender's clock may be ahead.
_CLOCK_MARGIN = 60.0
_ASK_AGAIN_AFTER = 10.0
_CHECK_TAKES = 900.0


class Roster:
    def __init__(self, runtime: Runtime, database: Database, own: Reports) -> None:
        self.runtime, self.database, self.own = runtime, database, own
        self.now = 0.0
        self.live: list[Reporter] = []
        self.dead: list[Reporter] = []
        self._absent_since: dict[str, float] = {}
        self._check_before = 0
        self._others: dict[str, list[str]] = {}
        self._others_until = 0.0

    def refresh(self) -> list[Reporter]:
        """Returns those that have left or died since the last call. Their messages may be back in their queues."""
        absent_since, self._absent_since = self._absent_since, {}  # after an error, the count starts again
        before, self.now, everyone = self.live, self.database.tracked.now(), self.database.reporters.all()
        silent = [
            each for each in everyone if not each.gone_at and self.now - each.written_until > SILENT_AFTER
        ]
        workers = self.runtime.workers
        connected = workers.connected([each.name for each in silent]) if workers and silent else set()
        gone = set()
        for each in silent:
            if (
                each.name not in connected
                or self.now - each.written_until > heartbeat.DEAD_THOUGH_CONNECTED_AFTER
            ):
                since = self._absent_since[each.name] = absent_since.get(each.name, time.monotonic())
                if time.monotonic() - since >= _GONE_AFTER:
                    self.database.tracked.give_back(each.name)
                    self.database.reporters.mark_gone(each.name)
                    logger.info(
                        "The process %s has died, so its jobs are expected in their queues", each.hostname
                    )
                    gone.add(each.name)
        self.live = [each for each in everyone if not each.gone_at and each.name not in gone]
        self.dead = [each for each in everyone if each.gone_at or each.name in gone]
        return [each for each in before if each.name not in {other.name for other in self.live}]

    def ask_to_check(self) -> int:
        """From now on, the workers ask before they run any message that exists now. Returns the number to await."""
        known = max([self._check_before, *(each.check_before for each in self.live)])
        self._check_before = max(int((self.now + _CLOCK_MARGIN) * 1e6), known + 1)
        self.database.reporters.ask_to_check(self._check_before)
        return self._check_before

    def has_heard(self, moment: float, queue: str | None = None, check_before: int = 0) -> bool:
        """Whether all have written what they did by then, and the queue's readers what they had been sent."""
        return all(
            (each.received_until if queue in each.queues else each.written_until) > moment
            and each.check_before >= check_before
            for each in self.live
        )

    def other_readers(self, queue: str) -> list[str]:
        """The workers that read the queue and do not track their jobs, as far as Celery's remote control can tell."""
        if time.monotonic() > self._others_until:
            ours, answers = {each.hostname for each in self.live}, queues_by_worker(self.runtime) or {}
            self._others = {name: queues for name, queues in answers.items() if name not in ours}
            self._others_until = time.monotonic() + _ASK_AGAIN_AFTER
        return [name for name, queues in self._others.items() if queue in queues]

    def has_watched(self, record: Record, due: float) -> bool:
        """Whether the database has been up ever since the job could first have started, so any worker could sign in."""
        could_start_at = max(record.since if record.wait else record.sent_at, due)
        if record.wait:  # all parked jobs are checked after an outage, as after a death
            could_start_at = max(could_start_at, self.now - _CHECK_TAKES)
        return self.own.unbroken_for() >= self.now - could_start_at

    def may_have_died_with(self, record: Record) -> bool:
        """Whether a reader of the job's queue may have run it, and died before it could say so."""
        # Each death starts a check of all parked jobs, so one that is missed much later was still there then.
        noticed_after = self.now - _CHECK_TAKES if record.wait else 0
        return any(
            record.queue in each.queues
            and each.written_until + SILENT_AFTER > record.sent_at
            and (each.gone_at or self.now) > noticed_after
            for each in self.dead
        )
