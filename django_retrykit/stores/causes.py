"""Counting failed rows by their cause, and by the parts of a cause. Each count reads an index and no row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Count, Max, Min

from celery_retrykit.stores.failures import Status
from django_retrykit.models import FailedJob, FailedJobQuerySet

_MOST_PARTS, _PARTS_KEPT = 5000, 5


@dataclass
class Part:
    """The jobs of a cause that are for one partner, say."""

    count: int
    last_seen: datetime
    #: The key of its newest row, which has its name.
    newest: int


@dataclass
class Cause:
    fingerprint: str
    count: int
    first_seen: datetime
    last_seen: datetime
    #: The key of its newest row, and that row's environment. `look_into` finds them, and the largest parts.
    newest: int | None = None
    environment: str | None = None
    parts: list[Part] = field(default_factory=list)


def failed_rows(alias: str) -> FailedJobQuerySet:
    return FailedJobQuerySet(FailedJob, using=alias).filter(status=Status.FAILED).order_by()


def count_causes(rows: FailedJobQuerySet) -> list[Cause]:
    groups = rows.values_list("fingerprint").annotate(
        jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at")
    )
    return largest_first([Cause(*group) for group in groups])


def largest_first(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: (-cause.count, cause.fingerprint))


def look_into(rows: FailedJobQuerySet, causes: Sequence[Cause], with_parts: bool = True) -> None:
    """In two queries, for a page of causes."""
    largest: dict[str, list[tuple[str | None, int, datetime]]] = {cause.fingerprint: [] for cause in causes}
    groups = rows.filter(fingerprint__in=largest if with_parts else ()).values_list("fingerprint", "part")
    counted = groups.annotate(jobs=Count("*"), last=Max("failed_at")).order_by("-jobs", "part")
    for fingerprint, name, count, last in counted[:_MOST_PARTS]:
        if len(largest[fingerprint]) < _PARTS_KEPT:
            largest[fingerprint].append((name, count, last))

    times = {last for parts in largest.values() for *_, last in parts} | {cause.last_seen for cause in causes}
    # By time alone, since a database that is told the status too may choose the wrong index.
    then = FailedJobQuerySet(FailedJob, using=rows.db).filter(failed_at__in=times)
    found = then.values_list("status", "fingerprint", "part", "environment", "failed_at").annotate(
        one=Max("pk")
    )
    of_parts, of_causes = {}, {}
    for status, fingerprint, name, environment, _, pk in found.order_by("failed_at"):
        if status == Status.FAILED:
            of_parts[fingerprint, name], of_causes[fingerprint] = pk, (pk, environment)
    for cause in causes:
        cause.newest, cause.environment = of_causes.get(cause.fingerprint, (None, None))
        cause.parts = [
            Part(count, last, newest)
            for name, count, last in largest[cause.fingerprint]
            if (newest := of_parts.get((cause.fingerprint, name)))
        ]
