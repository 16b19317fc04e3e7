"""`manage.py check` reports what a worker would refuse to start on."""

from contextvars import ContextVar
from typing import Any

import django
from celery import Celery, current_app
from django.conf import settings
from django.core.checks import CheckMessage, Error, Warning

from celery_retrykit.diagnosis import project_app
from celery_retrykit.diagnosis.checks import problems, warnings_for
from celery_retrykit.policy.errors import PolicyError

_importing = ContextVar("retrykit_importing_tasks", default=False)


def import_tasks(app: Celery) -> None:
    """Import the modules that a worker would. Celery runs Django's checks as it does so."""
    token = _importing.set(True)
    try:
        app.loader.import_default_modules()
        find_django_tasks()
    finally:
        _importing.reset(token)


def find_django_tasks() -> None:
    backends = getattr(settings, "TASKS", {}) if django.VERSION >= (6, 0) else {}
    if any(not each["BACKEND"].startswith("django.") for each in backends.values()):
        from django.tasks import task_backends

        from django_retrykit.task_api.backend import CeleryBackend, find_functions

        if any(isinstance(backend, CeleryBackend) for backend in task_backends.all()):
            find_functions()


def check_retrykit(**_: Any) -> list[CheckMessage]:
    if _importing.get():
        return []
    if not project_app.is_loaded(current_app):
        return [Warning(project_app.NOT_LOADED, hint=project_app.HOW_TO_LOAD, id="retrykit.W003")]
    try:
        import_tasks(current_app)
        found = problems(current_app)
    except PolicyError as error:  # raised as a task was defined
        found = [error]
    messages: list[CheckMessage] = [Error(str(error), id="retrykit.E001") for error in found]
    if not found:
        messages += [
            Warning(problem, hint=fix, id="retrykit.W002") for problem, fix in warnings_for(current_app)
        ]
    own = getattr(settings, "RETRYKIT", None)
    if own is not None and current_app.conf.get("retrykit") not in (None, own):
        problem = "RETRYKIT is not read, because the Celery app has a `retrykit` setting of its own."
        messages.append(Warning(problem, hint="Keep one of the two.", id="retrykit.W001"))
    return messages
