"""The batch store as tables."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from django.core.exceptions import EmptyResultSet
from django.db import connections, transaction
from django.db.models import Case, Count, Exists, F, OuterRef, Q, QuerySet, When
from pydantic import TypeAdapter

from celery_retrykit.settings import get_settings
from celery_retrykit.stores.batches import (
    MOVING,
    UNFINISHED,
    Batch,
    BatchStatus,
    Fate,
    Member,
    Reports,
    Share,
)
from celery_retrykit.stores.failures import Row, Status
from django_retrykit.models import BatchMember, FailedJob, FailedJobQuerySet, Selection, StoredBatch
from django_retrykit.stores.facts import DatabaseFacts
from django_retrykit.stores.failures import row_of

_BATCH = TypeAdapter(Batch)
_OVER = (BatchStatus.DONE, BatchStatus.CANCELLED)
_PAGE = 500
_SETTLED_AT_ONCE = 5000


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
            DatabaseFacts(self.alias).lock_until_commit("creating a batch")
            if self._batches.filter(pk=batch.id).exists():
                return 0
            if isinstance(members, Selection):
                total = self._copy(
                    batch.id, self.unowned(members.jobs.unsliced().filter(status__in=members.statuses))
                )
            else:
                total, rest = 0, iter(members)
                while page := list(islice(rest, _PAGE)):
                    owners = self.owners(page)
                    total += self._add(batch.id, dict(each for each in page if each[0] not in owners))
            if total:
                self._batches.create(id=batch.id, **_columns(dataclasses.replace(batch, total=total)))
        return total

    def _owning(self) -> QuerySet[BatchMember]:
        unfinished = list(self._batches.filter(status__in=UNFINISHED).values_list("pk", flat=True))
        return BatchMember.objects.using(self.alias).filter(batch_id__in=unfinished)

    def unowned(self, jobs: FailedJobQuerySet) -> FailedJobQuerySet:
        return jobs.exclude(
            Exists(self._owning().filter(job=OuterRef("pk"), generation=OuterRef("generation")))
        )

    def owned_among(self, jobs: FailedJobQuerySet) -> dict[str, int]:
        """How many of these rows each unfinished batch is to send."""
        unsent = jobs.filter(status__in=(Status.FAILED, Status.DISCARDED)).order_by().values("pk")
        members = self._owning().filter(job__in=unsent, generation=F("job__generation"), fate=None)
        return dict(members.values_list("batch_id").annotate(Count("pk")))

    def owners(self, members: Sequence[tuple[str, int]]) -> dict[str, str]:
        generations = dict(members)
        found = (
            self._owning()
            .filter(job__job_id__in=generations)
            .values_list("job__job_id", "generation", "batch_id")
        )
        return {
            job_id: batch_id for job_id, generation, batch_id in found if generations[job_id] == generation
        }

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

    def count_report(self, batch_id: str, outcome: str, error: str) -> None:
        # Escaped, it fits a table of any character set.
        latest = {"last_error": error.encode("ascii", "backslashreplace").decode()} if error else {}
        self._batches.filter(pk=batch_id).update(**{outcome: F(outcome) + 1}, **latest)

    def set_last_error(self, batch_id: str, error: str) -> None:
        self._batches.filter(pk=batch_id).update(last_error=error)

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

    def unsettled(self, batch_id: str, after: int) -> tuple[list[tuple[Member, Row | None]], int | None]:
        jobs = FailedJob.objects.using(self.alias)
        members = (
            self._members(batch_id)
            .filter(Q(fate=None) | Q(fate=Fate.OUT), job_id__gt=after)
            .order_by("job_id")
        )
        if not (page := list(members.values_list("job_id", "generation", "fate")[:_SETTLED_AT_ONCE])):
            return [], None
        found = (
            jobs.filter(pk__in=[pk for pk, *_ in page]).order_by().values_list("pk", "generation", "status")
        )
        now = {pk: (generation, status) for pk, generation, status in found}
        moved = {
            pk: generation
            for pk, generation, fate in page
            if now.get(pk) != ((generation + 1, Status.REQUEUED) if fate else (generation, Status.FAILED))
        }
        last = list(moved)[_PAGE - 1] if len(moved) > _PAGE else page[-1][0]
        moved = dict(islice(moved.items(), _PAGE))
        rows = {job.pk: row_of(job) for job in jobs.filter(pk__in=moved).defer("message").order_by()}
        return [(Member(pk, "", generation), rows.get(pk)) for pk, generation in moved.items()], last

    def settle(self, batch_id: str, fates: Mapping[int, tuple[str, str]]) -> None:
        for fate, error in set(fates.values()):
            alike = [pk for pk, each in fates.items() if each == (fate, error)]
            members = self._members(batch_id).filter(Q(fate=None) | Q(fate=Fate.OUT), job_id__in=alike)
            members.update(fate=fate, exception_type=error)

    def shares(self, batch_id: str) -> list[Share]:
        alike = self._members(batch_id).values_list("fate", "exception_type").annotate(Count("job_id"))
        return [Share(fate or "", error or "", jobs) for fate, error, jobs in alike]

    def prune(self, before: float) -> None:
        for batch_id in self._batches.filter(status__in=_OVER, created__lt=before).values_list(
            "pk", flat=True
        )[:10]:
            self._members(batch_id).delete()
            self._batches.filter(pk=batch_id).delete()


def _columns(batch: Batch) -> dict[str, Any]:
    data = _BATCH.dump_python(
        batch.with_texts(get_settings().scope.keyring.seal),
        mode="json",
        exclude={"revision", "heard", "last_error"},
    )
    return {"status": batch.status, "created": batch.created, "revision": batch.revision + 1, "data": data}


def _batch_of(stored: StoredBatch) -> Batch:
    heard = Reports(stored.ok, stored.failed, stored.throttled)
    batch = _BATCH.validate_python(stored.data)
    batch = dataclasses.replace(batch, revision=stored.revision, heard=heard, last_error=stored.last_error)
    return batch.with_texts(get_settings().scope.keyring.open)
