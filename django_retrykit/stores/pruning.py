"""Deleting what has expired, a page at a time, so that no table is locked for long."""

from collections.abc import Callable
from typing import Any

from django.db.models import QuerySet

from django_retrykit.models import ParkedJob, ParkedTerm

PAGE = 500
_BETWEEN_PAGES, _BETWEEN_SWEEPS = 0.2, 3600.0


def first_page(rows: QuerySet[Any]) -> list[Any]:
    """The primary keys of some of these rows."""
    return list(rows.order_by().values_list("pk", flat=True)[:PAGE])


def prune(expired: Callable[[], QuerySet[Any]], every: float) -> float:
    """The leader's duty for one table. A row that is renewed after it was chosen stays."""
    keys = first_page(rows := expired())
    rows.filter(pk__in=keys).delete()
    return _BETWEEN_PAGES if len(keys) == PAGE else every


class TermSweep:
    """The leader's duty for the search terms of parked jobs that are gone.

    A job that is replaced, or taken out of the outbox, leaves its terms, since a sender is not to pay for them.
    """

    def __init__(self, alias: str) -> None:
        self.terms, self.jobs = ParkedTerm.objects.using(alias), ParkedJob.objects.using(alias)
        self._last = -1

    def __call__(self) -> float:
        # The terms are read first. They are committed with their job, whose number is never used again.
        later = self.terms.filter(job__gt=self._last).order_by("job").values_list("job", flat=True)
        numbers = list(later.distinct()[:PAGE])
        parked = self.jobs.filter(number__in=numbers).values_list("number", flat=True)
        self.terms.filter(job__in=set(numbers) - set(parked)).delete()
        self._last = numbers[-1] if len(numbers) == PAGE else -1
        return _BETWEEN_PAGES if len(numbers) == PAGE else _BETWEEN_SWEEPS
