"""What must be right before a worker starts. The Django checks and the doctor ask the same."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial

from celery import Celery, Task

from celery_retrykit.jobs.arguments import signature_of
from celery_retrykit.jobs.kit import HOW_TO_STORE, Kit, get_kit
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.errors import PolicyError, blame, suggest
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.task.base import RetryTask
from celery_retrykit.task.options import HANDLERS, check_handler, is_a_policy, policy_of, refuse_conflicts


def retry_tasks(app: Celery) -> list[RetryTask]:
    return [task for _, task in sorted(app.tasks.items()) if getattr(task, "retries_by_policy", False)]


def task_policies(app: Celery) -> list[tuple[str, str, RetryPolicy]]:
    """Each RetryTask's name, the name of its policy, and the policy."""
    settings, found = get_kit(app).settings, []
    for task in retry_tasks(app):
        choice = settings.registry.choice_for(task.name, getattr(task, "policy", None))
        found.append(
            (task.name, choice if isinstance(choice, str) else "(its own)", policy_of(task, settings))
        )
    return found


def problems(app: Celery) -> list[PolicyError]:
    """Everything that is wrong with the settings, and with the tasks that are imported."""
    try:
        kit, tasks = get_kit(app), retry_tasks(app)
    except PolicyError as error:
        return [error]
    found = kit.settings.registry.problems()
    checks: list[Callable[[], object]] = [lambda: kit.settings.listeners, partial(_check_stores, kit)]
    checks += [
        partial(_check_plain_task, kit, task)
        for task in app.tasks.values()
        if not isinstance(task, RetryTask)
    ]
    for check in checks + [partial(_check_task, kit, task) for task in tasks]:
        try:
            check()
        except PolicyError as error:
            found.append(error)
    return list({str(error): error for error in found}.values())


def _check_stores(kit: Kit) -> None:
    settings = kit.settings
    if settings.PARKING == "redis" and kit.redis is None:
        raise PolicyError("'redis' needs a Redis broker, or REDIS_URL.", "PARKING", "RETRYKIT")
    for key, is_set in (
        ("PARKING", settings.PARKING == "database"),
        ("DATABASE", settings.DATABASE),
        ("MAIL_ADMINS", settings.MAIL_ADMINS),
    ):
        if kit.database is None and is_set:
            raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", key, "RETRYKIT")


def _check_plain_task(kit: Kit, task: Task) -> None:
    own, registry = getattr(task, "policy", None), kit.settings.registry
    if is_a_policy(own) or (isinstance(own, str) and own in registry.policies) or task.name in registry.tasks:
        raise PolicyError(
            "it has a policy, but would never retry. Add base=RetryTask.", owner=f"Task {task.name!r}"
        )


def doubts(app: Celery) -> list[tuple[str, str]]:
    """Settings that are valid but unlikely to be meant, each with its fix."""
    settings, names = get_kit(app).settings, [task.name for task in retry_tasks(app)]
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


def _check_task(kit: Kit, task: RetryTask) -> None:
    refuse_conflicts(type(task))  # task_annotations can add options after the class is made
    for name in HANDLERS:
        check_handler(task, name)
    policy, owner = policy_of(task, kit.settings), f"Task {task.name!r}"
    if policy.on_give_up == "store" and kit.failures is None:
        problem = f"there is nowhere to store its failures. {HOW_TO_STORE} Or set on_give_up to 'discard'."
        raise PolicyError(problem, owner=owner)
    if guard := next((kind for kind in GUARDS if getattr(policy, kind)), None):
        if kit.redis is None:
            raise PolicyError(
                "guards are shared through Redis. Set REDIS_URL in retrykit's settings.", guard, owner
            )
        with blame(owner):
            policy.check_keys(signature_of(task))
    queues = kit.app.amqp.queues
    if policy.retry_queue and policy.retry_queue not in queues and not queues.create_missing:
        raise PolicyError(
            f"{policy.retry_queue!r} is not in task_queues. Add it there.", "retry_queue", owner
        )
