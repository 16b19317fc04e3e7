"""Which task has which policy, with its schedule drawn."""

from collections import defaultdict

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.checks import problems, task_policies
from celery_retrykit.policy.backoff import Computed
from celery_retrykit.policy.describe import describe
from celery_retrykit.policy.durations import in_words
from django_retrykit.admin import charts, pages

_MOST_DRAWN = 60


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    app = pages.runtime_with_tasks().app
    troubles = [str(problem) for problem in problems(app)]
    groups: defaultdict[tuple[str, str, tuple[float, ...]], list[str]] = defaultdict(list)
    for task, name, policy in [] if troubles else task_policies(app):
        waits = () if isinstance(policy.backoff, Computed) else tuple(policy.schedule(_MOST_DRAWN))
        groups[name, describe(policy), waits].append(task)
    end = max([60.0, *(sum(waits) for _, _, waits in groups)])
    policies = [
        {
            "name": name,
            "words": words,
            "tasks": tasks,
            "waits": ", ".join(map(in_words, waits)) + ", ..." * (len(waits) == _MOST_DRAWN),
            "attempts": charts.attempts_on_axis(waits, end),
        }
        for (name, words, waits), tasks in sorted(
            groups.items(), key=lambda item: (item[0][0].startswith("("), item)
        )
    ]
    return pages.page(
        site,
        request,
        "policies",
        "Policies",
        troubles=troubles,
        policies=policies,
        axis=charts.time_axis(end),
    )
