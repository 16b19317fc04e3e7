"""Classes and functions, given as objects or as dotted paths that are imported later."""

import builtins
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator

from celery_retrykit.policy.errors import PolicyError, brief
from celery_retrykit.policy.model import Listed


def load(reference: Any) -> Any:
    if not isinstance(reference, str):
        return reference
    path = reference.strip()
    if hasattr(builtins, path):
        return getattr(builtins, path)
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        fix = "Check the spelling, and that it is installed" if "." in path else "Write the full dotted path"
        raise PolicyError(f"cannot import {brief(path)} ({type(error).__name__}: {error}). {fix}.") from None


def load_exception(reference: object) -> type[Exception]:
    found = load(reference)
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    if isinstance(found, int):
        raise PolicyError(f"{found} is not an exception class. HTTP statuses go in retry_on_status.")
    raise PolicyError(
        f"{brief(reference)} is not an exception class. Name a subclass of Exception, such as 'OSError'."
    )


def load_function(reference: object) -> Callable[..., Any]:
    found: Callable[..., Any] = load(reference)
    if not callable(found):
        raise PolicyError(f"{brief(reference)} is not a function. Give a function or its dotted path.")
    if inspect.iscoroutinefunction(found):
        raise PolicyError(f"{brief(reference)} is async, and would never be awaited. Give a plain function.")
    return found


def can_take(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether the function may accept these arguments. It is False only if the call is sure to fail."""
    try:
        inspect.signature(function).bind_partial(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # many built-in functions have no signature
        pass
    return True


def load_unary(reference: object) -> Callable[[Any], Any]:
    if not can_take(function := load_function(reference), None):
        raise PolicyError(f"{brief(reference)} takes no argument, and is called with one.")
    return function


def _unless_path(check: Callable[[object], object]) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, str) else check(value))


Exceptions = Annotated[tuple[Annotated[Any, _unless_path(load_exception)], ...], Listed]
Function = Annotated[Any, _unless_path(lambda value: value if value is None else load_function(value))]

ExceptionsLike = type[Exception] | str | Iterable[type[Exception] | str]
Predicate = Callable[[Any], object] | str
Listeners = Annotated[tuple[Any, ...], Listed]
_EVENTS = ("on_start", "on_error", "on_retry", "on_success", "on_give_up", "on_close", "on_breaker_change")


def load_listeners(references: Iterable[object]) -> tuple[object, ...]:
    return tuple(map(_load_listener, references))


def _load_listener(reference: object) -> object:
    listener = load(reference)
    methods = [getattr(listener, event) for event in _EVENTS if hasattr(listener, event)]
    if not methods:
        raise PolicyError(f"{brief(reference)} is not a listener. Subclass RetryListener.")
    if any(map(inspect.iscoroutinefunction, methods)):
        raise PolicyError(f"{brief(reference)} has an async method, which would never be awaited.")
    try:
        return listener() if isinstance(listener, type) else listener
    except Exception as error:
        raise PolicyError(f"cannot construct {brief(reference)} ({error}). Give an instance.") from None
