"""The trends as a table."""

from collections import Counter
from collections.abc import Mapping

from django.db import transaction
from django.db.models import F, QuerySet, Sum

from celery_retrykit.capture import digest
from celery_retrykit.stores.trends import KEPT_HOURS, Point, this_hour
from django_retrykit.models import Trend


class DatabaseTrends:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _trends(self) -> QuerySet[Trend]:
        return Trend.objects.using(self.alias)

    def ping(self) -> None:
        self._trends.filter(key="").update(count=0)

    def add(self, counts: Mapping[Point, int]) -> None:
        # In one order, so that two workers cannot deadlock.
        points = {digest(*map(str, point)): point for point in sorted(counts)}
        with transaction.atomic(self.alias):
            rows = [Trend(key=key, **point._asdict()) for key, point in points.items()]
            self._trends.bulk_create(rows, ignore_conflicts=True)
        with transaction.atomic(self.alias):
            for key, point in points.items():
                self._trends.filter(key=key).update(count=F("count") + counts[point])

    def by_task(self, since: int) -> Counter[tuple[str, int]]:
        sums = self._trends.filter(hour__gte=since).values_list("task", "kind").annotate(Sum("count"))
        return Counter({(task, kind): int(count) for task, kind, count in sums})

    def by_hour(self, since: int, task: str | None) -> Counter[tuple[int, int]]:
        trends = self._trends.filter(hour__gte=since, **{} if task is None else {"task": task})
        sums = trends.values_list("hour", "kind").annotate(Sum("count"))
        return Counter({(hour, kind): int(count) for hour, kind, count in sums})

    def prune(self) -> float:
        self._trends.filter(hour__lt=this_hour() - KEPT_HOURS).delete()
        return 3600.0
