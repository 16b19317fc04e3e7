"""Reading and finding the jobs that are parked in the database."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet

from celery_retrykit.capture import digest
from celery_retrykit.stores.index import DIGITS, About
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.waits import stored_wait
from django_retrykit.models import ParkedJob, ParkedTerm
from django_retrykit.models.jobs import starting_with
from django_retrykit.stores.failures import starts_with

#: The columns that are a job's fields as they stand, and those that say what its wait is.
PLAIN_COLUMNS = ("key", "token", "task_id", "task_name", "unsent_since", "since")
COLUMNS = (*PLAIN_COLUMNS, "due", "kind", "why", "holder", "environment")
#: MySQL cannot store infinity.
NEVER = 1e300
PAGE = 500
#: Many callers want only the first few jobs, or one more than a full page to know whether there are others.
_FIRST_PAGE = 20


def number_of(job: Parked) -> int:
    """Differs each time that a key is parked, so the terms of one wait are never taken for those of the next."""
    return int(digest(job.key, job.token)[:DIGITS], 16)


class DatabaseParkedSearch:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.scope = alias, scope

    def keys(self, prefix: str) -> list[str]:
        return list(self._jobs.filter(starts_with(self.alias, "key", prefix)).values_list("key", flat=True))

    def waiting(self) -> Iterator[Parked]:
        jobs = rest = self._unleased().order_by("due", "key").values(*COLUMNS, "about")
        size = _FIRST_PAGE
        while page := list(rest[:size]):
            yield from map(self._job, page)
            last, size = page[-1], PAGE
            rest = jobs.filter(due__gte=last["due"]).exclude(due=last["due"], key__lte=last["key"])

    def count(self) -> int:
        return self._jobs.count()

    def has_more_than(self, count: int) -> bool:
        return bool(self._jobs.order_by("due").values_list("due")[count : count + 1])

    def intact(self, keys: Sequence[str]) -> set[str]:
        return set(self._jobs.filter(key__in=keys).values_list("key", flat=True))

    def count_held(self, holder: str | None = None) -> int:
        return self._jobs.filter(Q(holder=holder) if holder else Q(holder__isnull=False)).count()

    def peek(self, key: str) -> Parked | None:
        found = self._unleased().filter(key=key).values(*COLUMNS, "about", "message").first()
        return self._job(found) if found else None

    def look_up(self, keys: Sequence[str]) -> list[Parked]:
        return self._listed(key__in=keys)

    def with_term(self, digits: str) -> Iterator[list[Parked]]:
        terms = (
            self._terms.filter(starting_with(digits)).order_by("digits", "job").values_list("digits", "job")
        )
        spellings = terms
        while first := spellings.first():
            alike, last, size = terms.filter(digits=first[0]), -1, _FIRST_PAGE
            while numbers := [number for _, number in alike.filter(job__gt=last)[:size]]:
                yield self._listed(number__in=numbers)
                last, size = numbers[-1], PAGE
            spellings = terms.filter(digits__gt=first[0])

    def count_with_term(self, digits: str, most: int) -> int:
        return self._terms.filter(starting_with(digits)).values("job")[:most].count()

    def rewrite(self, job: Parked) -> None:
        changes = self._index_columns(job) | ({"message": job.message} if job.message else {})
        with transaction.atomic(self.alias):
            if self._current([job]).update(**changes):
                self._terms.filter(job=number_of(job)).delete()
                self._add_terms(job)

    def unindexed(self, settled_for: float = 3.0) -> Iterator[list[str]]:
        # Not those that pass through the outbox, whose senders may have them locked.
        settled = Q(since=None) | Q(since__lt=time.time() - settled_for)
        keys, last = self._jobs.filter(settled, number=None).order_by("key").values_list("key", flat=True), ""
        while page := list(keys.filter(key__gt=last)[:PAGE]):
            yield page
            last = page[-1]

    @property
    def _jobs(self) -> QuerySet[ParkedJob]:
        return ParkedJob.objects.using(self.alias)

    @property
    def _terms(self) -> QuerySet[ParkedTerm]:
        return ParkedTerm.objects.using(self.alias)

    def _unleased(self) -> QuerySet[ParkedJob]:
        return self._jobs.filter(Q(lease="") | Q(due__lte=time.time()))

    def _current(self, jobs: Sequence[Parked]) -> QuerySet[ParkedJob]:
        return self._jobs.filter(key__in=[job.key for job in jobs], token__in=[job.token for job in jobs])

    def _listed(self, **conditions: Any) -> list[Parked]:
        return list(map(self._job, self._unleased().filter(**conditions).values(*COLUMNS, "about")))

    def _job(self, row: Any) -> Parked:
        wait = stored_wait(math.inf if row["due"] >= NEVER else row["due"], row["why"], row["kind"])
        return Parked(
            wait.due,
            wait.kind,
            wait.held_by,
            **{name: row[name] for name in PLAIN_COLUMNS},
            environment=row["environment"] or "",
            message=bytes(row.get("message", b"")),
            is_released=wait.kind.is_hold and not row["holder"] and wait.due < math.inf,
            about=About.load(row.get("about"), self.scope.keyring),
        )

    def _index_columns(self, job: Parked) -> dict[str, Any]:
        about = job.about
        return {"about": about and about.dump(self.scope.keyring), "number": about and number_of(job)}

    def _add_terms(self, job: Parked) -> None:
        number, digits = number_of(job), {term[:DIGITS] for term in job.about.terms} if job.about else set()
        self._terms.bulk_create(ParkedTerm(job=number, digits=int(each, 16)) for each in digits)
