"""The RETRYKIT setting: from Django's settings, or from `app.conf.retrykit`."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated, Any
from urllib.parse import urlsplit

from celery import Celery
from celery.app import app_or_default
from pydantic import AfterValidator, BeforeValidator, Field

from celery_retrykit.policy.durations import Duration, to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.policy.model import Listed, Model, Name, Names, keywords, one_of
from celery_retrykit.policy.references import Listeners, load_listeners
from celery_retrykit.policy.registry import Registry
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.redaction import Redactor
from celery_retrykit.stores.redis.cluster import SCHEMES as CLUSTER_SCHEMES
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.sealing import Keyring

_SHORTEST_KEY = 32


def _check_redis_url(url: str) -> str:
    if url.startswith(CLUSTER_SCHEMES):
        nodes = [node.strip() for node in url.split(";") if node.strip()]
        if not all(
            node.startswith(CLUSTER_SCHEMES) and urlsplit(node).path in ("", "/", "/0") for node in nodes
        ):
            raise PolicyError("needs a whole address for each node, and a cluster has only the database 0.")
    elif not url.startswith(("redis://", "rediss://", "unix://")):
        raise PolicyError(
            "must start with redis://, rediss://, unix://, redis+cluster:// or rediss+cluster://."
        )
    return url


def _check_web_address(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and not any(sign <= " " for sign in url) and not parts.username
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise PolicyError(
        "must be an address that starts with https:// or http://, and has no user name and no spaces."
    )


WebAddress = Annotated[Name, AfterValidator(_check_web_address)]


class Retention(Model):
    """How long a row is kept in each status. None is for ever."""

    resolved: Duration | None = 30 * 86400.0
    recovered: Duration | None = 30 * 86400.0
    discarded: Duration | None = 30 * 86400.0
    failed: Duration | None = None


def _check_above_zero(seconds: float) -> float:
    if seconds <= 0:
        raise PolicyError("must be longer than zero.")
    return seconds


class Expectation(Model):
    """A task should succeed `every` so many seconds, and none of its runs should take longer than `longest`."""

    every: Annotated[Duration, AfterValidator(_check_above_zero)] | None = None
    longest: Annotated[Duration, AfterValidator(_check_above_zero)] | None = None


def _check_expectation(expectation: Expectation) -> Expectation:
    if not (expectation.every or expectation.longest):
        raise PolicyError("needs 'every', 'longest' or both, such as {'every': '25h'}.")
    return expectation


def _to_retention(value: object) -> object:
    if isinstance(value, Mapping):
        return value
    return dict.fromkeys(("resolved", "recovered", "discarded"), None if value is None else to_seconds(value))


def _to_address(value: object) -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise PolicyError(f"{brief(value)} is not an address. Write a port (9540), or 'host:port'.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _to_keys(value: object) -> tuple[str, ...]:
    """No message shows a key."""
    given = value if isinstance(value, list | tuple) else [] if value is None else [value]
    keys = [key.decode(errors="surrogateescape") if isinstance(key, bytes) else key for key in given]
    for number, key in enumerate(keys, 1):
        if not isinstance(key, str) or len(key.strip()) < _SHORTEST_KEY:
            found = f"has {len(key.strip())}" if isinstance(key, str) else f"is {type(key).__name__}"
            raise PolicyError(
                f"a key is a text of {_SHORTEST_KEY} characters or more, and key {number} {found}."
            )
    if keys and not find_spec("cryptography"):
        raise PolicyError("needs the extra 'encryption' of celery-retrykit.")
    return tuple(str(key).strip() for key in keys)


def _to_environment(value: object) -> str | None:
    name = value.strip().lower() if isinstance(value, str) else value
    if name is None or (isinstance(name, str) and re.fullmatch(r"[\w .:/-]{0,64}", name, re.ASCII)):
        return name or None
    raise PolicyError(f"{brief(value)} is not a name of up to 64 letters and digits, such as 'production'.")


def _to_choice(value: object) -> object:
    """True, or names and globs. A word from the environment, such as "true", is not taken for a name."""
    switches = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "none": False}
    switch = switches.get(str(value).strip().lower() or "no")
    return value if switch is None else (["*"] if switch else [])


def _resolved(aliases: dict[str, str]) -> dict[str, str]:
    """Each old name with its latest, through any renames in between."""
    latest = {}
    for old in aliases:
        trail = [old]
        while (name := aliases.get(trail[-1])) is not None:
            if name in trail:
                raise PolicyError(f"a cycle: {' -> '.join([*trail, name])}. Remove one link.")
            trail.append(name)
        latest[old] = trail[-1]
    return latest


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


class Settings(Model):
    PROTECT: Annotated[Names, BeforeValidator(_to_choice)] = ()
    PROTECT_EXCEPT: Names = ()
    TRACK: Annotated[Names, BeforeValidator(_to_choice)] = ("*",)
    TRACK_EXCEPT: Names = ()
    HISTORY: Duration = 86400.0
    EXPECT: dict[Name, Annotated[Expectation, AfterValidator(_check_expectation)]] = {}
    OUTBOX: Annotated[Names, BeforeValidator(_to_choice)] = ()
    ALIASES: Annotated[dict[Name, Name], AfterValidator(_resolved)] = {}
    POLICIES: dict[Name, Any] = {}
    TASKS: dict[Name, Any] = {}
    PARK_AFTER: Duration = 10.0
    PARKING: Annotated[str, one_of("auto", "redis", "database")] = "auto"
    REDIS_URL: Annotated[Name, AfterValidator(_check_redis_url)] | None = None
    KEY_PREFIX: Name | None = None
    DATABASE: Name | None = None
    LISTENERS: Listeners = ()
    REDACT: Names = ()
    NEVER_REDACT: Names = ()
    RETENTION: Annotated[Retention, BeforeValidator(_to_retention)] = Retention()
    ENCRYPTION_KEYS: Annotated[tuple[str, ...], BeforeValidator(_to_keys), Field(repr=False)] = ()
    ENVIRONMENT: Annotated[str | None, BeforeValidator(_to_environment)] = None
    MAIL_ADMINS: bool = False
    ALERT_WEBHOOKS: Annotated[tuple[WebAddress, ...], Listed, BeforeValidator(lambda value: value or ())] = ()
    SITE_URL: WebAddress | None = None
    METRICS: Annotated[tuple[str, int], BeforeValidator(_to_address)] | None = None
    DISABLE: Annotated[Names, AfterValidator(lambda names: tuple(map(str.lower, names)))] = ()

    def redactor(self, more_names: Iterable[str] = ()) -> Redactor:
        return Redactor([*self.REDACT, *more_names], self.NEVER_REDACT)

    def expectation_of(self, task_name: str) -> Expectation:
        """Each field comes from the task's own entry in EXPECT, or else from the first glob that gives it."""
        if task_name not in self._expectations:
            patterns = sorted(self.EXPECT, key=lambda pattern: pattern != task_name)
            found = [self.EXPECT[pattern] for pattern in patterns if matches(task_name, [pattern])]
            self._expectations[task_name] = Expectation(
                every=next((each.every for each in found if each.every), None),
                longest=next((each.longest for each in found if each.longest), None),
            )
        return self._expectations[task_name]

    def runs_too_long(self, task_name: str, seconds: float) -> bool:
        longest = self.expectation_of(task_name).longest
        return longest is not None and seconds > longest

    @cached_property
    def _expectations(self) -> dict[str, Expectation]:
        return {}

    @cached_property
    def scope(self) -> Scope:
        return Scope(Keyring(self.ENCRYPTION_KEYS), self.ENVIRONMENT or "")

    @cached_property
    def covers(self) -> dict[Any, Any]:
        """What these settings make of each task, as execution/cover.py has found."""
        return {}

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.POLICIES, self.TASKS)

    @cached_property
    def listeners(self) -> tuple[object, ...]:
        if self.METRICS and not find_spec("prometheus_client"):
            raise PolicyError("needs the extra 'prometheus' of celery-retrykit.", "METRICS", "RETRYKIT")
        with blame("RETRYKIT", "LISTENERS"):
            return load_listeners(
                self.LISTENERS + (("celery_retrykit.background.metrics.Counting",) if self.METRICS else ())
            )


def django_settings() -> Any:
    """Django's settings in a Django project, and None in any other."""
    if (module := sys.modules.get("django.conf")) is None:
        if not (os.environ.get("DJANGO_SETTINGS_MODULE") and find_spec("django")):
            return None
        module = import_module("django.conf")
    return module.settings if module.settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE") else None


class _Source:
    """Finds an app's settings. Every inline call does, so nothing slow is looked up twice."""

    def __init__(self, conf: Any) -> None:
        self.conf = conf
        self.is_in_config_object = "retrykit" not in conf.changes and conf.get("retrykit") is not None
        self.changes = conf.changes
        self.django: Any = None
        self.raw: object = self
        self.settings = Settings()

    def read(self) -> Settings:
        raw = self.conf.get("retrykit") if self.is_in_config_object else self.changes.get("retrykit")
        if raw is None:
            if self.django is None:
                self.django = django_settings()
            raw = getattr(self.django, "RETRYKIT", None)
        if raw is not self.raw:  # by identity, which is how override_settings is followed
            with blame("RETRYKIT"):
                self.settings = Settings(**keywords({} if raw is None else raw))
            self.raw = raw
        return self.settings


def get_settings(app: Celery | None = None) -> Settings:
    app = app_or_default(app)
    source: _Source | None = getattr(app, "retrykit_source", None)
    if source is None or source.conf is not app.conf:
        source = app.retrykit_source = _Source(app.conf)
    return source.read()


def get_policy(name: str = "default", app: Celery | None = None) -> RetryPolicy:
    """The policy of that name in settings, with its dotted paths imported."""
    return get_settings(app).registry.named(name)
