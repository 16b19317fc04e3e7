"""The counts behind the console's charts, and the list of causes. No job depends on them."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from django.db import transaction
from django.db.models import Exists, F, OuterRef, Sum
from django.db.models.functions import Floor

from celery_retrykit.stores.failures import Status
from django_retrykit.models import FailedJob, Incident, Tally

RETRIES, FAILURES = "retries", "failures"

_KEPT_MINUTES = 8 * 24 * 60
_FLUSH_EVERY = 5.0
_PRUNE_EVERY = 3600.0
_PRUNED_AT_ONCE = 500


def _minute() -> int:
    return int(time.time() // 60)


class Statistics:
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self._lock = threading.Lock()
        self._retries = 0
        self._next_prune = 0.0

    def count_retry(self) -> None:
        with self._lock:
            self._retries += 1

    def count_failure(self, values: dict[str, Any]) -> None:
        """`values` are the columns of the row that was just written."""
        names = ("fingerprint", "task_name", "queue", "exception_type", "exception_message")
        with transaction.atomic(self.alias):
            incident = Incident(**{name: values[name] for name in names})
            Incident.objects.using(self.alias).bulk_create([incident], ignore_conflicts=True)
        self._add([FAILURES, values["fingerprint"]], 1)

    def flush(self) -> float:
        """The dispatcher's duty. Retries are written in bulk, so that a retry costs no query."""
        if retries := self._retries:
            self._add([RETRIES], retries)
            with self._lock:
                self._retries -= retries
        if time.monotonic() >= self._next_prune and not self._prune():
            self._next_prune = time.monotonic() + _PRUNE_EVERY
        return _FLUSH_EVERY

    def series(self, keys: Iterable[str], minutes: int, count: int) -> dict[str, list[int]]:
        """For each key, the sums of the last `count` spans of `minutes`, oldest first."""
        start = _minute() + 1 - minutes * count
        tallies = Tally.objects.using(self.alias).filter(key__in=keys, minute__range=(start, _minute()))
        spans = tallies.values_list("key", Floor((F("minute") - start) / minutes)).annotate(Sum("count"))
        series: dict[str, list[int]] = defaultdict(lambda: [0] * count)
        for key, span, total in spans:
            series[key][int(span)] = int(total)
        return series

    def _add(self, keys: list[str], count: int) -> None:
        tallies, minute = Tally.objects.using(self.alias), _minute()
        with transaction.atomic(self.alias):
            tallies.bulk_create([Tally(key=key, minute=minute) for key in keys], ignore_conflicts=True)
        with transaction.atomic(self.alias):
            tallies.filter(key__in=keys, minute=minute).update(count=F("count") + count)

    def _prune(self) -> bool:
        """True if there may be more."""
        jobs = FailedJob.objects.filter(status__in=list(Status), fingerprint=OuterRef("fingerprint"))
        more = False
        for old in (
            Tally.objects.using(self.alias).filter(minute__lt=_minute() - _KEPT_MINUTES),
            Incident.objects.using(self.alias).filter(~Exists(jobs), is_open=False),
        ):
            keys = list(old.values_list("pk", flat=True)[:_PRUNED_AT_ONCE])
            old.filter(pk__in=keys).delete()
            more |= len(keys) == _PRUNED_AT_ONCE
        return more
