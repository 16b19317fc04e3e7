"""How often each task was retried, succeeded after that, and gave up, by the hour."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from celery_retrykit.stores.redis.client import Client

TREND_FORMAT = 1
KEPT_HOURS = 31 * 24
#: What is counted. Any higher number is a success at that attempt.
GIVE_UP, RETRY = 0, 1
#: Stands for every later attempt too.
LAST_ATTEMPT = 20


class Event(NamedTuple):
    #: Since the epoch.
    minute: int
    task: str
    kind: int
    #: For a give-up that has a row, the row's fingerprint.
    cause: str = ""


class Point(NamedTuple):
    """What a stored trend counts: the events of one hour."""

    #: Since the epoch.
    hour: int
    task: str
    kind: int


def this_minute() -> int:
    return int(time.time() // 60)


def this_hour() -> int:
    return this_minute() // 60


def points_of(events: Mapping[Event, int]) -> Counter[Point]:
    points: Counter[Point] = Counter()
    for event, count in events.items():
        points[Point(event.minute // 60, event.task, event.kind)] += count
    return points


class Trends(Protocol):
    def add(self, events: Mapping[Event, int]) -> None:
        """All of them, or none."""

    def by_task(self, since: int) -> Counter[tuple[str, int]]:
        """The counts from that hour on, by task and kind."""

    def by_hour(self, since: int, task: str | None) -> Counter[tuple[int, int]]:
        """The counts of one task or of all, by hour and kind."""


class RedisTrends:
    """A hash for each hour."""

    def __init__(self, client: Client, prefix: str) -> None:
        self.client, self.prefix = client, f"{prefix}:trends:{TREND_FORMAT}:"

    def add(self, events: Mapping[Event, int]) -> None:
        pipeline = self.client.pipeline()
        for (hour, task, kind), count in points_of(events).items():
            key = f"{self.prefix}{hour}"
            pipeline.hincrby(key, f"{kind} {task}", count).expireat(key, (hour + KEPT_HOURS) * 3600)
        pipeline.execute()

    def by_task(self, since: int) -> Counter[tuple[str, int]]:
        found: Counter[tuple[str, int]] = Counter()
        for point, count in self._points(since).items():
            found[point.task, point.kind] += count
        return found

    def by_hour(self, since: int, task: str | None) -> Counter[tuple[int, int]]:
        found: Counter[tuple[int, int]] = Counter()
        for point, count in self._points(since).items():
            found[point.hour, point.kind] += count * (task in (None, point.task))
        return +found

    def _points(self, since: int) -> dict[Point, int]:
        pipeline, hours = self.client.pipeline(transaction=False), range(since, this_hour() + 1)
        for hour in hours:
            pipeline.hgetall(f"{self.prefix}{hour}")
        return {
            Point(hour, task, int(kind)): int(count)
            for hour, fields in zip(hours, pipeline.execute(), strict=True)
            for name, count in fields.items()
            for kind, _, task in [name.decode().partition(" ")]
        }
