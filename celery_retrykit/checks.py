"""What must be right before a worker starts. The Django checks and the doctor ask the same."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

from celery import Celery, Task

from celery_retrykit.execution.job import policy_of
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.errors import PolicyError, blame, suggest
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import HOW_TO_STORE, Runtime, get_runtime
from celery_retrykit.task.options import HANDLERS, check_handler, is_a_policy, refuse_conflicts
from celery_retrykit.task.protection import is_protected, protected_tasks
from celery_retrykit.worker import patches


def task_policies(app: Celery) -> list[tuple[str, str, RetryPolicy]]:
    """Each RetryTask's name, the name of its policy, and the policy."""
    settings, found = get_runtime(app).settings, []
    for task in protected_tasks(app):
        choice = settings.registry.choice_for(task.name, getattr(task, "policy", None))
        found.append(
            (task.name, choice if isinstance(choice, str) else "(its own)", policy_of(task, settings))
        )
    return found


def problems(app: Celery) -> list[PolicyError]:
    """Everything that is wrong with the settings, and with the tasks that are imported."""
    try:
        runtime, tasks = get_runtime(app), protected_tasks(app)
    except PolicyError as error:
        return [error]
    found = runtime.settings.registry.problems()
    checks: list[Callable[[], object]] = [lambda: runtime.settings.listeners, partial(_check_stores, runtime)]
    checks += [
        partial(_check_plain_task, runtime, task) for task in app.tasks.values() if not is_protected(task)
    ]
    for check in checks + [partial(_check_task, runtime, task) for task in tasks]:
        try:
            check()
        except PolicyError as error:
            found.append(error)
    return list({str(error): error for error in found}.values()) or patches.problems(app)


def _check_stores(runtime: Runtime) -> None:
    settings = runtime.settings
    if settings.PARKING == "redis" and runtime.redis is None:
        raise PolicyError("'redis' needs a Redis broker, or REDIS_URL.", "PARKING", "RETRYKIT")
    for key, is_set in (
        ("PARKING", settings.PARKING == "database"),
        ("DATABASE", settings.DATABASE),
        ("MAIL_ADMINS", settings.MAIL_ADMINS),
    ):
        if runtime.database is None and is_set:
            raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", key, "RETRYKIT")


def _check_plain_task(runtime: Runtime, task: Task) -> None:
    own, registry = getattr(task, "policy", None), runtime.settings.registry
    if is_a_policy(own) or (isinstance(own, str) and own in registry.policies) or task.name in registry.tasks:
        raise PolicyError(
            "it has a policy, but would never retry. Add base=RetryTask.", owner=f"Task {task.name!r}"
        )


def doubts(app: Celery) -> list[tuple[str, str]]:
    """Settings that are valid but unlikely to be meant, each with its fix."""
    settings, names = get_runtime(app).settings, [task.name for task in protected_tasks(app)]
    found = [
        (
            f"TASKS[{pattern!r}] matches no RetryTask.",
            suggest(pattern, names) if names else "Is its module imported?",
        )
        for pattern in settings.TASKS
        if not any(name == pattern or fnmatchcase(name, pattern) for name in names)
    ]
    if (shortest := min((age for _, age in settings.RETENTION if age is not None), default=3600)) < 3600:
        problem = f"RETENTION deletes rows after only {in_words(shortest)}."
        found.append((problem, "A bare number is seconds; for days, write '30d'."))
    return found


def _check_task(runtime: Runtime, task: Task) -> None:
    refuse_conflicts(type(task))  # task_annotations can add options after the class is made
    for name in HANDLERS:
        check_handler(task, name)
    policy, owner = policy_of(task, runtime.settings), f"Task {task.name!r}"
    if policy.on_give_up == "store" and runtime.failures is None:
        problem = f"there is nowhere to store its failures. {HOW_TO_STORE} Or set on_give_up to 'discard'."
        raise PolicyError(problem, owner=owner)
    if guard := next((kind for kind in GUARDS if getattr(policy, kind)), None):
        if runtime.redis is None:
            raise PolicyError(
                "guards are shared through Redis. Set REDIS_URL in retrykit's settings.", guard, owner
            )
        with blame(owner):
            policy.check_keys(signature_of(task))
    queues = runtime.app.amqp.queues
    if policy.retry_queue and policy.retry_queue not in queues and not queues.create_missing:
        raise PolicyError(
            f"{policy.retry_queue!r} is not in task_queues. Add it there.", "retry_queue", owner
        )
