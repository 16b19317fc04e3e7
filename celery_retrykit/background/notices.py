"""The two duties behind the leader's notices (stores/notices.py): publishing them, and listening to them."""

import json
import math
import time

from redis import ResponseError

from celery_retrykit.background.leader import Election
from celery_retrykit.capture import digest
from celery_retrykit.log import error_line, logger
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.reporting import longest_outage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.control_cache import KINDS
from celery_retrykit.stores.controls import Stored
from celery_retrykit.stores.notices import LISTEN_EVERY, PUBLISH_EVERY, Notice
from celery_retrykit.worker.host import Worker

_READ_TRACKING_EVERY = 1.0
#: After a job was left to the others. It is longer than the time until a dispatcher tries that job again.
_SILENT_FOR = 30.0
#: A server that has refused a command may log each refusal.
_AFTER_A_REFUSAL = 600.0


class NoticeDuties:
    def __init__(self, runtime: Runtime, election: Election, worker: Worker | None) -> None:
        self.runtime, self.election, self.notices, self.worker = runtime, election, election.notices, worker
        self._last: Notice | None = None
        self._tracking, self._tracking_read_at = ("", 0), -math.inf
        self._has_been_refused = False

    def publish(self) -> float:
        """A leader that cannot use some server, or open some job, says nothing. The others then do the work too."""
        has_left_a_job = time.monotonic() - self.runtime.left_a_job_at < _SILENT_FOR
        if longest_outage() or has_left_a_job or not self.election.has_followers:
            return PUBLISH_EVERY
        began = time.monotonic()
        controls = _digest_of(self.runtime.need_controls().store.read(KINDS))
        try:
            self.notices.publish(
                Notice(self.election.name, self.election.leaders, controls, *self._of_tracking())
            )
        except ResponseError as error:
            return self._do_without(error)
        return max(began + PUBLISH_EVERY - time.monotonic(), LISTEN_EVERY)

    def listen(self) -> float:
        if self.election.is_leader():
            self.notices.close()
            return 1.0
        try:
            self.notices.receive()
        except ResponseError as error:
            return self._do_without(error)
        finally:
            self._wake_readers(self.notices.latest())
        return LISTEN_EVERY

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

    def _do_without(self, error: ResponseError) -> float:
        if is_outage(error):
            raise error
        if not self._has_been_refused:
            self._has_been_refused = True
            logger.info("Redis refuses the leader's notices, so each worker polls (%s)", error_line(error))
        return _AFTER_A_REFUSAL


def _digest_of(controls: list[Stored]) -> str:
    return digest(json.dumps(controls))
