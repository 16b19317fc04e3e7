"""The failure store as the FailedJob table."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from django.conf import settings
from django.db import DatabaseError, IntegrityError, connections, transaction
from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet
from django.utils import timezone

from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.settings import get_settings
from celery_retrykit.stores.failures import Group, Row, RowFilter, Status
from celery_retrykit.stores.index import DIGITS
from celery_retrykit.stores.outlines import Tally
from celery_retrykit.stores.scope import Scope
from django_retrykit.models import FailedJob, FailedJobQuerySet, Incident, MessagePart, RowTerm
from django_retrykit.models.quiet import QuietQuerySet
from django_retrykit.stores.census import Census

_FIELDS = [field.name for field in dataclasses.fields(Row) if field.name != "terms"]
_TIMES = ("failed_at", "changed_at")
_TEXTS = ("exception_message", "traceback", "preview", "subject", "detail")
PART = 256 * 1024
_PAGE = 500


def to_database(moment: datetime) -> datetime:
    return moment if settings.USE_TZ else timezone.make_naive(moment, timezone.get_default_timezone())


def from_database(moment: datetime) -> datetime:
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.get_default_timezone())).astimezone(
        UTC
    )


def row_of(job: FailedJob) -> Row:
    values = {name: getattr(job, name) for name in _FIELDS}
    values.update({name: from_database(values[name]) for name in _TIMES})
    return Row(**values)


def starts_with(alias: str, name: str, prefix: str) -> Q:
    """A prefix condition in the form for which the database has an index. On MySQL that ignores the letter case."""
    lookup = "istartswith" if connections[alias].vendor == "mysql" else "startswith"
    return Q(**{f"{name}__{lookup}": prefix})


def indexes_words(alias: str) -> bool:
    """Whether an error's words need terms. On PostgreSQL the trigram index finds them, unless they are encrypted."""
    return connections[alias].vendor != "postgresql" or bool(get_settings().scope.keyring)


def matching(jobs: FailedJobQuerySet, where: RowFilter) -> FailedJobQuerySet:
    """A superset of the rows that `where` admits: all that the database can narrow down."""
    if where.ids or where.prefixes:
        starts = (
            starts_with(jobs.db, name, prefix) for prefix in where.prefixes for name in ("task_id", "job_id")
        )
        jobs = jobs.filter(Q(Q(task_id__in=where.ids), Q(job_id__in=where.ids), *starts, _connector=Q.OR))
    if where.part is not None:
        jobs = jobs.filter(part=where.part)
    if where.workflow is not None:
        jobs = jobs.filter(workflow=where.workflow)
    if where.workflow_group is not None:
        jobs = jobs.filter(workflow_group=where.workflow_group)
    jobs = jobs.having(*where.arguments)
    if where.task:
        jobs = jobs.filter(task_name__startswith=re.split(r"[*?\[]", where.task)[0])
    if where.environment is not None:
        jobs = jobs.filter(Q(environment=None) | Q(environment=where.environment))
    # SQLite ignores the letter case only of ASCII, and no database can search what is encrypted.
    if where.error and where.error.isascii() and not get_settings().scope.keyring:
        jobs = jobs.filter(
            Q(exception_type__icontains=where.error) | Q(exception_message__icontains=where.error)
        )
    if where.fingerprint:
        jobs = jobs.filter(fingerprint=where.fingerprint)
    if where.statuses:
        jobs = jobs.filter(status__in=where.statuses)
    if where.reasons:
        jobs = jobs.filter(reason__in=where.reasons)
    if where.tasks:
        jobs = jobs.filter(task_name__in=where.tasks)
    if where.lacking_keys is not None:
        jobs = jobs.exclude(key_id=None).exclude(key_id__in=where.lacking_keys)
    if where.failed_before:
        jobs = jobs.filter(failed_at__lt=to_database(where.failed_before))
    if where.failed_after:
        jobs = jobs.filter(failed_at__gte=to_database(where.failed_after))
    return jobs


class _QuietJobs(QuietQuerySet[FailedJob], FailedJobQuerySet):
    """The store's own view of the table. What a project does with `FailedJob.objects` sends signals as usual."""


class DatabaseFailures:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.scope = alias, scope

    @property
    def _jobs(self) -> FailedJobQuerySet:
        return _QuietJobs(FailedJob, using=self.alias)

    @property
    def _terms(self) -> QuerySet[RowTerm]:
        return RowTerm.objects.using(self.alias)

    def ping(self) -> None:
        """A write that changes nothing, and waits for any lock that a real one would."""
        self._jobs.filter(job_id="").update(revision=1)

    def get(self, job_id: str) -> Row | None:
        job = self._jobs.defer("message").filter(job_id=job_id).first()
        return row_of(job) if job else None

    def message(self, job_id: str) -> bytes:
        pk, start = self._jobs.values_list("pk", "message").get(job_id=job_id)
        parts = MessagePart.objects.using(self.alias).filter(job_id=pk).order_by("pk")
        return b"".join([start, *(parts.values_list("data", flat=True) if len(start) == PART else ())])

    def save(self, row: Row, message: bytes | None = None, is_failure: bool = False) -> bool:
        row = row.sealed(self.scope.keyring)
        values = {name: getattr(row, name) for name in _FIELDS}
        values |= {name: to_database(values[name]) for name in _TIMES} | {"revision": row.revision + 1}
        try:
            return self._save(values, message, row.terms, is_failure)
        except (DatabaseError, UnicodeError):
            if (plain := ascii_only(values)) == values:
                raise
            # The table's character set may lack some letter.
            return self._save(plain, message, row.terms, is_failure)

    def _save(
        self, values: dict[str, Any], message: bytes | None, terms: tuple[str, ...] | None, is_failure: bool
    ) -> bool:
        if message is not None:
            values = {**values, "message": message[:PART]}
        job = self._jobs.filter(job_id=values["job_id"])
        try:
            with transaction.atomic(self.alias):
                if values["revision"] == 1:
                    pk = self._jobs.create(**values).pk or job.values_list("pk", flat=True).get()
                elif not job.filter(revision=values["revision"] - 1).update(**values):
                    return False
                elif message is not None or terms is not None:
                    pk = job.values_list("pk", flat=True).get()
                    if message is not None:
                        MessagePart.objects.using(self.alias).filter(job_id=pk).delete()
                    if terms is not None:
                        self._terms.filter(job_id=pk).delete()
                self._terms.bulk_create(
                    RowTerm(job_id=pk, digits=int(term[:DIGITS], 16), path=term[DIGITS:])
                    for term in terms or ()
                    if term[DIGITS:] or indexes_words(self.alias)
                )
                for start in range(PART, len(message or b""), PART):
                    MessagePart.objects.using(self.alias).create(
                        job_id=pk, data=(message or b"")[start : start + PART]
                    )
        except IntegrityError:
            return False
        if is_failure:
            self._note_incident(values)
        return True

    def _note_incident(self, values: dict[str, Any]) -> None:
        """The first row of a cause describes its incident."""
        names = ("fingerprint", "task_name", "queue", "exception_type", "exception_message")
        incident = Incident(**{name: values[name] for name in names})
        try:
            with transaction.atomic(self.alias):
                Incident.objects.using(self.alias).bulk_create([incident], ignore_conflicts=True)
        except DatabaseError as error:
            report_failure("Cannot note the incident of a failed job", error)

    def expired_incidents(self) -> QuerySet[Incident]:
        jobs = FailedJob.objects.filter(status__in=list(Status), fingerprint=OuterRef("fingerprint"))
        return Incident.objects.using(self.alias).filter(~Exists(jobs), is_open=False)

    def find(self, where: RowFilter) -> Iterator[Row]:
        jobs = rest = matching(self._jobs, where).defer("message").order_by("-failed_at", "-pk")
        admits = dataclasses.replace(where, arguments=()).admits  # a row does not come with its terms
        while page := list(rest[:_PAGE]):
            yield from filter(admits, map(row_of, page))
            last = page[-1]
            rest = jobs.filter(failed_at__lte=last.failed_at).exclude(
                failed_at=last.failed_at, pk__gte=last.pk
            )

    def groups(self, where: RowFilter, by_part: bool) -> list[Group]:
        alike = (
            matching(self._jobs, where)
            .order_by()
            .values("fingerprint", "status", *(["part"] if by_part else []))
        )
        return [
            Group(
                g["fingerprint"],
                g["status"],
                g.get("part"),
                g["jobs"],
                from_database(g["first"]),
                from_database(g["last"]),
            )
            for g in alike.annotate(jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at"))
        ]

    def failed_causes(self, environment: str | None) -> list[Group]:
        if not (census := Census(self.alias)).is_in_use():
            return self.groups(RowFilter(statuses=(Status.FAILED,), environment=environment), False)
        return [
            Group(
                c.fingerprint,
                Status.FAILED,
                None,
                jobs,
                from_database(c.first_seen),
                from_database(c.last_seen),
            )
            for c in census.read().causes
            if (jobs := c.count_in(environment)) > 0
        ]

    def tally(self, workflow: str) -> list[Tally]:
        alike = (
            self._jobs.filter(workflow=workflow)
            .order_by()
            .values_list("workflow_group", "task_name", "status")
        )
        return list(map(Tally._make, alike.annotate(jobs=Count("*"))))

    def newest(self, where: RowFilter) -> Row | None:
        job = matching(self._jobs, where).defer("message").order_by("-failed_at").first()
        return row_of(job) if job else None

    def unsent(self, now: float, limit: int) -> list[str]:
        return list(
            self._jobs.of_this_environment()
            .filter(send_at__lte=now)
            .order_by("send_at")
            .values_list("job_id", flat=True)[:limit]
        )

    def prune(self, status: str, before: datetime, limit: int) -> int:
        old = self._jobs.filter(status=status, changed_at__lt=to_database(before), send_at=None).order_by()
        if not (keys := list(old.values_list("pk", flat=True)[:limit])):
            return 0
        with transaction.atomic(self.alias):
            # Marking them locks them, and leaves out any that was requeued since it was chosen.
            old.filter(pk__in=keys).update(revision=0)
            marked = self._jobs.filter(pk__in=keys, revision=0)
            locked = list(marked.values_list("pk", flat=True))
            self._terms.filter(job__in=locked).delete()
            MessagePart.objects.using(self.alias).filter(job__in=locked).delete()
            marked.delete()
        return len(keys)

    def unindexed(self) -> Iterator[list[str]]:
        jobs = rest = self._jobs.filter(part=None).order_by("-failed_at").values_list("job_id", "failed_at")
        while page := list(rest[:_PAGE]):
            yield [job_id for job_id, _ in page]
            rest = jobs.filter(failed_at__lt=page[-1][1])  # others of that moment are left to the next pass

    def after_commit(self, action: Callable[[], object]) -> None:
        transaction.on_commit(action, self.alias)


def ascii_only(values: dict[str, Any]) -> dict[str, Any]:
    """The same column values, with every letter outside ASCII escaped."""
    plain = dict(values)
    for name, value in values.items():
        if isinstance(value, str):
            limit = None if name in _TEXTS else 255
            plain[name] = value.encode("ascii", "backslashreplace").decode()[:limit]
    return plain
