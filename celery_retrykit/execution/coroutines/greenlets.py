"""Event loops on the gevent pool.

asyncio keeps its running loop for each thread, and all greenlets share one thread. While one job's loop waited, no
other job could start a loop, and Django would refuse every other job's queries as made from async code.
"""

import asyncio
import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

#: What each greenlet was running when it was switched out: a loop, and perhaps one of its tasks.
_suspended: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def _swap_task(loop: Any, task: Any) -> Any:
    """From Python 3.14 the running task is kept for each thread too. Before that it belongs to its loop."""
    return vars(asyncio.tasks)["_swap_current_task"](loop, task) if sys.version_info >= (3, 14) else None


def keep_loops_apart() -> None:
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
        _follow_switches()


@cache
def _follow_switches() -> None:
    greenlet = sys.modules["greenlet"]

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        if loop := asyncio._get_running_loop():
            _suspended[origin] = loop, _swap_task(loop, None)
        loop, task = _suspended.pop(target, (None, None))
        asyncio._set_running_loop(loop)
        if task:
            _swap_task(loop, task)
        if earlier:
            earlier(event, greenlets)

    earlier = greenlet.gettrace()
    greenlet.settrace(on_switch)
