"""What a failure and a crash would do to each task, in words. The commands and the Policies page show it."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from celery import Celery, Task

from celery_retrykit.diagnosis.own_limits import own_limits
from celery_retrykit.execution.celery_options import equivalent
from celery_retrykit.execution.coroutines import HOW_TO_RUN, is_never_awaited
from celery_retrykit.execution.cover import Cover, cover_of, if_protected, obstacle_to
from celery_retrykit.jobs.signatures import is_celerys_own, own_policy
from celery_retrykit.policy.describe import describe
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.settings import matches


@dataclass(frozen=True)
class Coverage:
    task: str
    #: "policy", "protected" or "not covered".
    cover: str
    on_failure: str
    on_crash: str
    policy_name: str = ""
    policy: RetryPolicy | None = None
    #: For a task that is not covered: why, or what PROTECT would make of it.
    note: str = ""


def coverage(app: Celery) -> list[Coverage]:
    """Of every registered task but Celery's own. The settings must be right."""
    return [_of(cover_of(task)) for _, task in sorted(app.tasks.items()) if not is_celerys_own(task)]


def _of(cover: Cover) -> Coverage:
    task = cover.task
    if cover.has_policy:
        choice, policy = cover.settings.registry.choice_for(task.name, own_policy(task)), cover.policy
        name = choice if isinstance(choice, str) else "(its own)"
        on_failure = "; ".join([describe(policy), *own_limits(task)])
        return Coverage(task.name, "policy", on_failure, _crash_by(policy), name, policy)
    if is_never_awaited(cover):
        never = f"it is async, so its body never runs; every job {'gets a row' if cover.is_protected else 'is lost'}"
        kind = "protected" if cover.is_protected else "not covered"
        return Coverage(task.name, kind, never, "the same", note=HOW_TO_RUN)
    if not cover.is_protected:
        lost = f"{_own_retries(task)}; then it is lost"
        return Coverage(task.name, "not covered", lost, _stock_crash(task, "it is lost"), note=_note(cover))
    on_crash = _stock_crash(task, "a row") if cover.is_plain else _crash_by(cover.policy)
    if cover.is_plain and task.acks_late:
        on_crash += f"; a row after {cover.policy.max_crashes} such runs"
    unless = ", unless the error is in its throws" if cover.is_plain and task.throws else ""
    return Coverage(task.name, "protected", f"{_own_retries(task)}; then a row{unless}", on_crash)


def _note(cover: Cover) -> str:
    task, settings = cover.task, cover.settings
    if obstacle := obstacle_to(task):
        return f"It cannot be protected: {obstacle}."
    if matches(task.name, settings.PROTECT_EXCEPT):
        return "PROTECT_EXCEPT takes it out."
    would, globs = _of(if_protected(task, settings)), [g for g in settings.TASKS if fnmatchcase(task.name, g)]
    lead = "PROTECT would cover it"
    if globs:
        lead += f", and TASKS[{max(globs, key=len)!r}] would reach it, in place of its own retry options"
    return f"{lead}. A failure: {would.on_failure}. A crash: {would.on_crash}."


def _own_retries(task: Task) -> str:
    try:
        own = equivalent(task.__class__)
    except (TypeError, ValueError, AttributeError):
        return "retried as its own options say"
    if not own["retry_on"]:
        return "; ".join(["retried only if it calls self.retry()", *own_limits(task)])
    errors, never = ("/".join(path.rpartition(".")[2] for path in own.get(key, ())) for key in _CLASSES)
    attempts = f"up to {own['max_attempts']}" if own["max_attempts"] else "unlimited"
    by_options = f"{attempts} attempts on {errors}{f' but not {never}' if never else ''}, by its own options"
    return "; ".join([by_options, *own_limits(task)])


_CLASSES = ("retry_on", "never_retry_on")


def _crash_by(policy: RetryPolicy) -> str:
    ending = "a row" if policy.on_give_up == "store" else "discarded"
    if policy.on_crash == "give_up" or policy.max_attempts == 1:
        return f"not run again; {ending}"
    return f"runs again while it has attempts; {ending} at crash {policy.max_crashes}"


def _stock_crash(task: Task, ending: str) -> str:
    if getattr(task, "retry_on_worker_lost", False):
        return f"retried if only its process dies, within max_retries; then {ending}"
    if not task.acks_late:
        return f"not run again; {ending}"
    if task.reject_on_worker_lost:
        return "runs again"
    return f"{ending} if only its process dies; runs again if the whole worker does"
