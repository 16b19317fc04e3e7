"""The batch store as tables."""

import dataclasses
from collections.abc import Iterable
from itertools import islice
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import connections, transaction
from django.db.models import Case, Count, F, QuerySet, When
from pydantic import TypeAdapter

from celery_retrykit.stores.batches import MOVING, Batch, BatchStatus, FirstAttempts, Member, Share
from celery_retrykit.stores.failures import Status
from django_retrykit.models import BatchMember, FailedJob, FailedJobQuerySet, Selection, StoredBatch

_BATCH = TypeAdapter(Batch)
_OVER = (BatchStatus.DONE, BatchStatus.CANCELLED)
_PAGE = 500


class DatabaseBatches:
    def __init__(self, alias: str) -> None:
        self.alias = alias

    @property
    def _batches(self) -> QuerySet[StoredBatch]:
        return StoredBatch.objects.using(self.alias)

    def _members(self, batch_id: str) -> QuerySet[BatchMember]:
        return BatchMember.objects.using(self.alias).filter(batch_id=batch_id)

    def ping(self) -> None:
        self._batches.filter(pk="").update(revision=1)

    def create(self, batch: Batch, members: Iterable[tuple[str, int]]) -> int:
        with transaction.atomic(self.alias):
            if isinstance(members, Selection):
                total = self._copy(batch.id, members.jobs.unsliced().filter(status=Status.FAILED))
            else:
                total, rest = 0, iter(members)
                while page := dict(islice(rest, _PAGE)):
                    total += self._add(batch.id, page)
            if total:
                self._batches.create(id=batch.id, **_columns(dataclasses.replace(batch, total=total)))
        return total

    def _copy(self, batch_id: str, jobs: FailedJobQuerySet) -> int:
        connection = connections[self.alias]
        try:
            chosen = jobs.order_by().values_list("id", "generation").query
            select, parameters = chosen.get_compiler(self.alias).as_sql()
        except EmptyResultSet:
            return 0
        table = connection.ops.quote_name(BatchMember._meta.db_table)
        insert = (
            f"INSERT INTO {table} (batch_id, job_id, generation) SELECT DISTINCT %s, s.* FROM ({select}) s"
        )
        with connection.cursor() as cursor:
            cursor.execute(insert, (batch_id, *parameters))
            return int(cursor.rowcount)

    def _add(self, batch_id: str, generations: dict[str, int]) -> int:
        jobs = FailedJob.objects.using(self.alias).filter(job_id__in=generations).values_list("pk", "job_id")
        members = [
            BatchMember(batch_id=batch_id, job_id=pk, generation=generations[job_id]) for pk, job_id in jobs
        ]
        return len(BatchMember.objects.using(self.alias).bulk_create(members))

    def get(self, batch_id: str) -> Batch | None:
        return next(map(_batch_of, self._batches.filter(pk=batch_id)), None)

    def save(self, batch: Batch) -> bool:
        return bool(self._batches.filter(pk=batch.id, revision=batch.revision).update(**_columns(batch)))

    def count_first_attempt(self, batch_id: str, outcome: str, error: str) -> None:
        # Escaped, it fits a table of any character set.
        latest = {"last_error": error.encode("ascii", "backslashreplace").decode()} if error else {}
        self._batches.filter(pk=batch_id).update(**{outcome: F(outcome) + 1}, **latest)

    def moving(self) -> list[Batch]:
        return list(map(_batch_of, self._batches.filter(status__in=MOVING)))

    def latest(self, limit: int) -> list[Batch]:
        ordered = self._batches.order_by(Case(When(status__in=_OVER, then=1), default=0), "-created")
        return list(map(_batch_of, ordered[:limit]))

    def members(self, batch_id: str, after: int, limit: int) -> list[Member]:
        # In two steps, since a join can make the database walk every row before `after`.
        page = self._members(batch_id).filter(job_id__gt=after).order_by("job_id")
        generations = dict(page.values_list("job_id", "generation")[:limit])
        job_ids = dict(
            FailedJob.objects.using(self.alias).filter(pk__in=generations).values_list("pk", "job_id")
        )
        return [Member(pk, job_ids.get(pk, ""), generation) for pk, generation in generations.items()]

    def shares(self, batch_id: str) -> list[Share]:
        was_sent = Case(When(job__generation__gt=F("generation"), then=True), default=False)
        alike = self._members(batch_id).values_list(was_sent, "job__status", "job__exception_type")
        return [Share(*share) for share in alike.annotate(Count("job_id"))]

    def prune(self, before: float) -> None:
        for batch_id in self._batches.filter(status__in=_OVER, created__lt=before).values_list(
            "pk", flat=True
        )[:10]:
            self._members(batch_id).delete()
            self._batches.filter(pk=batch_id).delete()


def _columns(batch: Batch) -> dict[str, Any]:
    data = _BATCH.dump_python(batch, mode="json", exclude={"revision", "heard", "last_error"})
    return {"status": batch.status, "created": batch.created, "revision": batch.revision + 1, "data": data}


def _batch_of(stored: StoredBatch) -> Batch:
    heard = FirstAttempts(stored.ok, stored.failed, stored.throttled)
    batch = _BATCH.validate_python(stored.data)
    return dataclasses.replace(batch, revision=stored.revision, heard=heard, last_error=stored.last_error)
