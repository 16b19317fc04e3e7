"""Stores that live in one process, for tests."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from celery_retrykit.stores.failures import Row, RowFilter
from celery_retrykit.stores.parking import Parked


class MemoryFailures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._messages: dict[str, bytes] = {}

    def get(self, job_id: str) -> Row | None:
        return self._rows.get(job_id)

    def message(self, job_id: str) -> bytes:
        return self._messages[job_id]

    def save(self, row: Row, message: bytes | None = None) -> bool:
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

    def after_commit(self, action: Callable[[], object]) -> None:
        action()


class MemoryParking:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: dict[str, Parked] = {}
        self._leases: dict[str, float] = {}

    def park(self, job: Parked, wait: float) -> None:
        with self._lock:
            self._jobs[job.key] = replace(job, due=time.time() + wait)
            self._leases.pop(job.key, None)

    def lease(self, limit: int, seconds: float) -> list[Parked]:
        with self._lock:
            due = [job.key for job in self.waiting() if job.due <= time.time()][:limit]
            return [job for key in due if (job := self.claim(key, seconds))]

    def claim(self, key: str, seconds: float) -> Parked | None:
        with self._lock:
            if key not in self._jobs or self._is_leased(key):
                return None
            self._leases[key] = time.time() + seconds
            return self._jobs[key]

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        with self._lock:
            for job in filter(self._is_current, jobs):
                self.park(self._jobs[job.key], wait)

    def remove(self, jobs: Sequence[Parked]) -> None:
        with self._lock:
            for job in filter(self._is_current, jobs):
                del self._jobs[job.key]
                self._leases.pop(job.key, None)

    def keys(self, prefix: str) -> list[str]:
        return [key for key in list(self._jobs) if key.startswith(prefix)]

    def waiting(self) -> Iterator[Parked]:
        jobs = sorted(self._jobs.values(), key=lambda job: job.due)
        return (replace(job, message=b"") for job in jobs if not self._is_leased(job.key))

    def count(self) -> int:
        return len(self._jobs)

    def _is_leased(self, key: str) -> bool:
        return self._leases.get(key, 0) > time.time()

    def _is_current(self, job: Parked) -> bool:
        return job.key in self._jobs and self._jobs[job.key].token == job.token


class MemoryMarks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks: dict[str, tuple[int, float]] = {}

    def bump(self, key: str, ttl: float) -> int:
        with self._lock:
            count = self._marks[key][0] + 1 if self.present([key]) else 1
            self._marks[key] = count, time.time() + ttl
            return count

    def present(self, keys: Sequence[str]) -> set[str]:
        return {key for key in keys if self._marks.get(key, (0, 0))[1] > time.time()}

    def clear(self, key: str) -> None:
        self._marks.pop(key, None)
