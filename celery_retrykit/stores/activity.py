"""The log of what people have done, for anyone who may see the jobs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pydantic import TypeAdapter

from celery_retrykit.stores.redis.client import Client

ACTION_FORMAT = 1
_MOST_IN_REDIS = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Action:
    at: float
    by: str
    #: Such as "cancelled".
    verb: str
    #: What it was done to, in words.
    subject: str
    detail: str = ""
    #: The id by which a page finds the actions on its job, batch or breaker.
    ref: str = ""
    format_version: int = ACTION_FORMAT


class Activity(Protocol):
    def add(self, action: Action) -> None: ...

    def latest(self, limit: int, ref: str | None = None, before: float | None = None) -> list[Action]:
        """Newest first."""

    def rewrite(self, change: Callable[[Action], Action]) -> int:
        """Change the stored entries, and return how many have changed."""


_ACTION = TypeAdapter(Action)


class RedisActivity:
    """The latest actions, in a Redis list."""

    def __init__(self, client: Client, prefix: str) -> None:
        self.client, self.key = client, f"{prefix}:activity"

    def add(self, action: Action) -> None:
        pipeline = self.client.pipeline().lpush(self.key, _ACTION.dump_json(action))
        pipeline.ltrim(self.key, 0, _MOST_IN_REDIS - 1).execute()

    def latest(self, limit: int, ref: str | None = None, before: float | None = None) -> list[Action]:
        entries = self.client.lrange(self.key, 0, -1)
        actions = (_ACTION.validate_json(entry) for entry in entries if (ref or "").encode() in entry)
        return [a for a in actions if ref in (None, a.ref) and (before is None or a.at < before)][:limit]

    def rewrite(self, change: Callable[[Action], Action]) -> int:
        count = 0
        for entry in self.client.lrange(self.key, 0, -1):
            if (new := change(old := _ACTION.validate_json(entry))) != old:
                pipeline = self.client.pipeline().linsert(self.key, "before", entry, _ACTION.dump_json(new))
                count += pipeline.lrem(self.key, 1, entry).execute()[1]
        return count
