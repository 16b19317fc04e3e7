"""The results of Django's tasks, as a table."""

import json
import time
from typing import Any

from django.db import connections
from django.db.models import Exists, OuterRef, QuerySet

from celery_retrykit.messages.envelope import MissingKey, NewerFormat
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.text import SEALED, explained
from django_retrykit.models import FailedJob, TaskRecord
from django_retrykit.stores.pruning import first_page

RECORD_FORMAT = 1


class DatabaseRecords:
    def __init__(self, alias: str, kept_for: float | None, keyring: Keyring) -> None:
        self.alias, self.kept_for, self.keyring = alias, kept_for, keyring

    @property
    def _records(self) -> QuerySet[TaskRecord]:
        return TaskRecord.objects.using(self.alias)

    def ping(self) -> None:
        self._records.filter(id="").update(changed=0)

    def get(self, task_id: str) -> dict[str, Any] | None:
        if (text := self._records.filter(id=task_id).values_list("data", flat=True).first()) is None:
            return None
        if (text := self.keyring.open(text)).startswith(SEALED):
            raise MissingKey(f"The result is {explained(text)[1:-1]}.")
        data: dict[str, Any] = json.loads(text)
        if (version := data.pop("v")) > RECORD_FORMAT:
            raise NewerFormat(f"The result was stored in format {version}. Upgrade retrykit to open it.")
        return data

    def put(self, task_id: str, data: dict[str, Any]) -> None:
        text, is_finished = json.dumps({"v": RECORD_FORMAT, **data}), data["finished_at"] is not None
        names_its_key = connections[self.alias].features.supports_update_conflicts_with_target
        self._records.bulk_create(
            [
                TaskRecord(
                    id=task_id, changed=time.time(), is_finished=is_finished, data=self.keyring.seal(text)
                )
            ],
            update_conflicts=True,
            update_fields=["changed", "is_finished", "data"],
            unique_fields=["id"] if names_its_key else None,
        )

    def forget(self, task_id: str) -> None:
        self._records.filter(id=task_id).delete()

    def scrub(self, scrub: Scrub) -> None:
        for task_id, stored in self._records.values_list("id", "data").iterator():
            text, record = self.keyring.open(stored), self._records.filter(id=task_id)
            if scrub.is_for_all:
                record.filter(data=stored).update(data=self.keyring.seal(text))
            elif scrub.drops(task_id, {} if text.startswith(SEALED) else json.loads(text)["kwargs"]):
                is_to_go = scrub.note("Results of Django's tasks", [task_id], [""])
                if is_to_go:
                    record.delete()

    def expired(self) -> QuerySet[TaskRecord]:
        """A result stays for as long as its job has a row. It is renewed, so that the next look skips it."""
        if self.kept_for is None:
            return self._records.none()
        old = self._records.filter(is_finished=True, changed__lte=time.time() - self.kept_for)
        has_row = Exists(FailedJob.objects.filter(task_id=OuterRef("id")))
        old.filter(pk__in=first_page(old.filter(has_row))).update(changed=time.time())
        return old.exclude(has_row)
