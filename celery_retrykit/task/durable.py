"""`@durable`: an ordinary function whose first attempt runs in its caller, and whose retries run on workers."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any, ParamSpec, TypeVar, overload
from uuid import uuid4

from celery import shared_task
from celery.exceptions import Retry

from celery_retrykit.execution.job import Job, Mode
from celery_retrykit.execution.local import run_locally
from celery_retrykit.execution.local_progress import LocalProgress
from celery_retrykit.execution.outcomes import GaveUp, LeftToCelery
from celery_retrykit.execution.run import Run, active_run
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.envelope import SCHEMA_HEADER, Envelope
from celery_retrykit.messages.header import HEADER, first_header
from celery_retrykit.messages.publisher import announce
from celery_retrykit.policy.errors import blame
from celery_retrykit.policy.references import load
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.task.base import RetryTask
from celery_retrykit.task.durable_types import (
    DurableDecorator,
    DurableFunction,
    DurableMethod,
    TakesClass,
    TakesSelf,
)
from celery_retrykit.task.hand_off import hand_off

P = ParamSpec("P")
S = TypeVar("S")

#: Names the class on which a method was called, when that is a subclass of the one that defines it.
CLASS_HEADER = "retrykit_class"


class Durable:
    """The decorated function."""

    def __init__(
        self, function: Callable[..., Any], first_sync_call: bool, savepoint: bool, options: dict[str, Any]
    ):
        _refuse_unreachable(function)
        functools.update_wrapper(self, function)
        self.function = function
        self.first_sync_call, self.savepoint = first_sync_call, savepoint
        self.class_name, _, self.attribute = function.__qualname__.rpartition(".")

        def run(*args: Any, **kwargs: Any) -> Any:
            return self._run_on_worker(args, kwargs)

        run.__name__, run.__module__, run.__doc__ = function.__name__, function.__module__, function.__doc__
        name = f"{function.__module__}.{function.__qualname__}"
        ours = {"name": name, "base": RetryTask, "durable_signature": staticmethod(lambda: self.signature)}
        self.task = shared_task(**ours | options)(run)

    def __set_name__(self, owner: type, name: str) -> None:
        _refuse_unconstructible(owner, self.function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        inspect.signature(self.function).bind(*args, **kwargs)
        runtime, task_id = get_runtime(self.task.app), str(uuid4())
        headers = {HEADER: first_header(task_id)}
        if schema := transactions().schema():
            headers[SCHEMA_HEADER] = schema
        own_args = args
        if self.receives:
            cls = args[0] if self.receives == "class" else type(args[0])
            own_args = args[1:]
            if self.receives == "instance":
                _refuse_unconstructible(cls, self.function)
            if cls is not self.owner:
                _refuse_unreachable(cls)
                headers[CLASS_HEADER] = f"{cls.__module__}:{cls.__qualname__}"
        envelope = compose(self.task, task_id, own_args, kwargs, headers=headers)
        if self.first_sync_call:
            self._run_here(runtime, envelope, lambda: self.function(*args, **kwargs))
        else:
            hand_off(
                runtime,
                self.task,
                OutgoingMessage(envelope, 0, WaitKind.OUTAGE, announce(envelope, trusted=True)),
            )

    @functools.cached_property
    def owner(self) -> Any:
        return load(f"{self.function.__module__}:{self.class_name}") if self.class_name else None

    @functools.cached_property
    def receives(self) -> str | None:
        """What the function takes before its own arguments: "instance", "class" or nothing."""
        member = vars(self.owner).get(self.attribute) if self.owner else None
        if self.owner is None or isinstance(member, staticmethod):
            return None
        return "class" if isinstance(member, classmethod) else "instance"

    @property
    def signature(self) -> inspect.Signature:
        """Of the arguments that travel."""
        signature = inspect.signature(self.function)
        return signature.replace(parameters=list(signature.parameters.values())[bool(self.receives) :])

    def _run_here(self, runtime: Runtime, envelope: Envelope, body: Callable[[], Any]) -> None:
        def atomically() -> Any:
            with self._transaction():
                return body()

        def call_task(run: Run) -> None:
            run.attempt(atomically)

        mode = Mode(
            guards={} if runtime.app.conf.task_always_eager else runtime.guards,
            send=functools.partial(hand_off, runtime, self.task),
            keeps_failures=False,
            progress=LocalProgress(),
            when_final=transactions().after_commit,
        )
        outcome = run_locally(Job.of(runtime, self.task, envelope, mode), call_task).outcome
        if isinstance(outcome, GaveUp):
            raise outcome.error
        if isinstance(outcome, LeftToCelery) and not isinstance(outcome.signal, Retry):
            raise outcome.signal

    def _run_on_worker(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = self.signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        for name in self.signature.parameters:  # one added since the message was sent
            bound.arguments.setdefault(name, None)
        with self._transaction():
            return self.function(*self._receiver(), *bound.args, **bound.kwargs)

    def _receiver(self) -> tuple[Any, ...]:
        if not self.receives:
            return ()
        run, cls = active_run.get(), self.owner
        if run and (path := run.job.envelope.headers.get(CLASS_HEADER)):
            with blame(f"Task {self.task.name!r}"):
                cls = load(path)
            if not (isinstance(cls, type) and issubclass(cls, self.owner)):
                raise TypeError(f"{path} is not a subclass of {self.owner.__qualname__}.")
        return (cls if self.receives == "class" else cls(),)

    def _transaction(self) -> AbstractContextManager[Any]:
        return transactions().savepoints() if self.savepoint else nullcontext()


def _refuse_unreachable(target: Any) -> None:
    name = getattr(target, "__qualname__", repr(target))
    if not (inspect.isfunction(target) or inspect.isclass(target)) or "<" in name:
        raise TypeError(
            f"A worker cannot import {name}, so it cannot be durable. Define it in a module or class."
        )
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(target) for is_kind in kinds):
        raise TypeError(
            f"{name} is async or a generator, which a worker cannot run. Make it a plain function."
        )


def _refuse_unconstructible(cls: type, method: Callable[..., Any]) -> None:
    problem = None
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        problem = str(error)
    if any(base.__module__ == "django.db.models.base" for base in cls.__mro__):
        problem = "a new model instance is not the same row"
    if problem:
        raise TypeError(
            f"{method.__qualname__} cannot be durable: a worker has to construct {cls.__name__}() with no "
            f"arguments ({problem}). Make it a function or a class method, and pass it what it needs."
        )


@overload
def durable(function: TakesSelf[S, P], /) -> DurableMethod[S, P]: ...
@overload
def durable(function: TakesClass[P], /) -> DurableFunction[P]: ...
@overload
def durable(function: Callable[P, Any], /) -> DurableFunction[P]: ...
@overload
def durable(
    policy: PolicyLike | None = None, *, first_sync_call: bool = True, savepoint: bool = True, **options: Any
) -> DurableDecorator: ...
def durable(
    policy: Any = None, *, first_sync_call: bool = True, savepoint: bool = True, **options: Any
) -> Any:
    """Make a call run in place and, if it fails, go on from attempt 2 on a worker. A call returns None.

    `options` are those of a RetryTask. `savepoint=False` keeps a failed attempt's database work.
    """
    if callable(policy) or isinstance(policy, classmethod | property):
        return durable()(policy)
    if options.keys() & {"bind", "pydantic"}:
        raise TypeError("A durable function is called directly, so `bind` and `pydantic` cannot apply.")
    if policy is not None:
        options["policy"] = policy

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if inspect.isclass(function):
            raise TypeError(f"{function.__qualname__} is a class. Make one of its methods durable.")
        return Durable(function, first_sync_call, savepoint, options)

    return decorate
