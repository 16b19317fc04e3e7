"""The two duties behind the leader's notices (stores/notices.py): publishing them, and listening to them."""

import json
import math
import time
from functools import partial

from redis import ResponseError

from celery_retrykit.background.leader import Election
from celery_retrykit.capture import digest
from celery_retrykit.outages.permissions import Permission
from celery_retrykit.outages.reporting import longest_outage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import KINDS
from celery_retrykit.stores.controls import Stored
from celery_retrykit.stores.notices import LISTEN_EVERY, PUBLISH_EVERY, Notice
from celery_retrykit.worker.host import Worker

_READ_TRACKING_EVERY = 1.0
#: After a job was left to the others. It is longer than the time until a dispatcher tries that job again.
_SILENT_FOR = 30.0


class NoticeDuties:
    def __init__(self, runtime: Runtime, election: Election, worker: Worker | None) -> None:
        self.runtime, self.election, self.notices, self.worker = runtime, election, election.notices, worker
        self._last: Notice | None = None
        self._tracking, self._tracking_read_at = ("", 0), -math.inf
        self._permission = Permission("pass on the leader's notices in Redis", ResponseError)

    def publish(self) -> float:
        """A leader that cannot use some server, or open some job, says nothing. The others then do the work too."""
        has_left_a_job = time.monotonic() - self.runtime.left_a_job_at < _SILENT_FOR
        if longest_outage() or has_left_a_job or not self.election.has_followers:
            return PUBLISH_EVERY
        began = time.monotonic()
        controls = _digest_of(self.runtime.need_controls().store.read(KINDS))
        notice = Notice(self.election.name, self.election.leaders, controls, *self._of_tracking())
        self._permission.use(partial(self.notices.publish, notice))
        return max(began + PUBLISH_EVERY - time.monotonic(), LISTEN_EVERY, self._permission.seconds_to_wait())

    def listen(self) -> float:
        if self.election.is_leader():
            self.notices.close()
            return 1.0
        try:
            self._permission.use(self.notices.receive)
        finally:
            self._wake_readers(self.notices.latest())
        return max(LISTEN_EVERY, self._permission.seconds_to_wait())

    def _wake_readers(self, new: Notice | None) -> None:
        old, self._last, worker = self._last, new, self.worker
        known = worker and worker.controls.known
        is_outdated = (known and _digest_of(known.records)) != new.controls if new else old is not None
        if worker and is_outdated:
            self.runtime.wake(worker.controls)
        if worker and worker.jobs and (old and old.cancellations) != (new and new.cancellations):
            self.runtime.wake(worker.jobs.cancellations)

    def _of_tracking(self) -> tuple[str, int]:
        database, now = self.runtime.database, time.monotonic()
        if database and now - self._tracking_read_at >= _READ_TRACKING_EVERY:
            self._tracking = database.tracked_search.recent_cancellations(), database.reporters.check_before()
            self._tracking_read_at = now
        return self._tracking


def _digest_of(controls: list[Stored]) -> str:
    return digest(json.dumps(controls))
