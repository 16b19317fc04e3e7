"""Changing a policy's numbers without a deploy."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery import Celery

from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs.control_snapshots import update_snapshot
from celery_retrykit.operations import activity
from celery_retrykit.operations.controls.fields import check_room, control_fields, in_words_until, text
from celery_retrykit.policy import changes as live
from celery_retrykit.policy.durations import DurationLike
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.policy.registry import Overrides, Registry
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.control_cache import ActiveControls, Override
from celery_retrykit.task.protection import protected_tasks


def override_policy(
    name: str,
    changes: Mapping[str, Any],
    until: DurationLike | datetime | None = None,
    reason: str = "",
    by: str = "",
    *,
    app: Celery | None = None,
) -> None:
    """Change numbers of the policy, or the task, of this name. It replaces any earlier override of that name."""
    runtime = get_runtime(app)
    while not put(runtime, planned(runtime, name, changes, until, reason, by)):
        pass


def clear_override(name: str, by: str = "", *, app: Celery | None = None) -> bool:
    """Go back to the settings. False if there is no such override."""
    runtime = get_runtime(app)
    while (current := stored(runtime, name)) and not clear(runtime, current, by):
        pass
    return current is not None and current.is_on


@dataclass(frozen=True)
class Effect:
    override: Override
    #: The policy as it is with the override. None if that no longer fits the settings.
    policy: RetryPolicy | None
    #: What it changes, or else what is wrong.
    differences: list[str]


def planned(runtime: Runtime, name: str, changes: object, until: object, reason: str, by: str) -> Effect:
    """Check an override, and raise the PolicyError that the same values would raise in settings.

    The result can be stored only if nobody changes the stored override meanwhile.
    """
    name, others = text(name, "name", 255), runtime.need_controls().all(Override)
    changes = live.checked(changes, policy_named(runtime, name, {}))
    revision, environment = next(
        ((each.revision, each.environment) for each in others if each.name == name), (0, "")
    )
    new = Override(
        id=digest(name),
        revision=revision,
        environment=environment,
        name=name,
        changes=changes,
        **control_fields(until, reason, by),
    )
    check_room([each for each in others if each.is_on], new)
    together = ActiveControls(overrides=tuple(others)).changes | {name: changes}
    policy = policy_named(runtime, name, together)
    if policy.has_guards and runtime.redis is None and {"rate", "concurrency"} & set(changes):
        raise PolicyError("guards are shared through Redis, and there is none.")
    for other in names(runtime):  # those that extend it
        if _fits(runtime, other, {key: each for key, each in together.items() if key != name}):
            policy_named(runtime, other, together)
    return Effect(new, policy, _own_differences(runtime, name, together))


def put(runtime: Runtime, effect: Effect) -> bool:
    if is_put := runtime.need_controls().save(new := effect.override) is not None:
        update_snapshot(runtime)
        detail = f"{'; '.join(effect.differences) or 'No difference'}, {in_words_until(new)}. {new.reason}"
        activity.note(runtime, new.by, "overrode", f"the policy of {new.name}", detail.strip(), new.id)
    return is_put


def stored(runtime: Runtime, name: str) -> Override | None:
    return runtime.need_controls().get(Override, digest(text(name, "name", 255)))


def clear(runtime: Runtime, current: Override, by: str) -> bool:
    if (is_cleared := runtime.need_controls().delete(current)) and current.is_on:
        update_snapshot(runtime)
        activity.note(runtime, by, "cleared", f"the override of {current.name}", ref=current.id)
    return is_cleared


def in_force(runtime: Runtime) -> dict[str, dict[str, Any]]:
    return ActiveControls(overrides=tuple(runtime.controls.all(Override) if runtime.controls else ())).changes


def effects(runtime: Runtime) -> list[Effect]:
    overrides = [each for each in (runtime.controls.all(Override) if runtime.controls else ()) if each.is_on]
    found, together = [], ActiveControls(overrides=tuple(overrides)).changes
    for each in sorted(overrides, key=lambda each: each.name):
        try:
            policy = policy_named(runtime, each.name, together)
            found.append(Effect(each, policy, _own_differences(runtime, each.name, together)))
        except PolicyError as error:
            found.append(Effect(each, None, [f"It no longer fits, and is ignored: {error}"]))
    return found


def _own_differences(runtime: Runtime, name: str, together: Overrides) -> list[str]:
    """Without those that another override makes, such as one of a task's policy."""
    return live.differences(beneath(runtime, name, together), policy_named(runtime, name, together))


def beneath(runtime: Runtime, name: str, together: Overrides) -> RetryPolicy:
    """The policy as it would be without its own override."""
    others = {key: each for key, each in together.items() if key != name}
    return policy_named(runtime, name, others if _fits(runtime, name, others) else {})


def names(runtime: Runtime) -> list[str]:
    tasks = (task.name for task in protected_tasks(runtime.app) if cover_of(task).has_policy)
    return [*runtime.settings.registry.policies, *tasks]


def policy_named(runtime: Runtime, name: str, overrides: Overrides) -> RetryPolicy:
    settings = runtime.settings
    registry = Registry(settings.POLICIES, settings.TASKS, overrides) if overrides else settings.registry
    if name in registry.policies:
        return registry.named(name)
    if (task := runtime.app.tasks.get(name)) and cover_of(task).has_policy:
        return cover_of(task).policy_in(registry)
    if task:
        raise PolicyError(
            f"The task {name!r} has no policy to override. It can be paused, if it is protected."
        )
    raise PolicyError(f"No policy or task is named {brief(name)}. {suggest(name, names(runtime))}"[:1000])


def _fits(runtime: Runtime, name: str, overrides: Overrides) -> bool:
    try:
        policy_named(runtime, name, overrides)
    except PolicyError:
        return False
    return True
