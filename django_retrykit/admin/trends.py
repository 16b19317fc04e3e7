"""Retries, late successes and give-ups, by task and by the hour."""

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.operations import trends
from celery_retrykit.runtime import get_runtime
from celery_retrykit.text import one_line
from django_retrykit.admin import charts, pages

#: The hours in each of a chart's bars, and how many bars it has.
_SPANS = {"day": (1, 24), "week": (3, 56), "month": (12, 60)}
_SERIES = (
    ("retries", "retry", "retries", "retries"),
    ("resolved", "succeeded after retrying", "succeeded after retrying", "succeeded_after_retry"),
    ("failures", "gave up", "gave up", "give_ups"),
)
_COLUMNS = {
    "task": "Task",
    "retries": "Retries",
    "give_ups": "Gave up",
    "succeeded_after_retry": "Succeeded after retrying",
}
_MOST_TASKS = 200


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    runtime, task = get_runtime(), one_line(request.GET.get("task", "").strip(), 255) or None
    span = request.GET["span"] if request.GET.get("span") in _SPANS else "day"
    hours, count = _SPANS[str(span)]
    since = trends.first_hour(hours * count * 3600)
    by_hour, by_task = list(trends.by_hour(runtime, since, task).values()), trends.by_task(runtime, since)
    values = [
        [
            sum(getattr(counts, name) for counts in by_hour[bar * hours : (bar + 1) * hours])
            for bar in range(count)
        ]
        for *_, name in _SERIES
    ]
    top = charts.round_top([value for each in values for value in each])
    chart = {
        "span": span,
        "spans": list(_SPANS),
        "count": count,
        "per": "hour" if hours == 1 else f"{hours} hours",
        "top": top,
        "half": top // 2,
        "times": [(since + hours * count * part / 4) * 3600 for part in range(5)],
        "form": {"day": "%H:%M", "week": "%a %H:%M", "month": "%b %d"}[str(span)],
        "series": [
            charts.series(tone, one, many, each, top)
            for (tone, one, many, _), each in zip(_SERIES, values, strict=True)
        ],
    }
    tasks = [(name, counts) for name, counts in by_task.items() if task in (None, name)]
    order = request.GET["sort"] if request.GET.get("sort") in _COLUMNS else "give_ups"
    tasks.sort(key=lambda each: each[0] if order == "task" else -getattr(each[1], str(order)))
    return pages.page(
        site,
        request,
        "trends",
        "Trends",
        chart=chart,
        task=task,
        columns=_COLUMNS.items(),
        order=order,
        tasks=tasks[:_MOST_TASKS],
        more=len(tasks[_MOST_TASKS:]),
    )
