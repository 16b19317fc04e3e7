"""What a patch's probe asks of Celery and kombu. It reads compiled code, so it needs no source files."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any


class Moved(Exception):
    """A private part is not where a patch expects it."""


def has(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Moved(f"{getattr(owner, '__name__', owner)} has no {name}")


def uses(owner: Any, function: str, *names: str) -> None:
    """Some definition of `owner.function`, in a module or in a class and its bases, refers to each of these.

    Tracers such as Sentry's wrap some of these functions, so what a function wraps counts too.
    """
    has(owner, function)
    definitions = [vars(each).get(function) for each in getattr(owner, "__mro__", [owner])]
    found = {name for each in definitions for name in _names_in(each, 4)}
    if missing := [name for name in names if name not in found]:
        raise Moved(f"{owner.__name__}.{function} no longer uses {', '.join(missing)}")


def _names_in(thing: object, depth: int) -> Iterator[str]:
    if isinstance(thing, CodeType):
        yield from thing.co_names
        for constant in thing.co_consts:
            yield from _names_in(constant, depth)
    elif isinstance(thing, str):
        yield thing
    elif isinstance(thing, tuple):  # the names of a call's keyword arguments
        yield from (name for name in thing if isinstance(name, str))
    elif depth and inspect.isroutine(thing):
        yield from _names_in(getattr(thing, "__code__", None), depth)
        yield from _names_in(getattr(thing, "__wrapped__", None), depth - 1)
        for cell in getattr(thing, "__closure__", None) or ():
            yield from _names_in(cell.cell_contents, depth - 1)
