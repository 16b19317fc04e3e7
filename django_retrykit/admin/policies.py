"""What a failure and a crash would do to each task, with each policy's schedule drawn."""

from collections import defaultdict
from dataclasses import replace

from celery import Task
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse

from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.diagnosis.coverage import Coverage, coverage
from celery_retrykit.diagnosis.own_limits import own_limits
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.operations.controls import overrides
from celery_retrykit.policy.backoff import Computed
from celery_retrykit.policy.describe import Explanation, explain
from celery_retrykit.policy.retry_policy import RetryPolicy
from django_retrykit.admin import charts, pages

_MOST_DRAWN = 60


def _explain(task: Task, policy: RetryPolicy) -> Explanation:
    words = explain(policy)
    return words._replace(rest=(*words.rest, *own_limits(task)))


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    runtime = pages.runtime_with_tasks()
    app, troubles = runtime.app, [str(problem) for problem in problems(runtime.app)]
    effects, changes = ([], {}) if troubles else (overrides.effects(runtime), overrides.in_force(runtime))
    groups: defaultdict[tuple[str, Explanation, str, tuple[float, ...]], list[str]] = defaultdict(list)
    others: defaultdict[Coverage, list[str]] = defaultdict(list)
    for each in [] if troubles else coverage(app):
        if each.policy:
            policy = cover_of(app.tasks[each.task]).policy_under(changes)
            waits = () if isinstance(policy.backoff, Computed) else tuple(policy.schedule(_MOST_DRAWN))
            groups[
                f"({each.task})" if each.task in changes else each.policy_name,
                _explain(app.tasks[each.task], policy),
                each.on_crash,
                waits,
            ].append(each.task)
        else:
            others[replace(each, task="")].append(each.task)
    end = max([60.0, *(sum(waits) for *_, waits in groups)])
    policies = [
        {
            "name": name,
            "words": words,
            "on_crash": on_crash,
            "tasks": tasks,
            "names": tasks if name.startswith("(") else [name],
            "is_overridden": words != _explain(task := app.tasks[tasks[0]], cover_of(task).policy),
            "is_drawn": bool(waits),
            "attempts": charts.attempts_on_axis(waits, end),
        }
        for (name, words, on_crash, waits), tasks in sorted(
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
        effects=effects,
        others=sorted(others.items(), key=lambda item: (item[0].cover != "protected", item[1])),
        axis=charts.time_axis(end),
    )
