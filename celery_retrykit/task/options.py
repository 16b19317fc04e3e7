"""A RetryTask's options: its policy, its handlers, and the Celery options that would defeat them."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache

from celery import Task

from celery_retrykit.execution.celery_options import equivalent, options_of
from celery_retrykit.execution.job import handler_of
from celery_retrykit.jobs.signatures import own_policy, signature_of
from celery_retrykit.policy.errors import PolicyError, brief
from celery_retrykit.policy.references import can_take
from celery_retrykit.policy.retry_policy import RetryPolicy

HANDLERS = ("on_error", "recover")


def refuse_conflicts(cls: type[Task]) -> None:
    owner = f"Task {cls.name or cls.__qualname__!r}"
    if own_policy(cls) is not None and (found := options_of(cls)):
        problem = (
            f"ambiguous beside a policy. Remove one; Celery's options alone mean policy={equivalent(cls)!r}."
        )
        raise PolicyError(problem, ", ".join(found), owner)
    if cls.retry_on_worker_lost:
        raise PolicyError("crashes are retried already. Use max_crashes.", "retry_on_worker_lost", owner)
    _refuse_stray_options(cls, owner)
    if isinstance(mistaken := getattr(cls, "retry_policy", None), str) or is_a_policy(mistaken):
        problem = f"{brief(mistaken)} would go to kombu's publishing. Name the option 'policy'."
        raise PolicyError(problem, "retry_policy", owner)


def is_a_policy(value: object) -> bool:
    has_fields = isinstance(value, Mapping) and bool(value.keys() & {"extends", *RetryPolicy.model_fields})
    return has_fields or isinstance(value, RetryPolicy)


def _refuse_stray_options(cls: type[Task], owner: str) -> None:
    """Celery takes any option, so a policy's field in the wrong place would be ignored."""
    # A class may have attributes of its own by the more general names.
    fields = (
        RetryPolicy.model_fields
        if "__wrapped__" in vars(cls)
        else ("max_attempts", "retry_on", "never_retry_on")
    )
    for name, value in vars(cls).items():
        if name in fields and not hasattr(value, "__get__"):
            raise PolicyError(
                f"this is a field of the policy. Write policy={{{name!r}: {brief(value)}}}.", name, owner
            )
        if "__wrapped__" in vars(cls) and _is_a_misspelled_policy(name):
            raise PolicyError("unknown option. Did you mean 'policy'?", name, owner)


@cache
def _is_a_misspelled_policy(name: str) -> bool:
    return name != "policy" and bool(get_close_matches(name, ["policy"], cutoff=0.85))


def check_handler(task: Task, name: str) -> None:
    """Refuse a handler that can take the task's arguments neither by position nor by name."""
    if (handler := handler_of(task, name)) is None:
        return
    parameters = signature_of(task).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    by_name = {p.name: None for p in required}
    by_position = [None for p in required if p.kind != p.KEYWORD_ONLY]
    keyword_only = {p.name: None for p in required if p.kind == p.KEYWORD_ONLY}
    if not (can_take(handler, None, *by_position, **keyword_only) or can_take(handler, None, **by_name)):
        problem = f"it is called with the error and the task's arguments: ({', '.join(['exc', *by_name])})."
        raise PolicyError(problem, name, f"Task {task.name!r}")
