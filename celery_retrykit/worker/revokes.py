"""Carrying a revoke to the parking stores. Celery sends no signal for a job that no worker holds."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from celery_retrykit.jobs import revocations
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.worker.courier import Errand


def install() -> None:
    """Wrap the remote-control commands, which are shared by every worker in the process."""
    for name in ("revoke", "terminate"):
        if not getattr(Panel.data[name], "reaches_parking", False):
            Panel.data[name] = _reaching_parking(Panel.data[name])


def _reaching_parking(command: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(command)
    def revoke(state: Any, **arguments: Any) -> Any:
        if courier := getattr(state.consumer, "retrykit_courier", None):
            task_ids = [str(task_id) for task_id in maybe_list(arguments.get("task_id")) or ()]
            courier.keep(Errand(partial(_revoke, courier.kit, task_ids)))
        return command(state, **arguments)

    revoke.reaches_parking = True  # type: ignore[attr-defined]
    return revoke


def _revoke(kit: Kit, task_ids: list[str]) -> None:
    for task_id in task_ids:
        revocations.remember(kit, task_id)  # first, so that a job which is parked meanwhile sees it
        revocations.cancel_parked(kit, task_id)
