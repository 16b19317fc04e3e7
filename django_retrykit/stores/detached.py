"""The database's stores as a worker calls them: on a thread of their own, and with a deadline.

The thread has its own connection, so a write never joins a transaction that a task has left open.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from celery_retrykit.outages.health import DEADLINE, Health
from celery_retrykit.outages.reporting import DATABASE
from celery_retrykit.outages.threads import Threads

#: Only a dispatcher calls these, where a wait holds up no job. They can move a lot of data.
_LONGER_DEADLINES = {
    "lease": 10.0,
    "message": 30.0,
    "prune": 30.0,
    "shares": 30.0,
    "unsettled": 30.0,
    "create": 60.0,
    "groups": 30.0,
    "failed_causes": 30.0,
}


class Detached:
    """Stands for one store. Each has its own health, since a lock on one table says nothing about the others."""

    def __init__(self, store: Any, name: str, threads: Threads) -> None:
        self._store, self._threads = store, threads
        self._health = Health(f"the table of {name}", self._ping, DATABASE)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)
        call = partial(self._call, _LONGER_DEADLINES.get(name, DEADLINE))
        if inspect.isgeneratorfunction(method):
            return lambda *args: self._iterate(method(*args))
        return lambda *args, **options: call(partial(method, *args, **options))

    def after_commit(self, action: Callable[[], object]) -> None:
        """Each call has committed by the time that it returns."""
        action()

    def _call(self, deadline: float, function: Callable[[], Any]) -> Any:
        return self._health.call(self._threads.run, deadline, function)

    def _iterate(self, items: Iterator[Any]) -> Iterator[Any]:
        return iter(partial(self._call, DEADLINE, partial(next, items, None)), None)

    def _ping(self) -> None:
        try:
            self._store.ping()
        finally:
            self._threads.closer()()
