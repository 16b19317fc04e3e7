"""What all the pages share: permissions, rendering, addresses and the admin's log."""

from collections.abc import Iterable
from typing import Any

from django.contrib.admin import AdminSite
from django.contrib.admin.models import CHANGE, LogEntry
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from django.template.response import TemplateResponse
from django.urls import reverse

from django_retrykit.models import FailedJob

_VERBS = ("requeue", "discard", "change", "reveal")


def may(request: HttpRequest, verb: str) -> bool:
    user: Any = request.user
    return bool(user.has_perm(f"django_retrykit.{verb}_failedjob")) or (
        verb == "view" and may(request, "change")
    )


def require(request: HttpRequest, *verbs: str) -> None:
    if not all(may(request, verb) for verb in ("view", *verbs)):
        raise PermissionDenied


def page(
    site: AdminSite, request: HttpRequest, template: str, title: str, **context: Any
) -> TemplateResponse:
    request.current_app = site.name
    shared = {"opts": FailedJob._meta, "title": title, "may": {verb: may(request, verb) for verb in _VERBS}}
    return TemplateResponse(
        request, f"django_retrykit/{template}.html", site.each_context(request) | shared | context
    )


def address(site: AdminSite, name: str, *args: object) -> str:
    return reverse(f"admin:django_retrykit_failedjob_{name}", args=args, current_app=site.name)


def person(request: HttpRequest) -> str:
    return request.user.get_username()


def log(request: HttpRequest, jobs: Iterable[FailedJob], message: str) -> None:
    user: Any = request.user
    rows: Any = jobs
    LogEntry.objects.log_actions(user.pk, rows, CHANGE, message)


def count_of(number: int) -> str:
    return f"{number:,} job{'s' * (number != 1)}"
