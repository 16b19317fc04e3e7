"""A task that knows nothing of retrykit, and acknowledges early."""

from celery import shared_task

from benchmarks import bodies


@shared_task(name="work.plain")
def plain(failures: int) -> None:
    bodies.fail_then_succeed(0, failures)
