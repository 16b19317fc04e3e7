"""Pausing tasks, and resuming them."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations import activity, pauses
from celery_retrykit.operations.batches import check_rate
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.orders import typed_until
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.orders import Pause
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import one_line
from django_retrykit.admin import pages


def listed(troubles: list[str]) -> list[tuple[Pause, int | None]]:
    """Each with the jobs that it holds, if that is known. One that has ended is listed while it holds any."""
    found, held = pauses.pauses(get_runtime()), None
    with pages.reaching("the paused jobs", troubles):
        held = pauses.held_by_lane(get_runtime()) if found else None
    return [
        (each, None if held is None else held[each.lane])
        for each in found
        if each.is_on or (held and held[each.lane])
    ]


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    context: dict[str, Any] = {"form": request.POST or request.GET}
    if request.method == "POST":
        pages.require(request, "pause")
        try:
            _resume(request) if "resume" in request.POST else _pause(request)
            return HttpResponseRedirect(pages.way_back(request, request.path))
        except (PolicyError, RequeueError) as error:
            messages.error(request, f"Nothing changed. {error}")
    troubles = pages.obstacles()
    tasks = [task.name for task in protected_tasks(pages.runtime_with_tasks().app)]
    return pages.page(
        site,
        request,
        "pauses",
        "Pauses",
        pauses=listed(troubles),
        troubles=troubles,
        tasks=tasks,
        own_address=request.path,
        **context,
    )


def _pause(request: HttpRequest) -> None:
    runtime, form = pages.runtime_with_tasks(), request.POST
    until = typed_until(form.get("until", ""))
    new = pauses.planned(
        runtime, form.get("task", ""), form.get("key"), until, form.get("reason", ""), pages.person(request)
    )
    old = runtime.need_controls().get(Pause, new.id)
    is_unseen = old and old.is_on and old.since > (pages.as_of(request) or old.since)
    if not is_unseen and pauses.put(runtime, new, old):
        pages.log_other(request, new.title, "Paused.")
    elif (first := pauses.find(runtime, new.pattern, new.key)) is None or first.by != new.by:
        messages.warning(request, f"Nothing changed: {_last_change(new.id)}.")
        return
    doubt = pauses.doubt_about(runtime, new)
    (messages.warning if doubt else messages.success)(request, f"Paused {new.title}. {doubt or ''}".strip())


def _resume(request: HttpRequest) -> None:
    runtime, by, rate = get_runtime(), pages.person(request), request.POST.get("rate", "").strip()
    id_, _, revision = one_line(request.POST.get("resume", ""), 60).partition(":")
    found = runtime.need_controls().get(Pause, id_)
    if (
        found
        and found.is_on
        and str(found.revision) == revision
        and pauses.end(runtime, found, by, check_rate(rate) if rate else None)
    ):
        pages.log_other(request, found.title, "Resumed.")
    elif not (
        found
        and not found.is_on
        and any((a.verb, a.by) == ("resumed", by) for a in activity.latest(runtime, id_, 1))
    ):
        messages.warning(request, f"Nothing changed: {_last_change(id_)}.")
        return
    messages.success(request, f"Resumed {found.title}. Its jobs are released in order.")


def _last_change(id_: str) -> str:
    current, last = get_runtime().need_controls().get(Pause, id_), activity.latest(get_runtime(), id_, 1)
    if not last or (last[0].verb == "paused" and not (current and current.is_on)):
        return "that pause has run out"
    return f"since you looked, {last[0].subject} was {last[0].verb} {activity.by_whom(last[0].by)}"
