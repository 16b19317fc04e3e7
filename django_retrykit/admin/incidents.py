"""Failed jobs, grouped by their cause."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.core.paginator import Paginator
from django.db.models import Count, Max, Min
from django.http import HttpRequest, HttpResponse

from celery_retrykit.stores.failures import Status
from django_retrykit.admin import charts, pages
from django_retrykit.models import FailedJob
from django_retrykit.stores.statistics import Statistics

_PER_PAGE = 50
_TREND_HOURS = 24
_MOST_PARTS, _PARTS_SHOWN = 5000, 5


@dataclass
class Cause:
    fingerprint: str
    count: int
    first_seen: datetime
    last_seen: datetime
    #: Its newest row.
    example: FailedJob | None = None
    trend: list[charts.Bar] | None = None
    #: The largest ones.
    parts: list["Part"] = field(default_factory=list)
    more_parts: int = 0


@dataclass
class Part:
    """The jobs of an incident that are for one partner, say. `name` is None for those that are not indexed yet."""

    name: str | None
    count: int
    last_seen: datetime
    example: FailedJob | None = None


def causes() -> list[Cause]:
    """Largest first. The query reads one index and no row."""
    groups = FailedJob.objects.filter(status=Status.FAILED).order_by().values_list("fingerprint")
    counted = groups.annotate(jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at"))
    return sorted((Cause(*group) for group in counted), key=lambda cause: (-cause.count, cause.fingerprint))


def described(shown: list[Cause]) -> list[Cause]:
    """Give each its parts, their examples and its trend, in four queries."""
    by_fingerprint, failed = (
        {cause.fingerprint: cause for cause in shown},
        FailedJob.objects.filter(status=Status.FAILED),
    )
    groups = failed.filter(fingerprint__in=by_fingerprint).values_list("fingerprint", "part")
    for fingerprint, *about in groups.annotate(jobs=Count("*"), last=Max("failed_at")).order_by(
        "-jobs", "part"
    )[:_MOST_PARTS]:
        if len((cause := by_fingerprint[fingerprint]).parts) < _PARTS_SHOWN:
            cause.parts.append(Part(*about))
    for cause in shown:
        cause.more_parts = cause.count - sum(part.count for part in cause.parts)

    times = {part.last_seen for cause in shown for part in cause.parts} | {cause.last_seen for cause in shown}
    newest = (
        FailedJob.objects.filter(failed_at__in=times).order_by().values_list("status", "fingerprint", "part")
    )
    one_each = [pk for status, *_, pk in newest.annotate(one=Max("pk")) if status == Status.FAILED]
    jobs = (
        FailedJob.objects.filter(pk__in=one_each)
        .defer("message", "traceback", "history")
        .order_by("failed_at")
    )
    of_parts = {(job.fingerprint, job.part or ""): job for job in jobs}
    examples = {job.fingerprint: job for job in jobs}
    for cause in shown:
        for part in cause.parts:
            part.example = of_parts.get((cause.fingerprint, part.name or ""))
    trends = Statistics(FailedJob.objects.db).series(list(examples), 60, _TREND_HOURS)
    for cause in shown:
        trend = trends[cause.fingerprint]
        cause.example, cause.trend = examples.get(cause.fingerprint), charts.bars(trend, max(trend))
    return [cause for cause in shown if cause.example]


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    page: Any = Paginator(causes(), _PER_PAGE).get_page(request.GET.get("page"))
    shown = described(page.object_list)
    troubles = pages.obstacles(cause.example.queue for cause in shown if cause.example)
    return pages.page(site, request, "incidents", "Incidents", causes=shown, page=page, troubles=troubles)
