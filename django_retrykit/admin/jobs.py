"""The list of failed jobs, and the addresses of the pages around it."""

from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.db import connections, transaction
from django.http import HttpRequest
from django.utils import timezone
from django.utils.html import format_html
from django.utils.text import Truncator

from celery_retrykit.policy.durations import in_words
from django_retrykit.admin import actions, detail, pages
from django_retrykit.models import FailedJob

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


class FailedJobAdmin(_Base):  # type: ignore[valid-type,misc]
    list_display = ("task", "error", "why", "state", "attempts", "queue", "age")
    list_filter = ("status", "reason", "task_name", "exception_type", "queue", "failed_at")
    search_fields = ("task_name", "task_id", "exception_type", "exception_message")
    search_help_text = "By task, task id, error class or error message."
    actions = (actions.requeue, actions.discard)
    show_full_result_count = False

    class Media:
        css = {"all": ("django_retrykit/console.css",)}

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).defer("message", "traceback", "history")

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        return lookup.split("__")[0] in _FILTERABLE

    def get_urls(self) -> list[Any]:
        urls: list[Any] = super().get_urls()
        for url in urls:
            # A requeue is sent at its commit. Were that the end of the request, nobody could be told of an outage.
            for alias in connections:
                url.callback = transaction.non_atomic_requests(alias)(url.callback)
        return urls

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        return detail.view(self.admin_site, request, object_id)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"title": "Failed jobs", **(extra_context or {})})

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
            job.exception_type.rpartition(".")[2],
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
        seconds = max(round((timezone.now() - job.failed_at).total_seconds()), 0)
        return format_html(
            '<time datetime="{0}" title="{0}">{1}</time>', job.failed_at.isoformat(), in_words(seconds)
        )
