"""Pausing tasks, and resuming them."""

from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations import activity
from celery_retrykit.operations.controls import pause_preview, pauses
from celery_retrykit.operations.controls.fields import in_words_until, typed_until, warnings_about
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import get_runtime
from celery_retrykit.stores.control_cache import Pause
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import one_line
from django_retrykit.admin import pages


def listed(troubles: list[str]) -> list[tuple[Pause, int | None]]:
    """The pauses, each with the number of jobs that it holds, if known. An ended pause is listed while it holds any."""
    found, held = pauses.pauses(runtime := get_runtime()), {}
    with pages.reaching("the paused jobs", troubles):
        held = {each.holder: pauses.count_held(runtime, each) for each in found}
    return [(each, held.get(each.holder)) for each in found if each.is_on or held.get(each.holder)]


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    context: dict[str, Any] = {"form": request.POST or request.GET}
    if request.method == "POST" and "back_to_form" not in request.POST:
        pages.require(request, "pause")
        try:
            if "resume" in request.POST:
                _resume(request)
            elif question := _pause(request):
                return pages.page(
                    site, request, "confirm_pause", "Pause these jobs?", "pauses", **question, **context
                )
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


def _pause(request: HttpRequest) -> dict[str, Any] | None:
    """Returns what the person must see first, unless it is plain what the pause holds."""
    runtime, form = pages.runtime_with_tasks(), request.POST
    until = typed_until(form.get("until", ""))
    new = pauses.planned(
        runtime, form.get("task", ""), form.get("key"), until, form.get("reason", ""), pages.person(request)
    )
    old = pauses.find(runtime, new.pattern, new.key)
    if form.get("seen") != (seen := _seen(old)) and old:
        last = activity.latest(runtime, new.id, 1)
        is_news = any(each.at > (pages.as_of(request) or each.at) for each in last)
        if is_news and old.by == new.by and old.reason == new.reason:  # a double click
            messages.success(request, f"Paused {old.title} {in_words_until(old)}.")
            return None
        if is_news:
            messages.warning(request, f"Nothing changed: {_last_change(new.id)}, {in_words_until(old)}.")
            return None
    preview = pause_preview.of(runtime, new)
    preview.warnings += warnings_about(until)
    if form.get("seen") != seen and (preview.facts or preview.warnings):
        return {"pause": new, "until": in_words_until(new), "preview": preview, "seen": seen}
    stored = runtime.need_controls().get(Pause, new.id)
    if _seen(stored) == seen and pauses.put(runtime, new, stored):
        pages.log_other(request, new.title, "Paused.")
    elif (first := pauses.find(runtime, new.pattern, new.key)) is None or first.by != new.by:
        messages.warning(request, f"Nothing changed: {_last_change(new.id)}.")
        return None
    messages.success(request, f"Paused {new.title} {in_words_until(new)}.")
    return None


def _seen(old: Pause | None) -> str:
    """Stands for the pause that the person knows to be in force."""
    return f"{old.since!r} {old.revision}" if old and old.is_on else "none"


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
