"""Telling people that a server has lost its data."""

import time
from datetime import UTC, datetime

from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.continuity import Loss, read_history

#: For so long after it, a loss is shown and its alert is open.
RECENT = 900.0


def recent_losses(runtime: Runtime) -> list[Loss]:
    history = read_history(runtime.need_controls())
    return [loss for loss in history.losses if time.time() - loss.before < RECENT] if history else []


def describe_loss(runtime: Runtime, loss: Loss) -> str:
    after, before = (
        f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S}" for at in (loss.after, loss.before)
    )
    what_then = (
        "Each tracked job that it had is put back or gets a row."
        if runtime.tracks_jobs
        else "The jobs that it lost are gone, and retrykit cannot list them, since it does not track jobs here."
    )
    what = "its data" if loss.is_whole else "its newest data"
    return (
        f"{loss.server[0].upper()}{loss.server[1:]} lost {what} between {after} and {before} UTC. {what_then}"
    )
