"""The first page for whoever is on call."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import path
from django.utils import timezone

from celery_retrykit.operations import auto_requeue, breakers, overrides
from celery_retrykit.operations.backlog import LATE, measure_backlog
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import UNFINISHED
from django_retrykit.admin import charts, incidents, pages, pauses
from django_retrykit.models import FailedJob, Overview
from django_retrykit.stores.statistics import FAILURES, RETRIES, Statistics

_Base = admin.ModelAdmin[Overview] if TYPE_CHECKING else admin.ModelAdmin

#: The minutes in each of a chart's bars, and how many bars it has.
_SPANS = {"hour": (1, 60), "day": (20, 72), "week": (120, 84)}
_MOST_SHOWN, _MOST_WATCHES = 5, 20


def view(site: admin.AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    runtime, count = get_runtime(), incidents.counted()
    shown, others = (
        incidents.described(count.causes[:_MOST_SHOWN], bool(count.at)),
        count.causes[_MOST_SHOWN:],
    )
    troubles = pages.obstacles(cause.example.queue for cause in shown)
    context: dict[str, Any] = {}
    with pages.reaching("the waiting jobs", troubles):
        backlog = context["backlog"] = measure_backlog(runtime)
        states = breakers.counts(runtime)
        context |= {"open_breakers": states[None, "open"], "half_open": states[None, "half_open"]}
        if backlog.lateness > LATE and not troubles:
            troubles.append(f"Waiting jobs are up to {in_words(backlog.lateness)} overdue.")
    paused, watches = pauses.listed([] if troubles else troubles), auto_requeue.watches(runtime)
    unfinished = [batch for batch in runtime.batches.latest(100) if batch.status in UNFINISHED]
    return pages.page(
        site,
        request,
        "overview",
        "Overview",
        troubles=troubles,
        failed=sum(cause.count for cause in shown) + sum(cause.count for cause in others),
        counted_at=count.at,
        causes=shown,
        more_causes=len(others),
        batches=unfinished,
        pauses=paused,
        watches=watches[:_MOST_WATCHES],
        more_watches=len(watches[_MOST_WATCHES:]),
        overridden=sorted(overrides.in_force(runtime)),
        chart=_chart(request.GET.get("span", "")),
        **context,
    )


def steer_view(site: admin.AdminSite, request: HttpRequest) -> HttpResponse:
    """Stop an auto-requeue, or restart it."""
    pages.require(request, "requeue")
    runtime, id_, stop = get_runtime(), request.POST.get("id", ""), "restart" not in request.POST
    if request.method == "POST":
        is_done = auto_requeue.steer(runtime, id_, stop, pages.person(request))
        watch = runtime.need_controls().get(auto_requeue.Watch, id_)
        if watch and (is_done or (stop and watch.stopped_by == pages.person(request))):
            messages.success(
                request, f"The auto-requeue of {watch.title} is {'stopped' if stop else 'restarted'}."
            )
        else:
            messages.warning(
                request, f"Nothing changed. {watch.words if watch else 'That incident is over'}."
            )
    return HttpResponseRedirect(pages.address(site, "overview"))


def _chart(span: str) -> dict[str, Any]:
    span = span if span in _SPANS else "hour"
    minutes, count = _SPANS[span]
    series = Statistics(FailedJob.objects.db).series([RETRIES, FAILURES], minutes, count)
    top = charts.round_top(series[RETRIES] + series[FAILURES])
    return {
        "span": span,
        "spans": list(_SPANS),
        "count": count,
        "per": "minute" if minutes == 1 else in_words(minutes * 60),
        "top": top,
        "half": top // 2,
        "times": [timezone.now() - timedelta(minutes=minutes * count * part / 4) for part in (4, 3, 2, 1, 0)],
        "form": "%H:%M" if span == "hour" else "%a %H:%M",
        "series": [
            charts.series(RETRIES, "retry", "retries", series[RETRIES], top),
            charts.series(FAILURES, "failure", "failures", series[FAILURES], top),
        ],
    }


class OverviewAdmin(_Base):  # type: ignore[valid-type,misc]
    """A menu entry, and nothing more."""

    def get_model_perms(self, request: HttpRequest) -> dict[str, bool]:
        return {"view": pages.may(request, "view")}

    def get_urls(self) -> list[Any]:
        overview = self.admin_site.admin_view(lambda request: view(self.admin_site, request))
        return [path("", overview, name="django_retrykit_overview_changelist")]
