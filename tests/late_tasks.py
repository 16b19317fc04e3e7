"""Tasks that only some workers have."""

from celery import shared_task

from celery_retrykit import RetryTask


@shared_task(name="late.retried", base=RetryTask)
def retried(key):
    return key


@shared_task(name="late.plain")
def plain(key):
    return key
