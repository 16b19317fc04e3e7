"""Task classes whose `apply_async` puts itself off with Django's `on_commit`.

The outbox would hear of such a send only after the commit, when it is too late to make it safe. So the callback is
called at once, and the outbox waits for the commit in its place. That is done only if the method does nothing else.
"""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from celery import Task

from celery_retrykit.caller.wrapping import wrap

#: All that a method names if it only puts the send off.
_HARMLESS = {"transaction", "on_commit", "robust", "super", "apply_async", "functools", "partial"}
_HARMLESS |= {"django", "db", "django.db", "connection", "get_connection", "in_atomic_block"}


def defers_unsafely(task_class: type) -> bool:
    """Whether its `apply_async` uses `on_commit` in such a way that the outbox cannot take that over."""
    overrides = _overrides(task_class)
    deferring = [owner for owner in overrides if "on_commit" in _names_in(owner)]
    # Any override that the callback leads to would act before the commit too.
    return bool(deferring) and not (deferring == overrides[-1:] and _only_defers(deferring[0], task_class))


def watch(around: Callable[..., Any]) -> None:
    """Wrap each `apply_async` that uses `on_commit`, in the task classes that exist and in those to come."""
    wrapped: set[type] = set()

    def adopt(task_class: type) -> None:
        for owner in _overrides(task_class):
            if owner not in wrapped and "on_commit" in _names_in(owner):
                wrapped.add(owner)
                wrap(owner, "apply_async", around)

    def init_subclass(cls: Any, /, **options: Any) -> None:
        super(Task, cls).__init_subclass__(**options)
        adopt(cls)

    Task.__init_subclass__ = classmethod(init_subclass)
    classes: list[type] = [Task]
    for each in classes:
        adopt(each)
        classes += each.__subclasses__()


def _overrides(task_class: type) -> list[type]:
    """The classes whose `apply_async` is called before Celery's own."""
    classes = task_class.__mro__
    return [each for each in classes[: classes.index(Task)] if "apply_async" in vars(each)]


def _only_defers(owner: type, task_class: type) -> bool:
    return _names_in(owner) <= _HARMLESS | {each.__name__ for each in task_class.__mro__}


def _names_in(owner: type) -> set[str]:
    """The globals, attributes and keywords that its `apply_async` uses, with any decorators."""
    names, method = set[str](), vars(owner)["apply_async"]
    while method:
        if (code := getattr(method, "__code__", None)) and code.co_filename != wrap.__code__.co_filename:
            names.update(_names(code))
        method = getattr(method, "__wrapped__", None)
    return names


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
        elif isinstance(constant, tuple):
            yield from map(str, constant)
