"""Parked and held jobs, and the breakers that hold them."""

from itertools import islice

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.log import error_line
from celery_retrykit.operations import breakers, waiting
from celery_retrykit.operations.backlog import measure_backlog, measure_unsent
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import get_runtime
from celery_retrykit.text import one_line
from django_retrykit.admin import pages

_PER_PAGE = 100
_MOST_PAGES = 100
#: A search looks through this many of the soonest jobs.
_SEARCHED = 50_000
_MOST_BREAKERS = 200


def jobs_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    if request.method == "POST":
        _act_on_job(request)
        return HttpResponseRedirect(request.get_full_path())
    words, page = request.GET.get("q", "").strip(), request.GET.get("page", "")
    number = min(max(int(page), 1), _MOST_PAGES) if page.isdecimal() and len(page) < 9 else 1
    troubles: list[str] = []
    jobs, backlog, unsent = [], None, None
    with pages.reaching("the waiting jobs", troubles):
        unsent = measure_unsent(get_runtime())
        backlog = measure_backlog(get_runtime())
        soonest = islice(waiting.waiting_jobs(), _SEARCHED)
        found = (
            job for job in soonest if words.lower() in f"{job.task_name} {job.task_id} {job.why}".lower()
        )
        jobs = list(islice(found, (number - 1) * _PER_PAGE, number * _PER_PAGE + 1))
    return pages.page(
        site,
        request,
        "waiting",
        "Waiting",
        troubles=troubles,
        backlog=backlog,
        unsent=unsent,
        jobs=jobs[:_PER_PAGE],
        words=words,
        searched=_SEARCHED if words and backlog and backlog.waiting + backlog.held > _SEARCHED else None,
        previous=number - 1,
        following=number + 1 if len(jobs) > _PER_PAGE and number < _MOST_PAGES else None,
    )


def _act_on_job(request: HttpRequest) -> None:
    cancelling = request.POST.get("action") == "cancel"
    pages.require(request, "discard" if cancelling else "requeue")
    runtime, key = get_runtime(), one_line(request.POST.get("key", ""), 100)
    try:
        changed = (
            waiting.cancel(runtime, key, pages.person(request))
            if cancelling
            else waiting.run_now(runtime, key)
        )
    except Exception as error:
        messages.error(request, f"Cannot reach the waiting jobs: {error_line(error)}")
        return
    if changed:
        done = "Cancelled." if cancelling else "Due now. If a guard still refuses it, it is held again."
        pages.log_other(request, f"{changed.task_name}[{changed.task_id}]", done)
        messages.success(request, done)
    else:
        messages.warning(request, "That job is no longer waiting.")


def breakers_view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    if request.method == "POST":
        _force(request)
        return HttpResponseRedirect(request.path)
    troubles: list[str] = []
    found, names, total = [], [], 0
    with pages.reaching("the breakers", troubles):
        names = sorted(breakers.policies_by_breaker(pages.runtime_with_tasks()))
        found = breakers.most_urgent(get_runtime(), _MOST_BREAKERS)
        total = breakers.counts(get_runtime()).total()
    shown = [(status, round(100 * status.failure_rate)) for status in found]
    more = max(total - len(shown), 0)
    return pages.page(
        site, request, "breakers", "Breakers", troubles=troubles, breakers=shown, more=more, names=names
    )


def _force(request: HttpRequest) -> None:
    pages.require(request, "force")
    runtime, by, form = pages.runtime_with_tasks(), pages.person(request), request.POST
    state = "open" if form.get("state") == "open" else "closed"
    try:
        if listed := breakers.with_id(runtime, form.get("id", "")):
            name, key = listed.name, listed.key
            breakers.force(runtime, listed.id, name, key, state, by)
        else:
            name, key = form.get("name", ""), form.get("key", "").strip() or None
            breakers.check_breaker_name(runtime, name)
            breakers.force_breaker(name, state, key, by=by)
    except Exception as error:
        messages.error(request, str(error) if isinstance(error, PolicyError) else error_line(error))
        return
    which = one_line(name + (f"[{key}]" if key else ""), 200)
    pages.log_other(request, f"Breaker {which}", f"Forced {state}.")
    messages.success(request, f"The breaker {which} is {state}.")
