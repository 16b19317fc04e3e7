"""The patch "revoke": carries a revoke to the parking stores. Celery sends no signal for a job that no worker holds."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from celery_retrykit.waiting import cancelling
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.pending_writes import PendingWrite
from celery_retrykit.worker.probing import Moved

_COMMANDS = ("revoke", "terminate")


def probe() -> None:
    for name in _COMMANDS:
        if "task_id" not in inspect.signature(Panel.data[name]).parameters:
            raise Moved(f"the command {name} takes no task_id")


def install(worker: Worker) -> None:
    """Wrap the remote-control commands, which are shared by every worker in the process."""
    worker.consumer.retrykit_writes = worker.writes
    for name in _COMMANDS:
        if not getattr(Panel.data[name], "reaches_parking", False):
            Panel.data[name] = _reaching_parking(Panel.data[name])


def _reaching_parking(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def revoke(state: Any, **arguments: Any) -> Any:
        if writes := getattr(state.consumer, "retrykit_writes", None):
            task_ids = [str(task_id) for task_id in maybe_list(arguments.get("task_id")) or ()]
            writes.keep(PendingWrite(partial(cancelling.revoke, writes.runtime, task_ids)))
        return command(state, **arguments)

    revoke.reaches_parking = True  # type: ignore[attr-defined]
    return revoke
