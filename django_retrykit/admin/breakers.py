"""The breakers, and forcing one."""

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from celery_retrykit.operations import activity
from celery_retrykit.operations.controls import breakers
from celery_retrykit.runtime import get_runtime
from celery_retrykit.text import one_line
from django_retrykit.admin import pages

_MOST_BREAKERS, _MOST_KEYS = 200, 500


def view(site: AdminSite, request: HttpRequest) -> HttpResponse:
    pages.require(request)
    if request.method == "POST":
        _force(request)
        return HttpResponseRedirect(request.path)
    runtime, troubles = get_runtime(), pages.obstacles()
    found, names, keys, total = [], [], [], None
    with pages.reaching("the breakers", troubles):
        names = sorted(breakers.policies_by_breaker(pages.runtime_with_tasks())) if runtime.redis else []
        found, total = breakers.most_urgent(runtime, _MOST_BREAKERS), breakers.counts(runtime).total()
        keys = [(name, key) for name, known in breakers.known_keys(runtime).items() for key in known]
    return pages.page(
        site,
        request,
        "breakers",
        "Breakers",
        troubles=troubles,
        breakers=found,
        is_read=total is not None,
        more=max((total or 0) - len(found), 0),
        names=names,
        keys=sorted(keys[:_MOST_KEYS]),
    )


def _force(request: HttpRequest) -> None:
    pages.require(request, "force")
    runtime, by, form = pages.runtime_with_tasks(), pages.person(request), request.POST
    state, warning = "open" if form.get("state") == "open" else "closed", None
    try:
        if listed := breakers.with_id(runtime, form.get("id", "")):
            name, key = listed.name, listed.key
            if not breakers.force(runtime, listed.id, name, key, state, by, form.get("seen")):
                return _came_late(request, listed.id, state)
        else:
            name, key = form.get("name", ""), form.get("key", "").strip() or None
            breakers.check_breaker_name(runtime, name)
            warning = breakers.warning_about_key(runtime, name, key) if state == "open" else None
            breakers.force_breaker(name, state, key, by=by)
    except Exception as error:
        return messages.error(request, pages.in_words(error))
    which = one_line(breakers.title_of(name, key), 200)
    pages.log_other(request, f"Breaker {which}", f"Forced {state}.")
    return (messages.warning if warning else messages.success)(
        request, f"The breaker {which} is {state}. {warning or ''}".strip()
    )


def _came_late(request: HttpRequest, id_: str, wanted: str) -> None:
    now = breakers.with_id(get_runtime(), id_)
    since = [each for each in activity.latest(get_runtime(), id_, 1) if each.at > (pages.as_of(request) or 0)]
    state = now.state.replace("_", "-") if now else "closed"
    if any(each.by == pages.person(request) for each in since) and state == wanted:  # a double click
        return messages.success(request, f"The breaker is {state}.")
    who = "".join(f": it was {each.verb} {activity.by_whom(each.by)}" for each in since) or " by itself"
    return messages.warning(
        request, f"Nothing changed. Since you looked, the breaker has become {state}{who}."
    )
