"""Reading and finding the jobs that are parked in Redis."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from celery_retrykit.stores.index import DIGITS, About
from celery_retrykit.stores.parking import PARKED_FORMAT, Parked
from celery_retrykit.stores.redis import parking_scripts as scripts
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.scope import PLAIN, Scope
from celery_retrykit.stores.waits import stored_wait

PAGE = 500
_TOKEN = 32


def starting_with(prefix: str) -> tuple[bytes, bytes]:
    """The range of a sorted set's members that have this prefix."""
    return b"[" + prefix.encode(), b"(" + prefix.encode() + b"\xff"


def _fields_of(label: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(label[_TOKEN:].decode()))
    except (ValueError, TypeError):  # a damaged label must not hold up the rest of its batch
        return {}


class RedisParkedSearch:
    def __init__(self, client: Client, prefix: str, scope: Scope = PLAIN) -> None:
        self.client, self.prefix, self.scope = client, prefix, scope
        #: By their names in Lua, and in the order in which each script takes them.
        self.key_of = {name: f"{prefix}:{key}" for name, key in scripts.PARKING_KEYS.items()}
        self.redis_keys = list(self.key_of.values())
        self._scripts: dict[str, Any] = {}

    def keys(self, prefix: str) -> list[str]:
        return [key.decode() for key in self.client.zrangebylex(self.key_of["names"], *starting_with(prefix))]

    def waiting(self) -> Iterator[Parked]:
        start = 0
        while page := self.client.zrange(self.key_of["due"], start, start + PAGE - 1):
            yield from self.look_up(page)
            start += PAGE

    def count(self) -> int:
        return int(self.client.zcard(self.key_of["names"]))

    def intact(self, keys: Sequence[str]) -> set[str]:
        return {key.decode() for key in self.run(scripts.INTACT, *keys)}

    def count_held(self, holder: str | None = None) -> int:
        return int(
            self.client.zlexcount(self.key_of["holds"], *starting_with(f"{holder} " if holder else ""))
        )

    def peek(self, key: str) -> Parked | None:
        message = self.client.hget(self.key_of["messages"], key)
        return next((replace(job, message=message) for job in self.look_up([key]) if message), None)

    def look_up(self, keys: Sequence[str | bytes]) -> list[Parked]:
        if not (names := [key.encode() if isinstance(key, str) else key for key in keys]):
            return []
        pipeline = self.client.pipeline().zmscore(self.key_of["due"], names)
        for table in ("labels", "abouts", "hold_of"):
            pipeline.hmget(self.key_of[table], names)
        return [
            self.job_from(key, due, label, about=about, is_held=hold is not None)
            for key, due, label, about, hold in zip(names, *pipeline.execute(), strict=True)
            if label and due is not None
        ]

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        for members in self._pages("terms", digits):
            yield self.look_up([member[DIGITS:] for member in members])

    def count_with_term(self, digits: str, most: int) -> int:
        return int(self.client.zlexcount(self.key_of["terms"], *starting_with(digits)))

    def rewrite(self, job: Parked) -> None:
        """The rest of its label stays as it is, since a job in format 1 is converted by what that says."""
        stored = _fields_of(self.client.hget(self.key_of["labels"], job.key) or b"")
        label = job.token + json.dumps(stored | {"why": self._sealed(job.why)})
        self.run(scripts.REWRITE, job.key, job.token, self.about_of(job), label, job.message)

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        if self.count() == self.client.hlen(self.key_of["abouts"]):
            return
        for keys in self._pages("names", ""):
            abouts = self.client.hmget(self.key_of["abouts"], keys)
            yield [key.decode() for key, about in zip(keys, abouts, strict=True) if about is None]

    def label_of(self, job: Parked) -> str:
        """For a job that this process parks."""
        why, lane = self._sealed(job.why), self.scope.lane(job.lane)
        fields = {"v": PARKED_FORMAT, "id": job.task_id, "task": job.task_name, "kind": job.kind, "why": why}
        optional = {"lane": lane, "since": job.since, "environment": self.scope.environment}
        return job.token + json.dumps(fields | {name: value for name, value in optional.items() if value})

    def about_of(self, job: Parked) -> str:
        return job.about.dump(self.scope.keyring) if job.about else ""

    def job_from(
        self,
        key: bytes,
        due: bytes | float,
        label: bytes,
        message: bytes = b"",
        about: bytes = b"",
        is_held: bool = True,
    ) -> Parked:
        fields = _fields_of(label)
        wait = stored_wait(float(due), self.scope.keyring.open(fields.get("why", "")), fields.get("kind"))
        return Parked(
            wait.due,
            wait.kind,
            wait.held_by,
            key=key.decode(),
            task_id=fields.get("id", ""),
            task_name=fields.get("task", ""),
            lane=fields.get("lane", ""),
            message=message,
            since=fields.get("since"),
            environment=fields.get("environment", ""),
            is_released=wait.kind.is_hold and not is_held and "kind" in fields,
            about=About.load(about, self.scope.keyring) if about else None,
            token=label[:_TOKEN].decode(errors="replace"),
        )

    def run(self, script: str, *args: object) -> Any:
        if script not in self._scripts:
            self._scripts[script] = self.client.register_script(script)
        return self._scripts[script](self.redis_keys, args)

    def _sealed(self, why: str) -> str:
        name, bracket, key = why.partition("[")
        return name + bracket + self.scope.keyring.seal(key)

    def _pages(self, table: str, prefix: str) -> Iterator[list[bytes]]:
        start, end = starting_with(prefix)
        while page := self.client.zrangebylex(self.key_of[table], start, end, 0, PAGE):
            yield page
            start = b"(" + page[-1]
