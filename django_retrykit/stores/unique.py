"""The keys of unique jobs, as a table. A key is locked only in a short transaction of retrykit's own."""

import time
from dataclasses import replace

from django.db import connections, transaction
from django.db.models import Q, QuerySet

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.unique import UNIQUE_FORMAT, Holder
from django_retrykit.models import UniqueKey
from django_retrykit.stores.outbox import DatabaseOutbox


class DatabaseUniqueKeys:
    def __init__(self, outbox: DatabaseOutbox) -> None:
        self.parking, self.alias, self.take_out = outbox.parking, outbox.alias, outbox.take_out

    @property
    def _keys(self) -> QuerySet[UniqueKey]:
        return UniqueKey.objects.using(self.alias)

    def ping(self) -> None:
        self._keys.filter(key="").update(job="")

    def holder(self, key: str) -> Holder | None:
        found = self._keys.filter(key=key, expires__gt=time.time()).values_list(*Holder._fields).first()
        return Holder(*found) if found else None

    def take(
        self, key: str, old: Holder | None, new: Holder, ttl: float, job: Parked | None, wait: float
    ) -> bool:
        with transaction.atomic(self.alias):
            self._lock(key)
            current = self.holder(key)
            is_taken = (current and current.job) == (old and old.job)
            if is_taken and job and current and current.job == new.job:
                is_taken = bool(self.parking.withdraw([replace(job, token=current.token)]))
            if is_taken:
                holder = new._replace(running=current.running if current else None)
                self._keys.filter(key=key).update(**holder._asdict(), expires=time.time() + ttl)
                if job:
                    self.parking.park(job, wait)
        return is_taken

    def begin_attempt(self, key: str, job: str) -> bool:
        row = self._keys.filter(key=key, expires__gt=time.time())
        return bool(row.filter(Q(running=None) | Q(running=job)).update(running=job)) or not row.exists()

    def end_attempt(self, key: str, job: str) -> None:
        self._keys.filter(key=key, running=job).update(running=None)

    def free(self, key: str, job: str) -> None:
        if not self._keys.filter(key=key, job=job).delete()[0]:
            self.end_attempt(key, job)

    def expired(self) -> QuerySet[UniqueKey]:
        """The keys whose time ran out before their jobs ended."""
        return self._keys.filter(expires__lte=time.time())

    def _lock(self, key: str) -> None:
        """One statement locks the row, or adds an expired one. On MySQL, a failed INSERT and an UPDATE can deadlock."""
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._keys.bulk_create(
            [UniqueKey(key=key, expires=0, format_version=UNIQUE_FORMAT)],
            update_conflicts=True,
            update_fields=["format_version"],
            unique_fields=["key"] if names_its_key else None,
        )
