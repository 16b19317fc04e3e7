"""The plainest parking store. The shared suite runs on it, as a model of the real ones."""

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

    def park_all(self, jobs: Sequence[Parked]) -> None:
        for job in jobs:
            self.park(job, job.seconds_left)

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

    def holders(self, prefix: str) -> list[str]:
        return sorted({job.held_by.id for job in self._held() if job.held_by.id.startswith(prefix)})

    def first_held(self, holder: str, limit: int) -> dict[str, float]:
        places = sorted((job.held_by.place, job.key) for job in self._held(holder))
        return {key: place for place, key in places[:limit]}

    def count_held(self, holder: str | None = None) -> int:
        return len(self._held(holder))

    def wake(self, waits: dict[str, float]) -> None:
        for job in self._held():
            if job.key in waits and not self._is_leased(job.key):
                self.park(replace(job, is_released=True), waits[job.key])

    def _held(self, holder: str | None = None) -> list[Parked]:
        held = (job for job in self._jobs.values() if job.held_by and not job.is_released)
        return [job for job in held if holder in (None, job.held_by.id)]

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
