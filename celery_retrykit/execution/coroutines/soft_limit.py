"""A soft time limit, raised where the body awaits.

The pool's signal handler raises wherever the process is. For an async body that is mostly inside the event loop,
where the body's own `except SoftTimeLimitExceeded` would never see it.
"""

import asyncio
import signal
import threading
import types
from collections.abc import Coroutine, Generator
from typing import Any

from billiard.pool import SIG_SOFT_TIMEOUT, soft_timeout_sighandler
from celery.exceptions import SoftTimeLimitExceeded


async def within_the_soft_limit(body: Coroutine[Any, Any, Any]) -> Any:
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and SIG_SOFT_TIMEOUT and signal.getsignal(SIG_SOFT_TIMEOUT) is soft_timeout_sighandler):
        return await body
    loop, own = asyncio.get_running_loop(), asyncio.current_task()
    assert own
    due: list[Exception] = []

    def interrupt() -> None:
        if own.cancel():
            due.append(SoftTimeLimitExceeded())

    def on_signal(*_: object) -> None:
        running = asyncio.current_task(loop)
        if running is not own:
            loop.call_soon_threadsafe(interrupt)
        if running:  # its code may be blocking the loop
            raise SoftTimeLimitExceeded()

    @types.coroutine
    def drive() -> Generator[Any, None, Any]:
        """Does what `await body` does, but passes our own cancellation on as the limit's error."""
        error: BaseException | None = None
        while True:
            try:
                awaited = body.throw(error) if error else body.send(None)
            except StopIteration as stop:
                return stop.value
            try:
                error = None
                yield awaited
            except BaseException as thrown:
                error = thrown
                if due and isinstance(thrown, asyncio.CancelledError):
                    own.uncancel()
                    error = due.pop()

    signal.signal(SIG_SOFT_TIMEOUT, on_signal)
    try:
        return await drive()
    finally:
        signal.signal(SIG_SOFT_TIMEOUT, soft_timeout_sighandler)
