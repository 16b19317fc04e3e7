"""What all the pages share: permissions, rendering, addresses and the admin's log."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

from celery import current_app
from django.apps import apps
from django.contrib import messages
from django.contrib.admin import AdminSite
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, QueryDict
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from celery_retrykit.diagnosis import project_app
from celery_retrykit.log import error_line
from celery_retrykit.operations import readiness
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.words import cannot_reach
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.text import count_of
from django_retrykit.checks import import_tasks
from django_retrykit.models import FailedJob

_PERMISSIONS = {verb: f"{verb}_failedjob" for verb in ("view", "requeue", "discard", "change", "reveal")}
_PERMISSIONS |= {
    "force": "force_breaker",
    "pause": "pause_tasks",
    "override": "override_policy",
    "erase": "erase_failedjob",
}
#: The admin's flag for a change. Its module can be imported only where the admin is installed.
_CHANGE = 2

#: Each tab answers one question, and has these pages. It leads to the first.
_TABS = {
    "Overview": {"overview": "Overview"},
    "Jobs": {"jobs": "All jobs", "waiting": "Waiting"},
    "Failures": {"incidents": "Incidents", "changelist": "Failed jobs", "batches": "Batches"},
    "Systems": {"queues": "Queues", "workers": "Workers", "breakers": "Breakers"},
    "Changes": {"pauses": "Pauses", "policies": "Policies", "erase": "Erase", "activity": "Activity"},
    "Trends": {"trends": "Trends"},
}


def may(request: HttpRequest, verb: str) -> bool:
    user: Any = request.user
    return bool(user.has_perm(f"django_retrykit.{_PERMISSIONS[verb]}")) or (
        verb == "view" and may(request, "change")
    )


def require(request: HttpRequest, *verbs: str) -> None:
    if not all(may(request, verb) for verb in ("view", *verbs)):
        raise PermissionDenied


def page(
    site: AdminSite, request: HttpRequest, template: str, title: str, tab: str = "", **context: Any
) -> TemplateResponse:
    request.current_app = site.name
    own = {"opts": FailedJob._meta, "title": title, **shared(site, request, tab or template)}
    context["troubles"] = readiness.one_for_each_server(get_runtime(), context.get("troubles", []))
    return TemplateResponse(
        request, f"django_retrykit/{template}.html", site.each_context(request) | own | context
    )


def needing_the_app(site: AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse a page until the project's Celery app is imported. It would otherwise use the wrong broker."""

    def refuse(request: HttpRequest) -> TemplateResponse:
        require(request)
        request.current_app = site.name
        context = site.each_context(request) | {"title": "Retrykit", "problem": project_app.NOT_LOADED}
        return TemplateResponse(request, "django_retrykit/no_app.html", context, status=503)

    @wraps(view)
    def checked(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        if project_app.is_loaded(current_app):
            return view(request, *args, **kwargs)
        return site.admin_view(refuse)(request)

    return checked


def shared(site: AdminSite, request: HttpRequest, tab: str) -> dict[str, Any]:
    context = {
        **_navigation(site, request, tab),
        "may": {verb: may(request, verb) for verb in _PERMISSIONS},
        # Each form carries the time at which it was drawn. That tells a double click from a second decision.
        "as_of": repr(time.time()),
        "drawn_at": time.time(),
        "environment": get_runtime().scope.environment,
        # The tabs take the place of the admin's side menu, whose room the tables need.
        "is_nav_sidebar_enabled": False,
    }
    # A refresh must not use up a message that is meant for the next page.
    return context | ({"messages": ()} if "X-Retrykit-Refresh" in request.headers else {})


def obstacles(queues: Iterable[str] = ()) -> list[str]:
    return readiness.obstacles(get_runtime(), list(queues))


def foreign(names: Iterable[str | None]) -> list[str]:
    """The other environments among these."""
    return sorted({name for name in names if name and get_runtime().scope.is_foreign(name)})


def as_of(request: HttpRequest) -> float | None:
    """When the form that is being sent was drawn."""
    with suppress(KeyError, ValueError):
        return seconds if 0 < (seconds := float(request.POST["as_of"])) < 2**33 else None
    return None


def way_back(request: HttpRequest, default: str, form: QueryDict | None = None) -> str:
    """The page that the person came from."""
    given = (request.POST if form is None else form).get("back", "")
    return given if given.startswith("/") and url_has_allowed_host_and_scheme(given, None) else default


def number(request: HttpRequest, name: str) -> int:
    text = request.GET.get(name, "").strip()
    return max(int(text), 1) if text.isdecimal() and len(text) < 9 else 1


def say_skipped(request: HttpRequest, skipped: Counter[str]) -> None:
    for why, count in skipped.most_common(10):
        messages.warning(request, f"{count_of(count)} skipped: {why}.")


def _navigation(
    site: AdminSite, request: HttpRequest, current: str
) -> dict[str, list[tuple[str, str, bool]]]:
    """The tabs, and the pages of the current one: each with its label, its address, and whether it is current."""
    own = next((names for names in _TABS.values() if current in names), {})
    return {
        "tabs": [(label, address(site, next(iter(names))), names is own) for label, names in _TABS.items()],
        "subtabs": [
            (label, address(site, name), name == current)
            for name, label in own.items()
            if name != "erase" or may(request, "erase")
        ],
    }


@contextmanager
def reaching(what: str, troubles: list[str]) -> Iterator[None]:
    """Add an error to the page's troubles, and go on. The console is needed most while a store is down."""
    try:
        yield
    except Exception as error:
        troubles.append(cannot_reach(what, error))


def in_words(error: Exception) -> str:
    """Why an action failed."""
    if isinstance(error, RequeueError | PolicyError):
        return str(error)
    return cannot_reach("a server", error) if is_outage(error) else f"{error_line(error)}."


def runtime_with_tasks() -> Runtime:
    """A web server may not have imported the tasks, and would take them for gone."""
    runtime = get_runtime()
    _import_once(runtime.app)
    return runtime


_import_once = cache(import_tasks)


def address(site: AdminSite, name: str, *args: object) -> str:
    return reverse(f"admin:django_retrykit_failedjob_{name}", args=args, current_app=site.name)


def person(request: HttpRequest) -> str:
    return request.user.get_username()


def log(request: HttpRequest, jobs: Iterable[FailedJob], message: str) -> None:
    if entries := _admin_log(request):
        entries.log_actions(request.user.pk, jobs, _CHANGE, message)


def log_other(request: HttpRequest, subject: str, message: str) -> None:
    """Add to the admin's log an action on something that is not a row: a batch, a breaker or a parked job."""
    # This log is not encrypted, so it gets no key and no part. The log of actions has those.
    plain = re.split(r"\[|, for ", subject)[0].encode("ascii", "backslashreplace").decode()
    if entries := _admin_log(request):
        entries.create(
            user_id=request.user.pk, object_repr=plain[:200], action_flag=_CHANGE, change_message=message
        )


def _admin_log(request: HttpRequest) -> Any:
    """The `console` command has neither a user of the project's, nor perhaps the admin's table."""
    return request.user.pk is not None and apps.get_model("admin", "LogEntry").objects
