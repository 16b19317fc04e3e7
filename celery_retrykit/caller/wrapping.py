"""Going around a method on Celery's own class, so that a project's overrides of it stay in force."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any


def wrap(cls: type, name: str, around: Callable[..., Any]) -> None:
    """`around` is called with the instance, the method as it was, and the arguments."""
    own = getattr(cls, name)

    @wraps(own)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(self, partial(own, self), *args, **kwargs)

    setattr(cls, name, method)
