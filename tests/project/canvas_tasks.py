"""The steps of generated canvases: each as a plain task, and as a RetryTask that must come to the same."""

import os
import signal

from celery import current_app, current_task, shared_task
from celery.exceptions import Ignore

from celery_retrykit import RetryTask, current_context
from tests.project.tasks import QUICK
from tests.support import ledger


def act(task, previous, run, name, kind, replacement):
    if kind == "fails" and not ledger.read(f"{run}.mended"):
        raise OSError(name)
    if kind == "crashes" and not ledger.read(f"{run}.mended"):
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "adds":
        task.add_to_chord(current_app.signature(replacement))
    if kind == "replaces":
        return task.replace(current_app.signature(replacement))
    ledger.write(run, name=name, previous=previous)
    return current_app.AsyncResult(name) if kind == "refers" else [name, *previous]


@shared_task(name="canvas.stock", bind=True)
def stock(self, *previous, run, name, kind, replacement=None):
    return act(self, previous, run, name, kind, replacement)


def _ours(self, *previous, run, name, kind, replacement=None):
    if kind in ("recovers", "recovers by replacing") or (kind == "flaky" and current_context().attempt == 1):
        raise KeyError(name)
    if kind == "parks" and not ledger.read(f"{run}.mended"):
        current_context().retry_later("1h")
        return None
    return act(self, previous, run, name, kind, replacement)


def _recover(error, *previous, run, name, kind, replacement=None):
    if kind == "recovers by replacing":
        return current_task.replace(current_app.signature(replacement))
    if kind == "fails" and name == "ignored":
        raise Ignore
    if kind != "recovers":
        raise error
    return act(None, previous, run, name, kind, replacement)


def _item(run, name, kind):
    return _ours(None, run=run, name=name, kind=kind)


@shared_task(name="canvas.stock_item")
def stock_item(run, name, kind):
    return act(None, (), run, name, kind, None)


_POLICY = QUICK | {"max_crashes": 1}
shared_task(name="canvas.item", base=RetryTask, policy=_POLICY)(_item)
for _name, _more in (("ours", {}), ("holding", {"hold_chord": True})):
    shared_task(name=f"canvas.{_name}", base=RetryTask, bind=True, policy=_POLICY | _more, recover=_recover)(
        _ours
    )
