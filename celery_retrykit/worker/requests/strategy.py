"""A strategy is the function that a worker calls with each message of one task name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from celery import Celery, Task
from celery.utils.imports import symbol_by_name
from celery.worker.request import Request

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.log import logger
from celery_retrykit.messages.envelope import WORK_PREFIX
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.requests import settling
from celery_retrykit.worker.requests.once import OnceRequest
from celery_retrykit.worker.requests.own_marks import OwnMarks
from celery_retrykit.worker.requests.request import RetryRequest
from celery_retrykit.worker.requests.stock_request import StockRequest

Handler = Callable[..., Any]


class Strategy:
    """Makes the task's own strategy, with our Request classes mixed into whichever the task names."""

    def __init__(self, worker: Worker, marks: OwnMarks, own: Any) -> None:
        self.worker, self.marks = worker, marks
        self.own: Any = own.own if isinstance(own, Strategy) else own

    def __call__(self, task: Task, app: Celery, consumer: Any, **options: Any) -> Handler:
        # Celery reads `acks_late` here to know whether a success is still to be acknowledged.
        with _seen_with(task, Request=self._request_class(task), acks_late=True):
            handle = symbol_by_name(self.own)(task, app, consumer, **options)

        def handler(message: Any, body: Any, ack: Handler, reject: Handler, *more: Any, **named: Any) -> Any:
            ack, reject = settling.at_once(message, "ack", ack), settling.at_once(message, "reject", reject)
            if message.headers.get("eta") and any(take(task, message) for take in self.worker.on_eta):
                return ack(logger, consumer.connection_errors)
            return handle(message, body, ack, reject, *more, **named)

        return handler

    def _request_class(self, task: Task) -> type:
        named, cover = symbol_by_name(task.Request), cover_of(task)
        wanted = {
            StockRequest: cover.is_as_stock,
            OnceRequest: cover.policy.on_crash == "give_up",
            RetryRequest: True,
        }
        bases = [cls for cls, is_wanted in wanted.items() if is_wanted and not issubclass(named, cls)]
        members = {"writes": self.worker.writes, "consumer": self.worker.consumer, "marks": self.marks}
        members |= {"event_buffer": self.worker.events, "jobs_in_hand": self.worker.jobs}
        members |= {"is_custom": named not in (Request, RetryRequest), "is_plain": cover.is_plain}
        return type(named.__name__, (*bases, named), members)


@contextmanager
def _seen_with(task: Task, **attributes: Any) -> Iterator[None]:
    before = {name: vars(task)[name] for name in attributes if name in vars(task)}
    vars(task).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(task)[name]
        vars(task).update(before)


def add_other_names(
    strategies: dict[str, Handler], aliases: Mapping[str, str], protected: Iterable[str]
) -> None:
    """A message may name its task as it was before a rename, and as one that is not to run the body."""
    names = {WORK_PREFIX + name: name for name in protected}
    names |= {WORK_PREFIX + old: new for old, new in aliases.items() if WORK_PREFIX + new in names}
    for other, name in (names | dict(aliases)).items():
        if name in strategies:
            strategies[other] = partial(_as, name, strategies[name])


def _as(name: str, handle: Handler, message: Any, *more: Any, **named: Any) -> Any:
    message.headers["task"] = name
    return handle(message, *more, **named)
