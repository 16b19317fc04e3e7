"""What must be right before a worker starts. The Django checks and the doctor ask the same."""

from collections.abc import Callable, Iterator
from functools import partial

from celery import Celery, Task

from celery_retrykit.caller.choice import is_in_use, is_outboxed
from celery_retrykit.caller.deferring import defers_unsafely
from celery_retrykit.execution.coroutines import HOW_TO_RUN, is_never_awaited
from celery_retrykit.execution.cover import cover_of, obstacle_to
from celery_retrykit.jobs.signatures import is_celerys_own, is_retry_task, signature_of
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.errors import PolicyError, blame, suggest
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.runtime import HOW_TO_STORE, Runtime, get_runtime
from celery_retrykit.settings import django_settings, matches
from celery_retrykit.task.options import HANDLERS, check_handler, is_a_policy, refuse_conflicts
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.worker import patches


def problems(app: Celery) -> list[PolicyError]:
    """Everything that is wrong with the settings, and with the tasks that are imported."""
    try:
        runtime, tasks = get_runtime(app), protected_tasks(app)
    except PolicyError as error:
        return [error]
    found = runtime.settings.registry.problems()
    checks: list[Callable[[], object]] = [lambda: runtime.settings.listeners, partial(_check_stores, runtime)]
    checks += [
        partial(_check_plain_task, runtime, task) for task in app.tasks.values() if not is_retry_task(task)
    ]
    checks += [partial(_check_expectation, runtime, pattern) for pattern in runtime.settings.EXPECT]
    checks += [partial(_check_outbox_option, task) for task in app.tasks.values()]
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
    if settings.ALERT_WEBHOOKS and runtime.controls is None:
        raise PolicyError(
            f"there is nowhere to keep track of alerts. {HOW_TO_STORE}", "ALERT_WEBHOOKS", "RETRYKIT"
        )
    for key, is_set in (
        ("PARKING", settings.PARKING == "database"),
        ("DATABASE", settings.DATABASE),
        ("MAIL_ADMINS", settings.MAIL_ADMINS),
        ("SITE_URL", settings.SITE_URL),
        ("OUTBOX", is_in_use(runtime)),
    ):
        if runtime.database is None and is_set:
            raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", key, "RETRYKIT")


def _check_expectation(runtime: Runtime, pattern: str) -> None:
    if runtime.controls is None:
        raise PolicyError(f"there is nowhere to keep track of alerts. {HOW_TO_STORE}", "EXPECT", "RETRYKIT")
    tasks = [task for name, task in runtime.app.tasks.items() if matches(name, [pattern])]
    if (
        runtime.settings.EXPECT[pattern].every
        and tasks
        and not any(cover_of(task).is_protected for task in tasks)
    ):
        problem = f"{pattern!r} has 'every', but retrykit sees only the successes of a RetryTask or a protected task."
        raise PolicyError(f"{problem} Add it to PROTECT.", "EXPECT", "RETRYKIT")


def _check_outbox_option(task: Task) -> None:
    options = vars(type(task))
    if "__wrapped__" in options and type(own := options.get("outbox")) in (str, int):
        raise PolicyError(f"write True or False, not {own!r}.", "outbox", f"Task {task.name!r}")


def _check_plain_task(runtime: Runtime, task: Task) -> None:
    own, registry = getattr(task, "policy", None), runtime.settings.registry
    owner = f"Task {task.name!r}"
    if task.name in registry.tasks:
        if obstacle := obstacle_to(task):
            raise PolicyError(f"TASKS names it, but {obstacle}. Take it out of TASKS.", owner=owner)
    elif is_a_policy(own) or (isinstance(own, str) and own in registry.policies):
        raise PolicyError(
            "its `policy` would be ignored. Add base=RetryTask, or name it in TASKS.", owner=owner
        )


def warnings_for(app: Celery) -> list[tuple[str, str]]:
    """Settings that are valid but unlikely to be meant, each with its fix."""
    settings, protected = get_runtime(app).settings, protected_tasks(app)
    names = [name for name, task in app.tasks.items() if not is_celerys_own(task)]
    found = [
        (f"{key} has {pattern!r}, which matches no task.", _nearest(pattern, names))
        for key in ("PROTECT", "PROTECT_EXCEPT", "OUTBOX", "ALIASES", "EXPECT")
        for pattern in (settings.ALIASES.values() if key == "ALIASES" else getattr(settings, key))
        if pattern != "*" and not any(matches(name, [pattern]) for name in names)
    ]
    for pattern in settings.TASKS:
        if not any(matches(task.name, [pattern]) for task in protected):
            is_plain = any(matches(name, [pattern]) for name in names)
            fix = (
                "A glob alone does not protect a task; add it to PROTECT."
                if is_plain
                else _nearest(pattern, names)
            )
            found.append((f"TASKS[{pattern!r}] matches no RetryTask, and no protected task.", fix))
    found += [
        (f"{task.name!r} is async, and Celery does not await it, so its body never runs.", HOW_TO_RUN)
        for task in protected
        if is_never_awaited(cover_of(task))
    ]
    found += _dropped_bases(app, protected)
    found += _outbox_apart(get_runtime(app))
    found += _sent_after_the_commit(get_runtime(app))
    if (shortest := min((age for _, age in settings.RETENTION if age is not None), default=3600)) < 3600:
        problem = f"RETENTION deletes rows after only {in_words(shortest)}."
        found.append((problem, "A bare number is seconds; for days, write '30d'."))
    return found


def _outbox_apart(runtime: Runtime) -> Iterator[tuple[str, str]]:
    """The outbox can join a transaction only on its own database."""
    if runtime.database and is_in_use(runtime):
        alias, databases = runtime.database.alias, django_settings().DATABASES
        usual = [name for name, each in databases.items() if each.get("ATOMIC_REQUESTS")] or ["default"]
        if others := [name for name in usual if name != alias]:
            problem = (
                f"The outbox is in the database {alias!r}, so it cannot join a transaction on {others[0]!r}. "
                "A job sent in one is lost if its process dies right after the commit."
            )
            yield problem, "Let DATABASE name the one database on which requests open their transactions."


def _sent_after_the_commit(runtime: Runtime) -> Iterator[tuple[str, str]]:
    for name, task in runtime.app.tasks.items():
        if not is_celerys_own(task) and is_outboxed(runtime, name) and defers_unsafely(type(task)):
            problem = (
                f"The apply_async of {name!r} waits for the commit by itself, so the outbox cannot keep its jobs. "
                "One is lost if its process dies right after the commit."
            )
            yield problem, "Remove on_commit from that method. The outbox waits for the commit."


def _nearest(pattern: str, names: list[str]) -> str:
    return suggest(pattern, names) if names else "Is its module imported?"


def _dropped_bases(app: Celery, tasks: list[Task]) -> Iterator[tuple[str, str]]:
    """`base=RetryTask` replaces the app's `task_cls`, and with it whatever that does for every task."""
    own = [
        cls
        for cls in app.Task.__mro__[1:]
        if issubclass(cls, Task) and not cls.__module__.startswith("celery")
    ]
    if own and (
        names := [task.name for task in tasks if is_retry_task(task) and not isinstance(task, own[0])]
    ):
        base, more = own[0].__qualname__, (f" and {len(names) - 1} more" if len(names) > 1 else "")
        problem = f"With base=RetryTask, {names[0]!r}{more} will not have the app's task_cls, {base}."
        yield (
            problem,
            f"Give it a base class of (RetryTask, {base}), or drop the base and name the task in TASKS.",
        )


def _check_task(runtime: Runtime, task: Task) -> None:
    if is_retry_task(task):
        refuse_conflicts(type(task))  # task_annotations can add options after the class is made
    for name in HANDLERS:
        check_handler(task, name)
    policy, owner = cover_of(task).policy, f"Task {task.name!r}"
    if policy.on_give_up == "store" and runtime.failures is None:
        otherwise = " Or set on_give_up to 'discard'." if cover_of(task).has_policy else ""
        raise PolicyError(f"there is nowhere to store its failures. {HOW_TO_STORE}{otherwise}", owner=owner)
    if policy.on_crash == "give_up" and runtime.starts is None:
        raise PolicyError(f"there is nowhere to mark its starts. {HOW_TO_STORE}", "on_crash", owner)
    if policy.unique:
        if hasattr(task, "durable_signature"):
            raise PolicyError("a durable function is called, not sent. Use idempotency.", "unique", owner)
        if runtime.unique_keys is None:
            raise PolicyError(f"there is nowhere to keep its keys. {HOW_TO_STORE}", "unique", owner)
    if policy.ordered:
        if hasattr(task, "durable_signature"):
            raise PolicyError(
                "a durable function runs in its caller, so it cannot be ordered. Use a RetryTask.",
                "ordered",
                owner,
            )
        if runtime.database is None:
            raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", "ordered", owner)
    if policy.has_guards or policy.unique or policy.ordered or policy.label:
        with blame(owner):
            policy.check_keys(signature_of(task))
    if runtime.redis is None and (guard := next((kind for kind in GUARDS if getattr(policy, kind)), None)):
        raise PolicyError(
            "guards are shared through Redis. Set REDIS_URL in retrykit's settings.", guard, owner
        )
    queues = runtime.app.amqp.queues
    if policy.retry_queue and policy.retry_queue not in queues and not queues.create_missing:
        raise PolicyError(
            f"{policy.retry_queue!r} is not in task_queues. Add it there.", "retry_queue", owner
        )
