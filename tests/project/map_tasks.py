"""Tasks to use in `map`, `starmap` and `chunks`. Each item follows a script, as in tasks.py."""

from celery import shared_task

from celery_retrykit import RetryTask
from tests.project.tasks import QUICK, perform
from tests.support import ledger


def follow(self, key, customer_id, script):
    runs = ledger.count(f"{key}.{customer_id}")
    ledger.write(f"{key}.{customer_id}", retries=self.request.retries)
    if (step := script[min(runs, len(script) - 1)]) == "retry":
        raise self.retry(exc=OSError("again"), countdown=0)
    perform(key, step)
    return customer_id


def declare(name, **options):
    return shared_task(name=name, bind=True, **options)(follow)


by_policy = declare("items.by_policy", base=RetryTask, policy=QUICK)
with_options = declare(
    "items.with_options", base=RetryTask, autoretry_for=(OSError,), default_retry_delay=0.05
)
plain = declare("items.plain", autoretry_for=(OSError,), default_retry_delay=0.05)
left_out = declare("left_out")


@shared_task(name="items.double", base=RetryTask, policy=QUICK)
async def double(number):
    return 2 * number
