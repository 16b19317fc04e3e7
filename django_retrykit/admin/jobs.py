"""The list of failed jobs, and the addresses of the pages around it."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.db import connections, transaction
from django.http import HttpRequest
from django.urls import path
from django.utils.html import format_html
from django.utils.text import Truncator

from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.readiness import one_for_each_server
from celery_retrykit.operations.requeue.actions import ONE_BY_ONE
from celery_retrykit.operations.search.query import parse
from celery_retrykit.runtime import get_runtime
from django_retrykit.admin import (
    actions,
    activity,
    all_jobs,
    batches,
    breakers,
    detail,
    editing,
    erasing,
    fleet,
    incidents,
    large,
    moving,
    overrides,
    overview,
    pages,
    pauses,
    policies,
    resuming,
    search,
    trends,
    waiting,
)
from django_retrykit.admin.listing import JobList
from django_retrykit.models import FailedJob
from django_retrykit.templatetags.retrykit import arguments, class_name, masked, moment

_Base = admin.ModelAdmin[FailedJob] if TYPE_CHECKING else admin.ModelAdmin

#: Any other lookup, such as one on the message, would let a person guess at its secrets.
_FILTERABLE = {
    "id",
    "job_id",
    "task_id",
    "task_name",
    "queue",
    "status",
    "reason",
    "exception_type",
    "fingerprint",
    "failed_at",
    "attempts",
    "part",
    "not_part",
    "batch",
    "workflow",
}
_COMPARISONS = ("", "exact", "gt", "gte", "lt", "lte")
_THIS_ERA = re.compile(r"(19|2\d)\d\d")


_PAGES: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("overview/", "overview", overview.view),
    ("jobs/", "jobs", all_jobs.view),
    ("incidents/", "incidents", incidents.view),
    ("batches/", "batches", batches.list_view),
    ("batches/<slug:batch_id>/", "batch", batches.view),
    ("confirm/", "confirm", actions.confirm_view),
    ("waiting/", "waiting", waiting.list_view),
    ("waiting/job/<str:key>/", "waiting_job", detail.waiting_view),
    ("waiting/job/<str:key>/stop-waiting/", "stop_waiting", resuming.stop_waiting_view),
    ("queues/", "queues", fleet.queues_view),
    ("queues/move/", "move", moving.view),
    ("workers/", "workers", fleet.workers_view),
    ("job/<slug:key>/", "tracked_job", detail.tracked_view),
    ("breakers/", "breakers", breakers.view),
    ("pauses/", "pauses", pauses.view),
    ("auto-requeue/", "auto_requeue", overview.steer_view),
    ("held-back/", "held_back", overview.decide_view),
    ("policies/override/", "override", overrides.view),
    ("erase/", "erase", erasing.view),
    ("trends/", "trends", trends.view),
    ("activity/", "activity", activity.view),
    ("policies/", "policies", policies.view),
    ("<object_id>/edit/", "edit", editing.view),
    ("<object_id>/reveal/", "reveal", detail.reveal_view),
)


class FailedJobAdmin(_Base):  # type: ignore[valid-type,misc]
    list_display = ("task", "error", "why", "state", "attempts", "queue", "age")
    list_filter = ("status", "reason", *large.FILTERS, "failed_at")
    search_fields = search.SEARCHED
    search_help_text = (
        "By an argument (4711, order_id=4711), a word in one or in the error, a task, or a task id."
    )
    actions = (actions.requeue, actions.discard)
    list_per_page = 50
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "django_retrykit/rows.html"

    class Media:
        css = {"all": ("django_retrykit/console.css",)}

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("message", "traceback", "history")

    def get_paginator(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return large.CappedPaginator(*args, is_search=bool(request.GET.get("q")))

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return JobList

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        try:
            found = search.Search(parse(get_runtime(), search_term))
        except RequeueError:  # the page says why
            return queryset.none(), False
        vars(request)["retrykit_exact"] = found.exact
        return found.narrow(queryset), False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        name, _, comparison = lookup.partition("__")
        if name == "failed_at" and not _THIS_ERA.match(value):  # a time zone could take it out of range
            return False
        return name in _FILTERABLE and comparison in _COMPARISONS and "\0" not in value

    def get_urls(self) -> list[Any]:
        site = self.admin_site
        own = [
            path(route, site.admin_view(partial(view, site)), name=f"django_retrykit_failedjob_{name}")
            for route, name, view in _PAGES
        ]
        urls: list[Any] = own + super().get_urls()
        for url in urls:
            url.callback = pages.needing_the_app(site, url.callback)
            # A requeue is sent when it commits. If that were after the view, the page could not report a broker outage.
            for alias in connections:
                url.callback = transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        return detail.view(self.admin_site, request, object_id)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        context = {"title": "Failed jobs", **pages.shared(self.admin_site, request, "changelist")}
        response = super().changelist_view(request, context | (extra_context or {}))
        if found := (getattr(response, "context_data", None) or {}).get("cl"):
            queues = [job.queue for job in found.result_list if job.status in ONE_BY_ONE]
            beside = all_jobs.beside_the_rows(self.admin_site, found.query)
            troubles = one_for_each_server(
                get_runtime(), pages.obstacles(queues) + beside.get("troubles", [])
            )
            response.context_data |= beside | {"troubles": troubles}
        return response

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: FailedJob | None = None) -> bool:
        return False  # a job is discarded, which leaves a trace

    def has_requeue_permission(self, request: HttpRequest) -> bool:
        return pages.may(request, "requeue")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return pages.may(request, "discard")

    @admin.display(description="task", ordering="task_name")
    def task(self, job: FailedJob) -> str:
        html = '{}<span class="rk-id">{}</span><span class="rk-arguments">{}</span>'
        return format_html(html, job.task_name or "(no name)", job.task_id, arguments(job))

    @admin.display(description="error", ordering="exception_type")
    def error(self, job: FailedJob) -> str:
        name, message = (
            class_name(job.exception_type),
            Truncator(masked(job.exception_message, job)).chars(140),
        )
        html = '<b title="{}">{}</b> <span class="rk-part">{}</span><span class="rk-message">{}</span>'
        return format_html(html, job.exception_type, name, masked(job.part, job), message)

    @admin.display(description="reason", ordering="reason")
    def why(self, job: FailedJob) -> str:
        return job.reason.replace("_", " ").capitalize()

    @admin.display(description="status", ordering="status")
    def state(self, job: FailedJob) -> str:
        badge = format_html('<span class="rk-badge rk-{}">{}</span>', job.status, job.status.capitalize())
        if address := getattr(job, "batch_address", None):
            return format_html('{} <a class="rk-note" href="{}">In a requeue</a>', badge, address)
        return format_html('{} <span class="rk-note">Not sent yet</span>', badge) if job.send_at else badge

    @admin.display(description="age", ordering="-failed_at")
    def age(self, job: FailedJob) -> str:
        return moment(job.failed_at)
