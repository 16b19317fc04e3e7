"""The RETRYKIT setting: from Django's settings, or from `app.conf.retrykit`."""

import os
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from typing import Annotated, Any

from celery import Celery, current_app
from pydantic import AfterValidator, BeforeValidator

from celery_retrykit.policy.durations import Duration, to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.policy.listeners import Listeners, load_listeners
from celery_retrykit.policy.model import Model, Name, Names, keywords, one_of
from celery_retrykit.policy.registry import Registry
from celery_retrykit.policy.retry_policy import RetryPolicy


def _check_redis_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise PolicyError("must start with redis://, rediss:// or unix://.")
    return url


class Retention(Model):
    """How long a row is kept in each status. None is for ever."""

    resolved: Duration | None = 30 * 86400.0
    recovered: Duration | None = 30 * 86400.0
    discarded: Duration | None = 30 * 86400.0
    failed: Duration | None = None


def _to_retention(value: object) -> object:
    if isinstance(value, Mapping):
        return value
    return dict.fromkeys(("resolved", "recovered", "discarded"), None if value is None else to_seconds(value))


def _to_address(value: object) -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise PolicyError(f"{brief(value)} is not an address. Write a port (9540), or 'host:port'.")
    return host.strip("[]") or "127.0.0.1", int(port)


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
    RETENTION: Annotated[Retention, BeforeValidator(_to_retention)] = Retention()
    MAIL_ADMINS: bool = False
    METRICS: Annotated[tuple[str, int], BeforeValidator(_to_address)] | None = None

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.POLICIES, self.TASKS)

    @cached_property
    def listeners(self) -> tuple[object, ...]:
        if self.METRICS and not find_spec("prometheus_client"):
            raise PolicyError("needs the extra 'prometheus' of celery-retrykit.", "METRICS", "RETRYKIT")
        with blame("RETRYKIT", "LISTENERS"):
            return load_listeners(self.LISTENERS + ("celery_retrykit.metrics.Counting",) * bool(self.METRICS))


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
