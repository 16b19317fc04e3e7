"""The steps of generated canvases: each as a plain task, and as a RetryTask that must come to the same."""

from celery import current_app, shared_task

from celery_retrykit import RetryTask, current_context
from tests.support import ledger
from tests.tasks import QUICK


def act(task, previous, run, name, kind, replacement):
    if kind == "fails" and not ledger.read(f"{run}.mended"):
        raise OSError(name)
    if kind == "replaces":
        return task.replace(current_app.signature(replacement))
    ledger.write(run, name=name)
    return [name, *previous]


@shared_task(name="canvas.stock", bind=True)
def stock(self, *previous, run, name, kind, replacement=None):
    return act(self, previous, run, name, kind, replacement)


def _ours(self, *previous, run, name, kind, replacement=None):
    if kind == "recovers" or (kind == "flaky" and current_context().attempt == 1):
        raise KeyError(name)
    if kind == "parks" and not ledger.read(f"{run}.mended"):
        current_context().retry_later("1h")
        return None
    return act(self, previous, run, name, kind, replacement)


def _recover(error, *previous, run, name, kind, replacement=None):
    if kind != "recovers":
        raise error
    return act(None, previous, run, name, kind, replacement)


for _name, _more in (("ours", {}), ("holding", {"hold_chord": True})):
    shared_task(name=f"canvas.{_name}", base=RetryTask, bind=True, policy=QUICK | _more, recover=_recover)(
        _ours
    )
