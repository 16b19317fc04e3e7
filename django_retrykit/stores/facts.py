"""Small facts in a table. A duty deletes those that have expired."""

from collections.abc import Sequence

from django.db import IntegrityError, connections
from django.db.models import F, QuerySet

from django_retrykit.models import Mark
from django_retrykit.stores.clock import DatabaseNow, database_time

_NEVER = 1e18
_FEW = 10


class DatabaseFacts:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _facts(self) -> QuerySet[Mark]:
        return Mark.objects.using(self.alias)

    def ping(self) -> None:
        self._facts.filter(key="").update(count=0)

    def put(self, keys: Sequence[str], value: int, seconds: float) -> None:
        # For many facts, Django takes longer to compile the expression for each than the database to say its time.
        expires = (database_time(self.alias) if len(keys) > _FEW else DatabaseNow()) + seconds
        # Sorted, so that two processes cannot deadlock.
        self._write([Mark(key=key, count=value, expires=expires) for key in sorted(keys)])

    def put_if_absent(self, key: str, seconds: float) -> bool:
        self.expired().filter(key=key).delete()
        try:
            self._facts.create(key=key, count=1, expires=DatabaseNow() + seconds)
        except IntegrityError:
            return False
        return True

    def add_one(self, key: str, seconds: float) -> int:
        if self.put_if_absent(key, seconds):
            return 1
        self._facts.filter(key=key).update(count=F("count") + 1, expires=DatabaseNow() + seconds)
        return self.read([key]).get(key, 1)

    def read(self, keys: Sequence[str]) -> dict[str, int]:
        return dict(self._facts.filter(key__in=keys, expires__gt=DatabaseNow()).values_list("key", "count"))

    def remove(self, keys: Sequence[str]) -> None:
        self._facts.filter(key__in=keys).delete()

    def expired(self) -> QuerySet[Mark]:
        return self._facts.filter(expires__lte=DatabaseNow())

    def lock_until_commit(self, name: str) -> None:
        """Wait for any other transaction that has this lock. The lock is a row that never expires."""
        self._write([Mark(key=name, count=0, expires=_NEVER)])

    def _write(self, facts: list[Mark]) -> None:
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._facts.bulk_create(
            facts,
            update_conflicts=True,
            update_fields=["count", "expires"],
            unique_fields=["key"] if names_its_key else None,
        )
