"""The progress of the items of maps and chunks. It shares the table of task results, under ids of its own."""

import json
import time

from django.db import connections
from django.db.models import QuerySet

from celery_retrykit.stores.items import KEPT_FOR
from celery_retrykit.stores.sealing import Keyring
from django_retrykit.models import TaskRecord

_PREFIX = "items:"


class DatabaseItems:
    """These records are never `is_finished`, and their `changed` is the time at which they expire."""

    def __init__(self, alias: str, keyring: Keyring) -> None:
        self.alias, self.keyring = alias, keyring

    @property
    def _records(self) -> QuerySet[TaskRecord]:
        return TaskRecord.objects.using(self.alias)

    def ping(self) -> None:
        self._records.filter(id="").update(changed=0)

    def put(self, chunk: str, name: str, text: str) -> None:
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._records.bulk_create(
            [_record(chunk, name, text)],
            update_conflicts=True,
            update_fields=["changed", "data"],
            unique_fields=["id"] if names_its_key else None,
        )

    def add(self, chunk: str, name: str, text: str) -> str:
        self._records.bulk_create([record := _record(chunk, name, text)], ignore_conflicts=True)
        return self._text(self._records.values_list("data", flat=True).get(id=record.id))

    def read(self, chunk: str) -> dict[str, str]:
        found = self._of(chunk).values_list("id", "data")
        return {id_.split(":", 2)[2]: self._text(data) for id_, data in found}

    def expire(self, chunk: str, seconds: int) -> None:
        self._of(chunk).update(changed=time.time() + seconds)

    def expired(self) -> QuerySet[TaskRecord]:
        return self._records.filter(id__startswith=_PREFIX, changed__lte=time.time())

    def _of(self, chunk: str) -> QuerySet[TaskRecord]:
        return self._records.filter(id__startswith=f"{_PREFIX}{chunk}:")

    def _text(self, data: str) -> str:
        """A rotation of keys encrypts every record of the table."""
        return str(json.loads(self.keyring.open(data))["text"])


def _record(chunk: str, name: str, text: str) -> TaskRecord:
    data = json.dumps({"v": 1, "kwargs": {}, "text": text})  # an erasure reads the `kwargs` of every record
    return TaskRecord(id=f"{_PREFIX}{chunk}:{name}", changed=time.time() + KEPT_FOR, data=data)
