"""Parking jobs in Redis, and taking them out again. Each change is one script, on Redis's own clock."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from celery_retrykit.stores.parking import LEASE_BYTES, Parked
from celery_retrykit.stores.redis import parking_format_1
from celery_retrykit.stores.redis import parking_scripts as scripts
from celery_retrykit.stores.redis.parked_search import RedisParkedSearch, starting_with

#: One script parks this many jobs. Redis does nothing else meanwhile.
_AT_ONCE = 50


def _keys_and_tokens(jobs: Sequence[Parked]) -> list[str]:
    return [part for job in jobs for part in (job.key, job.token)]


class RedisParking(RedisParkedSearch):
    _next_in = 0.0

    def ping(self) -> None:
        self.client.ping()

    def check(self) -> None:
        """Raises Redis's own error if it would refuse to park a job."""
        self.run(scripts.CHECK)

    def park(self, job: Parked, wait: float) -> None:
        self.run(scripts.PARK, *self._arguments_for(job, wait))

    def park_all(self, jobs: Sequence[Parked]) -> None:
        for start in range(0, len(jobs), _AT_ONCE):
            some = (self._arguments_for(job, job.seconds_left) for job in jobs[start : start + _AT_ONCE])
            self.run(scripts.PARK, *chain(*some))

    def _arguments_for(self, job: Parked, wait: float) -> tuple[object, ...]:
        hold = (job.held_by.id, job.held_by.place) if job.held_by and job.held_by.id else ("", "")
        return job.key, self.label_of(job), job.message, wait, self.about_of(job), *hold

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        replies = self.run(scripts.LEASE, limit, seconds, most_bytes, self.scope.environment)
        if isinstance(replies, bytes):
            self._next_in, replies = float(replies), []
        return [self._leased_job(reply) for reply in replies]

    def rest(self, poll: float) -> float:
        return min(self._next_in, poll)

    def claim(self, key: str, seconds: float) -> Parked | None:
        reply = self.run(scripts.CLAIM, key, seconds)
        return self._leased_job(reply) if reply else None

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self.run(scripts.RELEASE, wait, *_keys_and_tokens(jobs))

    def remove(self, jobs: Sequence[Parked]) -> None:
        self.run(scripts.REMOVE, *_keys_and_tokens(jobs))

    def holders(self, prefix: str) -> list[str]:
        found, (start, end) = list[str](), starting_with(prefix)
        while page := self.run(scripts.HOLDERS, start, end):
            found += [holder.decode() for holder in page]
            start = b"[" + page[-1] + b"!"  # the first character after the space that ends a holder's id
        return found

    def first_held(self, holder: str, limit: int) -> dict[str, float]:
        entries = self.client.zrangebylex(self.key_of["holds"], *starting_with(f"{holder} "), 0, limit)
        ends = [entry.decode().partition(" ")[2] for entry in entries]
        return {end[scripts.TIME_WIDTH :]: float(end[: scripts.TIME_WIDTH]) for end in ends}

    def wake(self, waits: Mapping[str, float]) -> None:
        self.run(scripts.WAKE, *chain(*waits.items()))

    def convert_format_1(self, pause_holder: Callable[[str, str], str]) -> bool:
        return parking_format_1.convert_some(self, pause_holder)

    def _leased_job(self, text: bytes) -> Parked:
        due, key_size, label_size, rest = text.split(b" ", 3)
        label, message = int(key_size), int(key_size) + int(label_size)
        return self.job_from(rest[:label], due, rest[label:message], rest[message:])
