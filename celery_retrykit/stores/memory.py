"""A failure store in one process, for `testing.run_task`."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime

from celery_retrykit.stores.failures import Group, Row, RowFilter, Status, grouped, tallied
from celery_retrykit.stores.outlines import Tally


class MemoryFailures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._messages: dict[str, bytes] = {}

    def get(self, job_id: str) -> Row | None:
        return self._rows.get(job_id)

    def message(self, job_id: str) -> bytes:
        return self._messages[job_id]

    def save(self, row: Row, message: bytes | None = None, is_failure: bool = False) -> bool:
        with self._lock:
            stored = self._rows.get(row.job_id)
            if (stored.revision if stored else 0) != row.revision:
                return False
            if message is not None:
                self._messages[row.job_id] = message
            self._rows[row.job_id] = replace(row, revision=row.revision + 1)
            return True

    def find(self, where: RowFilter) -> Iterator[Row]:
        return filter(where.admits, sorted(self._rows.values(), key=lambda row: row.failed_at, reverse=True))

    def groups(self, where: RowFilter, by_part: bool) -> list[Group]:
        return grouped(self.find(where), by_part)

    def failed_causes(self, environment: str | None) -> list[Group]:
        return self.groups(RowFilter(statuses=(Status.FAILED,), environment=environment), False)

    def tally(self, workflow: str) -> list[Tally]:
        return tallied(self.find(RowFilter(workflow=workflow)))

    def newest(self, where: RowFilter) -> Row | None:
        return next(self.find(where), None)

    def unsent(self, now: float, limit: int) -> list[str]:
        rows = list(self._rows.values())
        return [row.job_id for row in rows if row.send_at is not None and row.send_at <= now][:limit]

    def prune(self, status: str, before: datetime, limit: int) -> int:
        with self._lock:
            old = [
                r
                for r in self._rows.values()
                if r.status == status and r.changed_at < before and r.send_at is None
            ]
            for row in old[:limit]:
                del self._rows[row.job_id], self._messages[row.job_id]
            return len(old[:limit])

    def unindexed(self) -> Iterator[list[str]]:
        yield [row.job_id for row in list(self._rows.values()) if row.part is None]

    def after_commit(self, action: Callable[[], object]) -> None:
        action()
