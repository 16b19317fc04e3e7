"""Parked and held jobs: their list, and Run now and Cancel for one, a selection or a whole filter."""

import time
from collections import Counter
from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.core.paginator import Paginator
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect, QueryDict

from celery_retrykit.operations.backlog import measure_backlog, measure_unsent
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.search import parked_search
from celery_retrykit.operations.search import query as search
from celery_retrykit.operations.search.parked_search import STATES, Found, ParkedFilter
from celery_retrykit.operations.waiting import Handler
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.parking import Parked
from celery_retrykit.text import count_of, one_line
from django_retrykit.admin import pages
from django_retrykit.admin.search import Search
from django_retrykit.models import FailedJob
from django_retrykit.templatetags.retrykit import masked

_PER_PAGE = 100
#: One click on a whole filter takes at most so many jobs, and so many seconds.
_MOST_AT_ONCE, _LONGEST = 20_000, 20.0
_MOST_NAMED = 1000
#: A database takes longer to count more rows than the rest of the page takes.
_MOST_COUNTED = 100_000
_VERBS = {"run": "requeue", "cancel": "discard"}


def list_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    if request.method == "POST" or request.GET.get("confirm") in _VERBS:
        return _act(site, request)
    runtime, number, troubles = get_runtime(), pages.number(request, "page"), pages.obstacles()
    where, found = _find(
        request.GET, min(max(parked_search.MOST_CHECKED, (number + 1) * _PER_PAGE), _MOST_AT_ONCE)
    )
    context: dict[str, Any] = {}
    with pages.reaching("the counts of waiting jobs", [] if found.troubles else troubles):
        context["unsent"] = measure_unsent(runtime)
        if where == ParkedFilter():  # the counts are of all the jobs, so they are not shown beside a filter
            context |= _counts(runtime)
    if where and where.words:
        context["failed_too"] = (
            Search(list(where.words)).narrow(FailedJob.objects.order_by())[:_PER_PAGE].count()
        )
    labels = {"task": {job.task_name for job in found.jobs}, "part": _parts_that_are_no_secret(found.jobs)}
    return pages.page(
        site,
        request,
        "waiting",
        "Waiting",
        troubles=troubles + found.troubles,
        found=found,
        page=Paginator(found.jobs, _PER_PAGE).get_page(number),
        is_filtered=where != ParkedFilter(),
        states=STATES,
        choices={name: sorted(filter(None, known))[:100] for name, known in labels.items()},
        **context,
    )


def _counts(runtime: Runtime) -> dict[str, object]:
    if runtime.database and runtime.database.parking.has_more_than(_MOST_COUNTED):
        return {"more_than": _MOST_COUNTED}
    return {"backlog": measure_backlog(runtime)}


def _parts_that_are_no_secret(jobs: list[Parked]) -> set[str]:
    parts: set[str] = set()
    for job in jobs:
        # Masking is slow, and a thousand jobs have few parts.
        if job.about and (part := job.about.part) not in parts and masked(part, job) == part:
            parts.add(part)
    return parts


def _find(given: Any, most: int) -> tuple[ParkedFilter | None, Found]:
    runtime = get_runtime()
    try:
        words = tuple(search.parse(runtime, given.get("q", "")))
    except RequeueError as error:
        return None, Found(troubles=[str(error)])
    filters: dict[str, Any] = {
        name: one_line(given.get(name, "").strip(), 255) or None for name in ("task", "state", "part")
    }
    where = ParkedFilter(words=words, **filters)
    return where, parked_search.find(runtime, where, most)


def _act(site: AdminSite, request: HttpRequest) -> HttpResponse:
    filters, form = request.GET.copy(), request.POST
    asked = filters.pop("confirm", [""])[0]
    # The button of a row names its job, and each other button only its action.
    action, _, one = form.get("action", asked).partition(" ")
    action = action if action in _VERBS else "run"
    pages.require(request, _VERBS[action])
    back = pages.way_back(request, f"{request.path}?{filters.urlencode()}".rstrip("?"))
    if request.method != "POST":
        return _confirm(site, request, action, filters, back)
    chosen = [one] if one else form.get("seen", "").split() or form.getlist("key")
    handler = Handler(get_runtime(), pages.person(request), pages.as_of(request), "any_environment" in form)
    if not chosen and form.get("everything"):
        _, found = _find(filters, _MOST_AT_ONCE)
        chosen = [job.key for job in found.jobs if (job.since or 0) <= (handler.as_of or time.time())]
        handler.skipped += Counter({"parked after you looked": len(found.jobs) - len(chosen)})
        if found.is_cut:
            found.troubles.append("More jobs may match. Do it again to reach them.")
        for trouble in found.troubles:
            messages.warning(request, trouble)
    elif not chosen:
        messages.warning(request, "No job is selected.")
    with handler:
        _carry_out(request, handler, action, chosen)
    return HttpResponseRedirect(back)


def _carry_out(request: HttpRequest, handler: Handler, action: str, chosen: list[str]) -> None:
    deadline = time.monotonic() + _LONGEST
    for index, each in enumerate(chosen):
        key, _, token = one_line(each, 200).partition(":")
        try:
            if time.monotonic() > deadline:
                raise RequeueError("One click does no more than this. Do it again for the rest.")
            handler.run_now(key, token) if action == "run" else handler.cancel(key)
        except Exception as error:
            messages.error(request, f"{count_of(len(chosen) - index)} not changed. {pages.in_words(error)}")
            break
    if count := len(handler.done) + handler.repeats:
        done = "due now. A guard that still refuses one holds it again."
        done = (
            done if action == "run" else "cancelled. Each has a discarded row, from which it can be requeued."
        )
        messages.success(request, f"{count_of(count)} {done}")
    for job in handler.done[:1]:
        subject = f"{job.task_name}[{job.task_id}]" if count == 1 else count_of(count)
        pages.log_other(request, subject, "Due now." if action == "run" else "Cancelled.")
    pages.say_skipped(request, handler.skipped)


def _confirm(
    site: AdminSite, request: HttpRequest, action: str, filters: QueryDict, back: str
) -> HttpResponse:
    _, found = _find(filters, _MOST_AT_ONCE)
    groups = Counter((job.task_name, masked(job.about.part, job) if job.about else "") for job in found.jobs)
    is_named = len(found.jobs) <= _MOST_NAMED and not found.is_cut
    count = count_of(len(found.jobs))
    return pages.page(
        site,
        request,
        "confirm_waiting",
        f"Run {count} now?" if action == "run" else f"Cancel {count}?",
        "waiting",
        troubles=pages.obstacles() + found.troubles,
        action=action,
        found=found,
        groups=groups.most_common(50),
        in_workflows=sum(bool(job.about and job.about.outline) for job in found.jobs),
        foreign=pages.foreign(job.environment for job in found.jobs),
        seen=" ".join(f"{job.key}:{job.token}" for job in found.jobs) if is_named else "",
        back=back,
    )
