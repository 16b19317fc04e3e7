"""Failed jobs, grouped by their cause."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.contrib.admin import AdminSite
from django.core.paginator import Paginator
from django.db.models import Count, Max, Min, Q
from django.http import HttpRequest, HttpResponse

from celery_retrykit.stores.failures import Status
from django_retrykit.admin import charts, pages
from django_retrykit.models import FailedJob
from django_retrykit.stores.statistics import Statistics

_PER_PAGE = 50
_TREND_HOURS = 24


@dataclass
class Cause:
    fingerprint: str
    count: int
    first_seen: datetime
    last_seen: datetime
    #: Its newest row.
    example: FailedJob | None = None
    trend: list[charts.Bar] | None = None


def causes() -> list[Cause]:
    """Largest first. The query reads one index and no row."""
    groups = FailedJob.objects.filter(status=Status.FAILED).order_by().values_list("fingerprint")
    counted = groups.annotate(jobs=Count("*"), first=Min("failed_at"), last=Max("failed_at"))
    return sorted((Cause(*group) for group in counted), key=lambda cause: (-cause.count, cause.fingerprint))


def described(shown: list[Cause]) -> list[Cause]:
    """Give each its example and trend, in two queries."""
    newest = Q(pk=0)
    for cause in shown:
        newest |= Q(status=Status.FAILED, fingerprint=cause.fingerprint, failed_at=cause.last_seen)
    one_each = (
        FailedJob.objects.filter(newest)
        .order_by()
        .values("fingerprint")
        .annotate(one=Max("pk"))
        .values("one")
    )
    jobs = FailedJob.objects.filter(pk__in=one_each).defer("message", "traceback", "history")
    examples = {job.fingerprint: job for job in jobs}
    trends = Statistics(FailedJob.objects.db).series(list(examples), 60, _TREND_HOURS)
    for cause in shown:
        trend = trends[cause.fingerprint]
        cause.example, cause.trend = examples.get(cause.fingerprint), charts.bars(trend, max(trend))
    return [cause for cause in shown if cause.example]


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    page: Any = Paginator(causes(), _PER_PAGE).get_page(request.GET.get("page"))
    return pages.page(site, request, "incidents", "Incidents", causes=described(page.object_list), page=page)
