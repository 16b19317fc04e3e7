"""The database's stores as a worker calls them: on a thread of their own, and with a deadline.

No driver can give up on a server that is frozen, but a caller can stop waiting for a thread. The thread has its own
connection, so a write never joins a transaction that a task has left open.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from celery_retrykit.health import DEADLINE, Health, NotAnswering

#: Gives a function that closes the calling thread's connection.
Closer = Callable[[], Callable[[], None]]

#: Only a dispatcher calls these, where a wait holds up no job. They can move a lot of data.
_LONGER_DEADLINES = {"lease": 10.0, "message": 30.0, "prune": 30.0}
_IDLE_FOR = 2.0


class Threads:
    """As many as there are calls under way. One that has had no call for a while closes its connection, and ends."""

    def __init__(self, closer: Closer) -> None:
        self.closer = closer
        self._pid = os.getpid()
        #: For each idle thread, its inbox and the function that closes its connection.
        self._idle: dict[SimpleQueue[Any], Callable[[], None]] = {}

    def run(self, deadline: float, function: Callable[[], Any]) -> Any:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), {}
        try:
            inbox, _ = self._idle.popitem()
        except KeyError:
            inbox = SimpleQueue()
            threading.Thread(
                target=self._serve, args=(inbox,), name="retrykit: database", daemon=True
            ).start()
        answer: Future[Any] = Future()
        inbox.put((function, answer))
        if wait([answer], deadline).not_done:
            raise NotAnswering(f"no answer within {deadline:g} s")
        return answer.result()

    def close_idle(self) -> None:
        with suppress(KeyError):
            while True:
                inbox, close = self._idle.popitem()
                close()
                inbox.put(None)

    def _serve(self, inbox: "SimpleQueue[Any]") -> None:
        close, call = self.closer(), inbox.get()
        while call:
            function, answer = call
            try:
                settle = partial(answer.set_result, function())
            except Exception as error:
                settle = partial(answer.set_exception, error)
                close()
            self._idle[inbox] = close
            settle()
            del call, function, answer, settle  # they may hold a large message
            try:
                call = inbox.get(timeout=_IDLE_FOR)
            except Empty:
                call = None if self._idle.pop(inbox, None) else inbox.get()  # a caller may just have taken it
        close()


class Detached:
    """Stands for one store. Each has its own health, since a lock on one table says nothing about the others."""

    def __init__(self, store: Any, name: str, threads: Threads) -> None:
        self._store, self._threads = store, threads
        self._health = Health(f"the table of {name}", self._ping)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)
        call = partial(self._call, _LONGER_DEADLINES.get(name, DEADLINE))
        if inspect.isgeneratorfunction(method):
            return lambda *args: self._iterate(method(*args))
        return lambda *args: call(partial(method, *args))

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
