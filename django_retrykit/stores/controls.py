"""The records that steer a running system, as a table."""

from collections.abc import Sequence

from django.db import IntegrityError, transaction
from django.db.models import QuerySet

from celery_retrykit.stores.controls import Stored
from django_retrykit.models import Control


class DatabaseControls:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _records(self) -> QuerySet[Control]:
        return Control.objects.using(self.alias)

    def ping(self) -> None:
        self._records.filter(kind="").update(revision=0)

    def read(self, kinds: Sequence[str]) -> list[Stored]:
        return sorted(self._records.filter(kind__in=kinds).values_list("kind", "name", "revision", "data"))

    def write(self, kind: str, id_: str, revision: int, data: str | None) -> bool:
        current = self._records.filter(kind=kind, name=id_, revision=revision)
        if data is None:
            return bool(current.delete()[0])
        if revision:
            return bool(current.update(revision=revision + 1, data=data))
        try:
            with transaction.atomic(self.alias):
                self._records.create(kind=kind, name=id_, revision=1, data=data)
        except IntegrityError:
            return False
        return True
