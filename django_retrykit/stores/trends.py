"""The counts of events, in two tables that are always written together.

Trend has them by hour and task. Tally has them by minute, and by cause, for the overview and the list of incidents.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from django.db import transaction
from django.db.models import F, QuerySet, Sum
from django.db.models.functions import Floor

from celery_retrykit.capture import digest
from celery_retrykit.stores.trends import GIVE_UP, KEPT_HOURS, RETRY, Event, points_of, this_hour, this_minute
from django_retrykit.models import Tally, Trend

#: Two of the tallies' keys. Each other key is the fingerprint of a cause.
RETRIES, FAILURES = "retries", "failures"
_KEYS = {RETRY: RETRIES, GIVE_UP: FAILURES}
_KEPT_MINUTES = 8 * 24 * 60


class DatabaseTrends:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _trends(self) -> QuerySet[Trend]:
        return Trend.objects.using(self.alias)

    @property
    def _tallies(self) -> QuerySet[Tally]:
        return Tally.objects.using(self.alias)

    def ping(self) -> None:
        self._tallies.filter(key="").update(count=0)
        self._trends.filter(key="").update(count=0)

    def add(self, events: Mapping[Event, int]) -> None:
        # Both are sorted, so that two workers cannot deadlock.
        tallies = sorted(_tallies_of(events).items())
        points = [(digest(*map(str, point)), point, n) for point, n in sorted(points_of(events).items())]
        with transaction.atomic(self.alias):
            new_tallies = [Tally(key=key, minute=minute) for (key, minute), _ in tallies]
            self._tallies.bulk_create(new_tallies, ignore_conflicts=True)
            new_trends = [Trend(key=key, **point._asdict()) for key, point, _ in points]
            self._trends.bulk_create(new_trends, ignore_conflicts=True)
        with transaction.atomic(self.alias):
            for (key, minute), count in tallies:
                self._tallies.filter(key=key, minute=minute).update(count=F("count") + count)
            for key, _, count in points:
                self._trends.filter(key=key).update(count=F("count") + count)

    def series(self, keys: Iterable[str], start: int, minutes: int, count: int) -> dict[str, list[int]]:
        """For each key of a tally, the sums of `count` spans of `minutes`, from the minute `start` on."""
        tallies = self._tallies.filter(key__in=keys, minute__range=(start, start + minutes * count - 1))
        spans = tallies.values_list("key", Floor((F("minute") - start) / minutes)).annotate(Sum("count"))
        series: dict[str, list[int]] = defaultdict(lambda: [0] * count)
        for key, span, total in spans:
            series[key][int(span)] = int(total)
        return series

    def by_task(self, since: int) -> Counter[tuple[str, int]]:
        sums = self._trends.filter(hour__gte=since).values_list("task", "kind").annotate(Sum("count"))
        return Counter({(task, kind): int(count) for task, kind, count in sums})

    def by_hour(self, since: int, task: str | None) -> Counter[tuple[int, int]]:
        trends = self._trends.filter(hour__gte=since, **{} if task is None else {"task": task})
        sums = trends.values_list("hour", "kind").annotate(Sum("count"))
        return Counter({(hour, kind): int(count) for hour, kind, count in sums})

    def expired(self) -> QuerySet[Trend]:
        return self._trends.filter(hour__lt=this_hour() - KEPT_HOURS)

    def expired_tallies(self) -> QuerySet[Tally]:
        return self._tallies.filter(minute__lt=this_minute() - _KEPT_MINUTES)


def _tallies_of(events: Mapping[Event, int]) -> Counter[tuple[str, int]]:
    tallies: Counter[tuple[str, int]] = Counter()
    for event, count in events.items():
        for key in filter(None, (_KEYS.get(event.kind), event.cause)):
            tallies[key, event.minute] += count
    return tallies
