"""Parked jobs in Redis. Each change is one script, on Redis's own clock."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from celery_retrykit.stores import redis_parking_scripts as scripts
from celery_retrykit.stores.index import DIGITS, About
from celery_retrykit.stores.parking import FOR_GOOD, LEASE_BYTES, PARKED_FORMAT, Parked
from celery_retrykit.stores.redis_client import Client
from celery_retrykit.stores.scope import PAUSED_LANES, PLAIN, Scope

_PAGE = 500


def _for_good(lane: str) -> tuple[str, str]:
    return f"[{lane}{time.time() + FOR_GOOD / 2:019.6f}", f"({lane}~"


def _pairs(jobs: Sequence[Parked]) -> list[str]:
    return [part for job in jobs for part in (job.key, job.token)]


class RedisParking:
    def __init__(self, client: Client, prefix: str, scope: Scope = PLAIN) -> None:
        self.client, self.scope = client, scope
        self.redis_keys = [f"{prefix}:{name}" for name in scripts.PARKING_KEYS]
        (
            self._due,
            _,
            self._names,
            self._labels,
            self._messages,
            self._held,
            self._lanes,
            self._abouts,
            self._terms,
        ) = self.redis_keys
        self._next_in = 0.0
        self._scripts = {
            text: client.register_script(text)
            for text in (
                scripts.PARK,
                scripts.LEASE,
                scripts.CLAIM,
                scripts.RELEASE,
                scripts.REMOVE,
                scripts.REWRITE,
                scripts.SWEEP,
            )
        }

    def ping(self) -> None:
        self.client.ping()

    def park(self, job: Parked, wait: float) -> None:
        self._run(scripts.PARK, job.key, self.label_of(job), job.message, wait, self.about_of(job))

    def lease(self, limit: int, seconds: float, most_bytes: int = LEASE_BYTES) -> list[Parked]:
        if isinstance(
            replies := self._run(scripts.LEASE, limit, seconds, most_bytes, self.scope.environment), bytes
        ):
            self._next_in, replies = float(replies), []
        return [self._taken(reply) for reply in replies]

    def rest(self, poll: float) -> float:
        return min(self._next_in, poll)

    def paused(self, count: bool = True) -> dict[str, int]:
        found, start = {}, f"[{PAUSED_LANES}"
        while head := self.client.zrangebylex(self._lanes, start, "+", 0, 1):
            lane = head[0][:8].decode()
            found[lane], start = self.client.zlexcount(self._lanes, *_for_good(lane)), f"({lane}~"
        return {lane: jobs for lane, jobs in found.items() if jobs}

    def first_paused(self, lane: str, limit: int) -> list[str]:
        entries = self.client.zrangebylex(self._lanes, *_for_good(lane), 0, limit)
        keys = [entry[27:] for entry in entries]
        dues = self.client.zmscore(self._due, keys) if keys else []
        # An earlier release moves or removes a job, and leaves its entry.
        is_true = [
            due is not None and abs(due - float(e[8:27])) < 1 for e, due in zip(entries, dues, strict=True)
        ]
        if stale := [entry for entry, ok in zip(entries, is_true, strict=True) if not ok]:
            self.client.zrem(self._lanes, *stale)
        return [key.decode() for key, ok in zip(keys, is_true, strict=True) if ok]

    def claim(self, key: str, seconds: float) -> Parked | None:
        reply = self._run(scripts.CLAIM, key, seconds)
        return self._taken(reply) if reply else None

    def release(self, jobs: Sequence[Parked], wait: float) -> None:
        self._run(scripts.RELEASE, wait, *_pairs(jobs))

    def remove(self, jobs: Sequence[Parked]) -> None:
        self._run(scripts.REMOVE, *_pairs(jobs))

    def keys(self, prefix: str) -> list[str]:
        start = b"[" + prefix.encode()
        return [key.decode() for key in self.client.zrangebylex(self._names, start, start + b"\xff")]

    def waiting(self) -> Iterator[Parked]:
        start = 0
        while page := self.client.zrange(self._due, start, start + _PAGE - 1):
            yield from self.look_up(page)
            start += _PAGE

    def count(self) -> int:
        return int(self.client.zcard(self._names))

    def peek(self, key: str) -> Parked | None:
        message = self.client.hget(self._messages, key)
        return next((replace(job, message=message) for job in self.look_up([key]) if message), None)

    def look_up(self, keys: Sequence[str | bytes]) -> list[Parked]:
        if not (names := [key.encode() if isinstance(key, str) else key for key in keys]):
            return []
        pipeline = self.client.pipeline().zmscore(self._due, names)
        pipeline.hmget(self._labels, names).hmget(self._abouts, names).zmscore(self._held, names)
        jobs = [
            (self._job(key, due, label, b"", about), held)
            for key, due, label, about, held in zip(names, *pipeline.execute(), strict=True)
            if label and due is not None
        ]
        return [replace(job, is_released=True) if job.guard and held is None else job for job, held in jobs]

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        for members in self._pages(self._terms, digits):
            yield self.look_up([member[DIGITS:] for member in members])

    def count_with_term(self, digits: str, most: int) -> int:
        return int(self.client.zlexcount(self._terms, f"[{digits}", f"({digits}~"))

    def rewrite(self, job: Parked) -> None:
        label = self.label_of(job, job.guard, job.environment)
        self._run(scripts.REWRITE, job.key, job.token, self.about_of(job), label, job.message)

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        for keys in self._pages(self._names, "") if self.count() != self.client.hlen(self._abouts) else ():
            abouts = self.client.hmget(self._abouts, keys)
            yield [key.decode() for key, about in zip(keys, abouts, strict=True) if about is None]

    def sweep_index(self) -> Iterator[int]:
        """An earlier release removes a job, and leaves its terms."""
        keys = (key for key, _ in self.client.hscan_iter(self._abouts, count=_PAGE))
        while page := list(islice(keys, _PAGE)):
            self._run(scripts.SWEEP, *page)
            yield len(page)

    def _pages(self, key: str, prefix: str) -> Iterator[list[bytes]]:
        """The members of a sorted set that start so."""
        start, end = b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"
        while page := self.client.zrangebylex(key, start, end, 0, _PAGE):
            yield page
            start = b"(" + page[-1]

    def count_held(self) -> int:
        return int(self.client.zcard(self._held))

    def label_of(self, job: Parked, guard: str | None = None, environment: str | None = None) -> str:
        name, bracket, key = job.why.partition("[")
        why = name + bracket + self.scope.keyring.seal(key)
        fields = {"v": PARKED_FORMAT, "id": job.task_id, "task": job.task_name, "why": why}
        if environment is None:
            environment, lane = self.scope.environment, self.scope.lane(job.lane)
        else:
            lane = job.lane
        more = {"lane": lane, "guard": guard, "since": job.since, "environment": environment}
        return job.token + json.dumps(fields | {name: value for name, value in more.items() if value})

    def about_of(self, job: Parked) -> str:
        return job.about.dump(self.scope.keyring) if job.about else ""

    def _taken(self, text: bytes) -> Parked:
        due, key_size, label_size, rest = text.split(b" ", 3)
        label, message = int(key_size), int(key_size) + int(label_size)
        return self._job(rest[:label], due, rest[label:message], rest[message:])

    def _job(
        self, key: bytes, due: bytes | float, label: bytes, message: bytes = b"", about: bytes = b""
    ) -> Parked:
        try:
            fields = dict(json.loads(label[32:].decode()))
        except (ValueError, TypeError):  # a damaged label must not hold up the rest of its batch
            fields = {}
        return Parked(
            key=key.decode(),
            task_id=fields.get("id", ""),
            task_name=fields.get("task", ""),
            why=self.scope.keyring.open(fields.get("why", "")),
            lane=fields.get("lane", ""),
            message=message,
            due=float(due),
            since=fields.get("since"),
            guard=fields.get("guard", ""),
            environment=fields.get("environment", ""),
            about=About.load(about, self.scope.keyring) if about else None,
            token=label[:32].decode(errors="replace"),
        )

    def _run(self, script: str, *args: object) -> Any:
        return self._scripts[script](self.redis_keys, args)
