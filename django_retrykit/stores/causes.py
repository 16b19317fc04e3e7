"""Counting failed rows by their cause, and by the parts of a cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import add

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
    #: The key of its newest row. `look_into` finds that, and the largest parts.
    newest: int | None = None
    parts: list[Part] = field(default_factory=list)
    #: How many of its rows each named environment has, if `count_environments` has counted them.
    named: dict[str, int] = field(default_factory=dict)

    def count_in(self, environment: str | None) -> int:
        """How many of its rows belong to this environment or, with None, to any."""
        return self.count - sum(jobs for name, jobs in self.named.items() if environment not in (None, name))


def failed_rows(alias: str) -> FailedJobQuerySet:
    return FailedJobQuerySet(FailedJob, using=alias).filter(status=Status.FAILED).order_by()


def count_causes(rows: FailedJobQuerySet) -> list[Cause]:
    groups = rows.values_list("fingerprint").annotate(
        jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at")
    )
    return largest_first([Cause(*group) for group in groups])


def count_environments(rows: FailedJobQuerySet) -> list[Cause]:
    """This reads the rows, where `count_causes` reads only an index."""
    groups = rows.values_list("fingerprint", "environment").annotate(
        jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at")
    )
    causes: dict[str, Cause] = {}
    for fingerprint, name, jobs, first, last in groups:
        merge(causes, Cause(fingerprint, jobs, first, last, named={} if name is None else {name: jobs}))
    return largest_first(list(causes.values()))


def merge(causes: dict[str, Cause], new: Cause, combine: Callable[[int, int], int] = add) -> None:
    if (old := causes.setdefault(new.fingerprint, new)) is not new:
        old.count = combine(old.count, new.count)
        old.first_seen, old.last_seen = min(old.first_seen, new.first_seen), max(old.last_seen, new.last_seen)
        old.named |= {name: combine(old.named.get(name, 0), jobs) for name, jobs in new.named.items()}


def newest_of(rows: FailedJobQuerySet, **alike: str | None) -> int | None:
    return rows.filter(**alike).order_by("-failed_at").values_list("pk", flat=True).first()


def largest_first(causes: list[Cause]) -> list[Cause]:
    return sorted(causes, key=lambda cause: (-cause.count, cause.fingerprint))


def look_into(rows: FailedJobQuerySet, causes: Sequence[Cause]) -> None:
    """Find the newest row and the largest parts of each of these causes, in two queries."""
    largest: dict[str, list[tuple[str | None, int, datetime]]] = {cause.fingerprint: [] for cause in causes}
    groups = rows.filter(fingerprint__in=largest).values_list("fingerprint", "part")
    counted = groups.annotate(jobs=Count("*"), last=Max("failed_at")).order_by("-jobs", "part")
    for fingerprint, name, count, last in counted[:_MOST_PARTS]:
        if len(largest[fingerprint]) < _PARTS_KEPT:
            largest[fingerprint].append((name, count, last))

    times = {last for parts in largest.values() for *_, last in parts} | {cause.last_seen for cause in causes}
    # By time alone, since a database that is told the status too may choose the wrong index.
    then = FailedJobQuerySet(FailedJob, using=rows.db).filter(failed_at__in=times)
    found = then.values_list("status", "fingerprint", "part", "failed_at").annotate(one=Max("pk"))
    of_parts, of_causes = {}, {}
    for status, fingerprint, name, _, pk in found.order_by("failed_at"):
        if status == Status.FAILED:
            of_parts[fingerprint, name] = of_causes[fingerprint] = pk
    for cause in causes:
        # The row that was the newest may have been dealt with meanwhile.
        cause.newest = of_causes.get(cause.fingerprint) or newest_of(rows, fingerprint=cause.fingerprint)
        cause.parts = [
            Part(count, last, newest)
            for name, count, last in largest[cause.fingerprint]
            if (newest := of_parts.get((cause.fingerprint, name)))
        ]
