"""The backend for Django's own `TASKS` setting. Celery imports each app's `tasks`, on any version of Django."""

from typing import TYPE_CHECKING, Any

import django
from django.utils.module_loading import import_string

if TYPE_CHECKING:
    from django_retrykit.task_api.backend import CeleryBackend as CeleryBackend


def __getattr__(name: str) -> Any:
    if name != "CeleryBackend":
        raise AttributeError(name)
    if django.VERSION < (6, 0):
        raise ImportError("CeleryBackend needs django.tasks, which came with Django 6.0.")
    return import_string("django_retrykit.task_api.backend.CeleryBackend")
