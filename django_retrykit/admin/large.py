"""What keeps the list quick with a million rows: bounded counts, filters that scan nothing, and indexed search."""

from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.db import connections
from django.db.models import Func, TextField
from django.http import HttpRequest
from django.utils.functional import cached_property

from celery_retrykit.text import one_line
from django_retrykit.models import FailedJob, Incident

SEARCHED = ("task_name", "task_id", "exception_type", "exception_message")

_COUNT_LIMIT = 10_000
_MOST_CHOICES = 100


class _AtLeast(int):
    def __str__(self) -> str:
        return f"{int(self):,}+"


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        count: int = rows.order_by()[: _COUNT_LIMIT + 1].count()
        return _AtLeast(_COUNT_LIMIT) if count > _COUNT_LIMIT else count


def searchable(jobs: Any) -> Any:
    """Name the text that PostgreSQL has a trigram index on. The migration spells it the same way."""
    return jobs.alias(
        searched=Func(
            *SEARCHED, template="(%(expressions)s)", arg_joiner=" || ' ' || ", output_field=TextField()
        )
    )


def search_fields(alias: str) -> tuple[str, ...]:
    return ("searched",) if connections[alias].vendor == "postgresql" else SEARCHED


class _ByIncident(admin.SimpleListFilter):
    """Takes its choices from the short table of causes, and not from the rows."""

    parameter_name: str

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = Incident.objects.using(FailedJob.objects.db).values_list(self.parameter_name, flat=True)
        choices = list(values.distinct().order_by(self.parameter_name)[:_MOST_CHOICES])
        if (chosen := self.value()) is not None and chosen not in choices:
            choices.append(one_line(chosen, 255))  # with no choice, Django would drop the filter
        return [(choice, choice.removeprefix("builtins.")) for choice in choices]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        chosen = self.value()
        return queryset if chosen is None else queryset.filter(**{self.parameter_name: one_line(chosen, 255)})


FILTERS = tuple(
    type("Filter", (_ByIncident,), {"parameter_name": name, "title": title})
    for name, title in (("task_name", "task"), ("exception_type", "error class"), ("queue", "queue"))
)
