"""Each worker and dispatcher reports how far its writes have come, so the leader knows when silence means a loss."""

import socket
import time
from collections.abc import Callable, Sequence

from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.stores.notices import Notice
from celery_retrykit.stores.tracked import Reporters

REPORT_EVERY = 2.0
#: A process that has not reported for this long may have been taken for dead.
SILENT_AFTER = 12.0
#: No worker can start, run a job and stop in an outage that is shorter than this.
_OUTAGE_AFTER = 4.0
_ALWAYS = 2**62


class Reports:
    def __init__(
        self,
        store: Reporters,
        name: str,
        hostname: str = "",
        notice: Callable[[], Notice | None] = lambda: None,
    ) -> None:
        self.store, self.name, self.hostname = store, name, hostname or socket.gethostname()
        self.notice = notice
        #: The `check_before` as it was after the last report.
        self.last_read = 0
        self._tried_at = self._sent_at = time.monotonic()
        #: Since when this process has reported with no outage of the database between. None during one.
        self.unbroken_since: float | None = None

    def unbroken_for(self) -> float:
        return 0.0 if self.unbroken_since is None else time.monotonic() - self.unbroken_since

    def check_before(self) -> int:
        """A message with a lower sequence number may have been taken for lost. After a freeze, any may have."""
        return _ALWAYS if time.monotonic() - self._tried_at > SILENT_AFTER else self.last_read

    def start(self, queues: Sequence[str]) -> None:
        """Before the first message."""
        try:
            self._send(queues, time.monotonic(), time.monotonic())
        except Exception as error:  # the worker starts all the same, and its duty goes on trying
            report_failure("Cannot tell the leader that this process tracks jobs; it is tried again", error)

    def send_if_due(self, queues: Sequence[str], written_until: float, received_until: float) -> None:
        """The times are by `time.monotonic`."""
        if time.monotonic() - self._sent_at >= REPORT_EVERY:
            self._send(queues, written_until, received_until)

    def note_failure(self) -> None:
        """The database is down, so it could not answer for a message either."""
        self._tried_at = time.monotonic()
        if self._tried_at - self._sent_at > _OUTAGE_AFTER:
            self.unbroken_since = None

    def _send(self, queues: Sequence[str], *until: float) -> None:
        now = time.monotonic()
        ages = (now - until[0], now - min(until))
        self.store.report(self.name, self.hostname, queues, ages, self.last_read)
        # After a freeze or an outage, a notice may be older than it seems.
        notice = self.notice() if time.monotonic() - self._sent_at < _OUTAGE_AFTER else None
        if notice is None or notice.check_before != self.last_read:
            self.last_read = self.store.check_before()
        self._tried_at = self._sent_at = time.monotonic()
        self.unbroken_since = self.unbroken_since or now
