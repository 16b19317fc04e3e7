"""The list of failed jobs, and the addresses of the pages around it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.db import connections, transaction
from django.http import HttpRequest
from django.urls import path
from django.utils.html import format_html
from django.utils.text import Truncator

from django_retrykit.admin import (
    actions,
    batches,
    detail,
    editing,
    incidents,
    large,
    overview,
    pages,
    policies,
    waiting,
)
from django_retrykit.models import FailedJob
from django_retrykit.templatetags.retrykit import class_name, moment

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
}


_PAGES: tuple[tuple[str, str, Callable[..., Any]], ...] = (
    ("overview/", "overview", overview.view),
    ("incidents/", "incidents", incidents.view),
    ("batches/", "batches", batches.list_view),
    ("batches/<slug:batch_id>/", "batch", batches.view),
    ("waiting/", "waiting", waiting.jobs_view),
    ("breakers/", "breakers", waiting.breakers_view),
    ("policies/", "policies", policies.view),
    ("<object_id>/edit/", "edit", editing.view),
    ("<object_id>/reveal/", "reveal", detail.reveal_view),
)


class FailedJobAdmin(_Base):  # type: ignore[valid-type,misc]
    list_display = ("task", "error", "why", "state", "attempts", "queue", "age")
    list_filter = ("status", "reason", *large.FILTERS, "failed_at")
    search_fields = large.SEARCHED
    search_help_text = "By task, task id, error class or error message."
    actions = (actions.requeue, actions.discard)
    list_per_page = 50
    paginator = large.CappedPaginator
    show_full_result_count = False
    show_facets = admin.ShowFacets.NEVER
    change_list_template = "django_retrykit/jobs.html"

    class Media:
        css = {"all": ("django_retrykit/console.css",)}

    def get_queryset(self, request: HttpRequest) -> Any:
        return large.searchable(super().get_queryset(request).defer("message", "traceback", "history"))

    def get_search_fields(self, request: HttpRequest) -> Any:
        return large.search_fields(FailedJob.objects.db)

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return lookup.split("__")[0] in _FILTERABLE

    def get_urls(self) -> list[Any]:
        site = self.admin_site
        own = [
            path(route, site.admin_view(partial(view, site)), name=f"django_retrykit_failedjob_{name}")
            for route, name, view in _PAGES
        ]
        urls: list[Any] = own + super().get_urls()
        for url in urls:
            # A requeue is sent at its commit. Were that the end of the request, nobody could be told of an outage.
            for alias in connections:
                url.callback = transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        return detail.view(self.admin_site, request, object_id)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(
            request,
            {
                "title": "Failed jobs",
                "tabs": pages.tabs(self.admin_site, "changelist"),
                **pages.WIDE,
                **(extra_context or {}),
            },
        )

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
        return format_html('{}<span class="rk-id">{}</span>', job.task_name or "(no name)", job.task_id)

    @admin.display(description="error", ordering="exception_type")
    def error(self, job: FailedJob) -> str:
        name, message = (
            class_name(job.exception_type),
            Truncator(job.exception_message[:200]).chars(140),
        )
        return format_html(
            '<b title="{}">{}</b><span class="rk-message">{}</span>', job.exception_type, name, message
        )

    @admin.display(description="reason", ordering="reason")
    def why(self, job: FailedJob) -> str:
        return job.reason.replace("_", " ").capitalize()

    @admin.display(description="status", ordering="status")
    def state(self, job: FailedJob) -> str:
        return format_html('<span class="rk-badge rk-{}">{}</span>', job.status, job.status.capitalize())

    @admin.display(description="age", ordering="-failed_at")
    def age(self, job: FailedJob) -> str:
        return moment(job.failed_at)
