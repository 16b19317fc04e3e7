"""Tasks that only some workers have."""

from celery import shared_task

from celery_retrykit import RetryTask
from tests.support import ledger


@shared_task(name="late.retried", base=RetryTask)
def retried(key):
    return key


@shared_task(name="late.plain")
def plain(key):
    return key


@shared_task(name="late.autoretry", bind=True, autoretry_for=(OSError,), max_retries=2, default_retry_delay=0)
def autoretry(self, key):
    ledger.write(key, headers=(self.request.headers or {}).get("retrykit"))
    raise OSError("boom")
