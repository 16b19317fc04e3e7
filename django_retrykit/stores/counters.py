"""Counters that expire, as a table."""

import time
from collections.abc import Sequence

from django.db import IntegrityError
from django.db.models import F, QuerySet

from django_retrykit.models import Mark


class DatabaseCounters:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _counters(self) -> QuerySet[Mark]:
        return Mark.objects.using(self.alias)

    def ping(self) -> None:
        self._counters.filter(key="").update(count=0)

    def bump(self, key: str, ttl: float) -> int:
        now = time.time()
        self._counters.filter(expires__lte=now).delete()
        self._counters.bulk_create([Mark(key=key, count=0, expires=now + ttl)], ignore_conflicts=True)
        mark = self._counters.filter(key=key)
        mark.update(count=F("count") + 1, expires=now + ttl)
        return int(mark.values_list("count", flat=True).first() or 1)

    def claim(self, key: str, count: int, ttl: float, force: bool) -> int | None:
        fields = {"count": count, "expires": time.time() + ttl}
        while True:
            try:
                self._counters.create(key=key, **fields)
                return None
            except IntegrityError:
                free = self._counters.filter(key=key, **{} if force else {"expires__lte": time.time()})
                if free.update(**fields):
                    return None
                if (found := self.read(key)) is not None:
                    return found

    def put(self, keys: Sequence[str], count: int, ttl: float) -> None:
        fields = {"count": count, "expires": time.time() + ttl}
        if self._counters.filter(key__in=keys).update(**fields) < len(keys):
            self._counters.bulk_create([Mark(key=key, **fields) for key in keys], ignore_conflicts=True)

    def read(self, key: str) -> int | None:
        return self._counters.filter(key=key, expires__gt=time.time()).values_list("count", flat=True).first()

    def present(self, keys: Sequence[str]) -> set[str]:
        return set(self._counters.filter(key__in=keys, expires__gt=time.time()).values_list("key", flat=True))

    def clear(self, *keys: str) -> None:
        self._counters.filter(key__in=keys).delete()
