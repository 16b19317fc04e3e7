"""The keys of unique jobs, as a table. A key that a transaction takes is free again if that rolls back."""

import time
from dataclasses import replace

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.unique import Holder
from django_retrykit.models import UniqueKey
from django_retrykit.stores.parking import DatabaseParking

_PRUNED_AT_ONCE = 500


class DatabaseUniqueKeys:
    def __init__(self, parking: DatabaseParking) -> None:
        self.parking, self.alias = parking, parking.alias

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
        fields = {**new._asdict(), "expires": time.time() + ttl}
        with transaction.atomic(self.alias):
            if old is None:
                is_taken = self._create(key, fields)
            else:
                is_taken = bool(self._keys.filter(key=key, job=old.job, token=old.token).update(**fields))
                if is_taken and job and old.job == new.job:
                    is_taken = bool(self.parking.withdraw([replace(job, token=old.token)]))
            if is_taken and job:
                self.parking.park(job, wait)
            transaction.set_rollback(not is_taken, self.alias)
        return is_taken

    def free(self, key: str, job: str) -> None:
        self._keys.filter(key=key, job=job).delete()

    def prune(self) -> float:
        """A dispatcher's duty: the keys whose time ran out before their jobs ended."""
        expired = self._keys.filter(expires__lte=time.time())
        keys = list(expired.values_list("key", flat=True)[:_PRUNED_AT_ONCE])
        return 0.2 if expired.filter(key__in=keys).delete()[0] == _PRUNED_AT_ONCE else 60.0

    def _create(self, key: str, fields: dict[str, object]) -> bool:
        """If another transaction has just taken the key, this waits to see whether it commits."""
        try:
            with transaction.atomic(self.alias):
                self._keys.create(key=key, **fields)
        except IntegrityError:
            return bool(self._keys.filter(key=key, expires__lte=time.time()).update(**fields))
        return True
