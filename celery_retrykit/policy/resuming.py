"""The methods of a context by which a job resumes where it stopped. `execution/resuming/` does their work."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar, overload

T = TypeVar("T")


class StepError(Exception):
    """A step or a loop is used in a way that cannot be resumed. The job gets a row, and is not retried."""


class StepInterrupted(Exception):
    """The job's process died inside a step that has `once=True`. A person decides whether it runs again."""

    @classmethod
    def of(cls, name: str) -> "StepInterrupted":
        return cls(
            f"The step {name!r} began and did not end, so it may or may not have happened. "
            "Find out which. Then requeue the job, and say whether to run the step again or to skip it."
        )


class Resumer(Protocol):
    @property
    def step_key(self) -> str: ...
    @property
    def is_stopping(self) -> bool: ...
    def step(self, name: str, function: Callable[[], Any], once: bool, atomic: bool) -> Any: ...
    async def astep(self, name: str, function: Callable[[], Awaitable[Any]], once: bool) -> Any: ...
    def each(self, name: str, items: Any) -> Iterator[Any]: ...
    def save(self) -> None: ...
    def catch_up(self) -> None: ...


def _outside_a_job() -> Resumer:
    raise RuntimeError("Steps, loops and save() work only inside a job. This Retrier is not running in one.")


class Resumable:
    #: Makes the job's resumer at its first use, so that other jobs pay nothing for it.
    resumer: Callable[[], Resumer] = staticmethod(_outside_a_job)
    #: An earlier run may have saved a newer state than the job's message has.
    is_behind = False

    def __init__(self) -> None:
        #: As `state`, but it never asks the store.
        self.known_state: dict[str, Any] = {}

    @property
    def state(self) -> dict[str, Any]:
        """Survives from attempt to attempt. After `save()`, it survives a kill too."""
        if self.is_behind:
            self.resumer().catch_up()
        return self.known_state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        if self.is_behind:  # or a later look at the store would undo this
            self.resumer().catch_up()
        self.known_state = state

    def step(self, name: str, fn: Callable[[], T], *, once: bool = False, atomic: bool = False) -> T:
        """Call `fn`, store its result, and return that. A later run of the job gets it without the call.

        With `once`, a step during which the process dies is not run again until a person says so.
        With `atomic`, the step's writes to the database commit together with its record.
        """
        result: T = self.resumer().step(name, fn, once, atomic)
        return result

    async def astep(self, name: str, fn: Callable[[], Awaitable[T]], *, once: bool = False) -> T:
        """As `step`, for a function whose result must be awaited."""
        result: T = await self.resumer().astep(name, fn, once)
        return result

    @property
    def step_key(self) -> str:
        """Inside a step: a key that is the same in every run. Give it to a partner as the idempotency key."""
        return self.resumer().step_key

    @overload
    def each(self, name: str, items: Callable[[Any], tuple[Iterable[T], Any]]) -> Iterator[T]: ...
    @overload
    def each(self, name: str, items: Iterable[T]) -> Iterator[T]: ...
    def each(self, name: str, items: Any) -> Iterator[Any]:
        """Go through a queryset, a sequence or a range. A later run of the job goes on where this one stopped.

        `items` can also be a function that takes a cursor, at first None, and returns a page of items and the next
        cursor. None as the next cursor ends the loop.
        """
        return self.resumer().each(name, items)

    def save(self) -> None:
        """Store `state` now."""
        self.resumer().save()

    @property
    def is_stopping(self) -> bool:
        """Whether the worker has been told to stop."""
        return self.resumer().is_stopping
