"""What all the pages share: permissions, rendering, addresses and the admin's log."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse

from celery_retrykit.log import error_line
from celery_retrykit.runtime import Runtime, get_runtime
from django_retrykit.checks import import_tasks
from django_retrykit.models import FailedJob

_PERMISSIONS = {verb: f"{verb}_failedjob" for verb in ("view", "requeue", "discard", "change", "reveal")}
_PERMISSIONS["force"] = "force_breaker"

#: The tabs take the place of the admin's side menu, whose room the tables need.
WIDE = {"is_nav_sidebar_enabled": False}

_TABS = {
    "overview": "Overview",
    "incidents": "Incidents",
    "changelist": "Failed jobs",
    "batches": "Batches",
    "waiting": "Waiting",
    "breakers": "Breakers",
    "policies": "Policies",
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
    shared = {"opts": FailedJob._meta, "title": title, "tabs": tabs(site, tab or template)}
    shared["may"] = {verb: may(request, verb) for verb in _PERMISSIONS}
    return TemplateResponse(
        request, f"django_retrykit/{template}.html", site.each_context(request) | shared | WIDE | context
    )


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
    plain = subject.encode("ascii", "backslashreplace").decode()
    LogEntry.objects.create(
        user_id=user.pk, object_repr=plain[:200], action_flag=CHANGE, change_message=message
    )


def count_of(number: int) -> str:
    return f"{number:,} job{'s' * (number != 1)}"
