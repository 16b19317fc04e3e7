"""Failed jobs, grouped by their cause."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse
from django.utils.http import urlencode

from celery_retrykit.operations import order
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.trends import this_minute
from django_retrykit.admin import charts, pages
from django_retrykit.models import FailedJob
from django_retrykit.stores.causes import Cause, count_causes, failed_rows, look_into
from django_retrykit.stores.census import Census, Counted
from django_retrykit.stores.trends import DatabaseTrends

_PER_PAGE = 20
_TREND_HOURS = 24


@dataclass
class ShownPart:
    count: int
    last_seen: datetime
    example: FailedJob

    @property
    def name(self) -> str | None:
        """None for the jobs that are not indexed yet."""
        return self.example.part


@dataclass
class Shown:
    fingerprint: str
    count: int
    first_seen: datetime
    last_seen: datetime
    example: FailedJob
    parts: list[ShownPart]
    trend: list[charts.Bar]
    #: The ordered jobs that wait behind these.
    behind: int

    @property
    def more_parts(self) -> int:
        return self.count - sum(part.count for part in self.parts)

    @property
    def without_its_parts(self) -> str:
        """The list's filter for the jobs of the parts that are not shown."""
        return urlencode([("not_part", part.name) for part in self.parts if part.name is not None])


def counted() -> Counted:
    return Census(FailedJob.objects.db).read()


def described(causes: list[Cause], is_census: bool) -> list[Shown]:
    """Add parts, examples and trends to the causes, in a few queries. The small causes of a census are recounted."""
    rows = failed_rows(FailedJob.objects.db)
    small = {cause.fingerprint: cause for cause in causes if not cause.parts}
    if is_census:
        small = {cause.fingerprint: cause for cause in count_causes(rows.filter(fingerprint__in=small))}
    look_into(rows, list(small.values()))
    now = [found for cause in causes if (found := cause if cause.parts else small.get(cause.fingerprint))]
    keys = {key for cause in now for key in (cause.newest, *(part.newest for part in cause.parts))}
    jobs = FailedJob.objects.defer("message", "traceback", "history").order_by().in_bulk(keys)
    start = this_minute() + 1 - 60 * _TREND_HOURS
    trends = DatabaseTrends(rows.db).series([cause.fingerprint for cause in now], start, 60, _TREND_HOURS)
    behind = order.count_behind(get_runtime(), [cause.fingerprint for cause in now])
    return [
        Shown(
            cause.fingerprint,
            cause.count,
            cause.first_seen,
            cause.last_seen,
            jobs[cause.newest],
            [
                ShownPart(part.count, part.last_seen, jobs[part.newest])
                for part in cause.parts
                if part.newest in jobs
            ],
            charts.bars(trends[cause.fingerprint], max(trends[cause.fingerprint])),
            behind.get(cause.fingerprint, 0),
        )
        for cause in now
        if cause.newest in jobs
    ]


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    count = counted()
    page: Any = Paginator(count.causes, _PER_PAGE).get_page(request.GET.get("page"))
    shown = described(page.object_list, bool(count.at))
    troubles = pages.obstacles(cause.example.queue for cause in shown)
    context = {"causes": shown, "page": page, "counted_at": count.at, "troubles": troubles}
    return pages.page(site, request, "incidents", "Incidents", **context)
