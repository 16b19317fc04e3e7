"""Stamping a chord's body with the chord's size as it is sent, so that every member's message has that."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from celery import canvas as celerys

from celery_retrykit.caller.choice import known_tasks
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.cover import is_protected
from celery_retrykit.execution.items import MAP_TASKS
from celery_retrykit.jobs import chords
from celery_retrykit.messages import canvas
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime, get_runtime

_MOST_IDS = 50


def install() -> None:
    if hasattr(celerys.group, "_freeze_group_tasks"):  # without a stamp, the workers ask the result backend
        wrap(celerys.group, "_freeze_group_tasks", _freeze)


def has_a_protected_task(runtime: Runtime, parts: Iterable[canvas.Signature]) -> bool:
    tasks = known_tasks(runtime)
    steps = (step for part in parts for step in canvas.steps_in(part))
    names = (step["kwargs"]["task"]["task"] if step["task"] in MAP_TASKS else step["task"] for step in steps)
    return any(name in tasks and is_protected(tasks[name]) for name in names)


def _freeze(header: Any, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    group_id, results = frozen = own(*given, **options)
    # Only a chord that is being sent gives its header a body and the header's own id, without `freeze` and its `_id`.
    if (body := options.get("chord")) is None or options.get("group_id") != group_id or "_id" in options:
        return frozen
    with suppress(PolicyError):  # the checks and the workers report that
        # Celery wraps a generator in a subclass of list.
        runtime, is_lazy = get_runtime(header.app), type(results) is not list
        members = islice(header.tasks, 1) if is_lazy else header.tasks
        is_ours = has_a_protected_task(runtime, members) or has_a_protected_task(runtime, [body])
        if is_ours and chords.is_kept(runtime):
            layout = [] if is_lazy else canvas.layout_of(results)
            size = None if is_lazy else len(list(canvas.ids_in(layout)))
            is_nested = size and canvas.is_nested(layout)
            carried = layout if (size or 0) <= _MOST_IDS else []
            stamp = canvas.Stamp(group_id, time.time(), size, carried if is_nested else None)
            body.options[canvas.STAMP] = stamp.dump()
    return frozen
