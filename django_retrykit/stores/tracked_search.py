"""Finding tracked jobs in their table, cancelling them, and erasing their data."""

import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, fields
from itertools import islice
from operator import attrgetter
from typing import Any

from django.db import transaction
from django.db.models import Count, F, Max, Q, QuerySet

from celery_retrykit.messages.sequence import sequence_after
from celery_retrykit.stores.index import About, Wanted
from celery_retrykit.stores.outlines import Outline, Tally
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.tracked import SHORTEST_HISTORY, STAGES, TRACKED_FORMAT, State, Write
from celery_retrykit.stores.tracked_search import (
    CANCELLED_FOR,
    ERASED_VERSION,
    LATE_WRITE,
    LATEST_COMMIT,
    Summary,
    SummaryFilter,
)
from django_retrykit.models import Cancellation, RecentErasure, TrackedJob, TrackedTerm
from django_retrykit.stores import tracked_terms
from django_retrykit.stores.clock import DatabaseNow
from django_retrykit.stores.tracked_terms import PAGE

_COLUMNS = [each.name for each in fields(Summary)]
#: Most callers want no more than this.
_FIRST_FEW = 50
_BLANK: dict[str, Any] = {
    "version": ERASED_VERSION,
    "state": State.DISCARDED,
    "task_id": "",
    "parent_id": "",
    "about": "",
    "wait": "",
    "message": b"",
}
_since = attrgetter("since")


class DatabaseTrackedSearch:
    def __init__(self, alias: str, scope: Scope) -> None:
        self.alias, self.scope = alias, scope

    @property
    def _jobs(self) -> QuerySet[TrackedJob]:
        jobs = TrackedJob.objects.using(self.alias)
        return jobs.filter(format_version__lte=TRACKED_FORMAT, version__lt=ERASED_VERSION)

    @property
    def _terms(self) -> QuerySet[TrackedTerm]:
        return TrackedTerm.objects.using(self.alias)

    @property
    def _cancellations(self) -> QuerySet[Cancellation]:
        return Cancellation.objects.using(self.alias)

    @property
    def _erasures(self) -> QuerySet[RecentErasure]:
        return RecentErasure.objects.using(self.alias)

    def ping(self) -> None:
        self._cancellations.filter(job="").exists()

    def find(self, where: SummaryFilter) -> Iterator[Summary]:
        jobs = self._jobs.filter(about=None) if where.is_unindexed else self._jobs
        is_recent = Q() if where.history is None else Q(since__gt=DatabaseNow() - where.history)
        if where.terms:
            found = self._by_terms(
                jobs.filter(is_recent | ~Q(state=State.SUCCEEDED)) if is_recent else jobs, where
            )
        else:
            if where.task:
                jobs = jobs.filter(task_name__startswith=re.split(r"[*?\[]", where.task)[0])
            each_state = (
                self._newest_first(jobs.filter(is_recent if state == State.SUCCEEDED else Q(), state=state))
                for state in where.states
            )
            found = heapq.merge(*each_state, key=_since, reverse=True)
        yield from filter(where.admits, found)

    def _by_terms(self, jobs: QuerySet[TrackedJob], where: SummaryFilter) -> Iterator[Summary]:
        keys = islice(tracked_terms.candidates(self.alias, where.terms), where.most)
        while page := list(islice(keys, _FIRST_FEW if where.most else PAGE)):
            yield from sorted(self._read(jobs.filter(key__in=page)), key=_since, reverse=True)

    def _newest_first(self, jobs: QuerySet[TrackedJob]) -> Iterator[Summary]:
        jobs = rest = jobs.order_by("-since")
        size = _FIRST_FEW
        while len(page := self._read(rest[:size])) == size:
            last = page[-1].since
            yield from (job for job in page if job.since != last)
            yield from self._read(jobs.filter(since=last))
            rest, size = jobs.filter(since__lt=last), PAGE
        yield from page

    def look_up(self, keys: Sequence[str]) -> list[Summary]:
        return self._read(self._jobs.filter(key__in=keys))

    def tally(self, workflow: str) -> list[Tally]:
        alike = self._jobs.filter(workflow=workflow).values_list("workflow_group", "task_name", "state")
        return list(map(Tally._make, alike.annotate(jobs=Count("*"))))

    def in_workflow(self, workflow: str, groups: Sequence[str], limit: int) -> list[Summary]:
        return self._read(self._jobs.filter(workflow=workflow, workflow_group__in=groups)[:limit])

    def _read(self, jobs: QuerySet[TrackedJob]) -> list[Summary]:
        rows: Any = jobs.values(*_COLUMNS)
        keyring = self.scope.keyring
        return [
            Summary(**row | {"state": State(row["state"]), "about": About.load(row["about"], keyring)})
            for row in rows
        ]

    def message(self, key: str) -> bytes:
        return bytes(self._jobs.filter(key=key).values_list("message", flat=True).first() or b"")

    def rewrite(self, job: Summary, message: bytes | None = None) -> bool:
        changes = {
            "about": job.about and job.about.dump(self.scope.keyring),
            "wait": job.wait,
            "unconfirmed_wait": job.unconfirmed_wait,
            **({"message": message} if message else {}),
        }
        if outline := Outline.load(job.about.outline if job.about else None):
            changes |= {"workflow": outline.workflow, "workflow_group": outline.group}
        with transaction.atomic(self.alias):
            if not self._jobs.filter(key=job.key, version=job.version).update(**changes):
                return False
            self._terms.filter(job=job.key).delete()
            self._terms.bulk_create(
                TrackedTerm(job=job.key, digits=number, sequence=job.version // STAGES)
                for number in tracked_terms.numbers_of(job.about.terms if job.about else ())
            )
        return True

    def erase(self, keys: Sequence[str]) -> None:
        with transaction.atomic(self.alias):
            self._jobs.filter(key__in=keys).update(
                **_BLANK, since=DatabaseNow(), unconfirmed_wait=None, replaced=None
            )
            self._terms.filter(job__in=keys).delete()

    def note_erasure(self, arguments: Sequence[Wanted]) -> None:
        self._erasures.create(
            environment=self.scope.environment, arguments=list(map(astuple, arguments)), at=DatabaseNow()
        )

    def without_erased_data(self, writes: Sequence[Write]) -> Sequence[Write]:
        """An erasure cannot find a job that is still in a buffer, so a late write looks for the erasure."""
        if not any(write.about and write.age > LATE_WRITE for write in writes):
            return writes
        recent = self._erasures.filter(environment=self.scope.environment).annotate(
            age=DatabaseNow() - F("at")
        )
        erasures = [
            (age, [Wanted(tuple(digits), *rest) for digits, *rest in arguments])
            for age, arguments in recent.values_list("age", "arguments")
        ]
        erased = {
            write.key: write.version // STAGES
            for age, arguments in erasures
            for write in writes
            if write.age > age
            and all(each.is_among(tracked_terms.terms_in(write.about)) for each in arguments)
        }
        for key, sequence in erased.items():
            self.cancel(key, sequence_after(sequence))
            self.erase([key])
        return [write._replace(**_BLANK, age=0) if write.key in erased else write for write in writes]

    def without_successes(self, writes: Sequence[Write]) -> Sequence[Write]:
        """For a HISTORY of 0. The record itself stays for a while, so that no late write brings its job back."""
        if keys := {write.key for write in writes if write.state == State.SUCCEEDED}:
            self._terms.filter(job__in=keys).delete()
        return [write._replace(about="") if write.key in keys else write for write in writes]

    def cancel(self, key: str, sequence: int) -> None:
        self._cancellations.create(job=key, sequence=sequence, at=DatabaseNow())

    def recent_cancellations(self) -> str:
        recent = self._cancellations.filter(at__gt=DatabaseNow() - LATEST_COMMIT)
        return "{count} {last}".format(**recent.aggregate(count=Count("at"), last=Max("at")))

    def cancelled_since(self, moment: float) -> list[tuple[str, int, float]]:
        return list(
            self._cancellations.filter(at__gt=moment).order_by("at").values_list("job", "sequence", "at")
        )

    def expired_cancellations(self) -> QuerySet[Cancellation]:
        return self._cancellations.filter(at__lt=DatabaseNow() - CANCELLED_FOR)

    def expired_erasures(self) -> QuerySet[RecentErasure]:
        return self._erasures.filter(at__lt=DatabaseNow() - SHORTEST_HISTORY)
