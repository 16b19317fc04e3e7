"""A worker with an audit package, which writes down each model that it hears of."""

from celery import shared_task

from celery_retrykit import RetryTask, current_context
from tests.support import ledger
from tests.support.audit import SIGNALS


def audit(sender, **_):
    ledger.write("audited", model=sender.__name__)


@shared_task(name="audited.flaky", base=RetryTask, policy={"max_attempts": 3, "backoff": "10ms"})
def flaky(key, number):
    """One job in ten gives up."""
    if current_context().attempt < 3 or number % 10 == 0:
        raise OSError("not yet")
    ledger.write(key, number=number)


for signal in SIGNALS:
    signal.connect(audit)
