"""The sends that were merged with a unique job at their commit, as a table.

For one of Django's tasks, the row takes the place of the send's own record, and stays as long as the job's does.
"""

import time
from itertools import groupby

from django.db.models import Exists, OuterRef, QuerySet

from celery_retrykit.capture import digest
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.unique import Merge
from django_retrykit.models import MergedSend, TaskRecord
from django_retrykit.stores.pruning import PAGE


class DatabaseMergedSends:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.environment = alias, scope.environment

    @property
    def _sends(self) -> QuerySet[MergedSend]:
        return MergedSend.objects.using(self.alias)

    def ping(self) -> None:
        self._sends.filter(key="").update(due=None)

    def add(self, task_id: str, into: str, task_name: str, replaces: bool, wants_result: bool) -> None:
        records, now = TaskRecord.objects.using(self.alias), time.time()
        record = records.filter(id=task_id).first()
        if record or wants_result:
            send = MergedSend(key=digest(task_id), task_id=task_id, into=into, task_name=task_name, since=now)
            send.environment, send.due = self.environment, None if record else now
            self._sends.bulk_create([send], ignore_conflicts=True)
        if record:
            if replaces:  # the job has this send's arguments now
                records.filter(id=into).update(data=record.data)
            records.filter(id=task_id).delete()

    def merged_into(self, task_id: str) -> str | None:
        return self._sends.filter(key=digest(task_id)).values_list("into", flat=True).first()

    def due(self) -> list[Merge]:
        due = self._sends.filter(due__lte=time.time(), environment=self.environment).order_by("due")[:PAGE]
        by_job = groupby(sorted(due, key=lambda send: (send.into, send.since)), lambda send: send.into)
        return [
            Merge(into, sends[0].task_name, [send.task_id for send in sends], sends[0].since)
            for into, sends in ((into, list(group)) for into, group in by_job)
        ]

    def put_off(self, merge: Merge, seconds: float) -> None:
        self._rows_of(merge).update(due=time.time() + seconds)

    def remove(self, merge: Merge) -> None:
        self._rows_of(merge).delete()

    def expired(self) -> QuerySet[MergedSend]:
        return self._sends.filter(~Exists(TaskRecord.objects.filter(id=OuterRef("into"))), due=None)

    def _rows_of(self, merge: Merge) -> QuerySet[MergedSend]:
        return self._sends.filter(key__in=[digest(task_id) for task_id in merge.task_ids])
