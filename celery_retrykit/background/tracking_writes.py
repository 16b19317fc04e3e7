"""The duty that writes what a worker, or the `dispatch` command, knows of the tracked jobs."""

import time

from celery_retrykit.jobs.update_buffer import WRITE_EVERY, UpdateBuffer
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.notices import Notices
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.worker.host import Worker


class TrackingWrites:
    def __init__(
        self, runtime: Runtime, buffer: UpdateBuffer, name: str, worker: Worker | None, notices: Notices
    ) -> None:
        assert runtime.database
        self.store, self.buffer, self.worker = runtime.database.tracked, buffer, worker
        self.reports = (
            worker.jobs.reports
            if worker and worker.jobs
            else Reports(runtime.database.reporters, name, notice=notices.latest)
        )
        buffer.is_written_by_a_duty, self._has_started = True, False

    def start(self) -> None:
        if not self._has_started:  # Celery starts its steps again at each connection
            self._has_started = True
            self.reports.start(self._queues())

    def __call__(self) -> float:
        began = time.monotonic()
        received_until = self.worker.main_loop.caught_up_at if self.worker else began
        try:
            self._write()
            self.reports.send_if_due(self._queues(), began, received_until)
        except Exception:
            self.reports.note_failure()
            raise
        return WRITE_EVERY

    def sign_off(self) -> None:
        """If this fails, the leader will take the process for one that died with jobs that it had not written of."""
        self._write()
        self.store.give_back(self.reports.name)
        self.reports.store.remove(self.reports.name)

    def _write(self) -> None:
        if self.worker and self.worker.jobs:
            self.worker.jobs.write(self.worker.writes.messages())
        else:
            self.buffer.write(self.store)

    def _queues(self) -> list[str]:
        return sorted(self.worker.queues()) if self.worker else []
