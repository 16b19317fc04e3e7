"""What `@durable` returns, as a type checker sees it. It knows a method by the name of its first parameter."""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from celery_retrykit.task.base import RetryTask

P = ParamSpec("P")
S = TypeVar("S")
S_contra = TypeVar("S_contra", contravariant=True)


class DurableFunction(Protocol[P]):
    __name__: str
    __qualname__: str

    @property
    def task(self) -> RetryTask:
        """The Celery task that runs the later attempts."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> None: ...


class DurableMethod(Protocol[S_contra, P]):
    @property
    def task(self) -> RetryTask: ...

    def __call__(self, instance: S_contra, /, *args: P.args, **kwargs: P.kwargs) -> None: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type, /) -> DurableFunction[P]: ...


class TakesSelf(Protocol[S_contra, P]):
    def __call__(_, /, self: S_contra, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class TakesClass(Protocol[P]):
    def __call__(self, /, cls: type[Any], *args: P.args, **kwargs: P.kwargs) -> Any: ...


class DurableDecorator(Protocol):
    @overload
    def __call__(self, function: TakesSelf[S, P], /) -> DurableMethod[S, P]: ...
    @overload
    def __call__(self, function: TakesClass[P], /) -> DurableFunction[P]: ...
    @overload
    def __call__(self, function: Callable[P, Any], /) -> DurableFunction[P]: ...
