"""What all the pages share: permissions, rendering, addresses and the admin's log."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, QueryDict
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from celery_retrykit.log import error_line
from celery_retrykit.operations import readiness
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

_TABS = {
    "overview": "Overview",
    "incidents": "Incidents",
    "changelist": "Failed jobs",
    "batches": "Batches",
    "waiting": "Waiting",
    "breakers": "Breakers",
    "pauses": "Pauses",
    "policies": "Policies",
    "trends": "Trends",
    "activity": "Activity",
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
    return TemplateResponse(
        request, f"django_retrykit/{template}.html", site.each_context(request) | own | context
    )


def shared(site: AdminSite, request: HttpRequest, tab: str) -> dict[str, Any]:
    context = {
        "tabs": tabs(site, tab),
        "may": {verb: may(request, verb) for verb in _PERMISSIONS},
        # Each form says when the person looked, which also tells a double click from a second decision.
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


def tabs(site: AdminSite, current: str) -> list[tuple[str, str, bool]]:
    return [(label, address(site, name), name == current) for name, label in _TABS.items()]


@contextmanager
def reaching(what: str, troubles: list[str]) -> Iterator[None]:
    """The console is needed most during an outage, so one store's does not take a page down."""
    try:
        yield
    except Exception as error:
        troubles.append(f"Cannot reach {what}: {error_line(error)}")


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
    user: Any = request.user
    rows: Any = jobs
    LogEntry.objects.log_actions(user.pk, rows, CHANGE, message)


def log_other(request: HttpRequest, subject: str, message: str) -> None:
    """For what is no row: a batch, a breaker or a parked job."""
    user: Any = request.user
    # This log is not encrypted, so it gets no key and no part. The log of actions has those.
    plain = re.split(r"\[|, for ", subject)[0].encode("ascii", "backslashreplace").decode()
    LogEntry.objects.create(
        user_id=user.pk, object_repr=plain[:200], action_flag=CHANGE, change_message=message
    )
