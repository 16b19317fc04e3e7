"""The plainest parking store and counters. The shared suites run on them, as a model of the real ones."""

import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, zip_longest

from celery_retrykit.stores.parking import LEASE_BYTES, Parked


class MemoryParking:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._jobs: dict[str, Parked] = {}
        self._leases: dict[str, float] = {}

    def ping(self) -> None:
        pass

    def park(self, job: Parked, wait: float) -> None:
        with self._lock:
            self._jobs[job.key] = replace(job, due=time.time() + wait)
            self._leases.pop(job.key, None)

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        with self._lock:
            lanes: dict[str, list[str]] = {}
            for job in self.waiting():
                if job.due <= time.time():
                    lanes.setdefault(job.lane, []).append(job.key)
            due = [key for turn in zip_longest(*lanes.values()) for key in turn if key][:limit]
            totals = accumulate(len(self._jobs[key].message) for key in due)
            due = due[: max(sum(total <= most_bytes for total in totals), 1)]
            return [job for key in due if (job := self.claim(key, seconds))]

    def claim(self, key: str, seconds: float) -> Parked | None:
        with self._lock:
            if key not in self._jobs or self._is_leased(key):
                return None
            self._leases[key] = time.time() + seconds
            return self._jobs[key]

    def rest(self, poll: float) -> float:
        return poll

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


class MemoryCounters:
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

    def claim(self, key: str, count: int, ttl: float, force: bool) -> int | None:
        with self._lock:
            if force or (found := self.read(key)) is None:
                return self.put([key], count, ttl)
            return found

    def put(self, keys: Sequence[str], count: int, ttl: float) -> None:
        self._marks |= dict.fromkeys(keys, (count, time.time() + ttl))

    def read(self, key: str) -> int | None:
        return self._marks[key][0] if self.present([key]) else None

    def clear(self, *keys: str) -> None:
        for key in keys:
            self._marks.pop(key, None)
