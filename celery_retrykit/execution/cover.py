"""What retrykit does for a task: retry it by a policy, keep its failures and nothing more, or leave it alone."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from celery import Task

from celery_retrykit.execution.celery_options import equivalent, options_of
from celery_retrykit.jobs.signatures import is_celerys_own, is_retry_task, own_policy
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.sequence import as_header, sequence_after
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.registry import Overrides, Registry
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import Runtime
from celery_retrykit.settings import Settings, get_settings, matches


@dataclass(frozen=True)
class Cover:
    task: Task
    settings: Settings
    is_protected: bool
    #: Otherwise the task's own options and code say when it is retried, as they do under Celery alone.
    has_policy: bool
    #: It is not a RetryTask, so its code knows nothing of retrykit.
    is_plain: bool

    @cached_property
    def is_as_stock(self) -> bool:
        """All that its code and its callers can see must be as on a worker without retrykit."""
        return self.is_plain and not self.has_policy

    @cached_property
    def is_tracked(self) -> bool:
        """Provided that the Django app is installed."""
        name, settings = self.task.name, self.settings
        return (
            self.is_protected and matches(name, settings.TRACK) and not matches(name, settings.TRACK_EXCEPT)
        )

    @cached_property
    def may_repeat(self) -> bool:
        return self.policy.on_crash != "give_up"

    @property
    def policy(self) -> RetryPolicy:
        return self.policy_in(self.settings.registry)

    def policy_under(self, overrides: Overrides) -> RetryPolicy:
        try:
            return self.policy_in(self.settings.registry.under(overrides))
        except PolicyError as error:  # the settings have changed since
            warn_rarely("An override no longer fits its policy, and is ignored", error)
            return self.policy

    def policy_in(self, registry: Registry) -> RetryPolicy:
        if not self.has_policy:
            return self._by_own_options
        policy = registry.for_task(self.task.name, own_policy(self.task))
        return policy if self.is_plain or self.task.acks_late else policy.model_copy(update=_ONCE)

    @cached_property
    def _by_own_options(self) -> RetryPolicy:
        """It retries no error. Its limit and its waits are for a RetryTask that crashes, or asks for a retry."""
        fields = {"retry_on": (), "retry_after": False, **({} if self.task.acks_late else _ONCE)}
        with suppress(PolicyError, TypeError, ValueError):  # Celery takes any value until it needs it
            own = equivalent(self.task.__class__)
            return RetryPolicy(max_attempts=own["max_attempts"], backoff=own["backoff"], **fields)
        return RetryPolicy(max_attempts=1, **fields)


_ONCE: dict[str, Any] = {"on_crash": "give_up"}


def cover_of(task: Task, settings: Settings | None = None) -> Cover:
    settings = settings or get_settings(task.app)
    cover: Cover | None = settings.covers.get(task.name)
    if cover is None or cover.task.__class__ is not task.__class__:
        cover = settings.covers[task.name] = _find(task, settings)
    return cover


def next_header(runtime: Runtime, task: Task, previous: int = 0) -> dict[str, Any]:
    """The header that has a job's next message tracked, or none. A job that is tracked already stays so."""
    if runtime.tracks_jobs and ((cover := cover_of(task, runtime.settings)).is_tracked or previous):
        return as_header(sequence_after(previous), cover.may_repeat)
    return {}


def is_protected(task: Task) -> bool:
    return cover_of(task).is_protected


def if_protected(task: Task, settings: Settings) -> Cover:
    """The task's cover, were PROTECT to reach it."""
    is_plain = not is_retry_task(task)
    has_options = is_plain or (bool(options_of(task.__class__)) and own_policy(task) is None)
    return Cover(task, settings, True, matches(task.name, settings.TASKS) or not has_options, is_plain)


def obstacle_to(task: Task) -> str | None:
    """Why a task that is not a RetryTask cannot be protected."""
    if is_celerys_own(task):
        return "it is one of Celery's own"
    if task.__class__.Strategy != Task.Strategy:
        return "it has a Strategy of its own, so its messages do not go through Celery's tracer"
    return None


def _find(task: Task, settings: Settings) -> Cover:
    name = task.name or ""
    is_chosen = matches(name, settings.PROTECT) and not matches(name, settings.PROTECT_EXCEPT)
    if is_retry_task(task) or ((is_chosen or name in settings.TASKS) and not obstacle_to(task)):
        return if_protected(task, settings)
    return Cover(task, settings, is_protected=False, has_policy=False, is_plain=True)
