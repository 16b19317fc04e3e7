"""The first page for whoever is on call."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, HttpResponseRedirect
from django.urls import path

from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.diagnosis.coverage import coverage
from celery_retrykit.operations import doubts
from celery_retrykit.operations.backlog import measure_backlog
from celery_retrykit.operations.controls import breakers, overrides
from celery_retrykit.operations.requeue import auto_requeue
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.batches import UNFINISHED
from celery_retrykit.stores.continuity import Decision
from celery_retrykit.stores.trends import this_hour, this_minute
from django_retrykit.admin import charts, incidents, pages, pauses
from django_retrykit.admin.concerns import Concerns
from django_retrykit.models import FailedJob, Overview
from django_retrykit.stores.trends import FAILURES, RETRIES, DatabaseTrends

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
    troubles, context = pages.obstacles(), dict[str, Any]()
    with pages.reaching("the waiting jobs", troubles):
        context["backlog"] = measure_backlog(runtime)
        states = breakers.counts(runtime)
        context |= {"open_breakers": states[None, "open"], "half_open": states[None, "half_open"]}
    paused, watches = pauses.listed([] if troubles else troubles), auto_requeue.watches(runtime)
    unfinished = [batch for batch in runtime.batches.latest(100) if batch.status in UNFINISHED]
    failed, held_back = (
        sum([cause.count for cause in shown] + [cause.count for cause in others]),
        doubts.held_back(runtime),
    )
    concerns = Concerns(
        site,
        troubles,
        is_held_back=bool(held_back),
        backlog=context.get("backlog"),
        failed=failed,
        incidents=len(shown) + len(others),
        queues={cause.example.queue for cause in shown} - {""},
        open_breakers=context.get("open_breakers", 0),
        batches=unfinished,
    )
    return pages.page(
        site,
        request,
        "overview",
        "Overview",
        concerns=concerns.worst_first(),
        covered=None if failed or FailedJob.objects.exists() else _covered(),
        held_back=held_back,
        failed=failed,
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


def _covered() -> dict[str, int]:
    """For a project in which no job has given up yet."""
    app = pages.runtime_with_tasks().app
    tasks = [] if problems(app) else coverage(app)
    bare = sum(each.cover == "not covered" for each in tasks)
    return {
        "tasks": len(tasks),
        "covered": len(tasks) - bare,
        "bare": bare,
        "with_policy": sum(bool(each.policy) for each in tasks),
    }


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


def decide_view(site: admin.AdminSite, request: HttpRequest) -> HttpResponse:
    """Send the jobs that are held back, or keep them as rows."""
    pages.require(request, "requeue")
    if request.method == "POST":
        try:
            doubt_at, decision = float(request.POST["doubt"]), Decision(request.POST["decision"])
        except (KeyError, ValueError):
            return HttpResponseBadRequest()
        if doubts.decide(get_runtime(), doubt_at, decision, pages.person(request)):
            pages.log_other(request, "The jobs that were held back", decision.consequence)
            messages.success(request, f"The jobs are no longer held back. {decision.consequence}")
        else:
            messages.warning(
                request, "Nothing changed: someone has decided already, or the reason has changed."
            )
    return HttpResponseRedirect(pages.address(site, "overview"))


def _chart(span: str) -> dict[str, Any]:
    span = span if span in _SPANS else "hour"
    minutes, count = _SPANS[span]
    # A day and a week end with this hour, as they do on the page of trends, so that both show the same figures.
    start = (this_minute() + 1 if span == "hour" else (this_hour() + 1) * 60) - minutes * count
    series = DatabaseTrends(FailedJob.objects.db).series([RETRIES, FAILURES], start, minutes, count)
    top = charts.round_top(series[RETRIES] + series[FAILURES])
    return {
        "span": span,
        "spans": list(_SPANS),
        "count": count,
        "per": "minute" if minutes == 1 else in_words(minutes * 60),
        "top": top,
        "half": top // 2,
        "times": [(start + minutes * count * part / 4) * 60 for part in range(5)],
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
        overview = pages.needing_the_app(self.admin_site, overview)
        return [path("", overview, name="django_retrykit_overview_changelist")]
