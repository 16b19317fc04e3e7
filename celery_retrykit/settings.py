"""The RETRYKIT setting: from Django's settings, or from `app.conf.retrykit`."""

import os
import sys
from functools import cached_property
from typing import Annotated, Any

from celery import Celery, current_app
from pydantic import AfterValidator

from celery_retrykit.policy.durations import Duration
from celery_retrykit.policy.errors import PolicyError, blame
from celery_retrykit.policy.listeners import Listeners, load_listeners
from celery_retrykit.policy.model import Model, Name, Names, keywords, one_of
from celery_retrykit.policy.registry import Registry
from celery_retrykit.policy.retry_policy import RetryPolicy


def _check_redis_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise PolicyError("must start with redis://, rediss:// or unix://.")
    return url


class Settings(Model):
    POLICIES: dict[Name, Any] = {}
    TASKS: dict[Name, Any] = {}
    PARK_AFTER: Duration = 10.0
    PARKING: Annotated[str, one_of("auto", "redis", "database")] = "auto"
    REDIS_URL: Annotated[Name, AfterValidator(_check_redis_url)] | None = None
    KEY_PREFIX: Name | None = None
    DATABASE: Name | None = None
    LISTENERS: Listeners = ()
    REDACT: Names = ()

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.POLICIES, self.TASKS)

    @cached_property
    def listeners(self) -> tuple[object, ...]:
        with blame("RETRYKIT", "LISTENERS"):
            return load_listeners(self.LISTENERS)


def django_settings() -> Any:
    """Django's settings in a Django project, and None in any other."""
    if "django.conf" not in sys.modules and "DJANGO_SETTINGS_MODULE" not in os.environ:
        return None
    try:
        from django.conf import settings
    except ImportError:
        return None
    return settings if settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE") else None


# Keyed by the identity of the dict, which the entry keeps alive, so override_settings is followed.
_parsed: dict[int, tuple[object, Settings]] = {}


def get_settings(app: Celery | None = None) -> Settings:
    raw = (app or current_app).conf.get("retrykit")
    if raw is None:
        raw = getattr(django_settings(), "RETRYKIT", None)
    if (entry := _parsed.get(id(raw))) is None:
        with blame("RETRYKIT"):
            entry = raw, Settings(**keywords({} if raw is None else raw))
        if len(_parsed) >= 32:
            _parsed.clear()
        _parsed[id(raw)] = entry
    return entry[1]


def get_policy(name: str = "default", app: Celery | None = None) -> RetryPolicy:
    """The policy of that name in settings, with its dotted paths imported."""
    return get_settings(app).registry.named(name)
