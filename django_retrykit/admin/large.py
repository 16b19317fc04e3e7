"""What keeps the list quick with a million rows: bounded counts, and filters that scan nothing."""

from typing import Any

from django.contrib import admin
from django.core.paginator import Paginator
from django.db.models import Q
from django.http import HttpRequest
from django.utils.functional import cached_property

from celery_retrykit.stores.batches import Fate
from celery_retrykit.text import one_line
from django_retrykit.models import BatchMember, FailedJob, Incident
from django_retrykit.templatetags.retrykit import masked

_COUNT_LIMIT = 10_000
_MOST_CHOICES = 100
_NEWEST = 1000


class _AtLeast(int):
    def __str__(self) -> str:
        return f"{int(self):,}+"


class CappedPaginator(Paginator):  # type: ignore[type-arg]
    def __init__(self, *args: Any, is_search: bool = False) -> None:
        super().__init__(*args)
        self.limit = _COUNT_LIMIT // 10 if is_search else _COUNT_LIMIT

    @cached_property
    def count(self) -> int:
        rows: Any = self.object_list
        count: int = rows.order_by()[: self.limit + 1].count()
        return _AtLeast(self.limit) if count > self.limit else count


class _ByIncident(admin.SimpleListFilter):
    """Takes its choices from the short table of causes, and not from the rows."""

    parameter_name: str

    def choices_known(self) -> list[str]:
        values = Incident.objects.using(FailedJob.objects.db).values_list(self.parameter_name, flat=True)
        return list(values.distinct().order_by(self.parameter_name)[:_MOST_CHOICES])

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        choices = self.choices_known()
        if (chosen := self.value()) is not None and chosen not in choices:
            choices.append(one_line(chosen, 255))  # with no choice, Django would drop the filter
        return [(choice, choice.removeprefix("builtins.") or "(none)") for choice in choices]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        chosen = self.value()
        return queryset if chosen is None else queryset.filter(**{self.parameter_name: one_line(chosen, 255)})


class _ByPart(_ByIncident):
    parameter_name, title = "part", "part"

    def choices_known(self) -> list[str]:
        newest = {part: pk for part, pk in FailedJob.objects.values_list("part", "pk")[:_NEWEST] if part}
        examples = FailedJob.objects.defer("message", "traceback", "history").filter(
            pk__in=[newest[part] for part in sorted(newest)[:_MOST_CHOICES]]
        )
        return sorted(job.part for job in examples if job.part and masked(job.part, job) == job.part)


class _ByOtherParts(admin.SimpleListFilter):
    """An incident links to this filter, for the parts that it has no room for."""

    parameter_name, title = "not_part", "other parts"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [] if (chosen := self.value()) is None else [(chosen, "The smaller parts")]

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        for part in request.GET.getlist(self.parameter_name)[:_MOST_CHOICES]:
            queryset = queryset.exclude(part=one_line(part, 255))
        return queryset


class _ByBatch(admin.SimpleListFilter):
    """Filters by batch, as `id`, `id fate` or `id fate error class`. A batch's receipt links to this filter."""

    parameter_name, title = "batch", "requeue"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(chosen, one_line(chosen, 100))] if (chosen := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        batch_id, *rest = one_line(self.value() or "", 400).split(" ", 2)
        members = BatchMember.objects.filter(
            batch_id=batch_id, **dict(zip(("fate", "exception_type"), rest, strict=False))
        )
        if rest == ["not_sent"]:
            members = BatchMember.objects.filter(Q(fate=None) | Q(fate=Fate.SKIPPED), batch_id=batch_id)
        return queryset.filter(pk__in=members.values("job")) if batch_id else queryset


FILTERS = (
    *(
        type("Filter", (_ByIncident,), {"parameter_name": name, "title": title})
        for name, title in (("task_name", "task"), ("exception_type", "error class"), ("queue", "queue"))
    ),
    _ByPart,
    _ByOtherParts,
    _ByBatch,
)
