"""The steps of an order. Each fails until its run is mended, if it is told to."""

from celery import shared_task

from celery_retrykit import RetryTask
from tests.support import ledger


def _step(self, *previous, run, fails=False, token=None, replacement=None):
    if fails and not ledger.read(f"{run}.mended"):
        raise OSError("The warehouse is down.")
    if replacement:
        return self.replace(self.app.signature(replacement))
    ledger.write(run, name=self.name)
    return self.name


@shared_task(name="order.label", base=RetryTask)
def label(number):
    return number


def _refund(*_, run):
    ledger.write(run, name="order.refund")


for _name in ("reserve", "pack", "ship", "email", "total"):
    shared_task(name=f"order.{_name}", base=RetryTask, bind=True, policy={"max_attempts": 1})(_step)
shared_task(name="order.held", base=RetryTask, bind=True, policy={"max_attempts": 1, "hold_chord": True})(
    _step
)
shared_task(
    name="order.charge",
    base=RetryTask,
    bind=True,
    policy={"max_attempts": 1},
    recover=lambda *_, **__: "invoiced",
)(_step)
shared_task(name="order.refund", base=RetryTask, policy={"max_attempts": 1})(_refund)
